"""A block's shape as text that needs no catalog, for a tier that outlives the pool."""

import json

from kvd.geometry.piece import Piece, Shape
from kvd.store.index.catalog import _fields, _frame_from, _space_from


def shape_to_text(shape: Shape) -> str:
    """One line of JSON: the space, and each piece's frame, layers and length."""
    pieces = [[_fields(piece.frame), hex(piece.layers), piece.length] for piece in shape]
    return json.dumps([_fields(shape[0].frame.space), pieces], separators=(",", ":"))


def shape_from_text(text: str) -> Shape:
    """Raises ValueError if this release cannot make sense of the text."""
    try:
        fields, pieces = json.loads(text)
        space = _space_from(*fields)
        return tuple(
            Piece(_frame_from(space, *frame), int(layers, 16), length)
            for frame, layers, length in pieces
        )
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(f"a shape is malformed: {error!r}") from None
