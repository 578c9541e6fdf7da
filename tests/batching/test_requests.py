"""What one request may ask for, and what it gets."""

import copy
import threading
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch

import cachekit
from cachekit import Batcher, CacheError
from cachekit.engine.shortcuts import processed
from tests import media_zoo, zoo
from tests.batching.helpers import SAMPLED, Meter, alone, assert_as_alone, ids, predictions, seeded, words
from tests.helpers import MEMORY, close, fed, forwards, longrope, lora, steer, tiny, watching
from tests.interrupts import at_line
from tests.media_zoo import prompt, text
from tests.shallow import shallow

NO_END = {"eos_token_id": None, "max_new_tokens": 8}


def test_each_request_has_its_own_options_and_seed():
    model, cases = tiny("falcon_h1"), []
    batcher = Batcher(model, **NO_END)
    for number, own in enumerate([{}, SAMPLED, SAMPLED, {"repetition_penalty": 2.0}, {"bad_words_ids": [[5], [6, 7]]}]):
        request = batcher.add(ids(5 + number), generator=seeded(number + 1), logprobs=0, **own)
        cases.append((request, ids(5 + number), {**NO_END, **own, "seed": number + 1}))
    batcher.run()
    for request, given, options in cases:
        assert_as_alone(model, request, given, **options)
        assert request.finish_reason == "length"


def test_like_settings_are_sampled_together():
    batcher, rows = Batcher(tiny("llama"), **NO_END, **SAMPLED), []
    for number in range(6):
        batcher.add(ids(6, number), generator=seeded(number), temperature=[0.5, 2.0][number % 3 == 0])

    def noting(rules, history, scores):
        rows.append(len(scores))
        return processed(rules, history, scores)

    with mock.patch("cachekit.engine.sampler.processed", noting):
        batcher.run()
    assert Counter(rows) == {2: 8, 4: 8}


def test_logprobs_are_from_before_any_processor():
    model = tiny("gemma2")
    batcher = Batcher(model, **NO_END)
    requests = [batcher.add(ids(9), logprobs=count, **SAMPLED, suppress_tokens=[4]) for count in (3, 1, None)]
    batcher.run()
    for request, count in zip(requests[:2], (3, 1), strict=True):
        values, likeliest = predictions(model, ids(9), request.tokens).topk(count)
        close(torch.tensor(request.top_logprobs), torch.stack([likeliest.float(), values], 2))
    assert requests[2].logprobs is requests[2].top_logprobs is None


def test_a_request_stops_at_its_own_token_string_or_criterion():
    model = tiny("llama")
    batcher, reply = Batcher(model, tokenizer=words(), **NO_END), alone(model, ids(9), **NO_END)
    requests = [
        batcher.add(ids(9), eos_token_id=reply[1]),
        batcher.add(ids(9), stop_strings=words().decode(reply[2:4])),
        batcher.add(ids(9), stopping_criteria=[lambda history, scores: torch.tensor([history.shape[1] == 14])]),
        batcher.add(ids(9), max_length=15),
    ]
    batcher.run()
    assert [own.tokens for own in requests] == [reply[:count] for count in (2, 4, 5, 6)]
    assert [own.finish_reason for own in requests] == ["stop", "stop", "stop", "length"]


def test_a_processor_sees_only_its_own_request_and_its_failure_harms_no_other():
    model, seen = tiny("llama"), []

    def third_fails(history, scores):
        seen.append(history.tolist())
        return scores if len(seen) < 3 else 1 / 0

    batcher = Batcher(model, **NO_END)
    other, failed = batcher.add(ids(12), logprobs=0), batcher.add(ids(5), logits_processor=[third_fails])
    banned = batcher.add(ids(5), do_sample=True, suppress_tokens=list(range(zoo.VOCAB)))
    got = []
    with pytest.raises(ZeroDivisionError):
        got.extend(failed)
    batcher.run()
    assert seen == [[ids(5) + got[:count]] for count in range(3)] and failed.finish_reason == "error"
    assert "Ban fewer tokens" in str(banned.error)
    assert_as_alone(model, other, ids(12), **NO_END)


def test_iterating_steps_no_further_than_needed_and_a_cancel_frees_memory_at_once(monkeypatch):
    batcher, meter = Batcher(tiny("falcon_h1"), **NO_END), Meter(monkeypatch)
    request = batcher.add(ids(9))
    stream = iter(request)
    first = [next(stream), next(stream)]
    assert request.tokens == first and request.finish_reason is None and meter.now
    request.cancel()
    assert (meter.now, list(stream), request.finish_reason, batcher.step()) == (0, [], "cancelled", False)


