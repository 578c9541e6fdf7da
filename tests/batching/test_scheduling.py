"""Who runs when, what is computed, and how much memory that takes."""

import gc
import random
import sys
import tracemalloc

import pytest
import torch

import cachekit
from cachekit import Batcher
from tests.batching.helpers import Meter, assert_as_alone, ids
from tests.helpers import MEMORY, fed, forwards, set_up, tiny, watching
from tests.interrupts import at_line
from tests.shallow import shallow

NO_END = {"eos_token_id": None, "max_new_tokens": 6}
every_layer = pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text", "falcon_h1", "deepseek_v32"])


@every_layer
@pytest.mark.parametrize("max_rows", [2, None])
def test_a_common_prefix_is_computed_once(name, max_rows):
    model, prompts = tiny(name), [[*ids(50), first, *ids(9)] for first in (4, 5, 6, 7, 4)]
    batcher = Batcher(model, max_rows=max_rows, **NO_END)
    requests = [batcher.add(given, logprobs=0) for given in prompts]
    with forwards(model) as seen:
        batcher.run()
    assert fed(seen) == 50 + 4 * 10 + 5 * 5
    for request, given in zip(requests, prompts, strict=True):
        assert_as_alone(model, request, given, **NO_END)


@every_layer
def test_a_long_prompt_goes_in_chunks_while_others_keep_flowing(name):
    model = tiny(name)
    batcher = Batcher(model, prefill_chunk_size=20, **NO_END)
    short = batcher.add(ids(4, 1))
    batcher.step()
    long, counts = batcher.add(ids(90), logprobs=0), []
    with forwards(model) as seen:
        while batcher.step():
            counts.append((len(short.tokens), len(long.tokens)))
    assert counts[:5] == [(2, 0), (3, 0), (4, 0), (5, 0), (6, 1)] and max(count for _, count in seen) == 20
    assert_as_alone(model, long, ids(90), **NO_END)


def test_a_store_serves_later_requests_but_only_within_their_scope():
    model, store, counts = tiny("falcon_h1"), cachekit.PrefixCache(1e8), []
    batcher = Batcher(model, prefix_cache=store, **NO_END)
    for scopes in ("ab", "a", "c"):
        for scope in scopes:
            with store.scope(scope):
                request = batcher.add(ids(40), logprobs=0)
        with forwards(model) as seen, store.scope("b"):
            batcher.run()
        counts.append(fed(seen))
        assert_as_alone(model, request, ids(40), **NO_END)
    assert counts == [2 * 45, 5, 45]


@pytest.mark.slow
@pytest.mark.parametrize("memory", ["growing", "static"])
def test_in_tight_memory_requests_wait_or_are_set_aside_and_none_starves(memory, monkeypatch):
    model, options = tiny("llama"), {"eos_token_id": None, "max_new_tokens": 70}
    max_bytes = 7 * cachekit.plan_cache(model, length=64).nbytes
    batcher, meter = Batcher(model, max_bytes=max_bytes, **MEMORY[memory]), Meter(monkeypatch)
    old = [batcher.add(ids(60, seed), logprobs=0, **options) for seed in range(3)]
    with forwards(model) as seen:
        for _ in range(3 * 70):
            batcher.add([4], max_new_tokens=1)  # a stream of requests that would always fit
            batcher.step()
    assert max_bytes // 2 < meter.peak <= max_bytes
    again = [count for _, count in seen if count > 60]
    assert len(again) == (memory == "growing") and fed(seen) <= 3 * 130 + sum(again) + 3 * 70
    for seed, request in enumerate(old):
        assert_as_alone(model, request, ids(60, seed), **options)


@pytest.mark.slow
@every_layer
@pytest.mark.parametrize("share", [2.2, 3.1, 4.5])
def test_tight_memory_has_no_request_computed_over_and_over(name, share):
    model = shallow(name)
    max_bytes = share * cachekit.plan_cache(model, length=80).nbytes
    batcher = Batcher(model, max_bytes=max_bytes, eos_token_id=None, max_new_tokens=12)
    for seed in range(5):
        batcher.add(ids(52 + 3 * seed, seed))
    with forwards(model) as seen:
        batcher.run()
    assert sum(rows for rows, count in seen if count > 1) <= 5 + 4  # one may be set aside for each that ends


