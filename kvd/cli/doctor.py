"""Check that this host suits the daemon, and say how to fix what does not."""

import argparse
import textwrap

from kvd.cli.findings import FAIL
from kvd.system.units import plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    from kvd.daemon.config import loading

    parser.epilog = "It takes the settings as `kvd serve` does, and changes nothing."
    loading.add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    from kvd.cli.host_checks import check_all
    from kvd.daemon.config import loading
    from kvd.daemon.observe import logs

    logs.start()
    failed = False
    for name, (level, found, cure) in check_all(loading.load(arguments)):
        failed |= level == FAIL
        lines = [*map(plain, found.splitlines()), *([f"fix: {plain(cure)}"] if cure else [])]
        text = textwrap.indent("\n".join(lines), " " * 18).lstrip()
        print(f"{level:<6}{name:<12}{text}", flush=True)
    return int(failed)
