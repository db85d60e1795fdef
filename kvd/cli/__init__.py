"""The `kvd` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys

from kvd.cli import serve
from kvd.errors import Error

_COMMANDS = {"serve": serve}


def main() -> None:
    parser = argparse.ArgumentParser(prog="kvd", description="A KV-cache daemon for LLM inference.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        )
    arguments = parser.parse_args()
    try:
        sys.exit(_COMMANDS[arguments.command].run(arguments))
    except Error as error:
        sys.exit(f"kvd {arguments.command}: {error}")
