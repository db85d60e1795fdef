"""The part of the daemon's status that a tenant may see."""

from kvd.v1 import kvd_pb2 as pb

_ROWS = ("models", "disk_models", "workers", "leases")  # lists whose rows name their tenant


def tenants_view(whole: pb.StatusReply, tenant: str) -> pb.StatusReply:
    """It is built from nothing, so a new field stays hidden until it is named here."""
    own = next(row for row in whole.tenants if row.name == tenant)
    view = pb.StatusReply(
        version=whole.version,
        uptime_seconds=whole.uptime_seconds,
        disk_loading=whole.disk_loading,
        tenant=tenant,
        tenants=[own],
    )
    for name in _ROWS:
        getattr(view, name).extend(row for row in getattr(whole, name) if row.tenant == tenant)
    # The pool is the tenant's share, with what it has borrowed. Clients divide by its size.
    pool = view.pool
    pool.capacity_bytes = max(own.share_bytes, own.stored_bytes, 1)
    pool.stored_bytes, pool.blocks = own.stored_bytes, own.blocks
    pool.leased_bytes = own.leased_bytes
    pool.free_bytes = pool.capacity_bytes - own.stored_bytes
    if whole.drives:
        capacity = sum(drive.capacity_bytes for drive in whole.drives)
        share = capacity * own.share_bytes // whole.pool.capacity_bytes
        has_problem = any(drive.problem for drive in whole.drives)
        view.drives.add(
            path="(all drives)",
            capacity_bytes=max(share, own.disk_bytes),
            used_bytes=own.disk_bytes,
            problem="a drive is not in use; tell the operator" if has_problem else "",
        )
    return view
