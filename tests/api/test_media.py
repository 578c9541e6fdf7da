from contextlib import contextmanager
from functools import cache

import pytest
import torch

import cachekit
from cachekit import CacheError
from tests import zoo
from tests.helpers import close, fed, forwards, served, tokens, watching

every_model = pytest.mark.parametrize("name", ["llava", "llava_next", "qwen2_vl", "gemma3"])
seeing = cache(zoo.tiny_special_model)


def longer(inputs, ids):
    added = {name: ids * 0 for name in inputs if name.endswith("type_ids")}
    added |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return {name: torch.cat([value, added[name]], 1) if name in added else value for name, value in inputs.items()}


def oracle(model, inputs):
    return model(**inputs, use_cache=False).logits[:, -1]


@contextmanager
def images_seen(model):
    seen = []
    tower = getattr(model.model, "vision_tower", None) or model.model.visual
    with watching(tower, lambda *args: seen.append(1)):
        yield seen


@every_model
def test_chunks_rewinds_forks_and_files_keep_the_image(name, tmp_path):
    model = seeing(name)
    inputs, more = zoo.sample_inputs(model, 2, 24), tokens(2, 14)
    with images_seen(model) as seen:
        state = cachekit.prefill(model, **inputs, prefill_chunk_size=3)
        state.extend(more)
    assert len(seen) == 1
    close(state.logits, oracle(model, longer(inputs, more)))
    state.save(tmp_path / "state")
    state = cachekit.load(tmp_path / "state", model).fork(2)
    state.rewind(25)
    state.step(more[:, 1].repeat_interleave(2))
    close(state.logits[::2], oracle(model, longer(inputs, more[:, :2])))
    with pytest.raises(CacheError, match="read as one piece"):
        state.rewind(2)


@every_model
@pytest.mark.parametrize("beams", [1, 3])
def test_patched_generate_runs_the_prompt_and_the_tower_once(name, beams):
    model = seeing(name)
    inputs = {**zoo.sample_inputs(model, 2, 20), "max_new_tokens": 6, "num_beams": beams}
    expected = model.generate(**inputs)
    with served(), images_seen(model) as seen, forwards(model) as steps:
        assert torch.equal(model.generate(**inputs), expected)
    assert len(seen) == 1 and fed(steps) == 2 * 20 + 2 * beams * 5


@every_model
def test_another_image_with_the_same_tokens_reuses_nothing(name):
    model, store = seeing(name), cachekit.PrefixCache(10**8)
    first = zoo.sample_inputs(model, 1, 20)
    for inputs, hits in [
        (first, 0),
        ({**first, "pixel_values": -first["pixel_values"]}, 0),
        (longer(first, tokens(1, 3)), 1),
    ]:
        close(store.prefill(model, **inputs).logits, oracle(model, inputs))
        with served():
            warm = cachekit.prefill(model, **first).cache
            found = model.generate(**inputs, max_new_tokens=4, cache=warm)
        assert store.hits == hits and torch.equal(found, model.generate(**inputs, max_new_tokens=4))


def test_images_are_never_dropped_on_the_way_to_stocks_prefill():
    model = seeing("llava")
    inputs = zoo.sample_inputs(model, 2, 20)
    model(inputs["input_ids"][:, :1], cache=(cache := cachekit.prepare_cache(model)))
    with cachekit.patch() as patch:
        found = model.generate(
            **inputs, max_new_tokens=1, cache=cache, return_dict_in_generate=True, output_logits=True
        )
    close(found.logits[0], oracle(model, inputs))
    assert "tokens that cachekit did not see" in patch.calls[0].reason
    inputs["attention_mask"][0, -3:] = 0
    expected = model.generate(**inputs, max_new_tokens=4)
    with cachekit.patch() as patch:
        assert torch.equal(model.generate(**inputs, max_new_tokens=4), expected)
    assert "padded on the left" in patch.calls[0].reason


def test_a_placeholder_past_the_vocabulary_and_text_without_an_image():
    model = zoo.tiny_special_model("gemma3", image_token_index=200)
    inputs = zoo.sample_inputs(seeing("gemma3"), 1, 20)
    inputs["input_ids"][:, 1:5] = 200
    close(cachekit.prefill(model, **inputs).logits, oracle(model, inputs))
    text = {"input_ids": tokens(1, 9), "token_type_ids": torch.zeros(1, 9).long()}
    close(cachekit.prefill(model, **text).logits, oracle(model, text))
