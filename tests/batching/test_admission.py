"""The work of admitting requests, counted in function calls."""

import cProfile
import pstats

import cachekit
from tests.batching.helpers import alone, ids
from tests.helpers import fed, forwards, tiny

SYSTEM = ids(40)


def calls_to_admit(count):
    batcher = cachekit.Batcher(tiny("llama"), max_rows=count, max_new_tokens=2, prefill_chunk_size=4096)
    for number in range(count):
        batcher.add([*SYSTEM, 3 + number // 100, 3 + number % 100])
    with cProfile.Profile() as profile:
        batcher.step()
    assert len(batcher.scheduler.running) == count
    return pstats.Stats(profile).total_calls


def test_admitting_requests_with_a_common_prefix_is_linear():
    _, few, many = map(calls_to_admit, (2, 50, 200))  # the first also builds kernels
    assert many < 4.2 * few


def test_a_late_request_starts_from_the_running_one_that_has_most_of_its_prompt():
    model, options = tiny("llama"), {"max_new_tokens": 9, "eos_token_id": None}
    batcher = cachekit.Batcher(model, **options)
    first, second = [*SYSTEM, *ids(30, 1)], [*SYSTEM, *ids(30, 2)]
    for prompt in (first, second):
        batcher.add(prompt)
    batcher.step()
    with forwards(model) as seen:
        late = batcher.add(prompt := [*first[:60], 121])
        batcher.step()
    assert fed(seen) == 1 + 2
    batcher.scheduler.set_all_aside()
    assert list(late) == alone(model, prompt, **options)
    batcher.run()
    assert not batcher.scheduler.reuse.common._holders.children
