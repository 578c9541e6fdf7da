"""transformers' `generate_batch` and its manager, under the patch."""

import asyncio
import copy
import threading
from unittest import mock

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager, RequestStatus
from transformers.generation.continuous_batching.requests import GenerationOutput

import cachekit
from cachekit import CacheError
from cachekit.patching.continuous import choice
from tests import media_zoo, zoo
from tests.batching.helpers import Meter, alone, ids, logprobs
from tests.helpers import MEMORY, close, fed, forwards, greedy, left_padded, lora, served, steer, tiny, watching

pytestmark = pytest.mark.slow

PROMPTS = [[*ids(30), 4], ids(7, 1), [*ids(30), 5, 6]]
SIX = {"max_new_tokens": 6, "eos_token_id": None}
SMALL = {"num_blocks": 16, "page_size": 32, "max_batch_tokens": 64}


def batch(model, prompts=PROMPTS, batching=None, **options):
    config = GenerationConfig(**{"max_new_tokens": 6, "eos_token_id": -1, **options})
    return model.generate_batch(prompts, config, ContinuousBatchingConfig(**batching or {}), record_timestamps=True)


def replies(results):
    return [result.generated_tokens for result in results.values()]


def finished(manager, count):
    found = []
    while sum(result.is_finished() for result in found) < count:
        found.append(manager.get_result(timeout=30))
    return found


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 1, "num_return_sequences": 2}], ids=str)
def test_results_are_stocks(options):
    model, batching = zoo.tiny_model("llama"), {**SMALL, "return_logprobs": True}
    options |= {"eos_token_id": alone(model, PROMPTS[1], **SIX)[2]}
    with torch.random.fork_rng():
        expected = batch(model, PROMPTS, batching, **options)
    with served() as patch:
        found = batch(model, PROMPTS, batching, **options)
    assert list(found) == list(expected) and len(replies(found)[-2 - bool(options.get("do_sample"))]) == 3
    for ours, theirs in zip(found.values(), expected.values(), strict=True):
        for name in ("request_id", "prompt_ids", "generated_tokens", "status", "error"):
            assert getattr(ours, name) == getattr(theirs, name)
        close(torch.tensor(ours.logprobs), torch.tensor(theirs.logprobs))
        assert type(ours) is GenerationOutput and len(ours.timestamps) == len(ours.generated_tokens)
        assert ours.lifespan[0] <= ours.timestamps[0] <= ours.lifespan[1]
    assert [call.prompt_tokens for call in patch.calls] == [70 * len(found) // 3]


@pytest.mark.parametrize("name", ["qwen3_5_text", "llama4_text", "mamba2", "bloom"])
def test_models_that_stock_refuses_are_served_and_share_prefixes(name):
    model, config = tiny(name), GenerationConfig(max_new_tokens=6, eos_token_id=-1)
    with served() as patch, model.continuous_batching_context_manager(config) as manager:
        with manager.pause():
            names = manager.add_requests(PROMPTS)
        found = {result.request_id: result.generated_tokens for result in finished(manager, 3)}
    assert [found[name] for name in names] == [alone(model, given, **SIX) for given in PROMPTS]
    assert (patch.calls[0].reused, patch.calls[0].computed) == (30, 40)


def test_options_that_stock_drops_are_honoured_and_the_models_own_do_not_creep_in():
    model, options = zoo.tiny_model("llama"), {"repetition_penalty": 3.0, "no_repeat_ngram_size": 1}
    expected = [alone(model, given, **SIX, **options) for given in PROMPTS]
    model.generation_config.suppress_tokens = expected[0][:1]
    with served():
        assert replies(batch(model, **options)) == expected


def test_sampling_has_no_top_k_unless_asked_and_follows_either_seed():
    model, options = tiny("llama"), {"do_sample": True, "temperature": 50.0}
    with served():
        runs = [batch(model, batching={"seed": seed, "return_logprobs": True}, **options) for seed in (1, 1, 2)]
        for _ in range(2):
            torch.manual_seed(0)
            runs.append(batch(model, **options))
    assert replies(runs[0]) == replies(runs[1]) != replies(runs[2]) and replies(runs[3]) == replies(runs[4])
    close(torch.tensor(runs[0]["req_0"].logprobs), -torch.tensor([zoo.VOCAB] * 6).log(), 0.3)


def test_a_quantized_cache_comes_from_the_config_or_the_patch():
    model, memory = tiny("llama"), copy.deepcopy(MEMORY["packed"])
    memory["cache_config"]["nbits"] = 2
    for own, defaults in (memory, {}), ({}, memory):
        with served(**defaults):
            found = batch(model, PROMPTS[:1], {"return_logprobs": True}, **own)["req_0"]
        assert found.generated_tokens == alone(model, PROMPTS[0], cache=memory, **SIX)
        assert (torch.tensor(found.logprobs) - logprobs(model, PROMPTS[0], found.generated_tokens)).abs().max() > 0.01


def test_its_limits_are_kept(monkeypatch):
    model, meter = tiny("llama"), Meter(monkeypatch)
    limits = {"max_requests_per_batch": 2, "max_batch_tokens": 16, "allow_block_sharing": False}
    with served(), forwards(model) as seen:
        batch(model, batching=limits)
    assert max(rows for rows, _ in seen) == 2 and max(rows * count for rows, count in seen) <= 16
    assert fed(seen) == 70 + 3 * 5
    with served():
        found = batch(model, [ids(9, n) for n in range(8)] + [ids(250), ids(300)], {"num_blocks": 1}, max_new_tokens=9)
    assert [len(reply) for reply in replies(found)] == [9] * 8 + [6, 0]
    assert "filled the cache" in found["req_8"].error and "Shorten it" in found["req_9"].error
    assert meter.peak <= cachekit.plan_cache(model, length=256).nbytes and meter.now == 0


def test_streams_per_request_options_cancels_and_bad_requests():
    model = tiny("falcon_h1")
    reply = alone(model, PROMPTS[0], **SIX)
    with served(), model.continuous_batching_context_manager(GenerationConfig(max_new_tokens=6)) as manager:
        with manager.pause():
            manager.add_request(PROMPTS[0], "stream", streaming=True, eos_token_id=reply[3])
            manager.add_request(PROMPTS[0], "hot", temperature=50.0)
            manager.add_request(PROMPTS[0], "cold", temperature=0.0, top_p=None)
            manager.add_request([10**6], "bad")
            manager.add_request([4], "typo", temprature=2.0)
            manager.cancel_request(manager.add_request([4], max_new_tokens=10**4))
        found = finished(manager, 5)
    assert manager.get_result() is None
    stream = [(own.generated_tokens, own.is_finished()) for own in found if own.request_id == "stream"]
    assert stream == [(reply[:count], count == 4) for count in range(1, 5)]
    last = {own.request_id: own for own in found}
    assert len(last["hot"].generated_tokens) == 6 and last["hot"].generated_tokens != reply
    assert last["cold"].generated_tokens == reply
    assert last["bad"].status == RequestStatus.FAILED and "Did you mean" in last["typo"].error


def test_a_handler_gets_its_results_on_its_event_loop():
    async def ask(manager):
        future = asyncio.get_running_loop().create_future()
        manager.register_result_handler("own", future.set_result)
        manager.add_request(PROMPTS[1], "own")
        return await asyncio.wait_for(future, 30)

    with served(), tiny("llama").continuous_batching_context_manager(GenerationConfig(max_new_tokens=6)) as manager:
        assert asyncio.run(ask(manager)).generated_tokens == alone(tiny("llama"), PROMPTS[1], **SIX)


def test_a_pause_can_free_the_cache_and_a_hard_stop_fails_the_rest(monkeypatch):
    model, meter = tiny("falcon_h1"), Meter(monkeypatch)
    with served():
        manager = model.init_continuous_batching(GenerationConfig())
        manager.start()
        manager.add_request(PROMPTS[0], streaming=True, max_new_tokens=10**4)
        count = len(manager.get_result(timeout=30).generated_tokens)
        with manager.pause():
            processor, held = manager.batch_processor, meter.now
            assert list(processor.scheduler.active_requests) == ["req_0"] and not processor.scheduler.waiting_requests
            assert 0 < processor.cache.compute_free_capacity() < 1 and processor.cache.can_hold_request(500)
            assert processor.cache.release_memory() == held and meter.now == 0
            count += manager.output_router.output_queue.qsize()
        while len(manager.get_result(timeout=30).generated_tokens) < count + 2:
            pass
        manager.stop(hard_stop=True)
    last = finished(manager, 1)[-1]
    assert "stopped before" in last.error and meter.now == 0
    assert last.generated_tokens == alone(
        model, PROMPTS[0], eos_token_id=None, max_new_tokens=len(last.generated_tokens)
    )


def test_a_failing_forward_fails_only_its_own_request():
    def check(args, kwargs):
        assert kwargs["input_ids"].shape[1] != 7, "broken"

    with served(), watching(tiny("llama"), check):
        found = batch(tiny("llama"))
    assert [result.error is None for result in found.values()] == [True, False, True]


def test_a_kept_manager_follows_new_weights_and_outlives_the_patch():
    model, config = zoo.tiny_model("llama"), GenerationConfig(max_new_tokens=6, eos_token_id=-1)
    threads = set(threading.enumerate())
    with served(prefix_cache=cachekit.PrefixCache(1e8)):
        before = model.generate_batch(PROMPTS, config, persistent_manager=True)
    model.model.layers[0].self_attn.v_proj.weight.data *= -1
    after = model.generate_batch(PROMPTS, config, persistent_manager=True)
    assert replies(before) != replies(after) == [alone(model, given, **SIX) for given in PROMPTS]
    model.destroy_cached_continuous_batching_manager()
    assert all(type(own).__module__.startswith("tqdm") for own in set(threading.enumerate()) - threads)


def test_a_request_keeps_the_scope_that_it_was_added_in():
    store = cachekit.PrefixCache(1e8)
    with served(prefix_cache=store) as patch:
        for scope in "aba":
            with store.scope(scope):
                batch(tiny("llama"), PROMPTS[:1])
    assert [call.reused for call in patch.calls] == [0, 0, 31]


def test_generate_with_a_paged_cache_goes_the_same_way():
    with served() as patch:
        found = tiny("mamba2").generate(torch.tensor(PROMPTS[:1]), cache_implementation="paged", max_new_tokens=6)
    assert found[0, 0, 31:].tolist() == alone(tiny("mamba2"), PROMPTS[0], **SIX) and len(patch.calls) == 1


def test_what_a_paged_call_would_drop_is_refused():
    model, given = tiny("mamba2"), {"input_ids": torch.tensor(PROMPTS[:1]), "cache_implementation": "paged"}
    with served():
        for name, value in [("attention_mask", left_padded(31, 3)), ("logits_processor", [print]), ("pixel_values", 1)]:
            with pytest.raises(CacheError, match=f"drops {name}"):
                model.generate(**given, max_new_tokens=2, **{name: value})
        first = alone(model, PROMPTS[0], **SIX)[0]
        assert model.generate(**given, attention_mask=left_padded(31, 0), eos_token_id=first).shape == (1, 1, 32)


def test_max_length_counts_the_decoders_tokens():
    with served():
        found = batch(tiny("llama"), [ids(12), ids(20)], max_new_tokens=None, max_length=20)
        assert [len(own) for own in replies(found)] == [8, 0] and "max_length" in found["req_1"].error
        found = batch(media_zoo.tiny_model("t5"), [ids(40)], max_new_tokens=None, max_length=16)
        assert len(replies(found)[0]) == 15


def test_drafts_stay_within_the_tokens_of_a_batch():
    with served(), forwards(tiny("llama")) as seen:
        prompts = [ids(3, seed) * 2 + list(range(3, 120)) for seed in range(4)]
        batch(tiny("llama"), prompts, {"max_batch_tokens": 16}, prompt_lookup_num_tokens=8, max_new_tokens=40)
    assert max(rows * count for rows, count in seen) <= 16 and any(rows > 1 < count for rows, count in seen)


def owner(model, patch=None, **options):
    with cachekit.patch(**patch or {}) as patched:
        manager = model.init_continuous_batching(GenerationConfig(**options), ContinuousBatchingConfig(**SMALL))
    return patched.calls[0].reason if type(manager) is ContinuousBatchingManager else "ours"


def test_with_flash_attention_stock_keeps_what_it_can_serve(monkeypatch):
    monkeypatch.setattr(choice, "_has_flash", lambda *args: True)
    model = zoo.tiny_model("llama")
    assert "has flash attention" in owner(model) and "flash" in owner(model, do_sample=True, top_p=0.5)
    assert owner(model, repetition_penalty=1.2) == owner(model, **MEMORY["packed"]) == "ours"
    assert owner(model, {"prefix_cache": cachekit.PrefixCache(1e6)}) == owner(tiny("qwen3_5_text")) == "ours"
    with pytest.raises(CacheError, match="strict=True"):
        owner(model, {"strict": True})


def test_what_a_batcher_would_refuse_or_slow_down_is_left_to_stock():
    model = zoo.tiny_model("llama")
    with pytest.warns(UserWarning, match="may ignore options.*num_beams"):
        assert owner(model) == "ours" and "num_beams" in owner(model, num_beams=2)
    with pytest.raises(CacheError, match="tokenizer"):
        owner(tiny("qwen3_5_text"), stop_strings=["a"])
    with pytest.raises(CacheError, match="nbits"):
        owner(model, cache_implementation="quantized", cache_config={"nbits": 5})
    model.model.layers[0].register_forward_hook(steer)
    assert "hook" in owner(model)


@pytest.mark.parametrize("name", ["llama", "llava", "gemma3"])
def test_a_config_with_no_stop_token_takes_none_from_the_model(name):
    model = (zoo if name == "llama" else media_zoo).tiny_model(name)
    expected, config = greedy(model, torch.tensor(PROMPTS[1:2]), 6)[0, -6:].tolist(), GenerationConfig(max_new_tokens=6)
    model.config.get_text_config().eos_token_id = expected[2]
    with served():
        assert replies(model.generate_batch(PROMPTS[1:2], config)) == [expected]
    assert config.eos_token_id is None


@pytest.mark.parametrize(
    ("checkpoint", "patch"),
    [
        ({"max_length": 20}, {}),
        ({"max_length": 20, "cache_implementation": "static"}, {}),
        ({"max_cache_len": 20, "cache_implementation": "static"}, {}),
        ({}, {"max_cache_len": 20, "cache_implementation": "static"}),
        ({}, {"max_cache_len": 20}),
    ],
    ids=str,
)
def test_lengths_that_are_meant_for_generate_limit_no_request(checkpoint, patch):
    model = zoo.tiny_model("llama")
    expected = alone(model, PROMPTS[0], **SIX)[:2]
    model.generation_config.update(eos_token_id=expected[1], **checkpoint)
    with served(**patch):
        for config in (None, copy.deepcopy(model.generation_config)):
            assert replies(model.generate_batch(PROMPTS[:1], config)) == [expected]
        assert model.generate(torch.tensor(PROMPTS[:1]), cache_implementation="paged")[0, 0, 31:].tolist() == expected


def test_top_k_of_one_is_greedy_where_logits_tie():
    model, options = zoo.tiny_model("llama"), {"top_k": 1, "top_p": 0.4, "temperature": 2.0}
    head = model.get_output_embeddings().weight
    head.data = head[:4].repeat(len(head) // 4, 1)
    expected = alone(model, PROMPTS[1], **SIX)
    assert list(cachekit.Batcher(model).add(PROMPTS[1], do_sample=True, **options, **SIX)) == expected
    with served(), model.continuous_batching_context_manager(GenerationConfig(max_new_tokens=6)) as manager:
        manager.add_request(PROMPTS[1], top_k=1)  # as `transformers serve` sends a temperature of 0
        assert manager.get_result(timeout=30).generated_tokens == expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig", "LoraConfig"])
def test_adapters_that_act_only_in_pefts_generate_are_refused(kind):
    import peft

    options = {"alora_invocation_tokens": [4]} if kind == "LoraConfig" else {"num_virtual_tokens": 3}
    model = peft.get_peft_model(zoo.tiny_model("llama"), getattr(peft, kind)(task_type="CAUSAL_LM", **options))
    for strict in (False, True):
        with cachekit.patch(strict=strict), pytest.raises(CacheError, match="PEFT's own generate"):
            batch(model)
    with served(), model.disable_adapter():
        assert replies(batch(model, PROMPTS[:1])) == [alone(tiny("llama"), PROMPTS[0], **SIX)]


def test_plain_lora_and_a_model_whose_wrapper_is_gone_are_served():
    import peft

    adapted, model = lora(), zoo.tiny_model("llama")
    wrapper = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    wrapper.cycle = [wrapper]
    del wrapper
    for own in (adapted, model):
        with served():
            assert replies(batch(own, PROMPTS[:1])) == [alone(own, PROMPTS[0], **SIX)]


def test_a_model_under_fsdp_is_refused_as_stock_refuses_it():
    model = zoo.tiny_model("llama")
    model._device_mesh = mock.MagicMock(mesh_dim_names=("fsdp",))
    model._device_mesh["fsdp"].size.return_value = 2
    with cachekit.patch(), pytest.raises(ValueError, match="FSDP is not compatible"):
        batch(model)