@pytest.mark.parametrize(
    ("kind", "length", "drafts"),
    [("mamba", 12, True), ("recurrent", 12, True), ("full", 400, False), ("wide-sliding", 400, False)],
)
def test_a_request_that_barely_fits_gets_shorter_drafts_and_chunks(kind, length, drafts, monkeypatch):
    model, memory, tolerance = set_up((kind, "packed" if kind == "full" else "growing"))
    size = cachekit.plan_cache(model, length=length + 12, **memory).nbytes
    options = {"assistant_model": model, "assistant_confidence_threshold": 0} if drafts else {}
    if drafts:  # a replay's first check holds one more copy, and whether it is due depends on the tests before
        earlier = Batcher(model, max_bytes=2 * size, **memory, **options)
        earlier.add(ids(length), eos_token_id=None, max_new_tokens=12)
        earlier.run()
    batcher = Batcher(model, max_bytes=size * (1 + drafts), **memory, **options)
    meter, request = Meter(monkeypatch), batcher.add(ids(length), logprobs=0, eos_token_id=None, max_new_tokens=12)
    batcher.run()
    assert meter.peak <= (2 if drafts else 1.3) * size + 1  # with drafts: a copy of its state, and none made
    assert_as_alone(model, request, ids(length), tolerance, eos_token_id=None, max_new_tokens=12)


def test_drafts_keep_no_request_from_running():
    model = tiny("llama")
    max_bytes = 8 * 5 * cachekit.plan_cache(model, length=64).nbytes
    batcher = Batcher(model, max_bytes=max_bytes, assistant_model=model, eos_token_id=None, max_new_tokens=24)
    requests = [batcher.add(ids(12, seed)) for seed in range(8)]
    batcher.step()
    assert all(own.tokens for own in requests)


def test_by_default_it_follows_the_free_memory_and_reserves_nothing(monkeypatch):
    model, free = tiny("llama"), [cachekit.plan_cache(tiny("llama"), length=64).nbytes]
    monkeypatch.setattr("cachekit.batching.memory.free_memory", lambda device: free[0])
    monkeypatch.setattr("cachekit.batching.memory._FRESH", 0)
    meter = Meter(monkeypatch)
    batcher = Batcher(model, **NO_END)
    requests = [batcher.add(ids(9, seed)) for seed in range(4)]
    assert meter.now == 0
    batcher.step()
    assert [len(own.tokens) for own in requests] == [1, 0, 0, 0]
    free[0] *= 100
    batcher.step()
    assert [len(own.tokens) for own in requests] == [2, 1, 1, 1]


def test_when_the_device_runs_out_of_memory_fewer_requests_run():
    model = tiny("llama")
    batcher = Batcher(model, **NO_END)

    def check(args, kwargs):
        if len(batcher.scheduler.running) > 2 or kwargs["input_ids"].shape[1] > 20:
            raise torch.OutOfMemoryError

    *requests, huge = (batcher.add(ids(length, length), logprobs=0) for length in (5, 6, 7, 8, 30))
    with watching(model, check):
        batcher.run()
    assert isinstance(huge.error, torch.OutOfMemoryError)
    for length, request in enumerate(requests, 5):
        assert_as_alone(model, request, ids(length, length), **NO_END)


def test_a_steps_work_does_not_grow_with_the_queue():
    def lines(waiting):
        batcher = Batcher(shallow("llama"), max_rows=4, max_bytes=1e9, eos_token_id=None, max_new_tokens=3)
        for seed in range(waiting):
            batcher.add([*ids(12), *ids(4, seed)])
        batcher.step()
        return at_line(10**9, lambda: [batcher.step() for _ in range(6)])  # some end, and others are admitted

    lines(20)
    assert lines(500) < 1.05 * lines(20)


@pytest.mark.slow
def test_many_requests_leave_memory_flat(pytestconfig):
    batcher, rng = Batcher(shallow("llama"), eos_token_id=None, max_new_tokens=2, compile=False), random.Random(0)
    stems = [ids(12, seed) for seed in range(5)]

    def serve(requests):
        for _ in range(requests // 50):
            added = [batcher.add(rng.choice(stems) + rng.choices(range(3, 99), k=2)) for _ in range(50)]
            added[7].cancel()
            batcher.step()
            batcher.step()
        batcher.run()
        gc.collect()
        sys._clear_type_cache()  # it keeps the last few thousand attribute names
        return tracemalloc.is_tracing() and tracemalloc.take_snapshot()

    serve(200)
    tracemalloc.start()
    try:
        before, after = serve(200), serve(150 * pytestconfig.getoption("--examples"))
    finally:
        tracemalloc.stop()
    # Now and then Python moves its table of names, which is one large block. A request that stayed would take 2,000.
    grown = [own for own in after.compare_to(before, "lineno") if own.count > 1 or "cachekit" in str(own.traceback)]
    assert sum(own.size_diff for own in grown if "tracemalloc" not in str(own.traceback)) < 30_000, grown[:3]
