"""Names cache groups by what they hold, so that any engine arrives at the same names."""

import kvd


def group_name(role: str, group: kvd.Group) -> str:
    """`ROLE-HEADSxPLANESxDIM-DTYPE`, then `-wWINDOW` and `-ENCODING` if the group has them.

    The role of K and V is "kv", and that of MLA's latents "latent".
    """
    dtype = str(group.dtype).removeprefix("torch.")
    words = [role, f"{group.kv_heads}x{group.planes}x{group.head_dim}", dtype]
    window = f"w{group.window}" if group.window else ""
    return "-".join(filter(None, [*words, window, group.encoding]))
