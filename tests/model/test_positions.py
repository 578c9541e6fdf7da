"""Models whose positions end, or whose rotary frequencies follow the longest row of a batch."""

import pytest
import torch

import cachekit
from cachekit import CacheError
from tests import zoo
from tests.helpers import FIVE, LOGITS, as_stock, close, left_padded, longrope, oracle, served, steer, tokens

DOORS = {
    "prefill": lambda model, most: cachekit.prefill(model, tokens(1, most + 1)),
    "step": lambda model, most: cachekit.prefill(model, tokens(1, most)).step([4]),
    "request": lambda model, most: list(cachekit.Batcher(model).add(tokens(1, most - 2), max_new_tokens=9)),
    "score": lambda model, most: cachekit.score(model, [(tokens(1, most), [4, 5])]),
    "generate": lambda model, most: cachekit.prefill(model, tokens(1, most - 2)).generate(max_new_tokens=9),
    "drafts": lambda model, most: cachekit.prefill(model, tokens(1, 2).repeat(1, most // 2 - 1)).generate(
        max_new_tokens=9, prompt_lookup_num_tokens=3
    ),
}


@pytest.mark.parametrize(
    ("name", "most", "door"),
    [
        *(("gpt2", 512, door) for door in DOORS),
        *((name, 512, "step") for name in ("opt", "bart", "gptj", "ctrl", "marian")),
        ("roberta", 511, "step"),
    ],
)
def test_no_position_past_a_table_reaches_torch(name, most, door):
    """On CUDA it would kill the process, where a CPU raises an error of torch's."""
    model = zoo.tiny_model(name)
    with pytest.raises(CacheError, match=f"positions for {most}") as refusal:
        DOORS[door](model, most)
    assert refusal.value.__context__ is None
    close(cachekit.prefill(model, tokens(1, most)).logits, oracle(model, tokens(1, most)))


def dynamic():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    return zoo.tiny_model("llama", rope_parameters=rope, max_position_embeddings=16)


@pytest.mark.parametrize("pads", [(0, 6, 20), (16, 18)], ids=["long", "growing long"])
def test_with_dynamic_frequencies_each_row_is_as_if_alone(pads):
    ids, mask = tokens(len(pads), 30), left_padded(30, *pads)
    rows = [dynamic().generate(row[None, pad:], **FIVE) for row, pad in zip(ids, pads, strict=True)]
    expected = torch.cat([torch.stack(row.logits) for row in rows], 1)
    with served():
        close(torch.stack(dynamic().generate(ids, attention_mask=mask, **FIVE).logits), expected)
    list(cachekit.decode(state := cachekit.prefill(dynamic(), ids, mask), max_new_tokens=4))
    close(state.logits, expected[-1])


def test_rows_that_must_share_a_forward_are_refused_on_both_sides_of_the_threshold():
    ids, mask = tokens(2, 16), left_padded(16, 0, 9)
    (model := longrope()).model.layers[0].register_forward_hook(steer)
    state = cachekit.prefill(model, ids, mask)
    with pytest.raises(CacheError, match="Run those apart"):
        state.step([4, 5])
    assert state.length == 16
    call = as_stock(
        lambda: model.generate(ids[:, :12], attention_mask=mask[:, :12], max_new_tokens=5, **LOGITS), compile=True
    )
    assert "different rotary frequencies" in call.reason
