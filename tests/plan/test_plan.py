import copy
import warnings

import pytest
import torch
import transformers
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, MistralConfig, Qwen2Config

import cachekit
from cachekit import CacheError, plan_cache, prepare_cache
from cachekit.cli.bench.shapes import SHAPES
from tests import media_zoo, zoo
from tests.helpers import CORE, MEMORY, close, oracle, tiny, tokens

SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 128,
}


def kinds(source, **options):
    return [(layer.kind, layer.window) for layer in plan_cache(source, **options).layers]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma2", [("sliding", 8), ("full", None)] * 2),
        ("llama4_text", [("chunked", 8), ("full", None)] * 2),
        ("lfm2", [("conv", None), ("full", None)] * 2),
        ("zaya", [("hybrid", 8), ("hybrid", None)] * 2),
        ("gemma3n_text", [("sliding", 8), ("full", None), ("none", None), ("none", None)]),
        ("nemotron_h", [("recurrent", None), ("none", None), ("full", None), ("none", None)]),
        ("gpt_neo", [("full", None)] * 4),
        ("deepseek_v32", [("indexed", None)] * 4),
        ("deepseek_v4", [("compressed", 8)] * 4),
        ("gemma3", [("sliding", 8), ("full", None)] * 2),
    ],
)
def test_the_config_chooses_each_kind(name, expected):
    assert kinds(tiny(name).config) == kinds(tiny(name), cache_implementation="sliding_window") == expected


@pytest.mark.parametrize(
    "config",
    [
        MistralConfig(sliding_window=None, **SMALL),
        MistralConfig(sliding_window=0, **SMALL),
        Qwen2Config(sliding_window=8, use_sliding_window=False, **SMALL),
        LlamaConfig(sliding_window=8, use_sliding_window=False, **SMALL),
    ],
)
def test_a_window_can_be_off(config):
    assert kinds(config) == [("full", None)] * 2


def test_a_window_that_the_mask_ignores_slides_with_one_warning():
    config = LlamaConfig(sliding_window=8, **SMALL)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        plans = [plan_cache(config) for _ in range(2)]
    assert len(caught) == 1 and "sliding_window to None" in str(caught[0].message)
    assert [layer.window for layer in plans[1].layers] == [8, 8]


class RemoteConfig(MistralConfig):
    model_type = "from_a_repository"


class RemoteModel(transformers.MistralForCausalLM):
    config_class = RemoteConfig


def test_a_remote_model_with_a_window_gets_sliding_layers():
    model, ids = RemoteModel(RemoteConfig(sliding_window=8, intermediate_size=64, **SMALL)).eval(), tokens(1, 30)
    assert kinds(model) == kinds(model.config) == [("sliding", 8)] * 2
    assert "estimated" in str(plan_cache(model.config)) and "estimated" not in str(plan_cache(model))
    assert plan_cache(model.config).nbytes == plan_cache(model).nbytes
    close(cachekit.prefill(model, ids, prefill_chunk_size=3).logits, oracle(model, ids))


def test_a_standalone_bart_decoder_counts_its_own_layers():
    assert len(prepare_cache(zoo.tiny_model("bart", encoder_layers=1, decoder_layers=3))) == 3


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, dtype) for name in CORE for dtype in (torch.float32, torch.bfloat16)),
        *((name, torch.float32) for name in ("inkling2_loop_text", "gemma4_text", "mimo_v2_flash")),
    ],
)
def test_the_plan_knows_a_static_cache_to_the_byte(name, dtype):
    model = zoo.tiny_model(name).to(dtype)
    state = cachekit.prefill(model, tokens(2, 30), **MEMORY["static"])
    state.step(tokens(2, 1)[:, 0])
    assert state.cache.nbytes == plan_cache(model.config, batch_size=2, dtype=dtype, **MEMORY["static"]).nbytes


