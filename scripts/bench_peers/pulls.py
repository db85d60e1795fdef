"""Pulls over TCP on loopback, beside Mooncake's transfer engine."""

from collections.abc import Iterator
from functools import partial

from kvd.bench.pull import Timer, piece_pulls
from kvd.bench.report import Result
from scripts.bench_peers.contest import best, require_right_bytes, speeds
from scripts.bench_peers.peer_process import peer_process

_SIZE = 512 << 20
_PIECES = {"32 KiB": 32 << 10, "256 KiB": 256 << 10, "2 MiB": 2 << 20}
_TUNING = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_SLICE_SIZE": str(2 << 20),  # a whole piece in each system call, not 64 KiB
    # So that one batch can hold every piece.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_TCP_ADMISSION_TIMEOUT_MS": "60000",
}


def run() -> list[Result]:
    results = []
    for label, piece in _PIECES.items():
        with piece_pulls(piece, _SIZE) as pull:
            results.append(best(_contests(f"pull over TCP, {label} pieces", pull, piece)))
    return results


def _contests(name: str, pull: Timer, piece: int) -> Iterator[Result]:
    for lanes in (4, 16):
        env = {**_TUNING, "MC_TCP_LANES_PER_PEER": str(lanes)}
        with peer_process("mooncake_engine", env, size=_SIZE, piece=piece) as ask:
            verbs = {verb: partial(ask, verb) for verb in ("read", "write")}
            speed = speeds({"kvd": pull, **verbs}, _SIZE)
            require_right_bytes("Mooncake's transfer engine", ask("check"))
        for verb in verbs:
            peer = f"Mooncake's engine, {verb}, {lanes} lanes"
            yield Result(name, speed["kvd"], peer, speed[verb], "GB/s")
