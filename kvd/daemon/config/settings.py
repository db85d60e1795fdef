"""The schema of the daemon's settings.

A field is a flag, a KVD_ variable, a key of the file and a row in docs/configuration.md. Its
docstring is its help, and ends the error for a bad value.
"""

import mmap
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    field_validator,
)

from kvd.copy.cuda.settings import CudaSettings
from kvd.daemon.config.disk import DiskSettings
from kvd.daemon.config.tenants import TenantSettings
from kvd.peer.directory.settings import DirectorySettings
from kvd.peer.settings import PeerSettings
from kvd.protocol.address import own_socket
from kvd.system import limits
from kvd.system.units import format_size, parse_size

DEFAULT_METRICS_LISTEN = "127.0.0.1:9477"
_MIN_POOL = 64 << 10


def host_and_port(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(.+)\]|([^:/\s]*)):([0-9]{1,5})", text)
    if not match or int(match[3]) > 65535:
        raise ValueError(f"give HOST:PORT, such as {DEFAULT_METRICS_LISTEN} or [::1]:9477, or off")
    return match[1] or match[2], int(match[3])


def _listen_address(value: Any) -> str:
    if (text := str(value)).lower() in ("auto", "off"):
        return text.lower()
    host_and_port(text)
    return text


def _pool_size(value: Any) -> int:
    size = parse_size(str(value), limits.memory().total)
    if size < _MIN_POOL:
        raise ValueError(f"give at least {format_size(_MIN_POOL)}, with its unit, as in 64GiB")
    return size - size % mmap.PAGESIZE


def _default_pool_size() -> int:
    # From the total, not from what is free now: a restart must find its pool the same size.
    return min(4 << 30, limits.memory().total // 4 >> 21 << 21)


def _share(value: Any) -> Any:
    with suppress(ValueError):
        if str(value).endswith("%"):
            return float(value[:-1]) / 100
    return value


def _seconds(value: Any) -> Any:
    with suppress(ValueError):
        return float(str(value).removesuffix("s"))
    return value


_Seconds = Annotated[float, BeforeValidator(_seconds)]
_Numa = Annotated[
    str,
    Field(pattern=r"^(auto|split|interleave|off|\d{1,3}(-\d{1,3})?(,\d{1,3}(-\d{1,3})?)*)$"),
    BeforeValidator(lambda value: re.sub(r"\s*([,-])\s*", r"\1", str(value).lower())),
]


class _DaemonSettings(BaseModel, frozen=True, extra="forbid", use_attribute_docstrings=True):
    socket: str = Field(default_factory=own_socket)
    """The Unix socket for workers, open to the daemon's user and group."""
    pool_size: Annotated[int, BeforeValidator(_pool_size)] = Field(
        default_factory=_default_pool_size
    )
    """The bytes for blocks. By default 4 GiB, or a quarter of memory if less."""
    pool_file: str = ""
    """A file on tmpfs or hugetlbfs, in which the cache outlives the daemon."""
    discard_unfit_pool: bool = False
    """Start empty if the surviving pool has a later format, or is cut short."""
    host_layout: Literal["auto", "HND", "NHD"] = "auto"
    """Blocks' layout: `HND`, `NHD`, or `auto` to keep a writer's pages whole where that pays."""
    copy_threads: int = Field(default_factory=lambda: min(limits.cpus(), 8), ge=1, le=256)
    """Threads that copy, from 1 to 256. By default the CPUs within affinity and quota, up to 8."""
    numa: _Numa = "auto"
    """The pool's place: `auto`, `split`, `interleave`, `off`, or nodes such as `0,2-3`."""
    lease_limit: Annotated[float, BeforeValidator(_share)] = Field(default=0.9, gt=0, le=1)
    """The share of the pool that leases may hold, as in 0.9 or 90%."""
    metrics_listen: Annotated[str, BeforeValidator(_listen_address)] = "auto"
    """`[HOST]:PORT` for `/metrics` and `/healthz`, or `off`. `auto` is `127.0.0.1:9477` if free."""
    stall_timeout: _Seconds = Field(default=10.0, ge=0.1, le=86400)
    """The seconds after which a stuck daemon is unhealthy."""
    log_level: Literal["debug", "info", "warning"] = "info"
    """The least that is logged: `debug`, `info` or `warning`."""


class Settings(
    TenantSettings,
    DirectorySettings,
    PeerSettings,
    DiskSettings,
    CudaSettings,
    _DaemonSettings,
    frozen=True,
    allow_inf_nan=False,
):
    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: Any) -> Any:
        """Read a value as people type it: padded, in any case, and a list with commas."""
        field = cls.model_fields[info.field_name]
        kind = field.annotation
        if info.field_name in TenantSettings.model_fields or value is field.default is None:
            return value
        if kind == tuple[str, ...]:
            if isinstance(value, bool):
                raise ValueError("give some text or a list; in the file, in quotes")
            items = map(_text, value if isinstance(value, list | tuple) else [value])
            return filter(None, map(str.strip, ",".join(items).split(",")))
        text = _text(value)
        if not text and field.default != "":
            raise ValueError("it is empty; give a value")
        if kind is str and not isinstance(value, str):
            return value  # for the field to refuse: `pool_file = false` names no file
        if kind in (int, float):
            with suppress(ValueError):
                return kind(text)  # Python knows the digits of every script, and pydantic does not
        choices = get_args(kind) if get_origin(kind) is Literal else ()
        return {choice.lower(): choice for choice in choices}.get(text.lower(), text)


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError("give one value: text, a number, true or false")
    text = str(value).strip()
    if "\ufffd" in text or "\0" in text:
        raise ValueError("it has bytes that are not text; save the file as UTF-8")
    return text
