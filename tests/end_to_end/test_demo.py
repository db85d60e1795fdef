"""The demo's verdict follows the KV. `make demo` runs it unspoilt, at full length."""

from kvd.bench.demo.story import tell


def swap_two_heads(kv):
    return kv[:, :, [1, 0, 2]]


def test_spoilt_kv_fails_the_comparison(capsys, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # beside other tests, more would only spin
    assert not tell(days=3, spoil=swap_two_heads)
    printed = capsys.readouterr().out
    assert "greedy tokens identical: NO" in printed
    assert "Amber" in printed.partition("without kvd:")[2].splitlines()[0]
