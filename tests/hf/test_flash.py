"""Models with flash attention, on a GPU if there is one. A stand-in with flash-attn's arguments takes its place."""

import copy

import pytest
import torch
from transformers import modeling_flash_attention_utils as utils

import cachekit
from tests.helpers import FIVE, as_stock, assert_right, close, left_padded, oracle, tokens
from tests.shallow import shallow

pytestmark = pytest.mark.filterwarnings("error:cachekit")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAMES = ["llama", "mistral", "gemma2", "falcon_h1", "deepseek_v3"]


@pytest.fixture
def queries(monkeypatch):
    """The longest row's number of queries, for each call of the stand-in."""
    seen = []

    def attend(q, k, v, softmax_scale, causal, window_size, softcap):
        """One row, `[tokens, heads, width]`. The last query is lined up with the last key."""
        k, v = (own.repeat_interleave(q.shape[1] // k.shape[1], 1) for own in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * (softmax_scale or q.shape[2] ** -0.5)
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        age = (torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))).to(q.device)
        left, right = window_size[0], 0 if causal else window_size[1]
        hidden = ((age > left) & (left >= 0)) | ((-age > right) & (right >= 0))
        return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), v)

    def flash_attn_func(
        q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, deterministic=False
    ):
        assert all(type(own) is torch.Tensor for own in (q, k, v))
        seen.append(q.shape[1])
        return torch.stack(
            [attend(*row, softmax_scale, causal, window_size, softcap) for row in zip(q, k, v, strict=True)]
        )

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=(-1, -1), softcap=0.0, deterministic=False,
    ):  # fmt: skip
        seen.append(int(max_seqlen_q))
        rows = [
            own.split(ends.diff().tolist()) for own, ends in ((q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k))
        ]
        return torch.cat([attend(*row, softmax_scale, causal, window_size, softcap) for row in zip(*rows, strict=True)])

    found = flash_attn_func, flash_attn_varlen_func, None, utils._pad_input, utils._unpad_input
    monkeypatch.setattr(utils, "_lazy_imports", lambda *args, **kwargs: found)
    monkeypatch.setattr(utils, "_loaded_implementation", None)
    return seen


def models(name):
    """With eager attention, which honours all that flash attention does, and with that."""
    plain, flash = (copy.deepcopy(shallow(name)).to(DEVICE) for _ in range(2))
    plain.config._attn_implementation, flash.config._attn_implementation = "eager", "flash_attention_2"
    return plain, flash


@pytest.mark.parametrize("name", NAMES)
def test_prompts_go_through_it_and_steps_through_replays(queries, name):
    plain, model = models(name)
    state = cachekit.prefill(model, tokens(2, 60), left_padded(60, 0, 7), prefill_chunk_size=20)
    assert_right(plain, state)
    assert max(queries) == 20
    queries.clear()
    list(cachekit.decode(state, max_new_tokens=12, eos_token_id=None))
    state.extend(tokens(2, 3))
    assert_right(plain, state)
    assert not queries and state.inner.engine.tally.replayed >= 10


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"output_hidden_states": True}])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generate_is_served(queries, name, options):
    model, ids, mask = models(name)[1], tokens(2, 30).to(DEVICE), left_padded(30, 0, 7).to(DEVICE)
    assert as_stock(lambda: model.generate(ids, attention_mask=mask, **FIVE, **options)).replayed >= 3


def test_a_window_that_the_model_does_not_pass_on_is_left_to_it(queries):
    model = models("gemma2")[1]
    model.model.layers[0].self_attn.sliding_window = 4
    assert as_stock(lambda: model.generate(tokens(1, 30).to(DEVICE), **FIVE)).replayed == 0


def test_bare_calls_on_padded_rows(queries):
    (plain, model), ids, mask = models("llama"), tokens(2, 24).to(DEVICE), left_padded(24, 0, 7).to(DEVICE)
    cache, positions = cachekit.prepare_cache(model), (mask.cumsum(1) - 1).clamp(min=0)
    for start, stop in ((0, 20), (20, 23), (23, 24)):
        given = {"attention_mask": mask[:, :stop], "position_ids": positions[:, start:stop]}
        logits = model(ids[:, start:stop], cache=cache, **given).logits[:, -1]
        close(logits, oracle(plain, ids[:, :stop], mask[:, :stop]))
    assert 1 not in queries
