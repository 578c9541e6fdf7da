"""Two turns with an image each on the real SmolVLM. It needs pillow and a download, so it runs only when named."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

import cachekit

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = [{"type": "image"}, {"type": "text", "text": "What color is this shape?"}]
GREEDY = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def drawn(shape, color):
    image = Image.new("RGB", (256, 256), "white")
    getattr(ImageDraw.Draw(image), shape)((48, 48, 208, 208), fill=color)
    return image


def check(model, inputs, result):
    """Compare each step of `result` with one forward, without a cache, over `inputs` and the reply."""
    found = torch.stack(result.logits, 1)
    ids = torch.cat([inputs["input_ids"], result.sequences[:, -found.shape[1] : -1]], 1)
    inputs = {**inputs, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
    with torch.no_grad():
        expected = model(**inputs, use_cache=False).logits[:, -found.shape[1] :]
    difference = float((found - expected).abs().max())
    print(f"largest difference in logits: {difference:.1e}")
    assert difference < 1e-3


@pytest.fixture(scope="module")
def chat():
    """The first turn, answered, and the inputs of the second."""
    processor = transformers.AutoProcessor.from_pretrained(NAME, do_image_splitting=False)
    model = transformers.AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
    images = [drawn("ellipse", "red"), drawn("rectangle", "blue")]

    def encoded(messages, images):
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        return dict(processor(text=text, images=[images], return_tensors="pt"))

    question = {"role": "user", "content": QUESTION}
    first, cache = encoded([question], images[:1]), cachekit.prepare_cache(model)
    with cachekit.patch(strict=True) as patch:
        result = model.generate(**first, cache=cache, **GREEDY)
    reply = processor.decode(result.sequences[0, first["input_ids"].shape[1] :], skip_special_tokens=True).strip()
    answer = {"role": "assistant", "content": [{"type": "text", "text": reply}]}
    whole = encoded([question, answer, question], images)
    held = cache.get_seq_length()
    assert torch.equal(whole["input_ids"][:, :held], result.sequences[:, :held])
    return SimpleNamespace(
        processor=processor,
        model=model,
        first=first,
        result=result,
        call=patch.calls[0],
        reply=reply,
        cache=cache,
        held=held,
        whole=whole,
        new_ids=whole["input_ids"][:, held:],
        new_image={name: whole[name][:, 1:] for name in ("pixel_values", "pixel_attention_mask")},
    )


def check_second_turn(chat, result, call, reused):
    check(chat.model, chat.whole, result)
    assert "blue" in chat.processor.decode(result.sequences[0, -len(result.logits) :]).lower()
    assert call.served and (call.reused, call.computed) == (reused, chat.whole["input_ids"].shape[1] - reused)


def test_the_first_turn(chat):
    check(chat.model, chat.first, chat.result)
    assert chat.call.served and not chat.call.reused and "red" in chat.reply.lower()


def test_a_state_is_extended_by_the_new_turn(chat):
    state = cachekit.prefill(chat.model, chat.whole["input_ids"][:, : chat.held], cache=copy.deepcopy(chat.cache))
    state.extend(chat.new_ids, **chat.new_image)
    with cachekit.patch() as patch:
        result = state.generate(**GREEDY)
    check_second_turn(chat, result, patch.calls[0], reused=state.length)


@pytest.mark.parametrize("ids", ["new", "whole"])
def test_generate_is_given_the_new_image_alone(chat, ids):
    inputs = {**chat.whole, **chat.new_image, **({"input_ids": chat.new_ids} if ids == "new" else {})}
    with cachekit.patch() as patch:
        result = chat.model.generate(**inputs, cache=copy.deepcopy(chat.cache), **GREEDY)
    check_second_turn(chat, result, patch.calls[0], reused=chat.held)


def test_generate_is_given_both_images(chat):
    with cachekit.patch() as patch:
        result = chat.model.generate(**chat.whole, cache=copy.deepcopy(chat.cache), **GREEDY)
    call = patch.calls[0]
    check_second_turn(chat, result, call, reused=call.reused)
    assert call.reused < chat.held
