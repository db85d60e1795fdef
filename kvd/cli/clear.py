"""Drop the blocks of one model, or all blocks, on this node or across the cluster."""

import argparse
import sys
from typing import Any

from kvd.cli.calls import add_socket, call
from kvd.errors import InvalidRequest, Unavailable
from kvd.system.units import nearest, parse_seconds, plain

# By the name of a node's state.
_UNREACHED = {
    "PENDING": "has not finished, and goes on; clear again with a longer --timeout to see it end",
    "DOWN": "is down, and will clear when it reaches the directory again",
    "TOO_OLD": "runs an older kvd; run `kvd clear` there, and upgrade it to share the model again",
    "FAILED": "failed, and will try again",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="as in the MODEL column of `kvd status`"
    )
    parser.add_argument(
        "--tenant", metavar="NAME", help="only this tenant's blocks; '' is the operator"
    )
    parser.add_argument(
        "--cluster", action="store_true", help="on every node that shares this one's directory"
    )
    parser.add_argument(
        "--timeout", metavar="TIME", help="how long --cluster waits for the nodes (default: 30s)"
    )
    add_socket(parser)


def run(arguments: argparse.Namespace) -> int:
    timeout = _timeout(arguments)
    status = call(arguments.socket, "Status")
    tenant, known = arguments.tenant, [row.name for row in status.tenants] or [""]
    # A daemon that is too old to know tenants would clear everything.
    if tenant is not None and tenant not in known:
        listed = ", ".join(filter(None, known)) or "none"
        raise InvalidRequest(f"this socket reaches no tenant '{plain(tenant)}'; it has {listed}")
    model, unknown = _model_named(arguments.model, tenant, status)
    fields: dict[str, Any] = {"model": model, "tenant": tenant}
    if arguments.cluster:
        fields |= {"cluster": True, "timeout": timeout}
        _report_cluster(call(arguments.socket, "Clear", patient=True, **fields), unknown)
        return 0
    # A drive that is loading or failed may have models that it does not show.
    if unknown and not (status.disk_loading or any(drive.problem for drive in status.drives)):
        where = "the pool and the disk have" if status.drives else "the pool has"
        raise InvalidRequest(f"{where} no {unknown}")
    print(_dropped(call(arguments.socket, "Clear", patient=True, **fields), bool(status.drives)))
    advice = "; a pull can bring back what others have, unless you add --cluster"
    has_directory = status.peers.directory in ("up", "down")  # which --cluster needs
    print("cleared this node only" + advice * has_directory, file=sys.stderr)
    return 0


def _timeout(arguments: argparse.Namespace) -> float | None:
    if arguments.timeout is None:
        return None
    if not arguments.cluster:
        raise InvalidRequest("--timeout is the wait for other nodes; add --cluster, or drop it")
    try:
        return parse_seconds(arguments.timeout)
    except ValueError as error:
        raise InvalidRequest(f"--timeout is {arguments.timeout!r}: {error}") from None


def _model_named(typed: str | None, tenant: str | None, status: Any) -> tuple[str | None, str]:
    """The model's real name, and the end of a complaint if this node shows no such model."""
    rows = (*status.models, *status.disk_models)
    names = {stored.model for stored in rows if tenant in (None, stored.tenant)}
    if typed is None or typed in names:
        return typed, ""
    shown = {plain(name): name for name in names}
    if typed in shown:
        return shown[typed], ""
    # A user's name can stand for other weights too, and on other nodes for ones unknown here.
    if titled := {plain(s.model) for s in rows if s.title == typed and s.model in names}:
        raise InvalidRequest(
            f"'{plain(typed)}' is only what engines call a model, so nothing was cleared; give "
            f"its full name: {' or '.join(sorted(titled))}"
        )
    meant = nearest(typed, shown, 0.5)
    hint = f"did you mean {meant}?" if meant else "`kvd status` lists the models"
    return typed, f"blocks of a model '{plain(typed)}'; {hint}"


def _report_cluster(reply: Any, unknown: str) -> None:
    """Print what each node did. Raises unless all have cleared."""
    if not reply.nodes:
        print(_dropped(reply, bool(reply.disk_blocks)))
        raise Unavailable(
            "this daemon is too old for --cluster, and cleared this node only; upgrade it"
        )
    for node in reply.nodes:
        if node.state == node.CLEARED:
            text = _dropped(node, bool(node.disk_blocks))
        else:
            states = (
                text for name, text in _UNREACHED.items() if node.state == getattr(node, name)
            )
            text = next(states, "has not cleared") + f": {node.problem}" * bool(node.problem)
        print(plain(f"{node.name}: {text}"))
    reached, count = sum(node.state == node.CLEARED for node in reply.nodes), len(reply.nodes)
    print(
        f"cleared {reached} of the cluster's {count} node{'s' * (count != 1)}: "
        + _dropped(reply, bool(reply.disk_blocks))
    )
    if reached < count:
        raise Unavailable(
            f"{count - reached} of them may still have the blocks; the others take none from "
            "there without a ticket"
        )
    if unknown and not reply.blocks + reply.disk_blocks:
        raise InvalidRequest(f"no node had {unknown}")


def _dropped(counts: Any, has_disk: bool) -> str:
    on_disk = f" from the pool, and {counts.disk_blocks} from the disk" if has_disk else ""
    return f"dropped {counts.blocks} block{'s' * (counts.blocks != 1)}{on_disk}"
