import weakref

from kvd.geometry.layout import Tensor, layout_of
from kvd.geometry.model import Model, space_of
from kvd.geometry.piece import frames_of
from kvd.geometry.plan import forget_plans, plan_of
from kvd.geometry.shard import Shard


def test_only_a_departed_workers_plans_are_freed():
    """Kept plans made the daemon's heap grow with each worker that came and went."""
    model = Model("plans", block_tokens=1, layers=1, kv_heads=1, head_dim=1, dtype="uint8")
    space, tensors = space_of(model, None), [[Tensor(4096, (1, 2, 1, 1), (2, 1, 1, 1))]]
    (frame,) = frames_of(space, space.whole, "HND", None)
    layouts = [layout_of(space, Shard(), "BKND", tensors) for _ in range(2)]
    plans = [weakref.ref(plan_of(layout, frame, space.whole, True).rows) for layout in layouts]
    forget_plans(layouts[0])
    assert [plan() is None for plan in plans] == [True, False]
