"""The `kvd` command. Each subcommand is a module with `add_arguments` and `run`.

Each imports what is slow to load inside those two, so that no command waits for another's.
"""

import argparse
import io
import os
import signal
import sys
from importlib.metadata import version

from kvd.cli import bench, clear, demo, doctor, flush, serve, status
from kvd.errors import Error

_COMMANDS = {
    "serve": serve,
    "status": status,
    "clear": clear,
    "flush": flush,
    "doctor": doctor,
    "bench": bench,
    "demo": demo,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="kvd", description="A KV-cache daemon for LLM inference.")
    parser.add_argument("--version", action="version", version=f"kvd {version('kvd')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = module.__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in sys.argv[1:2]:  # the daemon's flags are slow to load
            module.add_arguments(command)
    arguments = parser.parse_args()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's name may have characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = _COMMANDS[arguments.command].run(arguments)
        print(end="", flush=True)
    except Error as error:
        sys.exit(f"kvd {arguments.command}: {error}")
    except KeyboardInterrupt:
        code = 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes once more as it ends, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 128 + signal.SIGPIPE
    sys.exit(code)
