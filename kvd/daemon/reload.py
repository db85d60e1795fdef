"""Reads the settings again on SIGHUP, and applies those that can change under a running daemon."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping

from kvd.daemon import startup
from kvd.daemon.config.settings import Settings
from kvd.daemon.config.tenants import Tenant, shares_of
from kvd.daemon.disk import check_disk
from kvd.daemon.node import Node
from kvd.daemon.observe import logs
from kvd.errors import Error
from kvd.peer.access import RELOADABLE, Access
from kvd.system import systemd
from kvd.system.units import plain

log = logging.getLogger(__name__)


async def reload_on(
    asked: asyncio.Event, load: Callable[[], Settings], running: Settings, node: Node
) -> None:
    """Reload whenever `asked` is set, until cancelled. `load` reads the settings anew."""
    while True:
        await asked.wait()
        asked.clear()
        try:
            # Files and names may be slow to read.
            wanted, fitted, access = await asyncio.to_thread(_read, load, running)
        except Exception as error:
            cause = error if isinstance(error, Error) else repr(error)
            _report(logging.ERROR, f"the reload failed, and nothing has changed: {cause}")
            continue
        logs.set_level(fitted.log_level)
        node.cluster.change_access(access)
        node.change_tenants(fitted.tenants)
        changed = _differences(running, fitted) or "no setting"
        text = f"reloaded {changed}" + (", and read the certificates" if access.tls else "")
        if waiting := _differences(fitted, wanted):
            _report(logging.WARNING, f"{text}; a restart is needed for {waiting}")
        else:
            _report(logging.INFO, text)
        running = fitted


def _read(load: Callable[[], Settings], running: Settings) -> tuple[Settings, Settings, Access]:
    """The settings as they are written, as far as they can apply now, and the access by those."""
    wanted = load()
    startup.check_peers(wanted)
    check_disk(wanted)
    names = ["log_level"]
    # A port cannot gain or lose TLS, and an allow-list that was meant for TLS is unsafe without.
    if bool(wanted.peer_tls_cert) == bool(running.peer_tls_cert):
        names += RELOADABLE
    changes = {name: getattr(wanted, name) for name in names}
    fitted = running.model_copy(update=changes | {"tenants": _reshared(running, wanted)})
    return wanted, fitted, Access(fitted)


def _reshared(running: Settings, wanted: Settings) -> Mapping[str, Tenant]:
    """The running tenants with their new shares, unless those need a restart to fit the pool."""
    tenants = {
        name: tenant._replace(share=wanted.tenants.get(name, tenant).share)
        for name, tenant in running.tenants.items()
    }
    fits = sum(shares_of(tenants, running.pool_size).values()) <= running.pool_size
    return tenants if fits else running.tenants


def _differences(one: Settings, other: Settings) -> str:
    """Names alone, since a value may be a secret."""
    names = [n for n in Settings.model_fields if getattr(one, n) != getattr(other, n)]
    names = [name for name in names if name != "tenants"]
    return ", ".join([*names, *_tenant_differences(one.tenants, other.tenants)])


def _tenant_differences(one: Mapping[str, Tenant], other: Mapping[str, Tenant]) -> Iterator[str]:
    for name in {**one, **other}:
        if name in one and name in other:
            fields = zip(Tenant._fields, one[name], other[name], strict=True)
            yield from (f"tenants.{name}.{field}" for field, old, new in fields if old != new)
        else:
            yield f"{'removing' if name in one else 'adding'} tenants.{name}"


def _report(level: int, text: str) -> None:
    log.log(level, "%s", text)
    systemd.send(f"STATUS=serving; {plain(text, 1000)}", timeout=0)
