from collections import deque

from kvd.copy.turns import Turns


def serve(turns, count):
    order = ""
    for _ in range(count):
        tenant, size = turns.next().popleft()
        turns.charge(tenant, size)
        order += tenant
    return order


def test_tenants_get_equal_bytes_and_an_idle_one_saves_up_nothing():
    turns = Turns(deque)
    turns.line_of("r").extend([("r", 4)] * 102)
    assert serve(turns, 100) == "r" * 100
    turns.line_of("b").extend([("b", 1)] * 12)
    assert serve(turns, 14) == "bbbbrbbbbrbbbb"
    assert turns.next() is None
