import gc
import weakref

from kvd.geometry.layout import Tensor, layout_of, slot_layout
from kvd.geometry.model import Model, space_of
from kvd.geometry.piece import frames_of
from kvd.geometry.plan import forget_plans, plan_of, runs_between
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


def test_pulls_of_ever_new_shapes_keep_few_of_their_runs():
    model = Model("runs", block_tokens=1, layers=1, kv_heads=11, head_dim=1, dtype="uint8")
    space = space_of(model, None)
    (whole,) = frames_of(space, space.whole, "HND", None)
    parts = (whole._replace(region=whole.region._replace(heads=heads)) for heads in range(1, 1200))
    runs = [weakref.ref(runs_between(whole, part, 1)) for part in parts]
    assert sum(one() is not None for one in runs) == 1024


def test_the_collector_stops_visiting_the_views_of_a_layout():
    model = Model("deep", block_tokens=1, layers=64, kv_heads=1, head_dim=1, dtype="uint8")
    space, tensors = space_of(model, None), [[Tensor(4096, (64, 1, 2, 1, 1), (2, 2, 1, 1, 1))]]
    (frame,) = frames_of(space, space.whole, "HND", None)
    layouts = layout_of(space, Shard(), "LBKND", tensors), slot_layout(frame)
    for _ in range(2):  # one for each level of tuples
        gc.collect()
    assert not any(gc.is_tracked(views) for layout in layouts for views in layout.views.values())
