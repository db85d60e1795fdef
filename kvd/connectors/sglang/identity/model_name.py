"""Names a model's weights and all the settings that change its KV, but not its parallel layout."""

import enum
import inspect
import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import msgspec
import sglang
import transformers
from sglang.srt.environ import envs

from kvd.connectors.common import checkpoint
from kvd.connectors.common.checkpoint import UnknownWeights
from kvd.connectors.common.digests import DigestCache
from kvd.connectors.common.families import Untested, plain_config
from kvd.connectors.common.logs import log
from kvd.connectors.common.name_parts import NameParts
from kvd.connectors.sglang.identity import classified
from kvd.connectors.sglang.settings import VARIABLE, Settings
from kvd.geometry.model import dtype_name

# The releases that tests/connectors/sglang/test_across_engines.py runs against vLLM.
TESTED = {"1.0.1"}
# These write K, after RoPE, and V to the pool as they get them.
PLAIN_BACK_ENDS = {"fa3", "flashinfer", "torch_native", "triton"}


def release() -> str:
    return f"SGLang {sglang.__version__}, transformers {transformers.__version__}"


def digest_cache() -> DigestCache:
    return DigestCache(Path(envs.SGLANG_CACHE_DIR.get()).expanduser(), "SGLANG_CACHE_DIR")


def model_name(
    args: Any, runner: Any, settings: Settings, started_ns: int, launch: str
) -> NameParts:
    """The log says whether other engines have this name too."""
    model, config = runner.model_config, runner.model_config.hf_config
    try:
        folder = _folder(runner)
        files = checkpoint.side_file_digests(folder, digest_cache())
        written = json.loads((folder / "config.json").read_bytes())
        weights = settings.revision or _weights(runner, folder, started_ns)
    except (UnknownWeights, OSError) as cause:
        files, written = {}, config.to_dict() | {"_name_or_path": None}
        if not (weights := settings.revision or ""):
            log.warning(
                "kvd: the weights are unknown, since %s. So this engine shares no blocks with "
                'others, nor with its next run. Name them with "revision" in %s.',
                cause,
                VARIABLE,
            )
    own = _given(_engine_settings(args, runner, written, files))
    if own:
        log.info("kvd: the model's name also covers %s", own)
    untested = [*own, *_untested_code(args)]
    architecture, overrides = config.architectures[0], model.model_override_args
    try:
        if "params.json" in files:
            raise Untested("Mistral's own checkpoint format")
        if args.model_impl != "auto":
            raise Untested(f"model_impl={args.model_impl}")
        shape = plain_config(architecture, [*written, *overrides], config.to_dict())
    except Untested as what:
        shape, untested = written, [str(what), *untested]
        rope = str(getattr(model.hf_text_config, "rope_parameters", ""))
        # These kinds of RoPE rotate every key by an amount that depends on the longest context.
        context = model.context_len if "longrope" in rope or "dynamic" in rope else None
        impl = args.model_impl != "auto" and args.model_impl
        own |= _given({"overrides": overrides, "model_impl": impl, "context": context})
    engine = own or None
    if _keeps_engine(settings, untested):
        # Even plain back ends differ in whether they divide by a checkpoint's KV scales.
        alike = set() if own.keys() & {"fp8", "quantization"} else PLAIN_BACK_ENDS
        back_ends = sorted(_back_ends(args) - alike)
        engine = {"name": release(), "back_ends": back_ends, **own}
    dtype = dtype_name(model.dtype)
    return NameParts(architecture, weights or launch, shape, dtype, files, engine)


def plain(value: Any) -> Any:
    """A setting as JSON that is the same in every process, if the setting is."""
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)
    if isinstance(value, enum.Enum):
        return value.name
    return msgspec.to_builtins(value, enc_hook=repr, str_keys=True)


def changed_settings(args: Any, defaults: dict[str, Any]) -> dict[str, Any]:
    """The settings and variables that shape KV, or that kvd does not know, where they are set."""
    changed = {
        name: plain(getattr(args, name))
        for name, default in defaults.items()
        if name not in classified.HARMLESS | classified.READ | classified.ADAPTER
        and getattr(args, name) not in (default, [] if default is None else default)
    }
    if unknown := sorted(changed.keys() - classified.SHAPING):
        log.warning(
            "kvd does not know SGLang's settings %s, so this engine shares blocks only with those "
            "that have the same values. A newer kvd may know them.",
            unknown,
        )
    for name in classified.SHAPING_FILES & changed.keys():
        if Path(changed[name]).is_file():
            changed[name] = digest_cache().digests([Path(changed[name])])
    return changed | {
        name: text
        for name, text in os.environ.items()
        if name.startswith(("SGLANG_", "SGL_")) and not classified.HARMLESS_VARIABLE.search(name)
    }


