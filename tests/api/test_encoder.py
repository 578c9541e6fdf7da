from contextlib import contextmanager
from functools import cache

import pytest
import torch
import transformers

import cachekit
from cachekit import CacheError
from tests import media_zoo, rounding, zoo
from tests.helpers import FIVE, LEFT_TO_STOCK, Counting, close, left_padded, options_for, served, tokens, watching

every_model = pytest.mark.parametrize("name", ["bart", "t5", "whisper"])
special = cache(media_zoo.tiny_model)


def inputs_for(model, seed=0):
    inputs = zoo.sample_inputs(model, 2, 14, seed=seed)
    return {**inputs, "attention_mask": left_padded(14, 0, 4).flip(1)} if "input_ids" in inputs else inputs


def begun(model):
    return torch.cat([torch.full((2, 1), model.generation_config.decoder_start_token_id), tokens(2, 2)], 1)


def assert_right(model, inputs, state):
    for row, (ids, mask) in enumerate(zip(state.tokens, state.attention_mask.bool(), strict=True)):
        own = {name: value[row : row + 1] for name, value in inputs.items()}
        exact = model(**own, decoder_input_ids=ids[mask][None], use_cache=False).logits[0, -1:]
        possible = rounding.possible_logits(model, ids[mask], int(mask.sum()) - 1, encoded=own)
        close(found := state.logits[row, None], rounding.chosen(exact, possible, found))


@contextmanager
def work(model):
    """Counts runs of the encoder, and of the first layer's cross-attention keys."""
    seen = {"encoder": 0, "cross": 0}
    keys = next(m for name, m in model.named_modules() if name.endswith(("encoder_attn.k_proj", "EncDecAttention.k")))
    with (
        watching(model.get_encoder(), lambda *args: seen.update(encoder=seen["encoder"] + 1)),
        watching(keys, lambda *args: seen.update(cross=seen["cross"] + 1)),
    ):
        yield seen


@every_model
@pytest.mark.parametrize("memory", ["growing", "static", "packed"])
def test_a_state_encodes_once_and_does_all_that_others_do(name, memory, tmp_path):
    model = special(name)
    inputs = inputs_for(model)
    with work(model) as seen:
        state = cachekit.prefill(model, **inputs, **options_for(memory))
        list(cachekit.decode(state, max_new_tokens=24))
        state.rewind(20)
        state.save(tmp_path / "state")
        state = cachekit.load(tmp_path / "state", model).fork(2)
        state.select([2, 1])
        state.extend(tokens(2, 3))
    assert seen == {"encoder": 1, "cross": 1} and isinstance(state.cache, transformers.EncoderDecoderCache)
    assert_right(model, {key: value.flip(0) for key, value in inputs.items()}, state)


@every_model
@pytest.mark.parametrize("memory", ["growing", "packed"])
def test_rows_may_finish_apart(name, memory):
    model = special(name)
    state = cachekit.prefill(
        model, **(inputs := inputs_for(model)), decoder_input_ids=begun(model), **options_for(memory)
    )
    stop = next(cachekit.decode(state.fork()))[0]
    list(cachekit.decode(state, max_new_tokens=6, eos_token_id=int(stop)))
    assert state.finished[0] and not state.finished[1]
    assert_right(model, inputs, state.fork())


@pytest.mark.slow
@every_model
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "cache_implementation": "static"}])
def test_generate_gives_stocks_tokens(name, options):
    model, compiler = special(name), Counting()
    arguments = {**inputs_for(model), "max_new_tokens": 10, **options}

    def generate(**more):
        torch.manual_seed(0)
        return model.generate(**{**arguments, **more}).tolist()

    expected = generate()
    assert generate(cache=cachekit.prepare_cache(model), cache_implementation=None) == expected
    with served():
        with work(model) as seen:
            assert generate() == expected
        assert generate(compile_config=compiler.config) == expected
    assert seen == {"encoder": 1, "cross": 1} and (len(compiler.graphs), compiler.runs) == (1, 9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bart", "t5"])
def test_another_input_is_never_answered_from_the_old_one(name):
    model, store, compiler = special(name), cachekit.PrefixCache(10**8), Counting()
    cache = cachekit.prepare_cache(model)
    for inputs in (inputs_for(model), inputs_for(model, 1), {"input_ids": tokens(2, 21)}):
        expected = model.generate(**inputs, max_new_tokens=8)
        with served():
            assert torch.equal(model.generate(**inputs, max_new_tokens=8, cache=cache), expected)
        state = store.prefill(model, **inputs, compile_config=compiler.config)
        assert torch.equal(state.generate(max_new_tokens=8), expected)
    assert store.hits == 0 and len(compiler.graphs) <= 2  # with a mask, and without


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of"),
        ({"input_ids": tokens(2, 0)}, "empty"),
        ({"input_ids": tokens(2, 5), "attention_mask": torch.ones(2, 4)}, "attention_mask is"),
        ({"input_ids": tokens(2, 5), "decoder_input_ids": tokens(3, 2)}, "2 rows"),
        ({"input_features": torch.ones(2, 5)}, "encoder takes input_ids"),
    ],
)
def test_bad_input_is_refused_before_the_encoder_runs(arguments, message):
    with work(special("t5")) as seen, pytest.raises(CacheError, match=message):
        cachekit.prefill(special("t5"), **arguments)
    assert seen["encoder"] == 0


@pytest.mark.parametrize("name", ["bart", "t5"])
@pytest.mark.parametrize("seed", [0, 1])
def test_after_a_call_left_to_stock_a_whole_prompt_starts_anew(name, seed):
    model = special(name)
    cache, inputs = cachekit.prepare_cache(model), inputs_for(model, seed)
    with cachekit.patch() as patch:
        ids = model.generate(**inputs_for(model), cache=cache, max_new_tokens=4, **LEFT_TO_STOCK)
        if seed:
            more = {"decoder_input_ids": ids[:, -1:], "decoder_attention_mask": torch.ones_like(ids)}
            with pytest.raises(CacheError, match="encoder's input has changed"):
                model.generate(**inputs, **more, cache=cache, **FIVE)
        found = model.generate(**inputs, decoder_input_ids=ids, cache=cache, **FIVE)
    close(found.logits[0], model(**inputs, decoder_input_ids=ids, use_cache=False).logits[:, -1])
    assert patch.calls[-1].served


def test_a_missing_start_token_is_never_passed_over():
    model = special("t5")
    with pytest.warns(UserWarning, match="do not begin with the decoder's start token"):
        cachekit.prefill(model, **(inputs := inputs_for(model)), decoder_input_ids=begun(model)[:, 1:])
    state = cachekit.prefill(model, **inputs, decoder_input_ids=begun(model))
    more = {"decoder_input_ids": begun(model)[:, 1:], "decoder_attention_mask": torch.ones(2, 5)}
    with cachekit.patch(), pytest.raises(CacheError, match="start token before the new ids"):
        model.generate(**inputs, **more, cache=state.cache, max_new_tokens=1)
    assert_right(model, inputs, state)
