"""Each operation of a state, on each kind of layer."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cachekit
from cachekit import CacheError, prefill
from cachekit.memory.sequence import MAX_CHECKPOINTS
from tests.helpers import assert_right, every_kind, failing, fed, forwards, left_padded, set_up, tiny, tokens


def started(kind, length=70):
    model, options, tolerance = set_up(kind)
    return model, prefill(model, tokens(2, length), left_padded(length, 0, 9), **options), tolerance


@every_kind
def test_questions_of_unequal_length_come_out_as_if_alone(kind):
    model, options, tolerance = set_up(kind)
    state = prefill(model, tokens(1, 60), **options).fork(3)
    for mask in (left_padded(12, 0, 5, 11), left_padded(12, 7, 0, 12).flip(1)):
        state.extend(tokens(3, 12, seed=1), mask)
        assert_right(model, state, tolerance)
        state.step(tokens(3, 1)[:, 0])
        assert_right(model, state, tolerance)


@every_kind
def test_rewind_reaches_any_length(kind):
    model, state, tolerance = started(kind)
    state.extend(tokens(2, 30, seed=1))
    for length in (100, 99, 97, 71, 70, 33, 10):
        state.rewind(length)
        assert state.length == length == state.cache.get_seq_length()
        assert_right(model, state, tolerance)


@every_kind
def test_forks_are_independent_and_rows_can_be_selected(kind):
    model, state, tolerance = started(kind)
    before, twin = state.logits.clone(), state.fork(2)
    assert torch.equal(twin.tokens, state.tokens[[0, 0, 1, 1]])
    state.fork().logits.zero_()
    twin.extend(tokens(4, 20, seed=1))
    twin.select([3, 0, 3])
    twin.step(torch.tensor([4, 5, 6]))
    assert_right(model, twin, tolerance)
    assert torch.equal(state.logits, before)
    state.step(torch.tensor([4, 5]))
    assert_right(model, state, tolerance)


@every_kind
@pytest.mark.parametrize("count", [1, 60])
def test_an_interrupted_call_leaves_the_state_as_it_was(kind, count):
    model, state, _ = started(kind)
    twin = state.fork()
    with failing(model), pytest.raises(KeyboardInterrupt):
        state.extend(tokens(2, count, seed=1))
    assert torch.equal(state.tokens, twin.tokens) and torch.equal(state.logits, twin.logits)
    for each in (state, twin):
        each.step(torch.tensor([4, 5]))
    assert torch.equal(state.logits, twin.logits)


@pytest.mark.parametrize(("name", "back", "work"), [("llama", 150, 1), ("mistral", 5, 1), ("mamba2", 30, 10)])
def test_rewind_recomputes_only_what_it_must(name, back, work):
    model = tiny(name)
    state = prefill(model, tokens(1, 200))
    state.extend(tokens(1, 40))
    with forwards(model) as seen:
        state.rewind(240 - back)
        _ = state.logits
    assert fed(seen) == work


def test_checkpoints_are_bounded():
    state = prefill(tiny("mistral"), tokens(1, 20))
    for _ in range(15):
        state.extend(tokens(1, 20))
    assert len(state.inner.last.sequences[0].checkpoints) == MAX_CHECKPOINTS


def test_bad_calls_change_nothing():
    model, state, _ = started(("sliding", "growing"), 20)
    for call, message in [
        (lambda: state.step(tokens(2, 1)), "one token a row"),
        (lambda: state.step(torch.tensor([1])), "has 2 rows"),
        (lambda: state.step(torch.tensor([1, 999])), "999 is outside"),
        (lambda: state.extend(tokens(2, 3), torch.ones(2, 23)), "the state keeps the earlier ones"),
        (lambda: state.rewind(21), "has 20"),
        (lambda: state.rewind(-1), "at least 1"),
        (lambda: state.select([]), "at least one"),
        (lambda: state.fork(0), "at least 1"),
        (lambda: state.generate(input_ids=tokens(2, 3)), "cannot take input_ids"),
    ]:
        with pytest.raises(CacheError, match=message):
            call()
    assert state.length == 20
    assert_right(model, state)


@pytest.mark.parametrize(
    "change", [lambda m, c: m(tokens(2, 1), cache=c), lambda m, c: c.reset(), lambda m, c: c.reorder_cache([1, 0])]
)
def test_a_cache_changed_from_outside_is_noticed(change):
    state = prefill(model := tiny("llama"), tokens(2, 20))
    change(model, state.cache)
    with pytest.raises(CacheError, match="changed from outside"):
        state.step(torch.tensor([4, 5]))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "quantized"}])
@pytest.mark.parametrize("name", ["gemma2", "falcon_h1"])
def test_eight_threads_on_one_model_give_the_tokens_that_they_give_alone(name, options):
    def run(seed):
        state = prefill(tiny(name), tokens(1, 90 + seed, seed), **options)
        generator = torch.Generator().manual_seed(seed)
        return torch.cat(list(cachekit.decode(state, max_new_tokens=20, do_sample=True, generator=generator))).tolist()

    alone = [run(seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(run, range(8))) == alone
