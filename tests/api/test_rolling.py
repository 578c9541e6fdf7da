"""A rolling context is the model, with no cache, on the tokens that a list would keep."""

import pytest
import torch
import transformers

import cachekit
from cachekit import Batcher, CacheError
from tests import zoo
from tests.batching.helpers import SAMPLED, ids, near_twin, seeded
from tests.helpers import (
    LOGITS,
    assert_right,
    close,
    every_kind,
    failing,
    fed,
    forwards,
    left_padded,
    longrope,
    main_kinds,
    oracle,
    served,
    set_up,
    steer,
    tiny,
    tokens,
)

ROLLING = {"cache_config": {"rolling_length": 24}}
ENDLESS = {"eos_token_id": None}


def rolling(options, length=24, **more):
    return {**options, "cache_config": {**options.get("cache_config", {}), "rolling_length": length, **more}}


def kept(text, length=24, first=4):
    row = []
    for token in text:
        if len(row) == length:
            row = row[:first] + row[length - (length - first) // 2 :]
        row.append(token)
    return row


def predicted(model, prompt, new, **settings):
    """The logits before each of the `new` tokens."""
    return torch.cat([oracle(model, torch.tensor([kept(prompt + new[:at], **settings)])) for at in range(len(new))])


def real(state):
    return [row[mask.bool()].tolist() for row, mask in zip(state.tokens, state.attention_mask, strict=True)]


@pytest.mark.slow
@every_kind
def test_each_row_rolls_by_itself_and_is_the_model_on_what_it_keeps(kind, tmp_path):
    model, options, tolerance = set_up(kind)
    state = cachekit.prefill(model, tokens(2, 47), left_padded(47, 0, 20), **rolling(options, 40))
    texts = [tokens(2, 47)[0].tolist(), tokens(2, 47)[1, 20:].tolist()]
    for seed, count in enumerate([1, 10, 1, 1, 1, 1, 45, 1]):
        new = tokens(2, count, seed)
        state.step(new[:, 0]) if count == 1 else state.extend(new)
        texts = [text + row for text, row in zip(texts, new.tolist(), strict=True)]
        assert real(state) == [kept(text, 40) for text in texts] and state.length <= 40
        assert_right(model, state, tolerance)
        if seed == 2:
            state.save(tmp_path / "state")
            state = cachekit.load(tmp_path / "state", model)
    state.rewind(state.length - 9)
    assert_right(model, state, tolerance)


@pytest.mark.parametrize(("length", "first"), [(2, 0), (7, 0), (9, 4), (10, 8), (31, 13)])
def test_what_is_kept_does_not_depend_on_how_it_was_fed(length, first):
    for count in range(1, 4 * length, 3):
        state = cachekit.prefill(tiny("llama"), [ids(count)], **rolling({}, length, keep_first=first))
        assert real(state) == [kept(ids(count), length, first)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "qwen3_5_text"])
def test_twenty_times_the_trained_length_takes_flat_memory_and_flat_work(name):
    model, sizes, work = zoo.tiny_model(name, max_position_embeddings=32), [], []
    state = cachekit.prefill(model, tokens(1, 32), **rolling({}, 32))
    for _ in range(5):
        with forwards(model) as seen:
            sizes.append(max(state.inner.cache.nbytes for _ in cachekit.decode(state, max_new_tokens=140, **ENDLESS)))
        work.append(fed(seen))
    assert len(set(sizes)) == 1 and len(set(work[1:])) == 1 and 1.9 * 140 < work[-1] <= 2.3 * 140
    assert_right(model, state)


def test_processors_and_stopping_rules_see_every_token():
    model, lengths, options = tiny("llama"), [], {"max_new_tokens": 60, "no_repeat_ngram_size": 1, **ENDLESS}
    options["stopping_criteria"] = [lambda ids, scores: lengths.append(ids.shape[1]) or torch.tensor([False])]
    state = cachekit.prefill(model, [ids(10)], **ROLLING)
    decoded = [int(token) for token in cachekit.decode(state, **options)]
    with served():
        generated = model.generate(torch.tensor([ids(10)]), **ROLLING, **options)[0].tolist()
    assert ids(10) + decoded == generated and decoded == list(Batcher(model, **ROLLING).add(ids(10), **options))
    assert len(set(decoded)) == 60 and lengths == list(range(11, 71)) * 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "mistral", "falcon_h1", "bloom"])
