"""`generate_until` on tiny models. The oracle is lm-eval's `hf` at its default batch size of 1."""

import string
from functools import cache
from types import SimpleNamespace

import pytest
import tokenizers
import transformers

from tests import media_zoo, zoo

pytest.importorskip("lm_eval")

from lm_eval.models.huggingface import HFLM

from cachekit.lm_eval import CachekitLM

TEXTS = ["def f():\n", "a", "<s>One, two.\n", "A much longer text than the others.\n\n"]


@cache
def letters():
    """One token a character, after a start token."""
    words = ["<pad>", "<s>", "</s>", *string.printable, *map(chr, range(200, 225))]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(words, range(128), strict=True)), []))
    inner.decoder = tokenizers.decoders.Fuse()
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def replies(kind, model, asked, **arguments):
    requests = [SimpleNamespace(args=(text, {"max_gen_toks": 8, **options})) for text, options in asked]
    return kind(pretrained=model, tokenizer=letters(), **arguments).generate_until(requests, disable_tqdm=True)


def assert_as_hf(model, options, **arguments):
    """Each text with each of `options`. Returns the replies."""
    asked = [(text, own) for own in options for text in TEXTS]
    expected = replies(HFLM, model, asked, **arguments)
    assert replies(CachekitLM, model, asked, **arguments) == expected
    return expected


def test_stop_sequences_see_only_the_reply():
    model = zoo.tiny_model("llama")
    reply = assert_as_hf(model, [{}])[0]
    found = assert_as_hf(model, [{"until": until} for until in (["\n" + reply[0]], [reply[3:5], "zz"], [""])])
    assert found[0] == reply and len(found[len(TEXTS)]) < 4


@pytest.mark.parametrize(("models", "name"), [(zoo, "llama"), (media_zoo, "t5")], ids=["causal", "encoder"])
def test_each_request_has_its_own_limit(models, name):
    visible = {"suppress_tokens": [0, 1, 2]}  # so that a reply's length shows
    limits = [{"max_gen_toks": 3, **visible}, {"max_length": 42, **visible}]
    found = assert_as_hf(models.tiny_model(name), limits, max_length=64)
    assert len(set(map(len, found))) > 2


def test_a_checkpoints_limit_and_a_cut_context_are_as_in_hf():
    model = zoo.tiny_model("llama")
    assert_as_hf(model, [{}], max_length=20)
    model.generation_config.max_new_tokens = 3
    assert max(map(len, assert_as_hf(model, [{}]))) == 3


def test_what_comes_before_the_end_of_thinking_is_dropped():
    model = zoo.tiny_model("llama")
    reply = assert_as_hf(model, [{}])[0]
    for end in (reply[2], letters().convert_tokens_to_ids(reply[2]), letters().pad_token_id):
        assert_as_hf(model, [{"until": [reply[5]]}], think_end_token=end)
