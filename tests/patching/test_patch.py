import gc
import subprocess
import sys

import pytest
import torch
from transformers import DynamicCache, GenerationMixin

import cachekit
from cachekit import CacheError
from tests import zoo
from tests.helpers import CORE, LOGITS, close, fed, forwards, left_padded, served, tiny, tokens

IDS, MASK = tokens(2, 20), left_padded(20, 0, 6)
STRATEGIES = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 30},
    "samples": {"do_sample": True, "num_return_sequences": 3},
    "beams": {"num_beams": 4, "num_return_sequences": 2},
    "beam-sampling": {"num_beams": 3, "do_sample": True},
    "static": {"cache_implementation": "static"},
}


def generate(model, ids=IDS, **options):
    torch.manual_seed(0)
    return model.generate(ids, **{"attention_mask": MASK, "max_new_tokens": 12, **options})


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        *((name, strategy) for name in CORE for strategy in ("greedy", "beams")),
        *(
            (name, strategy)
            for name in ("gemma2", "falcon_h1")
            for strategy in list(STRATEGIES)[1:]
            if strategy != "beams"
        ),
    ],
)
def test_stocks_tokens_from_one_prefill(name, strategy):
    model, options = tiny(name), STRATEGIES[strategy]
    expected = generate(model, **LOGITS, **options)
    with served(), forwards(model) as seen:
        found = generate(model, **LOGITS, **options)
    assert torch.equal(found.sequences, expected.sequences) and isinstance(found.cache, cachekit.Cache)
    close(torch.stack(found.logits), torch.stack(expected.logits))
    assert fed(seen[:2]) == int(MASK.sum()) and [count for _, count in seen[2:]] == [1] * 11


def test_equal_rows_are_prefilled_once():
    with cachekit.patch(), forwards(tiny("llama")) as seen:
        found = generate(tiny("llama"), IDS[[0, 1, 0]], attention_mask=None)
    assert sum(rows * count for rows, count in seen if count > 1) == 40
    assert torch.equal(found, generate(tiny("llama"), IDS[[0, 1, 0]], attention_mask=None))


def test_streamers_scores_and_embeddings():
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.tensor(-1))

    model, runs = tiny("mistral"), []
    embeds = model.get_input_embeddings()(IDS)
    for patched in (False, True):
        if patched:
            cachekit.patch()
        options = {"streamer": (streamer := Streamer()), "return_dict_in_generate": True, "output_scores": True}
        scores = torch.stack(generate(model, **options).scores)
        runs.append(
            (scores, [item.tolist() for item in streamer], generate(model, None, inputs_embeds=embeds).tolist())
        )
    cachekit.unpatch()
    close(runs[1][0], runs[0][0])
    assert runs[1][1:] == runs[0][1:]


@pytest.mark.parametrize("options", [lambda: {"use_cache": False}, lambda: {"cache": DynamicCache()}])
def test_what_is_not_served_goes_to_stock(options):
    with cachekit.patch():
        found = generate(tiny("llama"), return_dict_in_generate=True, **options())
    assert not isinstance(found.cache, cachekit.Cache) and torch.equal(found.sequences, generate(tiny("llama")))


def test_a_passed_cache_wins_over_the_checkpoints_choice():
    model = zoo.tiny_model("gemma2")
    expected = generate(model)
    model.generation_config.cache_implementation = "static"
    assert torch.equal(generate(model, cache=cachekit.prepare_cache(model), cache_implementation=None), expected)
    with cachekit.patch():
        assert torch.equal(generate(model, past_key_values=(cache := cachekit.prepare_cache(model))), expected)
    assert cache.get_seq_length() == 31


def test_a_static_cache_is_sized_for_each_call_and_max_cache_len_is_a_floor():
    options = {"cache_implementation": "static", "return_dict_in_generate": True, "attention_mask": None}
    with cachekit.patch():
        sizes = [generate(tiny("llama"), tokens(1, n), max_cache_len=8, **options).cache.nbytes for n in (400, 10)]
    assert sizes == [512 * 1024, 256 * 1024]


def test_patches_nest_and_undo_themselves():
    before = dict(vars(GenerationMixin))
    with cachekit.patch():
        cachekit.patch()
        cachekit.unpatch()
        assert isinstance(generate(tiny("llama"), return_dict_in_generate=True).cache, cachekit.Cache)
    cachekit.unpatch()
    assert dict(vars(GenerationMixin)) == before


def test_a_hook_that_has_changed_stops_the_patch(monkeypatch):
    monkeypatch.setattr(GenerationMixin, "_prefill", lambda self, other: None)
    before = dict(vars(GenerationMixin))
    with pytest.raises(CacheError, match=r"_prefill .* nothing was patched"):
        cachekit.patch()
    assert dict(vars(GenerationMixin)) == before


@pytest.mark.slow
def test_importing_changes_nothing_and_the_last_cache_takes_its_hooks_along():
    script = """
import gc, sys, cachekit
assert "torch" not in sys.modules
from transformers import AttentionInterface, GenerationMixin, LlamaConfig, masking_utils
def facts():
    return [dict(vars(owner)) for owner in (AttentionInterface, GenerationMixin, masking_utils)]
before = facts()
from cachekit import *
assert facts() == before
cache = Cache(plan_cache(LlamaConfig()))
assert facts() != before
del cache
gc.collect()
assert facts() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_patch_gives_generate_a_prefix_store():
    model, store = tiny("bamba"), cachekit.PrefixCache(10**8)
    with cachekit.patch(prefix_cache=store):
        first = generate(model, IDS[:1], attention_mask=None)
        gc.collect()
        with forwards(model) as seen:
            second = generate(model, ids := torch.cat([first, IDS[1:, :5]], 1), attention_mask=None)
    assert fed(seen) == 6 + 11 and store.hits == 1 and torch.equal(second, generate(model, ids, attention_mask=None))
