"""Drop the blocks of one model, or all blocks."""

import argparse

from kvd.cli.calls import add_socket, call
from kvd.errors import InvalidRequest
from kvd.system.units import nearest, plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="as `kvd status` shows it")
    add_socket(parser)


def run(arguments: argparse.Namespace) -> int:
    names = {stored.model for stored in call(arguments.socket, "Status").models}
    model = arguments.model
    if model is not None and model not in names:
        shown = {plain(name): name for name in names}
        if model not in shown:
            meant = nearest(model, shown, 0.5)
            hint = f"did you mean {meant}?" if meant else "`kvd status` lists the models"
            raise InvalidRequest(f"the pool has no blocks of a model '{plain(model)}'; {hint}")
        model = shown[model]
    blocks = call(arguments.socket, "Clear", patient=True, model=model).blocks
    print(f"dropped {blocks} block{'s' * (blocks != 1)}")
    return 0
