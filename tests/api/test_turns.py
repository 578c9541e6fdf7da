"""A chat with images through the store. Each turn brings the whole conversation, with all its images."""

import pytest

import cachekit
from tests import media_zoo
from tests.helpers import LOGITS, close, served, watching
from tests.media_zoo import prompt, text

FIRST = [text(3), 0, text(6, 1)]
TURNS = [FIRST, [*FIRST, text(5, 2)], [*FIRST, text(5, 2), 1, text(4, 3)], [*FIRST, text(5, 2), 1, text(7, 3), 2, [9]]]


def oracle(model, inputs):
    return model(**inputs, use_cache=False).logits[:, -1]


@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("name", ["llava", "qwen3_5", "gemma3", "smolvlm"])
def test_each_image_is_read_once(name, on_disk, tmp_path):
    model, store, before = media_zoo.tiny_model(name), cachekit.PrefixCache(1e8), 0
    for parts in TURNS:
        store = cachekit.PrefixCache(0, directory=tmp_path) if on_disk else store
        inputs = prompt(name, model, parts)
        with served(prefix_cache=store) as patch:
            found = model.generate(**inputs, max_new_tokens=2, **LOGITS)
        store.flush()
        close(found.logits[0], oracle(model, inputs))
        close(found.logits[1], oracle(model, prompt(name, model, [*parts, found.sequences[0, -2:-1].tolist()])))
        assert patch.calls[0].reused >= before - 4
        before = inputs["input_ids"].shape[1]


def test_other_pixels_under_the_same_tokens_are_read_anew():
    model, store, images = media_zoo.tiny_model("llava"), cachekit.PrefixCache(1e8), []
    with watching(model.model.vision_tower, lambda args, kwargs: images.append(len([*args, *kwargs.values()][0]))):
        for items in [(0,), (0, 1), (2, 1), (0, 2), (0, 2), (0, 1, 2)]:
            inputs = prompt("llava", model, [part for item in items for part in (text(3), item)] + [text(2)])
            state, count = store.prefill(model, **inputs), len(images)
            close(state.logits, oracle(model, inputs))
            del images[count:]
    assert images == [1, 1, 2, 1, 1]
