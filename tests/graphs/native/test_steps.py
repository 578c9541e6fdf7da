"""What a CPU does with no options."""

import copy
import gc
import threading
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import TextStreamer
from transformers.models.llama import modeling_llama

import cachekit
from cachekit.graphs import replay, traced
from cachekit.graphs.native import fusion, graph, operators, program
from cachekit.kernels import compiler
from cachekit.model import foreign
from tests import media_zoo, zoo
from tests.helpers import (
    GROWING,
    KINDS,
    LOGITS,
    as_stock,
    assert_right,
    left_padded,
    lora,
    served,
    set_up,
    tiny,
    tokens,
)
from tests.shallow import shallow

pytestmark = pytest.mark.filterwarnings("error:cachekit")


@pytest.fixture
def model():
    return zoo.tiny_model("llama", num_hidden_layers=2)


def replays(state, count=3):
    """Takes that many steps, and says how many were replayed."""
    tally = state.inner.engine.tally
    before = tally.replayed
    for token in tokens(count, len(state.tokens), seed=count):
        state.step(token)
    return tally.replayed - before


def graphs_of(model):
    return [own.graph for own in replay.replays_of(model).values()]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind[0] not in GROWING], ids="-".join)
def test_every_kind_of_cache_is_replayed(kind):
    model, options, tolerance = set_up(kind)
    state = cachekit.prefill(model, tokens(2, 60), left_padded(60, 0, 7), **options)
    assert replays(state, 8) == 8
    assert_right(model, state, tolerance)


@pytest.mark.parametrize("name", ["gpt_neo", "mpt", "xglm"])
def test_models_that_count_their_keys_are_replayed_across_widths(name):
    state = cachekit.prefill(model := tiny(name), tokens(2, 125), left_padded(125, 0, 7))
    assert replays(state, 3) == 3
    assert_right(model, state)
    assert replays(state, 2) == 2 and len(graphs_of(model)) >= 2
    assert_right(model, state)


def test_padding_stays_within_a_models_positions():
    model = zoo.tiny_model("mpt", max_seq_len=37)
    state = cachekit.prefill(model, tokens(1, 34))
    assert replays(state) == 3
    assert_right(model, state)
    model = zoo.tiny_model("xglm", max_position_embeddings=36)  # whose table grows
    state = cachekit.prefill(model, tokens(1, 34))
    assert replays(state, 4) == 2
    assert_right(model, state)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True, "top_p": 0.8}], ids=str)
@pytest.mark.parametrize("name", ["llama", "gpt2", "lora"])
def test_a_patched_call_runs_nothing_in_torch(name, options):
    model = lora(lora_alpha=4) if name == "lora" else zoo.tiny_model(name, num_hidden_layers=2)
    call = as_stock(lambda: model.generate(tokens(2, 9), max_new_tokens=6, eos_token_id=None, **LOGITS, **options))
    assert (call.new_tokens, call.steps, call.replayed) == (12, 5, 5)
    assert [own.in_torch for own in graphs_of(model.get_base_model() if name == "lora" else model)] == [[]]


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", ["t5", "bart", "llava"])
def test_encoders_and_images_are_replayed(name, beams):
    model, recipe = media_zoo.tiny_model(name), media_zoo.RECIPES[name]
    for seeds in ([0, 1], [2, 3]):
        rows = [[media_zoo.text(3), seed, media_zoo.text(4)] for seed in seeds]
        inputs = media_zoo.prompt(name, model, *rows) if name == "llava" else recipe.inputs(model, seeds, seeds[0] == 2)
        options = {"min_new_tokens": 5, "max_new_tokens": 5, "num_beams": beams, **LOGITS}
        call = as_stock(lambda: model.generate(**inputs, **options))  # noqa: B023
        assert call.steps == call.replayed == 4


def test_counts_leave_out_padding_and_cover_calls_that_are_left(model):
    ids, options = tokens(2, 9), {"max_new_tokens": 6, "pad_token_id": 0}
    options["eos_token_id"] = int(model.generate(ids, eos_token_id=None, **options)[0, 10])
    with cachekit.patch() as patch:
        reply = model.generate(ids, **options)[:, 9:]
        model.generate(ids, use_cache=False, **options)
        model.generate(ids, disable_compile=True, **options)
    new = int(reply.count_nonzero())
    assert new < 12 and [(c.new_tokens, c.steps, c.replayed) for c in patch.calls] == [(new, 5, 5), *[(new, 5, 0)] * 2]
    assert str(patch.calls[0]).endswith(f"{new} new tokens, 5 steps, 5 replayed")


def test_a_first_call_gives_the_bits_of_later_ones(model):
    model, found = model.bfloat16(), []
    for own in (model, model, copy.deepcopy(model)):  # checked, ready, and recorded with its checks on disk
        torch.manual_seed(0)
        with served():
            found.append(torch.stack(own.generate(tokens(2, 9), max_new_tokens=5, do_sample=True, **LOGITS).logits))
    assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


