"""Daemons with tenants, and their sockets."""

import copy
import json

from tests.peer.nodes import Node


class Host(Node):
    """A node with the tenants of `shares`. `host["red"]` is the node as seen on that socket."""

    def __init__(self, shares, **flags):
        super().__init__(start=False, **flags)
        self.flags["config"] = self.folder / "kvd.toml"
        self._views = {"": self}
        self.configure(shares)

    def configure(self, shares, top="", groups=None):
        lines = [top]
        for name, share in shares.items():
            lines += [f"[tenants.{name}]", f'socket = "{self[name].socket}"']
            lines += [f"share = {json.dumps(share)}"]
            lines += [f"group = {groups[name]}"] if name in (groups or {}) else []
        self.flags["config"].write_text("\n".join(lines))

    def __getitem__(self, tenant):
        if tenant not in self._views:
            self._views[tenant] = view = copy.copy(self)
            view.socket, view._client = str(self.folder / tenant / "kvd.sock"), None
        return self._views[tenant]

    def disconnect(self):
        for view in self._views.values():
            if view._client:
                view._client.close()
            view._client = None

    def close(self):
        self.disconnect()
        super().close()


def twin(blocks, mark):
    """The same model and keys, with other bytes."""
    other = copy.copy(blocks)
    other.data = blocks.data ^ mark
    return other


def count(view, blocks):
    return view.client.lookup(blocks.model, blocks.keys)


def pulled(view, blocks):
    with view.pull(blocks).result(60) as lease:
        return lease.count