def test_planning_and_preparing_change_nothing():
    model, config = zoo.tiny_model("bamba"), GenerationConfig(max_new_tokens=3)
    before = copy.deepcopy((config.to_dict(), model.generation_config.to_dict(), model.config.to_dict()))
    random, attention = torch.get_rng_state(), model.config._attn_implementation
    cache = prepare_cache(model, config, cache_implementation="static", max_cache_len=9)
    assert cache.plan.nbytes > 0 == cache.nbytes
    assert (config.to_dict(), model.generation_config.to_dict(), model.config.to_dict()) == before
    assert torch.equal(random, torch.get_rng_state()) and model.config._attn_implementation == attention


def test_the_table_and_the_defaults():
    plan = plan_cache(LlamaConfig(max_position_embeddings=8192, dtype="bfloat16", num_key_value_heads=8), num_beams=2)
    assert plan.nbytes == 2 * 32 * 8192 * 2 * 8 * 128 * 2
    assert str(plan).splitlines()[2].split() == ["0-31", "full", "-", "64.0", "MiB", "2.0", "GiB"]


def test_a_static_cache_without_a_limit_takes_a_bucket_and_then_the_next():
    model = tiny("llama")
    state = cachekit.prefill(model, tokens(1, 250), cache_implementation="static", max_new_tokens=10)
    per_slot = state.cache.nbytes // 512
    assert per_slot == 4 * 2 * 2 * 16 * 4
    state.extend(tokens(1, 270))
    assert state.cache.nbytes == 768 * per_slot


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_cache_length": 4}, "Did you mean 'max_cache_len'"),
        ({"cache_implementation": "statik"}, "Unknown cache_implementation"),
        ({"cache_implementation": "paged"}, "no 'paged' cache"),
        ({"max_cache_len": 0}, "at least 1"),
        ({"max_cache_len": 2.5}, "whole number"),
        ({"batch_size": -1}, "batch_size"),
        ({"use_cache": False}, "no cache"),
        ({"generation_config": {"max_cache_len": 4}}, "must be a GenerationConfig"),
        ({"cache_config": {"nbits": 4}}, "Add cache_implementation='quantized'"),
        ({"cache_implementation": "static", "max_cache_len": 10**12}, "TiB and cpu has"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(CacheError, match=message):
        prepare_cache(tiny("llama"), **options)


def test_a_reservation_is_checked_for_the_real_batch_before_any_layer_allocates(monkeypatch):
    model = tiny("llama")
    for module in ("memory.allocation", "memory.room"):
        monkeypatch.setattr(f"cachekit.{module}.device_memory", lambda device: 2**21)
    cache = prepare_cache(model, cache_implementation="static", max_cache_len=1024)
    with pytest.raises(CacheError, match=r"needs 3\.0 MiB"):
        model(tokens(3, 2), cache=cache)
    assert cache.nbytes == 0


def test_what_is_no_model_or_has_its_own_cache_is_refused():
    with pytest.raises(CacheError, match="Expected a transformers model"):
        prepare_cache("gpt2")
    with pytest.raises(CacheError, match="cache class of its own"):
        plan_cache(transformers.RwkvConfig())
    with pytest.raises(CacheError, match="may hold 8 tokens and this call needs 9"):
        plan_cache(LlamaForCausalLM.config_class(), length=9, max_cache_len=8)


def test_a_long_prompt_that_fits_with_room_to_spare_needs_no_run_on_the_meta_device():
    plan = cachekit.plan_cache(transformers.AutoConfig.for_model(**SHAPES["llama-3.1-8b"]), max_cache_len=32768)
    bound = plan.nbytes_at_most(1, 32768)
    assert "_found" not in vars(plan.shapes)
    assert plan.nbytes <= bound <= 5 * plan.nbytes


@pytest.mark.parametrize("name", ["step3p7", "gemma4"])
def test_layers_with_sizes_of_their_own_are_estimated_as_they_are_measured(name):
    plan = plan_cache(media_zoo.tiny_model(name), length=10)
    assert plan.shapes.config.get_text_config().is_heterogeneous and not plan.shapes.estimated
    assert [own.per_token for own in plan.shapes.estimate()] == [own.per_token for own in plan.shapes.layers]
    assert plan.nbytes <= plan.nbytes_at_most(1, 10)
