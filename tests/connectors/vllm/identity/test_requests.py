"""Each field of a request is neutral, joins its keys, or makes it bypass kvd."""

import dataclasses

import pytest
import torch
from vllm import PoolingParams, SamplingParams
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request

import kvd
from kvd.connectors.vllm.identity.request_fields import FIELDS, Unkeyable, unknown_fields
from tests.connectors.vllm.models import greedy
from tests.specified import described, specified_keys


def request(params=None, **fields):
    is_pooling = isinstance(params, PoolingParams)
    sampling = None if is_pooling else params or SamplingParams()
    return Request("r", [1, 2], sampling, params if is_pooling else None, **fields)


def test_every_field_is_classified():
    names = {"Request": set(vars(request())) | set(vars(request(PoolingParams())))}
    for struct in EngineCoreRequest, SamplingParams, PoolingParams, LoRARequest:
        names[struct.__name__] = set(struct.__struct_fields__)
    for record in MultiModalFeatureSpec, PlaceholderRange:
        names[record.__name__] = {field.name for field in dataclasses.fields(record)}
    for kind, present in names.items():
        shaping, neutral = FIELDS[kind]
        assert not shaping & neutral
        assert present - shaping - neutral == set(), f"classify these fields of {kind}"


class NewSampling(SamplingParams):
    steering: float = 1.0


class NewPooling(PoolingParams):
    steering: float = 1.0


class NewLoRA(LoRARequest):
    steering: float = 1.0


@dataclasses.dataclass
class NewFeature(MultiModalFeatureSpec):
    steering: float = 1.0


@pytest.mark.parametrize(
    "make",
    [
        lambda **new: request(NewSampling(temperature=0.5, **new)),
        lambda **new: request(NewPooling(**new)),
        lambda **new: request(SamplingParams(extra_args=new | {"kv_transfer_params": {}})),
        lambda **new: request(PoolingParams(extra_kwargs=new)),
        lambda **new: request(lora_request=NewLoRA("a", 1, "/a", **new)),
        lambda **new: request(
            mm_features=[NewFeature(None, "image", "x", PlaceholderRange(0, 1), **new)]
        ),
    ],
)
def test_a_field_of_a_later_release(make):
    assert unknown_fields(make()) == {}
    assert list(unknown_fields(make(steering=0.0)).values()) == [0.0]
    with pytest.raises(Unkeyable, match="steering"):
        unknown_fields(make(steering=torch.ones(2)))


@pytest.mark.parametrize("extra", [{}, {"cache_salt": "s"}], ids=str)
def test_a_request_is_stored_under_the_specified_keys(plain, daemon, prompt, extra):
    tokens = prompt(300)
    plain.run(tokens, **extra)
    model = plain.stored_model()
    keys = specified_keys(described(model), tokens, 256, **extra)
    with kvd.connect(daemon.socket) as client:
        assert client.lookup(model, keys) == 2


def run_marked(driver, tokens, **fields):
    """A plug-in sets attributes of its own on the request."""
    add = driver.scheduler.add_request

    def mark(request):
        vars(request).update(fields)
        add(request)

    driver.scheduler.add_request = mark
    try:
        return driver.run(tokens)[:2]
    finally:
        del driver.scheduler.add_request


def test_an_unknown_field_joins_the_key(plain, prompt):
    tokens = prompt(300)
    values = [None, 1, "1", None, 1, "1"]
    loaded = [plain.call(run_marked, tokens, steering=value)[1] for value in values]
    assert loaded == [0] * 3 + [256] * 3
    assert plain.run(tokens).loaded == 256


def test_a_field_that_no_key_can_cover(plain, prompt):
    tokens = prompt(300)
    with plain.bypassing("unknown_field", 2):
        for _ in range(2):
            assert plain.call(run_marked, tokens, steering=torch.ones(2)) == (greedy(tokens), 0)
    assert "request.steering" in plain.log.read_text()
    assert plain.run(tokens).loaded == 0


def test_positions_that_a_client_shifts_are_not_saved(plain, prompt):
    tokens = prompt(300)
    with plain.bypassing("foreign_kv"):
        plain.run(tokens, params={"mrope_position_delta": 40})
    assert plain.run(tokens).loaded == 0
