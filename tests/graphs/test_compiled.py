import re

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import CompileConfig

import cachekit
from cachekit import CacheError, decode, prefill
from tests import zoo
from tests.graphs.attributes import ATTRIBUTE_CHANGES, with_attributes
from tests.helpers import MEMORY, Counting, assert_right, close, left_padded, longrope, options_for, tiny, tokens

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:cachekit")]
NAMED = (
    "gptj gpt2 llama gemma mistral mixtral phi phi3 bloom mamba persimmon qwen2 falcon gpt_neox starcoder2 stablelm "
    "gemma2 qwen3_5_text"
).split()


def beside_eager(model, config, length=5, count=20, **options):
    """Returns the largest difference in logits over `count` steps of a padded batch."""
    arguments = model, tokens(2, length), left_padded(length, 0, 3)
    eager, state, worst = prefill(*arguments, **options), prefill(*arguments, compile_config=config, **options), 0.0
    for token in tokens(count, 2):
        eager.step(token)
        state.step(token)
        worst = max(worst, float((state.logits - eager.logits).abs().max()))
    return worst


@pytest.mark.parametrize("name", [*NAMED, "gpt_oss", "deepseek_v3", "llama4_text", "falcon_h1", "gemma4_text"])
def test_one_graph_serves_every_length_and_cache(name):
    model, compiler = tiny(name), Counting()
    assert beside_eager(model, compiler.config) < 1e-3
    assert beside_eager(model, compiler.config, 60, 8, **MEMORY["static"]) < 1e-3
    state = prefill(
        model, tokens(2, 250), left_padded(250, 0, 3), compile_config=compiler.config, **options_for("packed")
    )
    for token in tokens(12, 2):
        state.step(token)
    assert_right(model, state)
    assert (len(compiler.graphs), compiler.runs) == (1, 40)


@pytest.mark.parametrize("name", ["gemma2", "falcon_h1"])
def test_a_direct_step_has_no_mask_and_no_gather(name):
    compiler = Counting()
    assert beside_eager(tiny(name), compiler.config) < 1e-3
    (graph,) = compiler.graphs
    assert compiler.runs == 20 and re.findall(r"ops\.cachekit\.(\w+)", graph.code) == ["attend"] * 4


@pytest.mark.parametrize("name", ["llama", "falcon_h1"])
def test_a_compiled_step_follows_a_new_weight(name):
    model, compiler = zoo.tiny_model(name), Counting()
    for _ in range(2):
        (state := prefill(model, tokens(2, 9), compile_config=compiler.config)).step([4, 5])
        state.step([6, 7])
        assert_right(model, state)
        project = model.model.layers[2].self_attn.o_proj
        project.weight = torch.nn.Parameter(project.weight * 3)


def test_a_step_compiles_once_hidden_states_have_been_asked_for():
    model, compiler = zoo.tiny_model("llama"), Counting()
    model(tokens(1, 4), output_hidden_states=True)
    assert beside_eager(model, compiler.config, count=3) < 1e-5 and (len(compiler.graphs), compiler.runs) == (1, 3)
    assert len(model(tokens(1, 4), output_hidden_states=True).hidden_states) == 5


def test_a_compiled_step_does_not_outlive_an_attribute(monkeypatch):
    model, compiler = with_attributes(monkeypatch), Counting()
    for _ in range(2):
        list(decode(state := prefill(model, tokens(1, 9), compile_config=compiler.config), max_new_tokens=4))
        assert_right(model, state)
        ATTRIBUTE_CHANGES["function"](model.model.layers[2].mlp)


@pytest.mark.parametrize("name", ["gemma2", "mamba"])
def test_inductor(name):
    model, before = zoo.tiny_model(name), counters["stats"]["unique_graphs"]
    state = prefill(model, tokens(1, 60), compile=True)
    list(decode(state, max_new_tokens=12))
    assert_right(model, state)
    assert counters["stats"]["unique_graphs"] == before + 1


