"""The connector's own settings, and the engine settings that it cannot work with."""

from dataclasses import dataclass, fields
from typing import Any, NoReturn

from kvd import InvalidRequest
from kvd.connectors.common.logs import log
from kvd.connectors.common.nodes import node_name

# Pages of these hold one number in each element, and no scales among them.
PLAIN_KV_DTYPES = {"auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc"}


class Uncacheable(Exception):
    """kvd cannot move this engine's KV. The message says why."""


def refuse(what: str, cure: str = "start this engine without KvdConnector") -> NoReturn:
    raise InvalidRequest(f"KvdConnector cannot work with {what}; {cure}")


@dataclass(frozen=True)
class Settings:
    """What `kv_connector_extra_config` may hold."""

    socket: str | None = None
    block_tokens: int | None = None
    revision: str | None = None
    timeout: float = 1.0
    verify: float = 0.0
    cuda_vmm: bool = False
    share_across_releases: bool | None = None  # None: where a test shows the same KV
    share_across_engines: bool = False  # even where none does

    @classmethod
    def of(cls, kv_transfer_config: Any) -> "Settings":
        given = getattr(kv_transfer_config, "kv_connector_extra_config", None) or {}
        known = [field.name for field in fields(cls)]
        if unknown := sorted(set(given) - set(known)):
            refuse(f"the unknown settings {unknown}", f"its settings are {known}")
        return cls(**given)

    def __post_init__(self) -> None:
        for name, text in ("socket", self.socket), ("revision", self.revision):
            if text is not None and not (isinstance(text, str) and text):
                refuse(f"{name}={text!r}", "give a string, or leave it out")
        tokens = self.block_tokens
        if tokens is not None and not (type(tokens) is int and tokens > 0):
            refuse(f"block_tokens={tokens!r}", "give a whole number above 0")
        if not (type(self.timeout) in (int, float) and self.timeout > 0):
            refuse(f"timeout={self.timeout!r}", "give a number of seconds above 0")
        if not (type(self.verify) in (int, float) and 0 <= self.verify <= 1):
            refuse(f"verify={self.verify!r}", "give a share of hits from 0 to 1, such as 0.01")
        if type(self.cuda_vmm) is not bool:
            refuse(f"cuda_vmm={self.cuda_vmm!r}", "give true or false")
        if type(self.share_across_engines) is not bool:
            refuse(f"share_across_engines={self.share_across_engines!r}", "give true or false")
        if self.share_across_engines and self.share_across_releases is False:
            refuse("share_across_engines without share_across_releases", "leave out one of them")
        if (shares := self.share_across_releases) is not None and type(shares) is not bool:
            refuse(f"share_across_releases={shares!r}", "give true or false, or leave it out")

    def node(self) -> str:
        return node_name(self.socket)


def check_engine(config: Any) -> None:
    """Refuses an engine whose KV is not a function of the tokens before it, or cannot be shared."""
    model, parallel = config.model_config, config.parallel_config
    if parallel.distributed_executor_backend == "external_launcher" and (
        parallel.tensor_parallel_size * parallel.pipeline_parallel_size > 1
    ):
        refuse(
            "distributed_executor_backend='external_launcher' on several ranks, whose schedulers "
            "must all decide alike",
            "use the 'mp' or 'ray' executor",
        )
    if getattr(model, "is_diffusion", False):
        refuse(f"the diffusion model {model.architecture}")
    if "prefixlm" in str(config.scheduler_config.scheduler_cls).lower():
        refuse(f"the PrefixLM model {model.architecture}")
    if model.runner_type == "pooling" and not model.is_prefix_caching_supported:
        refuse(f"{model.architecture}, whose pooling needs every token to be computed")
    if getattr(config.cache_config, "calculate_kv_scales", False):
        refuse("KV scales that are calculated at run time", "leave out --calculate-kv-scales")
    kv_dtype = config.cache_config.cache_dtype
    if Settings.of(config.kv_transfer_config).verify and kv_dtype not in PLAIN_KV_DTYPES:
        refuse(f"verify on {kv_dtype} KV, which it cannot read as numbers", "leave out verify")


def recompute_failed_loads(kv_transfer_config: Any) -> None:
    """Makes vLLM recompute a failed load. By default it fails the request, as no cache may.

    The scheduler reads the policy after it has made its connector. Under MultiConnector this
    changes only a copy: the outer policy also governs the siblings, so it is the user's to set.
    """
    kv_transfer_config.kv_load_failure_policy = "recompute"


def explain_failure_policy(outer_config: Any) -> None:
    if getattr(outer_config, "kv_load_failure_policy", None) != "fail":
        return
    if outer_config.kv_connector == "KvdConnector":
        log.info("kvd: failed loads are recomputed, though kv_load_failure_policy is 'fail'")
    else:
        log.warning(
            "kvd: kv_load_failure_policy is 'fail', so a request fails if the daemon stops during "
            'its load. Set "kv_load_failure_policy": "recompute" beside "kv_connector": "%s".',
            outer_config.kv_connector,
        )
