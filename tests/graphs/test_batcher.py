"""A batcher on the stand-in for a GPU."""

from functools import partial
from unittest import mock

import pytest

from cachekit import Batcher, decode, prefill
from cachekit.engine import chunks
from cachekit.graphs import replay
from tests.batching.helpers import SAMPLED, assert_as_alone, ids, seeded
from tests.graphs.stand_in import Traffic
from tests.helpers import Counting, options_for, tiny, tokens

pytestmark = pytest.mark.filterwarnings("error:cachekit")


def churn(model, seed, **options):
    """Up to seven requests run at a time, and one joins or leaves at nearly every step."""
    batcher, cases = Batcher(model, max_rows=7, **options), []
    for number in range(12):
        own = {"eos_token_id": [None, list(range(10, 20))][number % 2], "max_new_tokens": 4 + number, **SAMPLED}
        given = ids(3 + (number * 7 + seed) % 23, number + seed)
        cases.append((batcher.add(given, generator=seeded(number + 1), logprobs=0, **own), given, own))
        if number > 6:
            batcher.step()
    batcher.run()
    return lambda: [
        assert_as_alone(model, request, given, seed=seed, cache={"compile": False}, **own)
        for seed, (request, given, own) in enumerate(cases, 1)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "memory"), [("llama", "growing"), ("gemma2", "packed"), ("falcon_h1", "growing")])
def test_rows_joining_and_leaving_capture_nothing_for_a_batch_size_seen(device, name, memory, monkeypatch):
    monkeypatch.setattr(chunks, "UNPADDED_DEVICES", set())
    options = options_for(memory)
    check = churn(tiny(name), 0, **options)
    assert device.captures == len([1, 2, 3, 4, 6, 8])
    replays, again = device.replays, churn(tiny(name), 5, **options)
    assert device.captures == 6 and device.replays - replays >= 14
    check(), again()


def test_operators_are_compared_for_the_first_batch_size_only(device):
    with mock.patch.object(replay, "_recording", wraps=replay._recording) as recording:
        for rows in (1, 2, 3):
            state = prefill(tiny("llama"), tokens(rows, 9))
            list(decode(state, max_new_tokens=5, eos_token_id=None))
    assert (device.captures, recording.call_count) == (3, 2)


def test_each_round_is_one_launch_and_then_one_wait(device):
    model = tiny("gemma2")
    with Traffic(model) as traffic:
        device.on_replay = partial(traffic.events.append, "launch")
        batcher = Batcher(model, eos_token_id=None, max_new_tokens=20)
        for number in range(4):
            batcher.add(ids(5 + number), logprobs=2, **[{}, SAMPLED][number % 2])
        for _ in range(4):
            batcher.step()
        traffic.events.clear()
        for _ in range(5):
            batcher.step()
    assert traffic.events == ["up", "launch", "sync"] * 5


@pytest.mark.slow
def test_compiled_steps_serve_every_batch_size_with_few_graphs():
    compiler = Counting()
    churn(tiny("llama"), 0, compile_config=compiler.config)()
    assert 0 < len(compiler.graphs) <= 4 and compiler.runs > 14
