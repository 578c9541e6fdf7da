"""A token that overflows float16 spoils the keys of the tokens before it in its forward. Nobody else may get those."""

import pytest
import torch

import cachekit
from cachekit import Batcher, PrefixCache
from tests import zoo
from tests.batching.helpers import ids
from tests.helpers import close, greedy, oracle, served

BAD = 125
SYSTEM = ids(80)
SPOILT, CLEAN = [*SYSTEM, BAD, 7], [*SYSTEM, 5, 6]


def overflowing(name="llama"):
    """The weights and all other tokens are fine."""
    model = zoo.tiny_model(name, num_hidden_layers=2).half()
    table, values = model.model.embed_tokens.weight, model.model.layers[0].self_attn.v_proj.weight
    table[:, 0], table[BAD, 0], values[:, 0] = 0, 50, 60000
    model.generation_config.suppress_tokens = [BAD]
    assert oracle(model, torch.tensor([SPOILT])).isnan().all()
    return model


def assert_clean(model, logits, row=CLEAN):
    """As near to the oracle as float16 is to float32."""
    expected = oracle(model, torch.tensor([row]))
    close(logits, expected, 3 * float((oracle(model.float(), torch.tensor([row])) - expected).abs().max()))
    model.half()


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_the_store_and_its_folder_keep_none(name, tmp_path):
    model, store = overflowing(name), PrefixCache(1e8, directory=tmp_path)
    store.prefill(model, torch.tensor([SPOILT]))
    with served(prefix_cache=store):
        model.generate(torch.tensor([SPOILT]), max_new_tokens=2)
        model.generate(torch.tensor([SPOILT]), max_new_tokens=2, prompt_lookup_num_tokens=2)
    list(Batcher(model, prefix_cache=store).add(SPOILT, max_new_tokens=2))
    cachekit.score(model, [(SPOILT, [4])], prefix_cache=store)
    store.flush()
    assert all(entry.sequence.length <= 80 for entry in store.prefixes._entries)
    for own in (PrefixCache(0, directory=tmp_path), store):
        assert_clean(model, own.prefill(model, torch.tensor([CLEAN])).logits)


def test_no_other_request_gets_them():
    batcher = Batcher(model := overflowing(), max_new_tokens=3)
    batcher.add(SPOILT)
    batcher.step()
    assert list(batcher.add(CLEAN)) == greedy(model, torch.tensor([CLEAN]), 3)[0, 82:].tolist()


def test_a_rewind_a_warm_cache_and_a_later_pair_compute_them_again(tmp_path):
    (state := cachekit.prefill(model := overflowing(), torch.tensor([SPOILT]))).save(tmp_path / "state")
    assert_clean(model, cachekit.prefill(model, torch.tensor([CLEAN]), cache=state.fork().cache).logits)
    for own in (cachekit.prefill(model, torch.tensor([SPOILT])), cachekit.load(tmp_path / "state", model)):
        own.rewind(70)
        assert_clean(model, own.logits, SYSTEM[:70])
    later = [*SYSTEM, 126]
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("cachekit.api.score._TOKENS", 0)  # so that each pair goes on from the one before
        found = cachekit.score(model, [(SPOILT, [4]), (later, [4])])[1].logprobs
    close(found, cachekit.score(model, [(later, [4])])[0].logprobs, 1e-5)


def test_a_drafted_token_that_overflows_spoils_nothing(monkeypatch):
    model = overflowing()
    monkeypatch.setattr("cachekit.batching.drafts.looked_up", lambda ids, ngram, count: [4, BAD] * 10)
    request = Batcher(model, max_new_tokens=24, prompt_lookup_num_tokens=20).add(CLEAN)
    assert list(request) == list(Batcher(model, max_new_tokens=24).add(CLEAN))
