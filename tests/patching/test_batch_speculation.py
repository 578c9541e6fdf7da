"""`generate` with drafts on a batch. transformers refuses that, so the oracle is its `generate` with no drafts."""

from types import SimpleNamespace

import pytest
import torch

import cachekit
from cachekit import CacheError
from tests.batching.helpers import SAMPLED, near_twin, words
from tests.helpers import LOGITS, MEMORY, close, forwards, left_padded, longrope, oracle, served, set_up, tiny, tokens

IDS, MASK = tokens(3, 7).repeat(1, 3), left_padded(21, 0, 5, 12)
PLAIN = {"attention_mask": MASK, "max_new_tokens": 16, "eos_token_id": None, "pad_token_id": 0}
LOOKUP = {"prompt_lookup_num_tokens": 3}


def drafted_by(model):
    return {"assistant_model": near_twin(model, 0.05), "num_assistant_tokens": 4, "assistant_confidence_threshold": 0}


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text", "falcon_h1", "deepseek_v3"])
def test_greedy_gives_greedys_tokens_and_logits_in_fewer_forwards(name):
    model = tiny(name)
    expected = model.generate(IDS, **PLAIN, **LOGITS)
    with pytest.raises(ValueError, match="batch_size = 1"):
        model.generate(IDS, **PLAIN, **LOOKUP)
    for drafts in (LOOKUP, drafted_by(model)):
        with served() as patch, forwards(model) as seen:
            found = model.generate(IDS, **PLAIN, **LOGITS, **drafts)
        assert found.sequences.tolist() == expected.sequences.tolist() and len(patch.calls) == 1
        close(torch.stack(found.logits), torch.stack(expected.logits))
    assert len(seen) < 14


def test_processors_stops_scores_and_the_stream_are_as_without_drafts():
    model, columns = tiny("llama"), []
    options = {**PLAIN, "repetition_penalty": 1.5, "no_repeat_ngram_size": 3, "min_new_tokens": 2}
    free = model.generate(IDS, **options)[:, 21:]
    options |= {"eos_token_id": [int(free[0, 4]), int(free[2, 11])], "stop_strings": words().decode(free[1, 7:9])}
    options |= {"tokenizer": words(), "return_dict_in_generate": True, "output_scores": True}
    expected = model.generate(IDS, **options)
    streamer = SimpleNamespace(put=columns.append, end=lambda: columns.append(None))
    with served():
        found = model.generate(IDS, **options, **drafted_by(model), streamer=streamer)
    assert found.sequences.tolist() == expected.sequences.tolist() and found.sequences.shape[1] < 21 + 16
    assert torch.stack(columns[1:-1], 1).tolist() == found.sequences[:, 21:].tolist() and columns[-1] is None
    real = (found.sequences[:, 21:] != 0).T
    close(torch.stack(found.scores)[real], torch.stack(expected.scores)[real])
    assert not torch.stack(found.scores)[~real].any() and found.logits is None


@pytest.mark.parametrize("kind", [("sliding", "growing"), ("hybrid", "static"), ("full", "packed")], ids=str)
def test_the_cache_goes_on_in_the_next_call(kind):
    model, memory, tolerance = set_up(kind)
    cache, stop = cachekit.prepare_cache(model, **memory), int(model.generate(IDS, **PLAIN)[1, 24])
    with served() as patch:
        first = model.generate(IDS, cache=cache, **PLAIN | {"eos_token_id": stop}, **drafted_by(model))
        assert cache.get_seq_length() == first.shape[1] - 1
        mask = left_padded(first.shape[1], 0, 5, 12)
        second = model.generate(first, cache=cache, **PLAIN | {"attention_mask": mask}, **LOOKUP, **LOGITS)
    assert patch.calls[1].computed == 3
    close(second.logits[0], oracle(model, first, mask), tolerance)


def test_a_state_and_a_store_serve_it_too():
    model, store = tiny("falcon_h1"), cachekit.PrefixCache(1e8)
    expected, options = model.generate(IDS, **PLAIN), {"max_new_tokens": 16, "eos_token_id": None, **LOOKUP}
    assert torch.equal(cachekit.prefill(model, IDS, MASK).generate(**options), expected)
    with served(prefix_cache=store, **MEMORY["static"]) as patch:
        for _ in range(2):
            assert torch.equal(model.generate(IDS, **PLAIN, **LOOKUP), expected)
    assert patch.calls[1].computed == 0


def test_rows_cross_a_rotary_threshold_each_in_its_own_time():
    model = longrope(24)
    with served():
        found = model.generate(IDS, **PLAIN, **LOGITS, **drafted_by(model))
    close(found.logits[-1], oracle(model, found.sequences[:, :-1], left_padded(36, 0, 5, 12)))


def test_samples_follow_the_models_distribution():
    """The mean log-probability of the sampled tokens would rise if drafts were favoured."""
    model, ids = tiny("llama"), IDS[:1].repeat(150, 1)
    torch.manual_seed(0)
    with served():
        found = model.generate(
            ids, **PLAIN | {"attention_mask": None, "max_new_tokens": 5}, **SAMPLED, **drafted_by(model)
        )
    logits = model(found, use_cache=False).logits[:, 20:-1] / SAMPLED["temperature"]
    logprobs = logits.where(logits >= logits.topk(20).values[..., -1:], -1e4).log_softmax(2)
    mean = (logprobs.exp() * logprobs).sum(2)
    spread = ((logprobs.exp() * logprobs**2).sum(2) - mean**2).sum().sqrt()
    assert abs((logprobs.gather(2, found[:, 21:, None])[..., 0] - mean).sum()) < 3.3 * spread


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("full", {"logits_processor": [lambda ids, scores: scores]}, "function would not be called in step"),
        ("full", {"prefix_allowed_tokens_fn": lambda row, ids: [4]}, "PrefixConstrained"),
        ("full", {"output_hidden_states": True}, "left to it: .*hidden"),
        ("stock", {}, "cannot speculate"),
    ],
)
def test_what_needs_rows_in_step_is_refused_before_any_forward(kind, options, message):
    model = set_up((kind, "growing"))[0]
    with cachekit.patch(), forwards(model) as seen, pytest.raises(CacheError, match=message):
        model.generate(IDS, **PLAIN, **LOOKUP, **options)
    assert not seen
