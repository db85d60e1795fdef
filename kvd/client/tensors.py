"""A worker's tensors, checked against its model and described for the daemon."""

from collections.abc import Callable
from typing import Any

import torch

from kvd.errors import InvalidRequest
from kvd.geometry import limits
from kvd.geometry.layout import Tensor, layout_of
from kvd.geometry.model import Model, dtype_name, space_of
from kvd.geometry.shard import Shard
from kvd.protocol import wire
from kvd.v1 import kvd_pb2 as pb


class Pages:
    """A worker's tensors of one cache group, with their layout.

    `entries` has a list for each layer, or one in all: a tensor, or a K and a V.
    """

    def __init__(
        self, model: Model, group: str | None, shard: Shard, letters: str, tensors: Any
    ) -> None:
        self.model, self.group, self.shard, self.letters = model, group, shard, letters
        self.space = space_of(model, group)
        self.entries = _entries(tensors, isinstance(letters, str) and "L" in letters)
        limits.at_most(len(self.tensors), limits.MAX_TENSORS, "tensors")
        for tensor in self.tensors:
            if dtype_name(tensor.dtype) != dtype_name(self.space.group.dtype):
                raise InvalidRequest(
                    f"a tensor has dtype {tensor.dtype} and the model {self.space.group.dtype}; "
                    "make them agree"
                )
            if tensor.device != self.tensors[0].device or tensor.is_meta:
                raise InvalidRequest(
                    f"tensors are on {self.tensors[0].device} and {tensor.device}; "
                    "attach the tensors of one real device at a time"
                )
        described = [[_described(tensor) for tensor in entry] for entry in self.entries]
        self.layout = layout_of(self.space, shard, letters, described)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [tensor for entry in self.entries for tensor in entry]

    @property
    def layers(self) -> list[int]:
        """The layers' global numbers, in the order of the tensors."""
        return list(self.layout.views)

    def attach_request(self, locate: Callable[[torch.Tensor], tuple[int, int]]) -> pb.AttachRequest:
        """The request that attaches these tensors, but for its list of memories.

        `locate` gives a tensor's memory and its offset there.
        """
        shard = wire.shard_message(self.shard)
        shard.layers[:] = self.layers
        request = pb.AttachRequest(
            model=wire.model_message(self.model),
            group=self.space.group_name,
            shard=shard,
            layout=self.letters,
        )
        for entry in self.entries:
            for tensor, listed in zip(entry, (request.tensors, request.values), strict=False):
                memory, offset = locate(tensor)
                _, shape, strides = _described(tensor)
                dtype = dtype_name(tensor.dtype)
                listed.add(memory=memory, offset=offset, shape=shape, strides=strides, dtype=dtype)
        return request


def _described(tensor: torch.Tensor) -> Tensor:
    strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
    return Tensor(tensor.data_ptr(), tuple(tensor.shape), strides)


def _entries(tensors: Any, cross_layer: bool) -> list[list[torch.Tensor]]:
    try:
        listed = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    except TypeError:
        listed = [None]
    if cross_layer and len(listed) == 2 and isinstance(listed[0], torch.Tensor):
        listed = [listed]
    entries = [list(entry) if isinstance(entry, tuple | list) else [entry] for entry in listed]
    for entry in entries:
        dense = all(isinstance(t, torch.Tensor) and t.layout == torch.strided for t in entry)
        if not dense or len(entry) not in (1, 2):
            raise InvalidRequest(
                "tensors must be a list with a torch tensor or a (K, V) pair for each layer, "
                "or a single one if the layout has L"
            )
    return [[tensor.detach() for tensor in entry] for entry in entries]
