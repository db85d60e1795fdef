"""Drop the blocks of one model, or all blocks."""

import argparse

from kvd.cli.calls import add_socket, call
from kvd.errors import InvalidRequest
from kvd.system.units import nearest, plain


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="as `kvd status` shows it")
    parser.add_argument(
        "--tenant", metavar="NAME", help="only this tenant's blocks; '' is the operator"
    )
    add_socket(parser)


def run(arguments: argparse.Namespace) -> int:
    status = call(arguments.socket, "Status")
    tenant, known = arguments.tenant, [row.name for row in status.tenants] or [""]
    # A daemon that is too old to know tenants would clear everything.
    if tenant is not None and tenant not in known:
        listed = ", ".join(filter(None, known)) or "none"
        raise InvalidRequest(f"this socket reaches no tenant '{plain(tenant)}'; it has {listed}")
    rows = (*status.models, *status.disk_models)
    names = {stored.model for stored in rows if tenant in (None, stored.tenant)}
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
    reply = call(arguments.socket, "Clear", patient=True, model=model, tenant=tenant)
    on_disk = f" from the pool, and {reply.disk_blocks} from the disk" if status.drives else ""
    print(f"dropped {reply.blocks} block{'s' * (reply.blocks != 1)}{on_disk}")
    return 0
