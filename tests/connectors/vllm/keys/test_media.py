"""Media in keys and in hand-offs, with a small model that listens."""

import itertools
import shutil
import threading
from contextlib import ExitStack

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf

from kvd.connectors.vllm.keys import media
from tests.connectors.vllm import models
from tests.connectors.vllm.engines import kvd_config
from tests.connectors.vllm.scheduler.test_handoff import PREFILL

MARKS = ["<|audio_bos|>", "<|audio_eos|>", "<|AUDIO|>"]
AUDIO = models.VOCAB - 1
LENGTH = 140 + 200 + 60  # text, eight seconds of sound, and text
_seeds = itertools.count()


@pytest.fixture(scope="module")
def listener(tmp_path_factory):
    folder = tmp_path_factory.mktemp("listener")
    torch.manual_seed(7)
    encoder = {"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 1}
    config = hf.Qwen2AudioConfig(
        text_config=hf.Qwen2Config(**models.COMMON).to_dict(),
        audio_config=encoder | {"encoder_ffn_dim": 64, "num_mel_bins": 80, "init_std": 0.2},
        audio_token_index=AUDIO,
    )
    hf.Qwen2AudioForConditionalGeneration(config).save_pretrained(folder)
    words = [f"t{number}" for number in range(models.VOCAB - len(MARKS))] + MARKS
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "t0"))
    tokenizer.add_special_tokens(MARKS)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def engines(start_engine, daemon, listener, tmp_path_factory):
    """Decode has a copy of the model, so vLLM's hashes differ. No engine caches processed media."""
    copy = shutil.copytree(listener, tmp_path_factory.mktemp("copy") / "listener")
    args = {"skip_tokenizer_init": False, "skip_mm_profiling": True, "mm_processor_cache_gb": 0}
    with ExitStack() as stack:
        yield [
            stack.enter_context(start_engine(connector, model=model, **args))
            for connector, model in [
                (kvd_config(daemon.socket, "kv_producer"), listener),
                (kvd_config(daemon.socket, "kv_consumer"), copy),
                (None, listener),
            ]
        ]


@pytest.fixture
def tokens(prompt):
    text = [token % 700 for token in prompt(200)]
    return [*text[:140], AUDIO, *text[140:]]


@pytest.fixture
def sounds(engines, tokens):
    """Two sounds, each as a request's arguments and the answer without kvd."""
    found = []
    for pitch in 0.05, 1.5:
        noise = np.random.default_rng(next(_seeds)).normal(0, 0.01, 8 * 16000)
        wave = (np.sin(np.arange(len(noise)) * pitch) + noise).astype(np.float32)
        sound = {"multi_modal_data": {"audio": (wave, 16000)}}
        found.append((sound, engines[2].run(tokens, **sound).tokens))
    assert found[0][1] != found[1][1]
    return found


def expanded(tokens):
    return [*tokens[:140], *[AUDIO] * 200, *tokens[141:]]


def forget_media(driver):
    driver.engine.reset_encoder_cache()


def handed(decode, tokens, params, **sound):
    before = decode.metric("kvd_loaded_tokens")
    return decode.run_warm(tokens, params=params, **sound).tokens, (
        decode.metric("kvd_loaded_tokens") - before
    )


def failure(driver, tokens, params):
    driver.forget()
    name = driver.add(tokens, params=params)
    while driver.engine.has_unfinished_requests():
        for output in driver.engine.step():
            if output.request_id == name and output.finished:
                return output.outputs[0].finish_reason, list(output.outputs[0].token_ids)


def test_each_sound_has_its_own_blocks_after_the_text(engines, tokens, sounds):
    (one, first), (two, second) = sounds
    results = [engines[0].run(tokens, **sound)[:2] for sound in (one, two, one, two)]
    assert results == [(first, 0), (second, 128), (first, 384), (second, 384)]


@pytest.mark.parametrize(
    "options", [{}, {"mm_processor_kwargs": {"sampling_rate": 16000}}], ids=str
)
def test_one_uuid_for_two_sounds(engines, tokens, sounds, options):
    """With options, vLLM hashes the uuid, and calls that the content's hash."""
    engine, ((one, first), (two, second)) = engines[0], sounds
    named = options | {"multi_modal_uuids": {"audio": [f"clip {next(_seeds)}"]}}
    assert [engine.run(tokens, **one, **named)[:2] for _ in range(2)] == [(first, 0), (first, 384)]
    with engine.bypassing("stale_media", 2):
        # vLLM itself answers for the first sound, from its encoder cache.
        assert engine.run(tokens, **two, **named)[:2] == (first, 128)
        engine.call(forget_media)
        assert engine.run(tokens, **two, **named)[:2] == (second, 128)


def test_a_uuid_counts_as_used_by_a_request_that_did_not_wait_for_its_hash(engines, tokens, sounds):
    """vLLM schedules a request for its prompt's logprobs whatever the connector says."""

    def run_unhashed(driver, tokens, **sound):
        gate = threading.Event()
        driver.scheduler.connector._scheduler._namer._hasher._background.submit(gate.wait)
        name = driver.add(tokens, **sound)
        (request,) = driver.scheduler.requests.values()
        request.prefix_cache_hit_limit = 0
        driver.results(name)
        gate.set()

    engine, ((one, first), (two, _)) = engines[0], sounds
    named = {"multi_modal_uuids": {"audio": [f"clip {next(_seeds)}"]}}
    engine.call(run_unhashed, tokens, **one, **named)
    # vLLM itself answers for the first sound, and that KV must not be saved as the second's.
    assert engine.run(tokens, **two, **named).tokens == first
    assert engine.run(tokens, **two, **named).loaded <= 128