def test_threads_add_and_read_their_own_requests():
    model, found = tiny("gemma2"), {}
    batcher = Batcher(model, max_rows=3, **NO_END, **SAMPLED)

    def ask(number):
        found[number] = [list(batcher.add(ids(4 + number), generator=seeded(number))) for _ in range(2)]

    threads = [threading.Thread(target=ask, args=[number], daemon=True) for number in range(1, 7)]
    for action in (threading.Thread.start, lambda thread: thread.join(60)):
        list(map(action, threads))
    assert found == {n: [alone(model, ids(4 + n), n, **NO_END, **SAMPLED)] * 2 for n in range(1, 7)}


@pytest.mark.parametrize("memory", ["growing", "static", "packed"])
def test_a_state_is_continued_with_nothing_computed_again_and_stays_as_it_is(memory):
    model = tiny("falcon_h1")
    state, batcher = (
        cachekit.prefill(model, torch.tensor([ids(30)]), **MEMORY[memory]),
        Batcher(model, **MEMORY[memory]),
    )
    requests = [batcher.add(state, **NO_END) for _ in range(2)]
    with forwards(model) as seen:
        batcher.run()
    assert seen == [(2, 1)] * 7 and state.length == 30
    assert requests[0].tokens == requests[1].tokens == [int(token) for token in cachekit.decode(state, **NO_END)]


def test_requests_with_one_image_read_it_once():
    model, images = media_zoo.tiny_model("llava"), []
    given = [prompt("llava", model, [text(3), item, text(6, seed)]) for item, seed in [(0, 1), (0, 1), (1, 1)]]
    batcher = Batcher(model, **NO_END)
    requests = [batcher.add(inputs) for inputs in given]
    with watching(model.model.vision_tower, lambda *args: images.append(1)):
        batcher.run()
    assert [own.tokens for own in requests] == [alone(model, inputs, **NO_END) for inputs in given]
    assert len(images) == 2 and requests[0].tokens != requests[2].tokens


@pytest.mark.parametrize("name", ["t5", "bart", "whisper"])
def test_requests_to_an_encoder_decoder_share_their_steps(name):
    model = media_zoo.tiny_model(name)
    given = [zoo.sample_inputs(model, 1, length, seed=length) for length in (9, 14, 11)]
    batcher = Batcher(model, **NO_END)
    requests = [batcher.add(inputs) for inputs in given]
    with forwards(model) as seen:
        batcher.run()
    assert [own.tokens for own in requests] == [alone(model, inputs, **NO_END) for inputs in given]
    assert seen == [(1, 1), (2, 1), *[(3, 1)] * 7]  # the very first forward shows how much memory a row takes


def test_a_cancelled_request_leaves_no_cross_attention_keys_behind():
    model = media_zoo.tiny_model("t5")
    batcher = Batcher(model, **NO_END)
    given = [zoo.sample_inputs(model, 1, 9, seed=seed) for seed in range(4)]
    kept, *others = [batcher.add(inputs) for inputs in given]
    batcher.step()
    batcher.step()
    of_all = weakref.ref(kept.job.sequence.cross.batch_state)
    assert of_all().rows == 4
    for request in others:
        request.cancel()
    batcher.step()
    assert of_all() is None
    batcher.run()
    assert kept.tokens == alone(model, given[0], **NO_END)


def dynamic_ntk():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    return zoo.tiny_model("llama", rope_parameters=rope, max_position_embeddings=16)


def hooked():
    (model := zoo.tiny_model("llama")).model.layers[0].register_forward_hook(steer)
    return model


@pytest.mark.filterwarnings("ignore:Each request gets forwards")
@pytest.mark.parametrize(
    "build", [longrope, dynamic_ntk, hooked, lora, lambda: zoo.tiny_model("llama", is_causal=False)]
)
def test_models_whose_keys_depend_on_how_they_are_fed(build):
    """Some rows cross the rotary threshold of 16 while others do not, and all are set aside once."""
    batcher, prompts = Batcher(build(), **NO_END), [ids(30)[:length] for length in (4, 12, 14, 30)]
    requests = [batcher.add(given, logprobs=0) for given in prompts]
    for _ in range(4):
        batcher.step()
    batcher.scheduler.set_all_aside()
    batcher.run()
    for request, given in zip(requests, prompts, strict=True):
        state, expected = cachekit.prefill(build(), torch.tensor([given])), []
        for token in request.tokens:
            assert token == state.logits.argmax()
            expected.append(state.logits[0].log_softmax(0)[token])
            state.step([token])
        close(torch.tensor(request.logprobs), torch.stack(expected))


