"""The ways in which people load and wrap a model."""

import subprocess
import sys

import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode
from transformers import AutoModelForCausalLM

import cachekit
from cachekit import CacheError, decode, prefill
from cachekit.graphs.replay import replays_of
from cachekit.kernels.emit import has_instructions
from tests import zoo
from tests.helpers import (
    MEMORY,
    Counting,
    assert_as_near_as,
    assert_right,
    close,
    left_padded,
    oracle,
    served,
    tiny,
    tokens,
)
from tests.rounding import follow

pytestmark = pytest.mark.slow
IDS, MASK = tokens(2, 14), left_padded(14, 0, 4)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    zoo.tiny_model("qwen2", intermediate_size=128).save_pretrained(path := tmp_path_factory.mktemp("model"))
    return path


def check_everything(model, path, check=assert_right, **options):
    """A state through decoding, a rewind and a file, and patched beams."""
    list(decode(state := prefill(model, IDS, MASK, **options), max_new_tokens=12))
    check(model, state)
    state.rewind(16)
    state.save(path / "state")
    (state := cachekit.load(path / "state", model)).step([4, 5])
    check(model, state)
    arguments = {"input_ids": IDS, "attention_mask": MASK, "max_new_tokens": 6, "num_beams": 2}
    expected = model.generate(**arguments)
    with served():
        assert torch.equal(model.generate(**arguments, **options), expected)


def with_hqq(path):
    from hqq.core.quantize import BaseQuantizeConfig, HQQLinear

    model = AutoModelForCausalLM.from_pretrained(path)
    for name, module in list(model.model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.model.set_submodule(name, HQQLinear(module, BaseQuantizeConfig(4, 64), True, torch.float32, "cpu"))
    return model.eval()


def with_config(config):
    return lambda path: AutoModelForCausalLM.from_pretrained(path, quantization_config=config(), device_map="cpu")


def assert_right_in_bfloat16(model, state):
    """bitsandbytes multiplies in it where the processor can, except in training mode."""
    exact = QUANTIZERS["bitsandbytes"](model.name_or_path).train()
    assert_as_near_as(state.logits, *(oracle(own, state.tokens, state.attention_mask) for own in (model, exact)))


QUANTIZERS = {
    "bitsandbytes": with_config(lambda: transformers.BitsAndBytesConfig(load_in_4bit=True)),
    "optimum.quanto": with_config(lambda: transformers.QuantoConfig("int8")),
    "hqq": with_hqq,
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("library", QUANTIZERS)
@pytest.mark.filterwarnings("error:cachekit")
def test_quantized_weights(saved, tmp_path, library, compiled):
    module = pytest.importorskip(library)
    rounds = library == "bitsandbytes" and module.functional.has_avx512bf16()
    check = assert_right_in_bfloat16 if rounds else assert_right
    model, compiler = QUANTIZERS[library](saved), Counting()
    assert type(model.model.layers[0].mlp.up_proj) is not torch.nn.Linear
    check_everything(model, tmp_path, check, **({"compile_config": compiler.config} if compiled else {}))
    assert bool(compiler.runs) == compiled
    with served() as patch:
        model.generate(IDS, min_new_tokens=4, max_new_tokens=4)
    assert patch.calls[0].replayed == 3


def test_a_weight_that_fails_in_inference_mode(saved):
    """As quanto's 4-bit ones do, which need a compiler."""

    class Picky(torch.nn.Linear):
        def forward(self, input):
            assert not torch.is_inference_mode_enabled()
            return super().forward(input)

    Picky.__module__, model = "optimum.quanto.nn", AutoModelForCausalLM.from_pretrained(saved)
    model.model.layers[0].mlp.up_proj.__class__ = Picky
    (state := prefill(model, IDS, compile=False)).step([4, 5])
    assert_right(model, state)


def four_bits(dtype, kind):
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=dtype, bnb_4bit_quant_type=kind)


@pytest.mark.parametrize(
    ("dtype", "config", "rows"),
    [
        (torch.float16, lambda dtype: transformers.QuantoConfig("int8"), 1),
        (torch.bfloat16, lambda dtype: transformers.QuantoConfig("int8"), 5),
        (torch.float16, lambda dtype: four_bits(dtype, "fp4"), 5),
        (torch.bfloat16, lambda dtype: four_bits(dtype, "nf4"), 1),
    ],
)
@pytest.mark.filterwarnings("error:cachekit")
def test_a_replay_reads_the_codes_of_quantized_weights(saved, dtype, config, rows):
    bnb = pytest.importorskip("bitsandbytes").functional
    if not has_instructions("avx2") or has_instructions("amx-bf16"):
        pytest.skip("the kernels need AVX2, and are not used for repacked weights where there is AMX")
    model = AutoModelForCausalLM.from_pretrained(
        saved, dtype=dtype, quantization_config=config(dtype), device_map="cpu"
    )
    exact = AutoModelForCausalLM.from_pretrained(saved, dtype=dtype).float()
    for name, module in model.model.named_modules():
        if isinstance(module, torch.nn.Linear):  # the weights that its library decodes
            is_four = hasattr(weight := module.weight, "quant_state")
            weight = bnb.dequantize_4bit(weight.data, weight.quant_state) if is_four else weight.dequantize()
            exact.model.get_submodule(name).weight.data.copy_(weight)
    state = prefill(model, tokens(rows, 30), lookahead=False)  # in which bitsandbytes may repack them
    for token in tokens(3, rows):
        state.step(token)
    assert_as_near_as(state.logits, oracle(model, state.tokens), oracle(exact, state.tokens))
    assert state.inner.engine.tally.replayed == 3 and not any(own.graph.in_torch for own in replays_of(model).values())
    repeats = tokens(1, 5).repeat(1, 5)
    plain, guessing = (prefill(model, repeats[:, :12], lookahead=mode) for mode in (False, True))
    for token in repeats[0, 12:, None]:
        plain.step(token), guessing.step(token)
    assert torch.equal(guessing.logits, plain.logits) and guessing.inner.engine.tally.steps < 13


@pytest.mark.filterwarnings("error:cachekit")
def test_outliers_that_follow_the_data_end_the_replay_without_a_word(saved):
    pytest.importorskip("bitsandbytes")
    model = with_config(lambda: transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=2.0))(saved)
    states = [prefill(model, IDS, compile=compile) for compile in (None, False)]
    for token in tokens(6, 2):
        for state in states:
            state.step(token)
    assert states[0].inner.engine.tally.replayed < 6
    assert (states[0].logits - states[1].logits).norm() < 0.05 * states[1].logits.norm()  # a flipped rounding of 8 bits