@pytest.mark.parametrize("way", ["plain", "static", "default", "cache", "lookup", "draft", "store"])
def test_patched_generate_rolls(name, way):
    model, prompts = tiny(name), [ids(30), ids(30, 1)[19:]]
    options = {
        "static": {**ROLLING, "cache_implementation": "static"},
        "default": {},
        "cache": {"cache": cachekit.prepare_cache(model, **ROLLING)},
        "lookup": {**ROLLING, "prompt_lookup_num_tokens": 3},
        "draft": {**ROLLING, "assistant_model": near_twin(model)},
    }.get(way, ROLLING)
    settings = {"default": ROLLING, "store": {"prefix_cache": cachekit.PrefixCache(1e8)}}.get(way, {})
    given = torch.tensor([ids(30), ids(30, 1)])
    with served(**settings) as patch:
        result = model.generate(
            given, attention_mask=left_padded(30, 0, 19), max_new_tokens=27, **options, **ENDLESS, **LOGITS
        )
    assert patch.calls[-1].prompt_tokens == 20 + 11 and result.sequences[:, :30].equal(given)
    for row, prompt in enumerate(prompts):
        close(torch.stack(result.logits)[:, row], predicted(model, prompt, result.sequences[row, 30:].tolist()))
    mask = torch.cat([left_padded(30, 0, 19), torch.ones(2, 27)], 1)
    assert_right(model, cachekit.prefill(model, result.sequences, mask, cache=result.cache))


def test_beams_and_one_row_of_drafts_roll():
    model, options = tiny("gpt2"), {"max_new_tokens": 25, **ROLLING, **ENDLESS, **LOGITS}
    with served():
        beams = model.generate(torch.tensor([ids(20)]), num_beams=3, output_scores=True, length_penalty=0.0, **options)
        drafted = model.generate(torch.tensor([ids(5) * 4]), prompt_lookup_num_tokens=4, **options)
    new = beams.sequences[0, 20:].tolist()
    close(beams.sequences_scores[0], predicted(model, ids(20), new).log_softmax(1)[range(25), new].sum())
    close(torch.cat(drafted.logits), predicted(model, ids(5) * 4, drafted.sequences[0, 20:].tolist()))


def test_a_later_turn_reuses_what_the_last_one_kept():
    model, cache = tiny("llama"), cachekit.prepare_cache(tiny("llama"), **ROLLING)
    with served() as patch:
        text = model.generate(torch.tensor([ids(50)]), cache=cache, max_new_tokens=6, **ENDLESS)
        model.generate(torch.cat([text, tokens(1, 2)], 1), cache=cache, max_new_tokens=1)
    assert patch.calls[-1].computed == 3


@pytest.mark.slow
@main_kinds
def test_requests_roll_in_the_memory_of_their_rolling_length(kind):
    model, options, tolerance = set_up(kind)
    one = cachekit.plan_cache(model, length=10_000, **rolling(options)).nbytes
    batcher, prompts = Batcher(model, max_bytes=4 * one, **rolling(options), **ENDLESS), [ids(20), ids(20), ids(41, 1)]
    requests = [batcher.add(own, max_new_tokens=17, logprobs=0, generator=seeded(1), **SAMPLED) for own in prompts]
    endless = batcher.add(ids(3), max_new_tokens=10**6)
    for request, prompt in zip(requests, prompts, strict=True):
        expected = predicted(model, prompt, new := list(request)).log_softmax(1)[range(17), new]
        close(torch.tensor(request.logprobs), expected, tolerance)
    assert endless.finish_reason is None


@pytest.mark.parametrize("name", ["gpt2", "falcon_h1"])
def test_scores_are_those_that_decoding_would_find(name):
    model, new = tiny(name), ids(35, 1)
    for context in (ids(9), ids(24), ids(60)):
        expected = predicted(model, context, new).log_softmax(1)[range(35), new]
        close(cachekit.score(model, [(context, new)], **ROLLING)[0].logprobs, expected)
        close(cachekit.prefill(model, [context], **ROLLING).score([new])[0], expected)


def test_rotary_regimes_hooks_embeddings_and_an_encoder():
    (hooked := zoo.tiny_model("llama")).model.layers[0].register_forward_hook(steer)
    for model in (longrope(16), hooked):
        state = cachekit.prefill(model, tokens(1, 20), **ROLLING)
        for token in tokens(12, 1):
            state.step(token)
            assert_right(model, state)
    model = tiny("llama")
    state = cachekit.prefill(model, inputs_embeds=model.get_input_embeddings()(torch.tensor([ids(22)])), **ROLLING)
    state.extend([ids(5, 1)])
    close(state.logits, oracle(model, torch.tensor([kept(ids(22) + ids(5, 1))])))
    state = cachekit.prefill(model := zoo.tiny_special_model("t5"), tokens(1, 40), **ROLLING)
    state.extend([ids(30)])
    expected = model(tokens(1, 40), decoder_input_ids=torch.tensor([kept([0, *ids(30)])])).logits[:, -1]
    close(state.logits, expected)


