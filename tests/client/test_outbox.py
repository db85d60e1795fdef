import pytest

from kvd.client.outbox import Outbox
from kvd.v1 import kvd_pb2 as pb


def put(number, **change):
    fields = {"op": "PUT", "keys": [b"k"], "pages": [0], "layers": [number]}
    return pb.TransferRequest(id=number, **fields | change)


def test_waiting_layers_travel_together_and_a_sent_request_stays_as_it_is():
    outbox = Outbox()
    assert [outbox.add(put(n)) for n in (1, 2, 2)] == [1, 1, 1]
    sent = next(iter(outbox))
    assert outbox.add(put(3)) == 3
    assert sent.layers == [1, 2]


@pytest.mark.parametrize(
    "change",
    [{"op": "GET"}, {"keys": [b"j"]}, {"pages": [1]}, {"tail": 1}, {"more": True}, {"layers": []}],
    ids=str,
)
def test_any_other_difference_keeps_them_apart(change):
    outbox = Outbox()
    assert [outbox.add(m) for m in (put(1), put(2, **change), put(3))] == [1, 2, 3]