def _engine_settings(args: Any, runner: Any, written: Any, files: Any) -> dict[str, Any]:
    """Where vLLM has the like of a setting, it has the same key, for `share_across_engines`."""
    from sglang.srt.server_args import ServerArgs

    defaults = {
        field.name: field.default
        if field.default_factory is msgspec.NODEFAULT
        else field.default_factory()
        for field in msgspec.structs.fields(ServerArgs)
    }
    kv_dtype, model = dtype_name(runner.kv_cache_dtype), type(runner.model)
    is_fp8 = kv_dtype.startswith("float8")
    has_code = "auto_map" in written or any(name.endswith(".py") for name in files)
    is_foreign = not model.__module__.startswith("sglang.")
    return {
        "quantization": runner.model_config.quantization,
        "kv_dtype": kv_dtype != dtype_name(runner.model_config.dtype)
        and (args.kv_cache_dtype if args.kv_cache_dtype != "auto" else kv_dtype),
        "fp8": is_fp8 and kv_dtype,
        "dummy": args.load_format == "dummy",  # a `revision` does not name random weights
        "remote_code": has_code and args.trust_remote_code,
        "model_class": is_foreign and digest_cache().digests([Path(inspect.getfile(model))]),
        "settings": changed_settings(args, defaults),
    }


def _back_ends(args: Any) -> set[str]:
    phases = args.prefill_attention_backend, args.decode_attention_backend
    return {str(one or args.attention_backend) for one in phases}


def _untested_code(args: Any) -> list[str]:
    untested = [f"the back end {name}" for name in sorted(_back_ends(args) - PLAIN_BACK_ENDS)]
    return untested + [f"SGLang {sglang.__version__}"] * (sglang.__version__ not in TESTED)


def _keeps_engine(settings: Settings, untested: list[str]) -> bool:
    """Whether the name must have the engine and its release. Logs which it is, and why."""
    wanted, what = settings.share_across_engines, ", ".join(untested)
    doubt = "No test of kvd shows that engines write the same KV with %r"
    if wanted is False:
        log.info("kvd: the model's name has %s, as share_across_engines is false", release())
    elif not untested:
        log.info(
            "kvd: the model has its shared name, so vLLM and SGLang hit on each other's blocks"
        )
    elif wanted:
        log.warning(
            "kvd: the model's name leaves out the engine, as you have asked. " + doubt, what
        )
    else:
        cure = '. If you know that yours do, set "share_across_engines": true'
        log.info("kvd: the model shares blocks only within %s. " + doubt + cure, release(), what)
    return bool(untested) if wanted is None else not wanted


def _folder(runner: Any) -> Path:
    model = runner.model_config
    if Path(model.model_path).is_dir():
        return Path(model.model_path)
    hub = Path(runner.load_config.download_dir or huggingface_hub.constants.HF_HUB_CACHE)
    snapshot = checkpoint.hub_snapshot(hub.expanduser(), model.model_path, model.revision or "main")
    if not snapshot or envs.SGLANG_USE_MODELSCOPE.get():
        raise UnknownWeights(f"this node has no folder for {model.model_path}")
    return snapshot


def _weights(runner: Any, folder: Path, started_ns: int) -> str:
    loader, model = runner.loader, runner.model
    if type(loader).__name__ != "DefaultModelLoader":
        raise UnknownWeights(f"{type(loader).__name__} may not read the model's files")
    if getattr(model, "secondary_weights", None) or getattr(model, "allow_patterns_overrides", 0):
        raise UnknownWeights(f"{type(model).__name__} chooses weight files of its own")
    try:
        files = loader._prepare_weights(str(folder), None, True, verify_checksum=False)[1]
    except RuntimeError as error:  # it found none
        raise UnknownWeights(str(error)) from error
    # The Hub's files arrive during the start, and a commit pins them.
    since_ns = started_ns if Path(runner.model_config.model_path).is_dir() else None
    return checkpoint.weights_digest(folder, list(map(Path, files)), digest_cache(), since_ns)


def _given(facts: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in facts.items() if value}
