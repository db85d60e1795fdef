"""Reads the settings again on SIGHUP, and applies those that can change under a running daemon."""

import asyncio
import logging
from collections.abc import Callable

from kvd.daemon import startup
from kvd.daemon.config.settings import Settings
from kvd.daemon.disk import check_disk
from kvd.daemon.observe import logs
from kvd.errors import Error
from kvd.peer.access import RELOADABLE, Access
from kvd.peer.cluster import Cluster
from kvd.system import systemd
from kvd.system.units import plain

log = logging.getLogger(__name__)


async def reload_on(
    asked: asyncio.Event, load: Callable[[], Settings], running: Settings, cluster: Cluster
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
        cluster.change_access(access)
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
    fitted = running.model_copy(update={name: getattr(wanted, name) for name in names})
    return wanted, fitted, Access(fitted)


def _differences(one: Settings, other: Settings) -> str:
    """Names alone, since a value may be a secret."""
    return ", ".join(n for n in Settings.model_fields if getattr(one, n) != getattr(other, n))


def _report(level: int, text: str) -> None:
    log.log(level, "%s", text)
    systemd.send(f"STATUS=serving; {plain(text, 1000)}", timeout=0)