def test_saving_leaves_repacked_weights_alone_and_a_fresh_model_loads_the_file(saved, tmp_path):
    if not pytest.importorskip("bitsandbytes").functional.has_avx512bf16():
        pytest.skip("bitsandbytes repacks weights only where the processor has bfloat16")
    model, fresh = (QUANTIZERS["bitsandbytes"](saved) for _ in range(2))
    before = model(IDS).logits
    prefill(model, IDS).save(tmp_path / "state")
    assert torch.equal(model(IDS).logits, before)
    (state := cachekit.load(tmp_path / "state", fresh)).step([4, 5])
    assert_right_in_bfloat16(model, state)


def test_switching_an_adapter_drops_stored_prefixes_and_graphs(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(zoo.tiny_model("mistral"), config, "first")
    model.add_adapter("second", config)
    model.eval()
    store, compiler = cachekit.PrefixCache(10**8), Counting()

    def check(hits):
        (state := store.prefill(model, IDS[:1], compile_config=compiler.config)).step([4])
        assert_right(model, state)
        assert store.hits == hits

    check_everything(model, tmp_path)
    check(0)
    model.set_adapter("second")
    check(0)
    with pytest.raises(CacheError, match="other weights"):
        cachekit.load(tmp_path / "state", model)
    with model.disable_adapter():
        check(0)
    model.set_adapter("first")
    check(1)
    assert len(compiler.graphs) >= 3


@pytest.mark.parametrize("how", ["wrapped", "forward"])
def test_a_model_that_its_owner_compiled(tmp_path, how):
    model, compiler = zoo.tiny_model("mistral"), Counting()
    expected = model.generate(IDS, max_new_tokens=20)
    if how == "wrapped":
        model = torch.compile(model, backend=compiler.compile)
    else:
        model.forward = torch.compile(model.forward, backend=compiler.compile, fullgraph=True)
    list(decode(state := prefill(model, IDS, compile_config=compiler.config), max_new_tokens=20))
    assert torch.equal(state.tokens, expected) and (len(compiler.graphs), compiler.runs) == (1, 19)
    with cachekit.patch():
        assert torch.equal(model.generate(IDS, max_new_tokens=20), expected)
    torch._dynamo.reset()


@pytest.mark.parametrize("options", [{}, MEMORY["packed"], {"compile_config": Counting().config}])
def test_inference_mode_may_come_and_go(options):
    follow()
    model = tiny("falcon_h1")
    with torch.inference_mode():
        list(decode(state := prefill(model, IDS, MASK, **options), max_new_tokens=3))
    state.extend(tokens(2, 3))
    with torch.inference_mode():
        state.step([4, 5])
    state.select([1, 0])
    list(decode(state, max_new_tokens=3, do_sample=True))
    assert_right(model, state)


@pytest.mark.parametrize("options", [{}, MEMORY["packed"], {"compile_config": Counting().config}])
@pytest.mark.parametrize("name", ["mistral", "gpt2"])
def test_autocast_is_as_near_to_float32_as_a_forward_without_cache(name, options):
    model = tiny(name)
    with torch.autocast("cpu"):
        list(decode(state := prefill(model, tokens(6, 14), **options), max_new_tokens=12))
        found, peer = state.logits, oracle(model, state.tokens)
    exact = oracle(model, state.tokens)
    assert (found - exact).abs().mean() < 2 * (peer - exact).abs().mean()


def test_another_attention_function_is_honoured():
    calls = []

    def own(module, query, key, *args, **kwargs):
        calls.append(type(key))
        return transformers.integrations.sdpa_attention.sdpa_attention_forward(module, query, key, *args, **kwargs)

    transformers.AttentionInterface.register("own", own)
    transformers.AttentionMaskInterface.register("own", transformers.masking_utils.sdpa_mask)
    model = zoo.tiny_model("mistral")
    model.set_attn_implementation("own")
    list(decode(state := prefill(model, IDS, MASK), max_new_tokens=20))
    assert calls == [torch.Tensor] * 4 * 21  # beside foreign code, the last token is fed at once
    assert_right(model, state)
    with pytest.raises(CacheError, match="not sdpa, eager or flash"):
        prefill(model, IDS, compile=True)


def test_flex_attention_is_honoured():
    model = zoo.tiny_model("mistral", num_hidden_layers=1)
    model.set_attn_implementation("flex_attention")
    with torch.compiler.set_stance("force_eager"):  # its unfused form, which needs no minutes of compiling
        list(decode(state := prefill(model, IDS, MASK), max_new_tokens=12))
        logits = state.logits
    model.set_attn_implementation("sdpa")
    close(logits, oracle(model, state.tokens, state.attention_mask))


def test_a_device_map_with_layers_on_disk(saved, tmp_path):
    places = {"model.embed_tokens": "disk", "model.layers.1": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    places |= {"lm_head": "cpu", **{f"model.layers.{index}": "cpu" for index in (0, 2, 3)}}
    check_everything(AutoModelForCausalLM.from_pretrained(saved, device_map=places, offload_folder=tmp_path), tmp_path)


@pytest.mark.parametrize("name", ["offloaded", "offloaded_static"])
def test_offloaded_caches(tmp_path, name):
    check_everything(tiny("falcon_h1"), tmp_path, cache_implementation=name)


def test_each_layer_lies_on_the_device_of_its_keys():
    cache = cachekit.prepare_cache(tiny("gemma2"), cache_implementation="static")
    for count in (20, 1):
        for index, device in enumerate(["cpu", "meta"]):
            cache.update(*torch.zeros(2, 1, 2, count, 16, device=device), index)
    assert [layer.keys.device.type for layer in cache.layers[:2]] == ["cpu", "meta"]


def test_an_offloaded_layer_rests_on_the_host_and_serves_the_device():
    cache = cachekit.prepare_cache(tiny("llama"), cache_implementation="offloaded")
    with FakeTensorMode():  # tensors that have a device and no data
        for count in (20, 1):
            keys, _ = cache.update(new := torch.empty(1, 2, count, 16, device="cuda:1"), new, 0)
            assert keys.device == keys.made().device == new.device
        assert cache.layers[0].keys.is_cpu


def test_tensor_parallelism_in_two_processes(saved, tmp_path):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    result = subprocess.run(
        [*launch, "-m", "tests.patching.ranks", saved, tmp_path], capture_output=True, text=True, timeout=600
    )
    assert result.stdout.count("passed") == 2, result.stderr[-3000:]
