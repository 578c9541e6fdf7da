"""The oracle for a request, and a count of cache memory that does not trust the batcher's own."""

import copy
import weakref
from functools import cache

import tokenizers
import torch
import transformers

import cachekit
from cachekit.memory.pages import Page
from cachekit.memory.parts import BatchState
from tests import rounding, zoo
from tests.helpers import close, tokens

SAMPLED = {"do_sample": True, "temperature": 1.5, "top_k": 20}


def ids(length, seed=0):
    return tokens(1, length, seed)[0].tolist()


def seeded(seed):
    return torch.Generator().manual_seed(seed)


@cache
def words():
    """A tokenizer for the tiny models, in which token 7 is "w7."."""
    unknown = "abcdef"  # stop strings need a tokenizer that can spell this
    names = ["<pad>", unknown, "<end>", *(f"w{token}." for token in range(3, zoo.VOCAB))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, unknown))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\."), "merged_with_previous")
    inner.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="<end>")


def near_twin(model, noise=0.15):
    """A draft model that is right most of the time."""
    twin = copy.deepcopy(model)
    weight = twin.get_output_embeddings().weight
    weight.data += noise * weight.std() * torch.randn(weight.shape, generator=seeded(0))
    return twin


def alone(model, prompt, seed=None, cache=None, **options):
    """What `decode` makes of one prompt."""
    inputs = prompt if isinstance(prompt, dict) else {"input_ids": torch.tensor([prompt])}
    state = cachekit.prefill(model, **inputs, **cache or {})
    return [int(token) for token in cachekit.decode(state, generator=seed and seeded(seed), **options)]


def predictions(model, context, continuation):
    """The log-probabilities before each token of `continuation`, with no cache."""
    logits = model(torch.tensor([context + continuation]), use_cache=False).logits[0]
    return logits[len(context) - 1 : -1].float().log_softmax(-1)


def logprobs(model, context, continuation, near=None):
    """See `logits_along` for `near`."""
    exact = predictions(model, context, continuation)[range(len(continuation)), continuation]
    possible = rounding.possible_logits(model, torch.tensor(context + continuation)[:-1], len(context) - 1)
    pairs = zip(possible, continuation, strict=True)
    return rounding.chosen(exact, [[logits.log_softmax(0)[token] for logits in own] for own, token in pairs], near)


def assert_as_alone(model, request, prompt, tolerance=1e-3, **options):
    """On a quantized cache the tokens may differ, so there only their log-probabilities are compared."""
    assert request.error is None
    close(found := torch.tensor(request.logprobs), logprobs(model, prompt, request.tokens, found), tolerance)
    if not rounding.forwards:
        expected = alone(model, prompt, **options)
        assert request.tokens == (expected[: len(request.tokens)] if request.finish_reason == "cancelled" else expected)


class Meter:
    """The bytes of all pages and bundles that are made while it is on."""

    def __init__(self, monkeypatch):
        self.now = self.peak = 0
        for cls, size in ((Page, lambda page: page.data.nbytes), (BatchState, lambda batch_state: batch_state.nbytes)):
            monkeypatch.setattr(cls, "__init__", self._counting(cls.__init__, size))

    def _counting(self, init, size):
        def counted(block, *args, **kwargs):
            init(block, *args, **kwargs)
            self._add(nbytes := size(block))
            weakref.finalize(block, self._add, -nbytes)

        return counted

    def _add(self, nbytes):
        self.now += nbytes
        self.peak = max(self.peak, self.now)