def test_our_attention_is_in_the_graph_and_longrope_crosses_its_threshold():
    model, compiler = longrope(16), Counting()
    assert beside_eager(model, compiler.config, count=6) < 1e-3
    list(decode(state := prefill(model, tokens(2, 12), compile_config=compiler.config), max_new_tokens=9))
    assert_right(model, state)
    assert [graph.code.count("ops.cachekit.attend") for graph in compiler.graphs] == [4]


def test_fixed_shapes_take_one_graph_a_doubling_where_a_step_needs_a_mask():
    compiler = Counting()
    compiler.config.dynamic = False
    assert beside_eager(tiny("bloom"), compiler.config, 250, 20) < 1e-3 and len(compiler.graphs) == 2


@pytest.mark.parametrize(
    ("options", "graphs"),
    [
        ({"do_sample": True}, 1),
        ({"num_beams": 3}, 1),
        ({"num_beams": 3, "do_sample": True}, 1),
        ({"prompt_lookup_num_tokens": 4}, 2),
        ({"assistant_model": tiny("gemma2")}, 2),
    ],
)
def test_patched_generate_and_states_share_their_graphs(options, graphs):
    model, compiler = tiny("gemma2"), Counting()
    for ids in (tokens(1, 5).repeat(1, 3), tokens(1, 7).repeat(1, 10)):
        torch.manual_seed(0)
        expected = model.generate(ids, max_new_tokens=20, **options)
        torch.manual_seed(0)
        with cachekit.patch():
            found = model.generate(ids, max_new_tokens=20, compile_config=compiler.config, **options)
        torch.manual_seed(0)
        again = prefill(model, ids, compile_config=compiler.config).generate(max_new_tokens=20, **options)
        assert torch.equal(found, expected) and torch.equal(again, expected)
    assert 1 <= len(compiler.graphs) <= graphs and compiler.runs > 5


def test_disable_compile_wins_and_decode_can_turn_compiling_on():
    model, compiler = tiny("llama"), Counting()
    state = prefill(model, tokens(1, 9), compile=True, compile_config=compiler.config, disable_compile=True)
    list(decode(state, max_new_tokens=3))
    with cachekit.patch(compile=True):
        model.generate(tokens(1, 9), max_new_tokens=3, compile_config=compiler.config, disable_compile=True)
    assert not compiler.graphs
    list(decode(prefill(model, tokens(1, 9)), max_new_tokens=3, compile_config=compiler.config))
    assert compiler.runs == 2


def test_a_hook_added_later_is_not_skipped():
    model, compiler = zoo.tiny_model("llama"), Counting()
    (state := prefill(model, tokens(1, 9), compile_config=compiler.config)).step([4])
    model.model.norm.register_forward_hook(lambda module, args, output: -output)
    state.step([5])
    assert_right(model, state)


def test_a_compiler_that_fails_or_lies_is_refused_and_nothing_is_lost():
    model = tiny("falcon_h1")
    for backend in (lambda graph, inputs: 1 / 0, lambda graph, inputs: lambda *args: [-t for t in graph(*args)]):
        state = prefill(model, tokens(1, 9), compile_config=CompileConfig(backend=backend))
        for _ in range(2):
            with pytest.raises(CacheError, match="Pass compile=False"):
                state.step([4])
        list(decode(state, max_new_tokens=3, disable_compile=True))
        assert_right(model, state)


def test_a_model_that_cannot_be_a_graph_is_refused_or_under_the_patch_warned_of():
    model, ids = tiny("gpt_neo"), tokens(1, 12)
    with pytest.raises(CacheError, match="window from the number of keys"):
        prefill(model, ids, compile=True)
    with cachekit.patch(compile=True), pytest.warns(UserWarning, match="goes on without"):
        found = model.generate(ids, max_new_tokens=4, return_dict_in_generate=True, output_logits=True)
    close(found.logits[-1], model(found.sequences[:, :-1]).logits[:, -1])
