"""Images on a cache that already holds tokens. The sweep takes each architecture through the plainest of these."""

from functools import cache, partial

import pytest
import torch

import cachekit
from cachekit import CacheError
from tests import media_zoo
from tests.helpers import FIVE, MEMORY, assert_twins_agree, close, failing, fed, forwards, served
from tests.media_zoo import prompt, text
from tests.sweep.inline import oracle

# Plain positions; positions on three axes with recurrent layers; images that attend both ways within a window.
every_model = pytest.mark.parametrize("name", ["llava", "qwen3_5", "gemma3"])
seeing = cache(media_zoo.tiny_model)
FIRST, SECOND = [text(3), 0, text(9, 1)], [text(2, 2), 1, text(6, 3)]


def conversation(name, *turns, **options):
    state = cachekit.prefill(seeing(name), **prompt(name, seeing(name), turns[0]), **options)
    for turn in turns[1:]:
        state.extend(**prompt(name, seeing(name), turn))
    return state


@every_model
def test_rows_with_their_own_images_survive_select_rewind_and_a_file(name, tmp_path):
    model, turns = seeing(name), [SECOND, [text(1, 4), 2, text(4, 5)], [text(2, 6), 3, text(6, 7)]]
    state = conversation(name, FIRST).fork(3)
    start = state.length
    state.extend(**prompt(name, model, *turns))
    state.extend(**prompt(name, model, *[[4, text(2, 8)]] * 3))
    rows = [[*FIRST, *turn, 4, text(2, 8)] for turn in turns]
    close(state.logits, oracle(name, model, rows))
    state.select([1, 2, 1, 1])
    state.save(tmp_path / "state")
    state = cachekit.load(tmp_path / "state", model)  # without checkpoints, so that a rewind reads all images again
    state.rewind(state.length - 2)
    close(state.logits, oracle(name, model, [rows[row][:-1] for row in (1, 2, 1, 1)]))
    with pytest.raises(CacheError, match="read as one piece"):
        state.rewind(start + 2)
    state.rewind(start)
    close(state.logits, oracle(name, model, [FIRST] * 4))


@every_model
def test_an_image_after_rows_that_ended_apart(name):
    def run(options):
        state = conversation(name, FIRST, **options).fork(2)
        state.extend(torch.tensor([text(3, 9)] * 2), torch.tensor([[1, 1, 1], [1, 0, 0]]))
        state.extend(**prompt(name, seeing(name), SECOND, SECOND))
        return state.logits

    close(run({}), oracle(name, seeing(name), [[*FIRST, *own, *SECOND] for own in ([text(3, 9)], [text(3, 9)[:1]])]))
    assert_twins_agree(run, MEMORY["packed"], {})


@every_model
@pytest.mark.parametrize("first", [FIRST, [text(12)]])
def test_only_the_new_turn_is_fed_however_it_is_passed(name, first):
    model = seeing(name)
    new, whole = prompt(name, model, SECOND), prompt(name, model, [*first, *SECOND])
    per_token, expected = (
        prompt(name, model, [whole["input_ids"][0].tolist()]),
        oracle(name, model, [[*first, *SECOND]]),
    )
    for inputs in ({**new, "attention_mask": whole["attention_mask"]}, {**new, **per_token}):
        for beams in (1, 2):
            with served() as patch:
                found = model.generate(**inputs, cache=conversation(name, first).cache, num_beams=beams, **FIVE)
            close(found.logits[0][:1], expected)
            assert patch.calls[0].computed == new["input_ids"].shape[1]
    close(cachekit.prefill(model, **{**new, **per_token}, cache=conversation(name, first).cache).logits, expected)


@every_model
@pytest.mark.parametrize("options", [{}, {"output_hidden_states": True}])
def test_a_turn_without_pixels_keeps_every_image(name, options):
    model, row = seeing(name), [*FIRST, *SECOND, text(4, 9)]
    inputs = {key: value for key, value in prompt(name, model, row).items() if key != "pixel_values"}
    with cachekit.patch() as patch:
        found = model.generate(**inputs, cache=conversation(name, FIRST, SECOND).cache, **options, **FIVE)
        from_state = conversation(name, FIRST, SECOND, row[-1:]).generate(**options, **FIVE)
    for result in (found, from_state):
        close(result.logits[-1], oracle(name, model, [row], result.sequences[:, -5:-1]))
    assert (patch.calls[0].served, patch.calls[0].computed) == (not options, 4)


@every_model
def test_a_new_image_in_a_call_that_goes_to_stock(name):
    model = seeing(name)
    whole = prompt(name, model, [*FIRST, *SECOND])
    for inputs in (whole, {**prompt(name, model, SECOND), **prompt(name, model, [whole["input_ids"][0].tolist()])}):
        with cachekit.patch():
            found = model.generate(**inputs, cache=conversation(name, FIRST).cache, output_hidden_states=True, **FIVE)
        close(found.logits[-1], oracle(name, model, [[*FIRST, *SECOND]], found.sequences[:, -5:-1]))


@every_model
def test_a_batch_that_is_padded_anew_keeps_its_images(name):
    model, rows = seeing(name), [[*FIRST, text(2, 4)], [text(3), 1, text(9, 1), text(6, 5)]]
    cache = cachekit.prefill(model, **prompt(name, model, *(row[:3] for row in rows))).cache
    inputs = prompt(name, model, *rows)
    with served():
        found = model.generate(inputs["input_ids"], attention_mask=inputs["attention_mask"], cache=cache, **FIVE)
    close(found.logits[0], oracle(name, model, rows))


