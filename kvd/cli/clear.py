"""Drop the blocks of one model, or all blocks."""

import argparse

from kvd.cli.calls import add_socket, call
from kvd.errors import InvalidRequest
from kvd.system.units import nearest, plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="as `kvd status` shows it")
    add_socket(parser)


def run(arguments: argparse.Namespace) -> int:
    status = call(arguments.socket, "Status")
    names = {stored.model for stored in (*status.models, *status.disk_models)}
    # A drive that is loading or failed may have models that it does not show.
    is_complete = not (status.disk_loading or any(drive.problem for drive in status.drives))
    model = arguments.model
    if model is not None and model not in names:
        shown = {plain(name): name for name in names}
        if model not in shown and is_complete:
            meant = nearest(model, shown, 0.5)
            hint = f"did you mean {meant}?" if meant else "`kvd status` lists the models"
            where = "the pool and the disk have" if status.drives else "the pool has"
            raise InvalidRequest(f"{where} no blocks of a model '{plain(model)}'; {hint}")
        model = shown.get(model, model)
    reply = call(arguments.socket, "Clear", patient=True, model=model)
    on_disk = f" from the pool, and {reply.disk_blocks} from the disk" if status.drives else ""
    print(f"dropped {reply.blocks} block{'s' * (reply.blocks != 1)}{on_disk}")
    return 0
