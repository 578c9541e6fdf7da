"""What the patch tells of its calls, `strict`, and its defaults."""

import logging
import warnings

import pytest
import torch
import transformers

import cachekit
from cachekit import CacheError
from tests import zoo
from tests.helpers import (
    FIVE,
    MEMORY,
    PACKED,
    close,
    fed,
    forwards,
    left_padded,
    options_for,
    oracle,
    served,
    tiny,
    tokens,
)

IDS, MASK = tokens(2, 20), left_padded(20, 0, 6)


def counts(patch):
    return [(call.served, call.prompt_tokens, call.reused, call.computed) for call in patch.calls]


def test_counts_are_of_real_tokens_and_add_up():
    model, store = tiny("llama"), cachekit.PrefixCache(10**8)
    with cachekit.patch(prefix_cache=store) as patch:
        model.generate(IDS.flip(1), attention_mask=MASK, num_beams=2, max_new_tokens=2)
        model.generate(IDS[:1, :15].repeat(3, 1), max_new_tokens=1)
        with forwards(model) as seen:
            model.generate(IDS[:1], max_new_tokens=1)
        cache = cachekit.prefill(model, IDS[:, :12]).cache
        model.generate(IDS[:, 12:], attention_mask=torch.ones_like(IDS), cache=cache, max_new_tokens=1)
        model.generate(IDS, attention_mask=MASK, use_cache=False, max_new_tokens=1)
    assert counts(patch) == [
        (True, 34, 0, 34),
        (True, 45, 30, 15),
        (True, 20, 15, 5),
        (True, 40, 24, 16),
        (False, 34, 0, 34),
    ]
    assert fed(seen) == 5 and [call.reason is None for call in patch.calls] == [True] * 4 + [False]


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("llama", lambda: {"use_cache": False}, "use_cache=False"),
        ("llama", lambda: {"cache": transformers.DynamicCache()}, "DynamicCache"),
        ("llama", lambda: {"output_hidden_states": True, "prefill_chunk_size": 4}, "output_hidden_states"),
        ("llama", lambda: {"position_ids": torch.arange(20).expand(2, -1)}, "position_ids"),
        ("llama", lambda: {"attention_mask": left_padded(20, 0, 20)}, "row of the prompt is empty"),
        ("roberta", dict, "numbers positions"),
        ("rwkv", dict, "cache class of its own"),
    ],
)
def test_a_call_left_to_stock_says_why_and_strict_refuses_it(name, options, reason):
    with cachekit.patch() as patch:
        tiny(name).generate(IDS, max_new_tokens=2, **options())
        with forwards(tiny(name)) as seen, cachekit.patch(strict=True), pytest.raises(CacheError, match=reason):
            tiny(name).generate(IDS, max_new_tokens=2, **options())
    assert not seen and [(call.served, reason in call.reason) for call in patch.calls] == [(False, True)] * 2


def test_a_draft_models_calls_are_part_of_the_call_that_they_serve():
    with served() as patch:
        tiny("llama").generate(IDS[:1], assistant_model=tiny("llama", seed=1), max_new_tokens=6)
    assert counts(patch) == [(True, 20, 0, 20)]


def test_the_latest_calls_are_kept_and_logged(monkeypatch):
    monkeypatch.setattr("cachekit.patching.settings._KEPT_CALLS", 3)
    logger, lines = logging.getLogger("cachekit"), []
    monkeypatch.setattr(logger, "handle", lambda record: lines.append((record.levelname, record.getMessage())))
    logger.setLevel(logging.INFO)
    with cachekit.patch() as patch:
        for length in range(1, 6):
            tiny("llama").generate(IDS[:1, :length], max_new_tokens=1, use_cache=length < 5)
    logger.setLevel(logging.NOTSET)
    assert [call.prompt_tokens for call in patch.calls] == [3, 4, 5] and len(lines) == 5
    assert lines[3] == ("INFO", "served: 4 prompt tokens, 0 reused, 4 computed; 1 new tokens, 0 steps, 0 replayed")
    assert patch.calls[2].reason in lines[4][1]


@pytest.mark.filterwarnings("error:The patch's default")
def test_defaults_serve_calls_that_do_not_set_them():
    model = zoo.tiny_model("llama")
    model.generation_config.cache_implementation = "static"

    def plan(**options):
        with forwards(model) as seen:
            result = model.generate(IDS, **FIVE, **options)
        close(result.logits[0], oracle(model, IDS, near=result.logits[0]))
        return f"{result.cache.plan} in chunks of {seen[0][1]}"

    with served(**options_for("packed"), prefill_chunk_size=8):
        assert "8-bit keys" in plan() and "chunks of 8" in plan(cache_implementation="dynamic")
        assert "8-bit keys" in plan(generation_config=model.generation_config)  # as a pipeline passes it
        assert "8-bit values" in plan(cache_config={**PACKED, "key_bits": 4}, prefill_chunk_size=None)
        assert "dynamic cache" in plan(cache_implementation=None) and "static" in plan(cache_implementation="static")
        assert "dynamic cache" in plan(generation_config=transformers.GenerationConfig(cache_implementation="dynamic"))
        assert "static cache" in plan(cache=cachekit.prepare_cache(model))


def test_a_default_that_cannot_be_honoured_warns_once():
    with cachekit.patch(**MEMORY["packed"]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for options in [{"output_hidden_states": True, "prefill_chunk_size": 99}] * 2 + [{"use_cache": False}]:
            close(tiny("llama").generate(IDS, **FIVE, **options).logits[0], oracle(tiny("llama"), IDS))
    (warning,) = caught
    assert "cache_implementation" in str(warning.message) and "output_hidden_states" in str(warning.message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temperature": 0.5}, "Pass other options to generate"),
        ({"cache_implementaton": "static"}, "Did you mean 'cache_implementation'"),
        ({"cache_implementation": "fast"}, "Unknown cache_implementation"),
        ({"cache_config": {"nbits": 8}}, "Add cache_implementation='quantized'"),
        ({"cache_implementation": "quantized", "cache_config": {"backend": "fp8", "nbits": 2}}, "8"),
        ({"max_cache_len": 0}, "at least 1"),
        ({"strict": "yes"}, "True or False"),
    ],
)
def test_bad_settings_patch_nothing(settings, message):
    before = dict(vars(transformers.GenerationMixin))
    with pytest.raises(CacheError, match=message):
        cachekit.patch(**settings)
    assert dict(vars(transformers.GenerationMixin)) == before
