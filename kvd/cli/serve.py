"""Run the daemon."""

import argparse
import logging
from dataclasses import fields

from kvd.daemon.settings import Settings, parse_size

_PARSERS = {
    bool: lambda text: text == "true",
    tuple[str, ...]: lambda text: tuple(text.split(",")),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for field in fields(Settings):
        parse = parse_size if field.name == "pool_size" else _PARSERS.get(field.type, field.type)
        parser.add_argument("--" + field.name.replace("_", "-"), type=parse)


def run(arguments: argparse.Namespace) -> int:
    import uvloop

    from kvd.daemon.server import serve

    given = {k: v for k, v in vars(arguments).items() if v is not None and k != "command"}
    logging.basicConfig(level=logging.INFO)
    uvloop.run(serve(Settings(**given)))
    return 0
