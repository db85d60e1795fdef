"""What an operator can set about tenants: the file's `[tenants.NAME]` tables."""

import grp
import os
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, PlainValidator

from kvd.errors import InvalidRequest
from kvd.protocol.address import SOCKET_SUFFIXES, checked_socket
from kvd.system.units import format_size, nearest, parse_size

MAX_TENANTS = 64
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_NUMBER = re.compile(r"[0-9]+\.?[0-9]*|\.[0-9]+")
_LEAST_SHARE = 4096  # bytes. A smaller number has lost its unit
_NO_GROUP = (1 << 32) - 1
_EXAMPLE = (
    '[tenants.search] with socket = "/run/kvd-tenants/search/kvd.sock" and share = "25%" below it'
)


class Tenant(NamedTuple):
    socket: str
    share: int | Fraction  # bytes, or a part of the pool
    group: int | None = None  # its number. Without one, the socket has the daemon's

    def share_of(self, pool_size: int) -> int:
        return self.share if isinstance(self.share, int) else int(self.share * pool_size)


def _tenants(tables: Any) -> dict[str, Tenant]:
    if not isinstance(tables, dict):
        raise ValueError(f"write a table for each tenant, such as {_EXAMPLE}")
    if len(tables) > MAX_TENANTS:
        raise ValueError(f"there are {len(tables)}; give at most {MAX_TENANTS}")
    tenants: dict[str, Tenant] = {}
    for name, table in tables.items():
        if not isinstance(table, dict | Tenant):
            raise ValueError(f"{name!r} is no table; write one for each tenant, such as {_EXAMPLE}")
        if not _NAME.fullmatch(name):
            raise ValueError(
                f"{name!r} cannot name a tenant; give up to 63 ASCII letters, digits, - _ and ., "
                "with a letter or a digit first"
            )
        if twin := next((other for other in tenants if other.lower() == name.lower()), None):
            raise ValueError(f"{twin} and {name} differ only in letter case; rename one")
        try:
            tenants[name] = table if isinstance(table, Tenant) else _tenant(table)
        except ValueError as error:
            raise ValueError(f"[tenants.{name}] {error}") from None
    return tenants


def _tenant(table: dict[str, Any]) -> Tenant:
    readers = {"socket": _socket, "share": _share, "group": _group}
    fields: dict[str, Any] = {}
    for key, value in table.items():
        if key not in readers:
            meant = nearest(key.lower(), readers, 0.7)
            cure = f"did you mean {meant}?" if meant else "write other settings above the tables"
            raise ValueError(f"has the key {key!r}, and takes socket, share and group; {cure}")
        try:
            fields[key] = readers[key](value.strip() if isinstance(value, str) else value)
        except (ValueError, InvalidRequest) as error:
            raise ValueError(f"has {key} = {value!r}; {error}") from None
    if missing := [key for key in ("socket", "share") if key not in fields]:
        raise ValueError(f"has no {' and no '.join(missing)}; write it like {_EXAMPLE}")
    return Tenant(**fields)


def _socket(value: Any) -> str:
    if not isinstance(value, str) or not value or value.endswith("/"):
        raise ValueError('give the path of a file, as in "/run/kvd-tenants/search/kvd.sock"')
    if "\ufffd" in value or not value.isprintable():
        raise ValueError("it has bytes that are not text; save the file as UTF-8")
    return checked_socket(os.path.expanduser(value))


def _share(value: Any) -> int | Fraction:
    text = str(value)
    if _NUMBER.fullmatch(number := text.removesuffix("%").strip()):
        part = Fraction(number) / (100 if text.endswith("%") else 1)
        if part <= 1:
            return part
    try:
        size = parse_size(text, 0)
        if size >= _LEAST_SHARE or not (size or text.endswith("%")):
            return size
    except ValueError:
        pass
    raise ValueError('give a size such as "64GiB", or a share of the pool such as "25%" or 0.25')


def _group(value: Any) -> int:
    """A number needs no entry in /etc/group, which a container lacks."""
    if re.fullmatch(r"[0-9]{1,10}", str(value)) and int(value) < _NO_GROUP:
        return int(value)
    try:
        return grp.getgrnam(value).gr_gid
    except (KeyError, TypeError, ValueError):
        raise ValueError("this host has no such group; make it, or give its number") from None


class TenantSettings(BaseModel, frozen=True, extra="forbid", use_attribute_docstrings=True):
    tenants: Annotated[Mapping[str, Tenant], PlainValidator(_tenants)] = {}
    """A table `[tenants.NAME]` for each tenant, with `socket`, `share` and optionally `group`."""


def shares_of(tenants: Mapping[str, Tenant], pool_size: int) -> dict[str, int]:
    """The bytes of the pool that each tenant can always have. The rest is the operator's."""
    return {name: tenant.share_of(pool_size) for name, tenant in tenants.items()}


def check_tenants(tenants: Mapping[str, Tenant], socket: str, pool_size: int) -> None:
    """Raise InvalidRequest unless the tenants fit the pool, and each has a socket of its own."""
    shares = shares_of(tenants, pool_size)
    if (excess := sum(shares.values()) - pool_size) > 0:
        listed = ", ".join(f"{name} {format_size(share)}" for name, share in shares.items())
        raise InvalidRequest(
            f"the tenants' shares ({listed}) add up to {format_size(excess)} more than the pool of "
            f"{format_size(pool_size)}; lower them, or raise pool_size"
        )
    sockets = {f"[tenants.{name}]": tenant.socket for name, tenant in tenants.items()}
    owners: dict[str, str] = {}
    for owner, path in {"the main socket": socket, **sockets}.items():
        for name in (os.path.realpath(path + suffix) for suffix in SOCKET_SUFFIXES):
            if owners.setdefault(name, owner) != owner:
                raise InvalidRequest(
                    f"{owners[name]} and {owner} both need {name}; the socket decides the tenant, "
                    "so give each its own, best in a folder of its own"
                )
