"""When two engines do not share, their logs say why and what to do."""

import re

import vllm

from tests.connectors.vllm.caches.test_families import hand_off
from tests.connectors.vllm.simulator import text


def test_a_hand_off_between_releases(start, logged, monkeypatch):
    with start("DeepSeek-V3.2") as prefill:
        monkeypatch.setattr(vllm, "__version__", "0.35.1")
        with start("DeepSeek-V3.2") as decode:
            assert hand_off(prefill, decode, text(300)) == 0
    assert re.search("goes without its hand-off: .* another release of vLLM", logged.text)
    assert len(set(re.findall(r"kvd: model (\S+),", logged.text))) == 2


def test_a_hand_off_between_other_packed_pages(start, logged):
    with start("DeepSeek-V3.2", tp=2, dcp=2) as prefill, start("DeepSeek-V3.2") as decode:
        assert hand_off(prefill, decode, text(300)) == 0
    assert re.search("goes without its hand-off: .* log the same groups", logged.text)
    assert len(set(re.findall(r"kvd: (indexer-\S+) .* pages move whole", logged.text))) == 2
