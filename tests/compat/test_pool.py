"""An upgrade keeps the cache."""

from tests import released
from tests.compat.programs import read_samples, write_samples
from tests.daemon.helpers import memory_folder
from tests.daemons import Daemon


def contents(daemon):
    status = daemon.status()
    models = {(m.model, m.group, m.blocks, m.bytes) for m in status.models}
    return status.pool.stored_bytes, status.pool.free_bytes, models


def test_the_new_daemon_opens_the_released_one_s_pool_whole(in_release, name):
    with memory_folder() as folder:
        with Daemon(prefix=released.prefix(), pool_file=folder / "pool") as old:
            in_release(write_samples, old.socket, name)
            written = contents(old)
        with Daemon(pool_file=folder / "pool") as new:
            assert contents(new) == written
            write_samples(new.socket, f"{name}-later")
            read_samples(new.socket, name)