def test_the_store_never_lends_an_image_to_a_prompt_without_one():
    model, store = seeing("llava"), cachekit.PrefixCache(10**8)
    store.prefill(model, **(inputs := prompt("llava", model, FIRST)))
    close(store.prefill(model, inputs["input_ids"]).logits, model(inputs["input_ids"]).logits[:, -1])
    assert store.hits == 0


@every_model
def test_what_cannot_be_right_is_refused_and_changes_nothing(name):
    model, state = seeing(name), conversation(name, FIRST).fork(2)
    two = prompt(name, model, [1, 2, text(2)], [1, 2, text(2)])
    with pytest.raises(CacheError, match="cannot put these images"):
        state.extend(
            **{
                **prompt(name, model, SECOND, SECOND),
                **prompt(name, model, *[[ids] for ids in two["input_ids"].tolist()]),
            }
        )
    with pytest.raises(CacheError, match="end before another row's images"):
        state.extend(**prompt(name, model, [text(12), 1, text(1)], [1]))
    with failing(model.get_decoder()), pytest.raises(KeyboardInterrupt):
        state.extend(**two)
    edited = prompt(name, model, *[[text(3, 9), 0, text(9, 1)]] * 2)["input_ids"]
    with cachekit.patch(), pytest.raises(CacheError, match="placeholders but no images"):
        model.generate(edited, cache=state.fork().cache, max_new_tokens=1)

    with forwards(model) as seen:
        logits = state.logits
    close(logits, oracle(name, model, [FIRST] * 2))
    assert not fed(seen)


def test_a_new_video_does_not_stand_in_for_an_image():
    name = "llava_onevision1_5"
    model = seeing(name)
    first, second = prompt(name, model, FIRST), prompt(name, model, SECOND)
    video = second["input_ids"].masked_fill(
        second["input_ids"] == model.config.image_token_id, model.config.video_token_id
    )
    ids = torch.cat([first["input_ids"], video], 1)
    new = {key.replace("image", "video").replace("values", "values_videos"): second[key] for key in _media(second)}
    expected = model(ids, **{key: first[key] for key in _media(first)}, **new, use_cache=False).logits[:, -1]
    close(cachekit.prefill(model, ids, **new, cache=conversation(name, FIRST).cache).logits, expected)
    ids[0, 0] += 1
    with pytest.raises(CacheError, match="placeholders for pixel_values"):
        cachekit.prefill(model, ids, **new, cache=conversation(name, FIRST).cache)


def _media(inputs):
    return [key for key in inputs if key.startswith(("pixel", "image"))]


@pytest.mark.parametrize("name", ["llava", "qwen3_vl"])
def test_turns_after_one_that_went_to_stock(name):
    model = seeing(name)

    def first_turn():
        cache = cachekit.prepare_cache(model)
        ids = model.generate(**prompt(name, model, FIRST), cache=cache, max_new_tokens=3, output_hidden_states=True)
        model.generate(**prompt(name, model, [text(20)]), max_new_tokens=1)  # another chat, with other positions
        return cache, ids[0, -3:].tolist()

    def without_pixels(row):
        return prompt(name, model, [prompt(name, model, row)["input_ids"][0].tolist()])

    with cachekit.patch():
        reply = first_turn()[1]
        for row, passed in [
            ([*FIRST, reply, text(4)], without_pixels),
            ([*FIRST, reply, *SECOND], partial(prompt, name, model)),
            ([FIRST[0], 1, FIRST[2], reply, text(2)], partial(prompt, name, model)),
        ]:
            close(model.generate(**passed(row), cache=first_turn()[0], **FIVE).logits[0], oracle(name, model, [row]))
        with pytest.raises(CacheError, match="comes without pixel_values"):
            model.generate(**without_pixels(FIRST), cache=first_turn()[0], **FIVE)


def test_images_that_the_caller_has_encoded_start_anew():
    model = seeing("llava")
    inputs = prompt("llava", model, row := [FIRST[0], 1, FIRST[2], text(2)])
    encoded = {"image": model.model.get_image_features(inputs.pop("pixel_values"), return_dict=True)}
    with cachekit.patch():
        found = model.generate(**inputs, mm_encoder_outputs=encoded, cache=conversation("llava", FIRST).cache, **FIVE)
    close(found.logits[0], oracle("llava", model, [row]))


def test_images_in_the_wrong_place_are_refused():
    model, inputs = seeing("llava"), prompt("llava", seeing("llava"), FIRST)
    with pytest.raises(CacheError, match="cannot take pixel_values"):
        conversation("llava", FIRST).generate(pixel_values=inputs["pixel_values"])
    with pytest.raises(CacheError, match="whole output of its processor"):
        cachekit.prefill(model, **{**inputs, "pixel_values": inputs["pixel_values"].repeat(2, 1, 1, 1)})
    name = "minicpmv4_7"
    turn = prompt(name, seeing(name), [1, text(2)])
    turn = {key: value[:, 1:] if key.endswith(("_ids", "attention_mask")) else value for key, value in turn.items()}
    with pytest.raises(CacheError, match="along with the token before it"):
        conversation(name, FIRST).extend(**turn)
