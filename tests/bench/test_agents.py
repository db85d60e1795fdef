from scripts.bench_peers.agents import sample


def test_a_sample_has_six_sessions_from_the_middle_and_keeps_their_prefixes():
    trace = [
        [100 * session + block for block in range(turn)]
        for turn in (1, 2, 3, 4)
        for session in range(9)
    ]
    prompts = sample(trace)
    assert list(map(len, prompts)) == [48] * 6 + [64] * 6
    assert [prompt[:48] for prompt in prompts[6:]] == prompts[:6]
    assert len({tuple(prompt[:16]) for prompt in prompts}) == 6
