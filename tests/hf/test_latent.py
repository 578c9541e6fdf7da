"""Latent attention, folded."""

from unittest import mock

import pytest
import torch

import cachekit
from cachekit.attention.cpu import attend_on_cpu
from cachekit.attention.exact import Weighting
from cachekit.graphs import replay
from cachekit.hf import latent
from cachekit.plan.packing import Packing
from tests import zoo
from tests.attention.test_attention import written_out
from tests.helpers import assert_right, forwards, left_padded, tokens
from tests.memory.stored import Stored
from tests.shallow import shallow

pytestmark = pytest.mark.filterwarnings("error:cachekit")


def stepped(model, **options):
    state = cachekit.prefill(model, tokens(2, 50), left_padded(50, 0, 9), prefill_chunk_size=20, **options)
    for token in tokens(3, 2):
        state.step(token)
    assert_right(model, state)
    return state


def expansions():
    return mock.patch.object(latent.Expansion, "made", autospec=True, side_effect=latent.Expansion.made)


@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v3"])
def test_a_latent_model_with_experts_is_direct_and_all_native(name):
    stepped(model := zoo.tiny_model(name, num_hidden_layers=2))
    assert [(bool(own.step.reach), own.graph.in_torch) for own in replay.replays_of(model).values()] == [(True, [])]


@pytest.mark.parametrize("name", ["minicpm3", "deepseek_v32"])
def test_a_bare_step_expands_nothing(name):
    model, ids = shallow(name), tokens(1, 24)
    model(ids[:, :20], cache=(cache := cachekit.prepare_cache(model)))
    with expansions() as made:
        found = torch.cat([model(own, cache=cache).logits for own in ids[:, 20:].split([3, 1], 1)], 1)
    assert not made.called
    torch.testing.assert_close(found, model(ids, use_cache=False).logits[:, 20:], atol=1e-3, rtol=0)


def with_lora(model, linear):
    import peft

    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False), model)


@pytest.mark.parametrize(
    "change",
    [
        with_lora,
        lambda model, linear: setattr(linear, "bias", torch.nn.Parameter(torch.randn(linear.out_features))),
        lambda model, linear: linear.register_forward_hook(lambda module, args, output: output * 2),
        lambda model, linear: setattr(linear, "forward", lambda x: x @ linear.weight.T * 2),
    ],
    ids=["lora", "bias", "hook", "forward"],
)
def test_a_projection_that_is_more_than_a_matrix_is_honoured(change):
    stepped(model := zoo.tiny_model("minicpm3", num_hidden_layers=1))
    change(model, model.model.layers[0].self_attn.kv_b_proj)
    stepped(model.eval())


def test_a_fold_that_differs_is_dropped():
    model = zoo.tiny_model("minicpm3", num_hidden_layers=1, qk_nope_head_dim=12)  # which no other test has checked
    wrong = mock.patch.object(latent, "attend_folded", lambda *args, fold=latent.attend_folded: fold(*args) * 1.2)
    with wrong, pytest.warns(UserWarning, match="expands this model's latent"):
        stepped(model)


@pytest.mark.parametrize(
    ("packing", "widths", "length", "new", "shown"),
    [
        (None, (64, 16), 600, 3, 0.1),
        (None, (20, 0), 30, 1, None),
        (Packing(), (128, 64), 300, 2, None),
        (Packing("native", 2, 8, 12, 3, 2), (20, 10), 60, 2, 0.5),
        (Packing("fp8", 8, 8, 16, 3, 0), (32, 32), 60, 1, None),
    ],
)
def test_the_kernel_matches_float64(packing, widths, length, new, shown):
    torch.manual_seed(0)
    stored = Stored(None, packing)
    for count in (length, new):
        span = stored.add(*(torch.randn(2, 1, count, width) for width in widths))
    query, mask = torch.randn(2, 5, new, sum(widths)), torch.ones(1, 1, new, span.count).tril(length).bool()
    if shown:
        mask = mask & (torch.rand(2, 1, new, span.count) < shown)
    if shown and not packing:  # so that it shows if a hidden entry is read
        hidden = int((~mask[0, 0].any(0)).nonzero()[0])
        span.columns.exact.entries[0].run.pages[0].view("keys", 1)[0, hidden] = torch.nan
    found = attend_on_cpu(query, span, Weighting(0.1, mask if shown else None, causal=not shown, latent=True))
    kept, rotary = (own.nan_to_num() for own in span.ordered())
    expected = written_out(query, torch.cat([kept, rotary], 3), kept, Weighting(0.1, mask))
    torch.testing.assert_close(found.double(), expected, atol=1e-3 if packing else 1e-5, rtol=0)


def test_long_rows_are_read_one_by_one_so_that_their_history_is_expanded_less_often():
    model = zoo.tiny_model("deepseek_v3", num_hidden_layers=1, max_position_embeddings=1024)
    with forwards(model) as seen:
        state = cachekit.prefill(model, tokens(3, 520))
    assert seen == [(1, 512), (1, 8)] * 3
    assert_right(model, state)
