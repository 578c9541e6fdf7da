"""Models with a generation loop of their own, and images in a compiled step."""

import pytest
import torch

import cachekit
from tests import zoo
from tests.helpers import Counting, greedy, tiny, tokens, watching


@pytest.mark.parametrize(
    ("case", "served"), [("janus", [True]), ("janus-image", []), ("dia", []), ("kyutai_speech_to_text", [False])]
)
@pytest.mark.filterwarnings("ignore:.*names a window")
def test_stocks_tokens_from_one_prefill(case, served):
    """Janus's images and Dia never reach transformers' `generate`, so the patch has nothing to report."""
    model, seen = zoo.tiny_special_model(case.removesuffix("-image")), []
    inputs = {**zoo.sample_inputs(model, 2, 14), "max_new_tokens": 6, "do_sample": False}
    if case == "janus-image":
        model.generation_config.generation_kwargs = {"boi_token_id": 5}
        model.generation_config.max_length = 30
        inputs = {"input_ids": tokens(2, 14), "attention_mask": torch.ones(2, 14).long(), "generation_mode": "image"}
    layer = next(module for module in model.model.modules() if type(module).__name__.endswith("DecoderLayer"))
    with watching(
        layer, after=lambda output: seen.append((output[0] if isinstance(output, tuple) else output).shape[1])
    ):
        expected, stocks = model.generate(**inputs), sum(seen)
        with cachekit.patch() as patch:
            assert torch.equal(model.generate(**inputs), expected)
    assert seen[-3:] == [1, 1, 1] and sum(seen) == 2 * stocks and [call.served for call in patch.calls] == served


def test_no_cache_can_serve_blt_so_the_patch_runs_it_without():
    model, ids, seen = tiny("blt"), tokens(1, 12), []
    with model.model.global_transformer.register_forward_pre_hook(
        lambda m, a, kwargs: seen.append(kwargs), with_kwargs=True
    ):
        model(ids, use_cache=False)
    assert "cache" not in seen[0]  # it is never given one, so a step would hide all earlier patches from it
    with cachekit.patch():
        assert torch.equal(model.generate(ids, max_new_tokens=4, use_cache=True), greedy(model, ids, 4))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llava", "llava_next", "qwen2_vl", "gemma3"])
@pytest.mark.filterwarnings("error:cachekit")
def test_the_step_after_an_image_is_compiled_once(name):
    model, compiler = zoo.tiny_special_model(name), Counting()
    inputs = zoo.sample_inputs(model, 2, 14)
    expected = model.generate(**inputs, max_new_tokens=12)
    list(cachekit.decode(state := cachekit.prefill(model, **inputs, compile_config=compiler.config), max_new_tokens=12))
    graphs, before = len(compiler.graphs), compiler.runs
    assert torch.equal(state.tokens, expected) and sum("cachekit" in graph.code for graph in compiler.graphs) == 1
    with cachekit.patch(strict=True):
        assert torch.equal(model.generate(**inputs, max_new_tokens=12, compile_config=compiler.config), expected)
    assert (len(compiler.graphs), compiler.runs) == (graphs, before + 11)