def test_finished_rows_keep_their_place_only_for_a_while(model):
    state, sizes = cachekit.prefill(model, tokens(6, 9)), []
    ending = [lambda ids, scores: (torch.arange(6) > 0) & (ids.shape[1] > 11)]
    for _ in cachekit.decode(state, max_new_tokens=20, eos_token_id=None, stopping_criteria=ending):
        sizes.append(len(graphs_of(model)))
    assert (sizes[12], sizes[-1]) == (1, 2)
    assert_right(model, state)


def test_a_large_batch_is_recorded_once_its_size_has_lasted(model):
    state = cachekit.prefill(model, tokens(17, 5))
    assert (replays(state, 8), replays(state, 2)) == (0, 2)
    assert_right(model, state)


# Python that a replay would leave out.


class Watching(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def wrapped(owner, name):
    original = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args, **kwargs: original(*args, **kwargs))


@pytest.mark.filterwarnings("ignore:The model's")
@pytest.mark.parametrize(
    "block",
    [
        Watching,
        lambda: FlopCounterMode(display=False),
        lambda: wrapped(torch, "rsqrt"),
        lambda: wrapped(torch.Tensor, "pow"),
        lambda: wrapped(F, "silu"),
        lambda: wrapped(modeling_llama, "rotate_half"),
        lambda: wrapped(torch.nn.Module, "_call_impl"),
        lambda: mock.patch.dict("os.environ", CACHEKIT_KERNELS="0"),
    ],
    ids=["function mode", "dispatch mode", "torch", "tensor", "functional", "modeling", "module", "switched off"],
)
def test_a_step_is_eager_while_other_python_would_run(model, block):
    state = cachekit.prefill(model, tokens(1, 9))
    assert replays(state) == 3
    with block():
        assert replays(cachekit.prefill(model, tokens(1, 9))) == 0
    assert replays(state) == 3
    assert_right(model, state)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch._C._nn, "silu", torch.tanh),
        (torch._C._nn, "silu", lambda x: x.tanh()),
        (modeling_llama.rotate_half, "__code__", (lambda x: x.flip(-1)).__code__),  # as IPython reloads it
        (modeling_llama.LlamaMLP.forward, "__code__", (lambda self, x: x).__code__),
    ],
)
def test_a_replay_ends_with_any_function_that_it_stands_for(model, monkeypatch, owner, name, value):
    replays(cachekit.prefill(model, tokens(1, 9)))
    monkeypatch.setattr(owner, name, value)
    replays(state := cachekit.prefill(model, tokens(1, 9)))
    assert_right(model, state)


def test_a_callback_on_a_stock_streamer_may_change_the_model(model):
    streamer, head = TextStreamer(mock.Mock(decode=lambda *args: "")), model.lm_head

    def run():
        calls = iter(range(99))
        streamer.on_finalized_text = lambda *args, **kwargs: next(calls) == 3 and head.register_forward_hook(negated)
        result = model.generate(tokens(1, 9), max_new_tokens=6, streamer=streamer)
        head._forward_hooks.clear()
        return result

    def negated(module, args, output):
        return -output

    expected = run()
    with served():
        assert torch.equal(run(), expected)


def test_a_default_device_changes_nothing(model):
    with torch.device("cpu"):
        assert replays(cachekit.prefill(model, tokens(1, 9))) == 3


@pytest.mark.parametrize(("setting", "expected"), [("", 0), ("1", 3)])
def test_a_system_that_it_has_never_run_on_must_ask(model, monkeypatch, setting, expected):
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    monkeypatch.setenv("CACHEKIT_KERNELS", setting)
    assert replays(cachekit.prefill(model, tokens(1, 9))) == expected


@contextmanager
def own_code(model, change):
    """Has the output layer apply `change`, as if transformers had written that."""

    class Head(torch.nn.Linear):
        def forward(self, x):
            return super().forward(change(x))

    with mock.patch.object(foreign, "_SAFE", (*foreign._SAFE, __name__)):
        model.lm_head.__class__ = Head
        yield


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * x.abs().max().item(),
        lambda x: x * x.flatten().tolist()[0],
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: x * torch.tensor([x.sum()]),
        lambda x: x * x[x > 0].mean(),
        lambda x: x + 0 * torch.rand(1),
        lambda x: x * torch.frombuffer(bytearray([2]), dtype=torch.uint8),
    ],
    ids=["item", "tolist", "numpy", "tensor", "mask", "random", "buffer"],
)
def test_a_step_that_reads_its_data_is_eager_without_a_word(model, change):
    found = []
    for compile in (None, False):
        with own_code(model, change):
            state = cachekit.prefill(model, tokens(1, 9), compile=compile)
            assert replays(state) == 0
            found.append(state.logits)
    assert torch.equal(*found)


torch.library.define("tests::first", "(Tensor x, Tensor count) -> Tensor")
torch.library.impl("tests::first", "cpu", lambda x, count: x[..., : int(count)].clone())


def test_an_operator_whose_shape_follows_the_data_ends_the_replay():
    model, count = zoo.tiny_model("mamba2", num_hidden_layers=1), torch.tensor(3)
    with own_code(model, lambda x: x / torch.ops.tests.first(x, count).shape[-1]):
        state = cachekit.prefill(model, tokens(1, 9))
        assert replays(state) == 3
        count += 1
        assert replays(state) == 0
        assert_right(model, state)