def test_a_hook_costs_the_batching_and_that_is_said():
    batcher = Batcher(hooked(), **NO_END)
    for seed in range(2):
        batcher.add(ids(5, seed))
    with pytest.warns(UserWarning, match="forwards of its own.*hook"):
        batcher.run()


def test_keys_from_before_a_change_of_weights_serve_no_later_request():
    model = zoo.tiny_model("llama")
    batcher = Batcher(model, **NO_END)
    for last in (4, 5):
        batcher.add([*ids(40), last])
    batcher.step()
    model.model.layers[0].self_attn.v_proj.weight.data[3] += 1
    late = batcher.add([*ids(40), 6], logprobs=0)
    with pytest.warns(UserWarning, match="weights or adapter changed"):
        batcher.run()
    assert_as_alone(model, late, [*ids(40), 6], **NO_END)


def test_an_encoders_output_from_before_a_change_of_weights_is_pointed_out():
    model = copy.deepcopy(media_zoo.tiny_model("t5"))
    batcher = Batcher(model, **NO_END)
    batcher.add(ids(9))
    for weight in model.parameters():
        weight.mul_(1.1)
    with pytest.warns(UserWarning, match="encoder output"):
        batcher.run()


def test_max_time_leaves_out_the_wait_for_a_turn(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.time", lambda: clock[0])
    batcher = Batcher(tiny("llama"), max_rows=1, max_time=2.5, **NO_END)
    requests = [batcher.add(ids(5, seed)) for seed in range(3)]
    while batcher.step():
        clock[0] += 1
    assert [len(own.tokens) for own in requests] == [4] * 3


def test_a_prompt_longer_than_a_table_of_positions_is_refused_at_once():
    with pytest.raises(CacheError, match="positions for"):
        Batcher(tiny("gpt2")).add(ids(tiny("gpt2").config.n_positions + 1))
    assert list(Batcher(zoo.tiny_model("llama", max_position_embeddings=8), **NO_END).add(ids(9)))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "drafts"), [("gemma2", {}), ("falcon_h1", {"prompt_lookup_num_tokens": 2})])
def test_an_interrupt_at_any_line_loses_nothing(name, drafts, pytestconfig):
    model, prompts = shallow(name), [ids(6) * 2 + [4], ids(6) * 2 + [5, 6], ids(3)]
    options = {**NO_END, **SAMPLED, "max_new_tokens": 3}

    def begun():
        batcher = Batcher(model, max_rows=2, **options, **drafts)
        return batcher, [batcher.add(given, generator=seeded(1)) for given in prompts]

    for _ in range(2):  # its steps are recorded and checked once
        begun()[0].run()
    lines, expected = at_line(10**9, begun()[0].run), [alone(model, given, 1, **options) for given in prompts]
    for line in torch.randperm(lines // 2, generator=seeded(0))[: 6 * pytestconfig.getoption("--examples")].tolist():
        batcher, requests = begun()
        with pytest.raises(KeyboardInterrupt):
            at_line(line + 1, batcher.run)
        batcher.run()
        assert [own.tokens for own in requests] == expected, line


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("text", {}, "not text"),
        ([], {}, "empty|no tokens"),
        ([10**6], {}, "vocabulary"),
        ([[4], [5]], {}, "one row"),
        ([4], {"num_beams": 2}, "cannot honour num_beams"),
        ([4], {"temprature": 2}, "Did you mean 'temperature'"),
        ([4], {"cache_implementation": "static"}, "Pass it to Batcher"),
        ([4], {"stop_strings": ["a"]}, "tokenizer"),
        ([4], {"logprobs": 10**6}, "Ask for fewer"),
        ([4], {"do_sample": "false"}, "True or False"),
        ([4], {"assistant_model": tiny("llama"), "prompt_lookup_num_tokens": 2}, "Drop one"),
        ([4], {"generator": 3}, "torch.Generator"),
        ([4], {"max_new_tokens": 10**4}, "Lower max_new_tokens"),
    ],
)
def test_a_bad_request_is_refused_at_once(given, options, message):
    batcher = Batcher(tiny("llama"), max_bytes=1e6)
    with forwards(tiny("llama")) as seen:
        with pytest.raises(CacheError, match=message):
            batcher.add(given, **options)
        assert not batcher.step() and not fed(seen)


@pytest.mark.parametrize(
    "options", [{"max_bytes": 0}, {"max_rows": 0}, {"prefix_cache": 3}, {"compile": "yes"}], ids=str
)
def test_a_bad_batcher_is_refused(options):
    with pytest.raises(CacheError, match=next(iter(options))):
        Batcher(tiny("llama"), **options)