def test_copies_of_a_model_share_media_under_any_identifier(engines, tokens, sounds):
    (one, other, _), (sound, answer) = engines, sounds[0]
    one.run(tokens, **sound)
    named = {"multi_modal_uuids": {"audio": [f"clip {next(_seeds)}"]}}
    assert [other.run(tokens, **sound, **uuid)[:2] for uuid in ({}, named)] == [(answer, 384)] * 2


def test_an_identifier_is_not_trusted_once_it_may_have_been_forgotten(monkeypatch):
    monkeypatch.setattr(media, "REMEMBERED", 1)
    encodings = media.Encodings(is_cached={"in the encoder cache"}.__contains__)

    def is_sound(identifier, contents, in_pages=False):
        return encodings.use(identifier, media.Encoding((contents, None), 0), in_pages).sound

    for identifier in "only in pages", "in the encoder cache", *"abcd":
        assert is_sound(identifier, "old")
    assert not is_sound("in the encoder cache", "new")
    assert not is_sound("only in pages", "new", in_pages=True)


def test_media_that_are_streamed_in_later(engines, tokens, sounds):
    def stream(driver, tokens, sounds):
        from vllm import SamplingParams

        core, sampling = driver.engine.engine_core.engine_core, SamplingParams(ignore_eos=True)

        def step_until(status):
            while driver.scheduler.requests["s"].status.name != status:
                core.post_step(core.step_fn()[1])

        for sound in sounds:
            inputs = {"prompt_token_ids": tokens, **sound}
            process = driver.engine.input_processor.process_inputs
            chunk = process("s", inputs, sampling, ("generate",), resumable=True)
            core.add_request(*core.preprocess_add_request(chunk))
            step_until("RUNNING")
            assert core.reset_prefix_cache(True)  # preempts it, as a full cache does
            step_until("WAITING_FOR_STREAMING_REQ")
        length = driver.scheduler.requests["s"].num_prompt_tokens
        core.abort_requests(["s"])
        driver.settle()
        return length

    assert engines[1].call(stream, tokens, [sound for sound, _ in sounds]) > 2 * LENGTH


def test_media_that_the_scheduler_cannot_see(engines, tokens, sounds):
    """As with vLLM's cache in shared memory. Only a hand-off can name them."""

    def blind(driver, value):
        driver.scheduler.connector._scheduler._namer._hasher._blind = value

    (prefill, decode, _), (sound, answer) = engines, sounds[0]
    prefill.call(blind, True)
    try:
        with prefill.bypassing("unknown_media", 2):
            assert [prefill.run(tokens, **sound)[:2] for _ in range(2)] == [(answer, 0)] * 2
        params = prefill.run(tokens, **sound, **PREFILL).params
    finally:
        prefill.call(blind, False)
    assert handed(decode, tokens, params, **sound) == (answer, LENGTH - 1)


def test_a_handoff_between_two_spellings_of_the_model(engines, tokens, sounds):
    (prefill, decode, _), ((one, first), (two, second)) = engines, sounds
    params = prefill.run(tokens, **one, **PREFILL).params
    assert handed(decode, tokens, params, **one) == (first, LENGTH - 1)
    decode.forget()
    params = prefill.run(tokens, **one, **PREFILL).params
    answer, loaded = handed(decode, tokens, params, **two)
    assert (answer, loaded <= 128) == (second, True)


def test_decode_without_the_media(engines, tokens, sounds):
    """The second prompt has the tokens of the first, which are in decode's own prefix cache."""
    prefill, decode, _ = engines
    for sound, answer in sounds:
        params = prefill.run(tokens, **sound, **PREFILL).params
        assert handed(decode, expanded(tokens), params) == (answer, LENGTH - 1)


@pytest.mark.parametrize("fault", ["the blocks are gone", "no ticket", "malformed"])
def test_decode_fails_where_it_would_compute_placeholders(engines, daemon, tokens, sounds, fault):
    prefill, decode, _ = engines
    params = prefill.run(tokens, **sounds[0][0], **PREFILL).params
    decode.run(expanded(tokens), params=params)  # spends the ticket
    daemon.clear()
    if fault == "no ticket":
        del params["kvd"]
    elif fault == "malformed":
        params["kvd_media"] = [["image"]]
    assert decode.call(failure, expanded(tokens), params) == ("error", [])
    decode.settle()
    assert decode.used_pages() == 0


def test_encodings_by_earlier_weights(engines, tokens, sounds):
    """It comes last, since the engine's keys are private afterwards."""

    def new_weights(driver):
        assert driver.llm.reset_prefix_cache(reset_connector=True)

    engine, (sound, _) = engines[0], sounds[0]
    engine.run(tokens, **sound)
    engine.call(new_weights)
    with engine.bypassing("stale_media", 2):
        assert [engine.run(tokens, **sound).loaded for _ in range(2)] == [0, 0]
    engine.call(forget_media)
    assert [engine.run(tokens, **sound).loaded for _ in range(2)] == [0, 384]
