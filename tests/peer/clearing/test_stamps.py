"""What a clear drops, as the log tells it."""

import pytest

from kvd.peer.clearing.stamps import Scope


@pytest.mark.parametrize(
    ("tenant", "model", "words"),
    [
        (None, None, "all models"),
        (None, "a\nb", r"'a\nb'"),
        ("", "m", "'m' of the operator"),
        ("chat", None, "all models of tenant 'chat'"),
    ],
)
def test_a_scope_is_told_in_words(tenant, model, words):
    assert str(Scope(tenant, model)) == words
