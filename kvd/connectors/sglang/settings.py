"""The connector's own settings, and the engine settings that it cannot work with."""

import os
from typing import Any, NoReturn

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvd import InvalidRequest

VARIABLE = "KVD_SGLANG"
# Each of these brings another cache, or keeps KV where kvd cannot find it by token.
REFUSED_FLAGS = [
    "disable_radix_cache",
    "dllm_algorithm",
    "elastic_ep_backend",
    "enable_decoder_swa_bounded_replay",
    "enable_dsa_cache_layer_split",
    "enable_encoder_swa_bounded_replay",
    "enable_flexkv",
    "enable_hierarchical_cache",
    "enable_hisparse",
    "enable_kv_cache_sharding",
    "enable_linear_replayssm",
    "enable_linear_replayssm_spec",
    "enable_lmcache",
    "enable_page_major_kv_layout",
    "enable_pd_role_switch",
    "enable_prefill_cp",
    "enable_unified_cache_external_linker",
    "enable_unified_memory",
    "prefill_only_disable_kv_cache",
    # These keep facts by KV slot. A loaded slot would have those of its last owner.
    "enable_prefill_weight_versions",
    "enable_return_indexer_topk",
    "enable_return_routed_experts",
]
# And each of these may have only the values given.
LIMITED_FLAGS = {
    "attn_cp_size": (1,),
    "dcp_size": (1,),
    "disaggregation_mode": ("null",),
    "kv_canary": ("none",),  # it would take each loaded slot for a corrupt one
    "speculative_algorithm": (None, "NGRAM"),  # the others have a draft's KV too
}


def refuse(what: str, cure: str = "start this engine without it") -> NoReturn:
    raise InvalidRequest(f"--radix-cache-backend kvd cannot work with {what}; {cure}")


class Settings(BaseModel):
    """What the JSON object in KVD_SGLANG may hold."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    socket: str | None = Field(None, min_length=1)
    block_tokens: int | None = Field(None, gt=0)
    revision: str | None = Field(None, min_length=1)
    timeout: float = Field(1.0, gt=0)
    share_across_engines: bool | None = None  # None: where a test shows the same KV

    @classmethod
    def from_environment(cls) -> "Settings":
        try:
            return cls.model_validate_json(os.environ.get(VARIABLE, "").strip() or "{}")
        except ValidationError as error:
            faults = (": ".join([*map(str, one["loc"]), one["msg"]]) for one in error.errors())
            refuse(
                f"{VARIABLE} as it is ({', '.join(faults)})",
                f"give a JSON object with any of {list(cls.model_fields)}",
            )


def check_engine(args: Any, model: Any) -> None:
    """Refuses an engine whose KV is not a function of the tokens before it, or is out of reach."""
    cure = "leave out one of the two"
    for name in REFUSED_FLAGS:
        if getattr(args, name, None):
            refuse(f"--{name.replace('_', '-')}, which you or the model's defaults set", cure)
    for name, allowed in LIMITED_FLAGS.items():
        if (value := getattr(args, name)) not in allowed:
            refuse(f"--{name.replace('_', '-')} {value}", cure)
    if not model.is_generation or model.is_encoder_decoder or model.has_noncausal_attention:
        refuse(f"{model.hf_config.architectures[0]}, which is not a causal decoder")
