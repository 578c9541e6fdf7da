"""Speculation under the patch. In a small vocabulary chance finds and accepts drafts, so these tests steer them."""

import copy
from contextlib import nullcontext

import pytest
import torch

import cachekit
from tests.dequantized import Trail
from tests.helpers import MEMORY, PACKED, close, forwards
from tests.shallow import shallow

CACHES = {
    "full": ("llama", 8, {}),
    "static": ("qwen2", 8, {"cache_implementation": "static"}),
    "sliding": ("mistral", 8, {}),
    "mamba": ("mamba2", 8, {}),
    "recurrent": ("qwen3_5_text", 8, {}),
    "hybrid": ("falcon_h1", 8, {}),
    "packed": ("qwen2", 56, MEMORY["packed"]),
    "packed-hybrid": ("falcon_h1", 8, MEMORY["packed"]),
}
LARGE, LENGTH = 8000, 70
SHORT, LONG = 3, 20  # a step of more than 16 tokens takes another path


@pytest.fixture(autouse=True)
def patched():
    with cachekit.patch():
        yield


class Run:
    """Calls to `generate` that continue one another, each checked against the oracle."""

    def __init__(self, kind, vocab):
        name, window, self.options = CACHES[kind]
        self.model, self.given = shallow(name, window, vocab), self.options
        self.trail = Trail(self.model, PACKED) if "packed" in kind else None
        # No token repeats unless the vocabulary is too small.
        self.ids = 3 + torch.randperm(LARGE, generator=torch.Generator().manual_seed(0))[None, :LENGTH] % (vocab - 3)

    def recording(self):
        return self.trail.recording() if self.trail else nullcontext()

    def warm(self):
        with self.recording():
            self.given = {"cache": cachekit.prefill(self.model, self.ids[:, :-5], **self.options).cache}

    def generate(self, count, script=None, **how):
        """Returns the length of each draft. A `script` holds the tokens to choose, whatever the logits say."""
        start, cache = self.ids.shape[1], self.given.get("cache")
        held = 0 if cache is None else cache.get_seq_length()
        how |= {"return_dict_in_generate": True, "output_logits": True}
        if script is not None:
            how["logits_processor"] = [following(script, start)]
        # max_new_tokens would shorten the last drafts.
        how["stopping_criteria"] = [lambda ids, *args, **kwargs: torch.tensor([ids.shape[1] >= start + count])]
        with self.recording(), forwards(self.model) as seen:
            result = self.model.generate(self.ids, max_new_tokens=count + 2 * LONG, **self.given, **how)
        sizes = [size for _, size in seen]
        assert isinstance(result.cache, cachekit.Cache) and (cache is None or result.cache is cache)
        self.ids, self.given, logits = result.sequences, {"cache": result.cache}, torch.cat(result.logits)
        fed = self.ids[:, :-1]
        assert result.cache.get_seq_length() == fed.shape[1]
        expected = self.trail.replay(result.cache, fed) if self.trail else self.model(fed, use_cache=False).logits
        close(logits, expected[0, start - 1 :])
        assert self.ids[0, start:].tolist() == (script or logits.argmax(-1).tolist())
        while held < start - 1:  # what the cache lacked of the prompt is fed once
            held += sizes.pop(0)
        assert held == start - 1
        return [size - 1 for size in sizes]


def following(script, start):
    def process(ids, scores):
        # Prompt lookup would drop a draft that an infinite penalty forbids.
        wanted = script[min(ids.shape[1] - start, len(script) - 1)]
        return scores + 1000 * (torch.arange(scores.shape[1]) == wanted)

    return process


def drafter(model, length):
    model = copy.deepcopy(model)
    model.generation_config.update(
        num_assistant_tokens=length, num_assistant_tokens_schedule="constant", assistant_confidence_threshold=0.0
    )
    return model


@pytest.mark.parametrize(("length", "warm"), [(SHORT, True), (LONG, False)])
@pytest.mark.parametrize("kind", CACHES)
def test_looked_up_drafts_missing_rejected_accepted_and_cut_short(kind, length, warm):
    run = Run(kind, LARGE)
    if warm:
        run.warm()
    prompt = run.ids[0].tolist()
    new = [token for token in range(3, 200) if token not in prompt]
    # Each round's tokens, and the draft that the token before them finds.
    rounds = [
        ([prompt[0]], 0),
        ([new[0]], length),
        ([prompt[10]], 0),
        ([*prompt[11 : 11 + length], prompt[40]], length),
        ([*prompt[41:43], new[1]], length),
        ([prompt[5]], 0),
        ([*prompt[6 : 5 + length], prompt[45]], length),
    ]
    script = [token for chosen, _ in rounds for token in chosen]
    assert run.generate(len(script), script, prompt_lookup_num_tokens=length) == [draft for _, draft in rounds]
    # The next call starts with a draft, on the cache that this one left.
    run.ids = torch.cat([run.ids, run.ids[:, 47:48]], 1)
    assert run.generate(2, [prompt[48], new[2]], prompt_lookup_num_tokens=length) == [length]


@pytest.mark.parametrize(("vocab", "length"), [(16, LONG), (128, SHORT), (LARGE, 10)])
@pytest.mark.parametrize("kind", ["sliding", "hybrid", "packed"])
def test_prompt_lookup_left_to_chance(kind, vocab, length):
    drafts = Run(kind, vocab).generate(5, prompt_lookup_num_tokens=length)
    assert max(drafts) == (0 if vocab == LARGE else length)


@pytest.mark.parametrize(
    ("kind", "vocab", "length", "warm"),
    [
        ("full", 128, LONG, False),
        ("sliding", 16, LONG, True),
        ("recurrent", LARGE, SHORT, False),
        ("hybrid", 16, SHORT, True),
        ("packed", LARGE, LONG, True),
    ],
)
def test_a_model_accepts_its_own_drafts(kind, vocab, length, warm):
    run = Run(kind, vocab)
    if warm:
        run.warm()
    drafts = run.generate(length + 2, assistant_model=drafter(run.model, length))
    assert drafts == [length] * 2


@pytest.mark.parametrize(
    ("kind", "length", "warm"),
    [
        ("full", SHORT, True),
        ("sliding", LONG, False),
        ("recurrent", LONG, True),
        ("hybrid", SHORT, False),
        ("packed", LONG, False),
    ],
)
def test_another_models_drafts_are_all_rejected(kind, length, warm):
    run = Run(kind, LARGE)
    if warm:
        run.warm()
    assert run.generate(3, assistant_model=drafter(shallow("llama", 8, LARGE, seed=1), length)) == [length] * 3


def test_a_quantized_cache_can_be_saved_after_a_long_draft(tmp_path):
    run = Run("packed", LARGE)
    prompt = run.ids[0].tolist()
    run.generate(42, prompt[:42], prompt_lookup_num_tokens=40)
    state = cachekit.prefill(run.model, run.ids, **run.given)
    state.save(tmp_path / "state")
    close(cachekit.load(tmp_path / "state", run.model).logits, state.logits)