# The checks.


def refused(model, reason):
    state = cachekit.prefill(model, tokens(1, 9))
    with pytest.warns(UserWarning, match=f"cannot replay .*{reason}") as caught:
        count = replays(state, 4)
    assert len(caught) == 1
    return state, count


def test_a_number_that_python_froze_is_caught(model):
    calls = iter(range(100))
    with own_code(model, lambda x: x + 1e-9 * next(calls)):  # far too little to show in the logits
        assert refused(model, "differ from one step to the next")[1] == 1


def test_a_wrong_operator_is_caught(model, monkeypatch):
    monkeypatch.setitem(operators.OPERATORS, "silu", lambda calls, out, x: calls.map("gelu", x, out=out))
    monkeypatch.setattr(operators, "_row_for", operators._row_for.__wrapped__)
    state, count = refused(model, "differs from aten.silu")
    assert count == 0
    assert_right(model, state)


def test_a_wrong_fusion_is_caught(model, monkeypatch):
    monkeypatch.setattr(graph, "optimized", lambda calls, results: fusion.optimized(calls[:60] + calls[61:], results))
    state, count = refused(model, "other results together")
    assert count == 0
    assert_right(model, state)


def test_a_form_that_stores_other_values_is_caught_in_bfloat16(model, monkeypatch):
    update = traced.TracedPager.update
    monkeypatch.setattr(traced.TracedPager, "update", lambda own, layer, k, v: update(own, layer, k, v * 1.5))
    assert refused(model.bfloat16(), "off by")[1] == 0


# Memory and threads.


def test_a_graph_keeps_no_weight_alive(model):
    replays(cachekit.prefill(model, tokens(1, 9)))
    storage = weakref.ref(model.lm_head.weight.untyped_storage())
    model.half()
    gc.collect()
    assert graphs_of(model) and storage() is None


@pytest.mark.filterwarnings("ignore:The model's")
@pytest.mark.parametrize(
    "change",
    [
        lambda weight: setattr(weight, "data", weight.data.clone()),
        lambda weight: setattr(weight, "data", weight.data.T),
        lambda weight: weight.share_memory_(),
        lambda weight: weight.data.mul_(2),
    ],
    ids=["moved", "transposed", "shared", "written"],
)
def test_a_changed_weight_is_followed(model, change):
    replays(state := cachekit.prefill(model, tokens(1, 9)))
    change(model.model.layers[-1].self_attn.o_proj.weight)  # no key depends on it
    assert replays(state) == 3
    assert_right(model, state)


def test_adapters_that_take_turns_are_recorded_once():
    model = lora()
    for adapter in "abab":
        model.set_adapter(adapter)
        with mock.patch.object(graph, "Program", wraps=graph.Program) as built:
            replays(state := cachekit.prefill(model, tokens(1, 9)))
        assert_right(model, state)
    assert len(graphs_of(model.get_base_model())) == 2 and not built.called


def test_a_tensor_that_no_walk_finds_may_move_or_go(model):
    hidden = [torch.ones(64)]
    with own_code(model, lambda x: x * hidden[0]):
        state = cachekit.prefill(model, tokens(1, 9))
        replays(state)
        hidden[0].share_memory_()
        replays(state)
        hidden[0] = torch.full((64,), 2.0)
        assert replays(state) == 3
        assert_right(model, state)


def test_a_thread_steps_while_another_is_inside_the_same_graph(model, monkeypatch):
    states = [cachekit.prefill(model, tokens(1, 9, seed)) for seed in range(2)]
    replays(states[0])
    play, is_inside, may_go_on = compiler.launch, threading.Event(), threading.Event()

    def waiting(*args):
        play(*args)
        if threading.current_thread() is thread:
            is_inside.set()
            assert may_go_on.wait(60)

    monkeypatch.setattr(compiler, "launch", waiting)
    (thread := threading.Thread(target=replays, args=(states[0], 1))).start()
    assert is_inside.wait(60) and replays(states[1]) == 3 and thread.is_alive()
    may_go_on.set()
    thread.join()
    assert len(graphs_of(model)) == 1
    for state in states:
        assert_right(model, state)


def test_ctrl_c_lands_within_a_large_step_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(program, "_BYTES_A_RUN", 50_000)
    model = copy.deepcopy(shallow("falcon_h1"))
    replays(state := cachekit.prefill(model, tokens(1, 9)))
    with mock.patch.object(compiler, "launch", wraps=compiler.launch) as launch, pytest.raises(KeyboardInterrupt):
        launch.side_effect = [mock.DEFAULT] * 4 + [KeyboardInterrupt]
        state.step([4])
    assert state.length == 12 and replays(state) == 3
    assert_right(model, state)


def test_native_code_is_kept_on_disk(model, monkeypatch):
    replays(cachekit.prefill(copy.deepcopy(model), tokens(1, 9)))
    compiler.kernel_for.cache_clear()
    monkeypatch.setattr(compiler, "_compile", None)
    assert replays(cachekit.prefill(model, tokens(1, 9))) == 3
