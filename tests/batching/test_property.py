"""Random adds, steps, cancels and failures in tight memory, on every kind of layer and storage."""

import random

import pytest
import torch

import cachekit
from cachekit.engine import chunks
from tests.batching.helpers import SAMPLED, Meter, assert_as_alone, ids, seeded
from tests.helpers import every_kind, failing, set_up, watching

pytestmark = pytest.mark.slow
POISON = 2  # a token that no other prompt begins with


def poisoned(model):
    """Any forward that has a row which begins with two of it fails."""

    def check(args, kwargs):
        if (kwargs["input_ids"][:, 1:] + kwargs["input_ids"][:, :-1] * 1000 == POISON * 1001).any():
            raise ArithmeticError("poison")

    return watching(model, check)


def draw(rng, stems, drafts):
    prompt = rng.choice(stems)[: rng.choice([0, 12, 30, 70])] + ids(rng.randint(0, 20), rng.randrange(4)) or [7]
    options = {"max_new_tokens": rng.randint(1, 14), "eos_token_id": rng.choice([None, list(range(10, 22))])}
    options |= rng.choice([{}, {}, {"repetition_penalty": 1.4}, {"no_repeat_ngram_size": 2}, {"min_new_tokens": 1}])
    options |= rng.choice([{}, SAMPLED, {"do_sample": True, "top_p": 0.8}])
    return prompt, options, rng.choice([{}, {}, *drafts])


def run_once(kind, seed, monkeypatch):
    (model, memory, tolerance), rng = set_up(kind), random.Random(f"{kind}{seed}")
    monkeypatch.setattr(chunks, "UNPADDED_DEVICES", rng.choice([set(), {"cpu"}]))
    largest = cachekit.plan_cache(model, length=104, **{**memory, "max_cache_len": None}).nbytes
    max_bytes = int(largest * rng.choice([1.1, 2.5, 6]))
    store = cachekit.PrefixCache(4 * largest) if rng.random() < 0.3 else None
    options = {"max_rows": rng.choice([2, 5, None]), "prefill_chunk_size": rng.choice([None, 7, 24]), **memory}
    batcher, meter = cachekit.Batcher(model, max_bytes=max_bytes, prefix_cache=store, **options), Meter(monkeypatch)
    stems, requests, doomed = [ids(70, 10), ids(70, 11)], [], []
    drafts = [] if kind[0] == "stock" else [{"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 1}]
    with poisoned(model):
        for number in range(1, 25):
            action = rng.choice(["add"] * 5 + ["step"] * 4 + ["cancel", "poison", "glitch", "interrupt"])
            if action == "add":
                prompt, own, draft = draw(rng, stems, drafts)
                requests.append(
                    (batcher.add(prompt, generator=seeded(number), logprobs=0, **own, **draft), prompt, own)
                )
                own["seed"] = number
            elif action == "poison":
                doomed.append(batcher.add([POISON] * 3 + ids(5), max_new_tokens=2))
            elif action == "cancel" and requests:
                rng.choice(requests)[0].cancel()
            elif action == "glitch":
                with failing(model, rng.randrange(2), ZeroDivisionError):
                    batcher.step()
            elif action == "interrupt":
                with failing(model, rng.randrange(2)), pytest.raises((KeyboardInterrupt, StopIteration)):
                    batcher.step()
                    raise StopIteration
            else:
                batcher.step()
            assert store or meter.now <= max_bytes
        batcher.run()
    # A request that runs alone may need a second copy for the length of a forward.
    assert store or meter.peak <= max_bytes or max_bytes < 3 * largest
    assert store or meter.now == 0
    assert all(type(request.error) in (ArithmeticError, ZeroDivisionError) for request in doomed)
    for request, prompt, own in requests:
        assert request.finish_reason
        if request.tokens and not isinstance(request.error, ZeroDivisionError):
            assert_as_alone(model, request, prompt, tolerance, **own)
    return sum(request.finish_reason in ("stop", "length") for request, *_ in requests)


@every_kind
def test_each_request_gives_what_it_would_alone(kind, monkeypatch, request):
    finished = 0
    for seed in range(max(request.config.getoption("--examples") // 4, 1)):
        with monkeypatch.context() as patches, torch.random.fork_rng():
            finished += run_once(kind, seed, patches)
    assert finished
