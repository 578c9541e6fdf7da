import pytest
import torch
from transformers import MaxTimeCriteria, SuppressTokensLogitsProcessor

from cachekit import CacheError, decode, prefill
from tests.helpers import assert_right, forwards, left_padded, tiny, tokens

IDS, MASK = tokens(3, 14), left_padded(14, 0, 4, 9)


def decoded(state, **options):
    return torch.stack(list(decode(state, **options)), 1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.7, "no_repeat_ngram_size": 2},
        {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9},
        {"eos_token_id": list(range(3, 20)), "min_new_tokens": 3},
        {"max_new_tokens": None, "max_length": 19, "forced_eos_token_id": 7},
        {"logits_processor": [SuppressTokensLogitsProcessor(range(60))]},
    ],
)
def test_decode_gives_generates_tokens(options):
    model, options = tiny("mistral"), {"max_new_tokens": 12, **options}
    torch.manual_seed(1)
    expected = model.generate(IDS, attention_mask=MASK, **options)
    torch.manual_seed(1)
    state = prefill(model, IDS, MASK)
    assert torch.equal(decoded(state, **options), expected[:, 14:]) and torch.equal(state.tokens, expected)


def test_a_generator_seeds_one_call_alone():
    state, before = prefill(tiny("llama"), IDS), torch.get_rng_state()
    first, second, other = (
        decoded(state.fork(), max_new_tokens=8, do_sample=True, generator=torch.Generator().manual_seed(seed))
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, second) and not torch.equal(first, other) and torch.equal(before, torch.get_rng_state())


def test_the_last_token_is_in_the_state_and_is_fed_only_when_needed():
    model = tiny("bamba")
    state = prefill(model, IDS, MASK)
    with forwards(model) as seen:
        for count, token in enumerate(decode(state, max_new_tokens=9)):
            assert torch.equal(state.tokens[:, -1], token)
            if count == 3:
                break
    assert len(seen) == 3 and state.length == 18
    assert_right(model, state)


@pytest.mark.parametrize("name", ["mistral", "mamba2", "falcon_h1"])
def test_a_finished_row_is_padded_and_later_goes_on_from_its_real_end(name):
    model = tiny(name)
    state = prefill(model, IDS, MASK)
    stop = int(decoded(state.fork(), max_new_tokens=2)[1, 1])
    found = decoded(state, max_new_tokens=15, eos_token_id=stop)
    assert state.finished[1] and not found[1, 2:].any() and not state.attention_mask[1, 16:].any()
    state.extend(tokens(3, 2, seed=1))
    assert not state.finished.any()
    assert_right(model, state)


def test_a_calls_max_length_outranks_the_states_max_new_tokens():
    state = prefill(tiny("llama"), IDS, max_new_tokens=3)
    assert state.generate(max_length=20).shape[1] == 20 and decoded(state, max_length=20).shape[1] == 6


def test_running_out_of_time_finishes_no_row():
    state = prefill(tiny("llama"), IDS)
    assert decoded(state, max_new_tokens=9, stopping_criteria=[MaxTimeCriteria(0)]).shape == (3, 1)
    assert not state.finished.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "state.generate"),
        ({"max_new_token": 2}, "Did you mean"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"max_length": 5}, "max_length is 5"),
        ({"cache_implementation": "static"}, "Pass it to prefill"),
        ({"do_sample": True, "temperature": -1.0}, "temperature"),
        ({"stop_strings": ["a"]}, "tokenizer"),
        ({"compile": True}, "Pass it to prefill"),
        ({"logits_processor": SuppressTokensLogitsProcessor([4])}, "take lists"),
        ({"generator": 3}, "torch.Generator"),
    ],
)
def test_arguments_are_checked_at_once(options, message):
    with pytest.raises(CacheError, match=message):
        decode(prefill(tiny("llama"), IDS), **options)


def test_a_state_changed_under_a_running_loop_is_noticed():
    state = prefill(tiny("llama"), IDS)
    next(loop := decode(state, max_new_tokens=5))
    state.rewind(3)
    with pytest.raises(CacheError, match="changed while decode"):
        next(loop)