def test_images_stay_among_the_first_tokens_or_it_is_refused():
    inputs = zoo.sample_inputs(model := zoo.tiny_special_model("llava"), 1, 12)
    state = cachekit.prefill(model, **inputs, **ROLLING)
    with pytest.raises(CacheError, match=r"hold images.*keep_first to \d+"):
        cachekit.decode(state, max_new_tokens=30)
    state = cachekit.prefill(model, **inputs, **rolling({}, 24, keep_first=12))
    state.extend([ids(30)])
    assert real(state) == [kept(inputs["input_ids"][0].tolist() + ids(30), first=12)]
    close(state.logits, model(state.tokens, pixel_values=inputs["pixel_values"]).logits[:, -1])


def test_a_roll_that_fails_loses_nothing():
    state = cachekit.prefill(model := tiny("falcon_h1"), [ids(24)], **ROLLING)
    with failing(model), pytest.raises(KeyboardInterrupt):
        state.step([5])
    assert real(state) == [ids(24)]
    assert_right(model, state)


def test_a_call_that_hides_its_tokens_is_refused_at_the_limit():
    cache = cachekit.prepare_cache(model := tiny("llama"), **ROLLING)
    model(tokens(1, 24), cache=cache)
    with pytest.raises(CacheError, match="rolls at 24 tokens"):
        model(tokens(1, 1), cache=cache)
    assert cache.get_seq_length() == 24
    with cachekit.patch():
        for options in ({"output_hidden_states": True}, {"cache": transformers.DynamicCache()}):
            with pytest.raises(CacheError, match="cannot honour rolling_length"):
                model.generate(tokens(1, 5), max_new_tokens=2, **ROLLING, **options)


def test_it_is_never_asked_for_in_vain():
    model, config = zoo.tiny_model("llama"), transformers.GenerationConfig(max_new_tokens=2, **ROLLING)
    plain, same = cachekit.prefill(model, tokens(1, 5)), cachekit.prefill(model, tokens(1, 5), **ROLLING)
    for call in (
        lambda state: list(cachekit.decode(state.fork(), config)),
        lambda state: state.generate(generation_config=config),
        lambda state: cachekit.prefill(model, tokens(1, 9), cache=state.fork().cache, generation_config=config),
        lambda state: model.generate(tokens(1, 9), config, cache=state.fork().cache),
    ):
        with cachekit.patch():
            call(same)
            with pytest.raises(CacheError, match="cannot honour rolling_length"):
                call(plain)
    model.generation_config.update(**ROLLING, max_new_tokens=30)
    for options, message in [
        ({"output_hidden_states": True}, "cannot honour rolling_length"),
        ({"cache_config": {"roling_length": 24}}, "Did you mean"),
        ({"cache_config": {"rolling_length": 24, "nbits": 4}}, "Add cache_implementation"),
        ({"guidance_scale": 1.5}, "second context"),
    ]:
        with cachekit.patch(), pytest.raises(CacheError, match=message):
            model.generate(tokens(1, 5), **options)


def test_a_roll_after_the_hooks_have_changed_warns():
    with (model := zoo.tiny_model("llama")).model.layers[0].register_forward_hook(steer):
        state = cachekit.prefill(model, tokens(1, 24), **ROLLING)
    with pytest.warns(UserWarning, match="hooks have changed"):
        state.step([5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_config": {"keep_first": 2}}, "Add rolling_length"),
        ({"cache_config": {"rolling_length": 5}}, "Use 6 or more"),
        ({"cache_config": {"rolling_length": 9.5}}, "rolling_length"),
        ({"cache_config": {"rolling_length": 9, "keep_first": -1}}, "keep_first"),
        ({"cache_config": {"rolling_length": 9, "keep_frist": 1}}, "Unknown cache_config key"),
        ({"cache_config": {"rolling_length": 9, "nbits": 4}}, "quantized"),
        ({"cache_config": {"rolling_length": 10**6}}, "has positions for"),
        ({**ROLLING, "max_cache_len": 20}, "more than max_cache_len"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(CacheError, match=message):
        cachekit.prefill(tiny("gpt2"), tokens(1, 5), **options)
