"""Models with an encoder, and those whose own `generate` or forward makes the prompt."""

from tempfile import TemporaryDirectory

import torch

import cachekit
from tests import media_zoo
from tests.helpers import on_device
from tests.media_zoo import text
from tests.media_zoo.recipe import Encoded
from tests.sweep.verdicts import generated, last_step, packed, patched, verdict, worst

build = media_zoo.tiny_model
REPLY = torch.tensor([text(24, 4), text(24, 5)])


def names():
    return media_zoo.names(Encoded)


def inputs(name, model, seeds=(0, 1), short=True):
    return on_device(model, media_zoo.RECIPES[name].inputs(model, list(seeds), short))


def prefilled(name, model, prefill=cachekit.prefill, seeds=(0, 1), **options):
    given = inputs(name, model, seeds, len(seeds) > 1)
    given.pop("tgt_lang", None)  # only the model's own generate reads it
    if name == "pop2piano":  # and passes these on as embeddings
        given["inputs_embeds"] = given.pop("input_features")
    return prefill(model, **given, **options), given


def oracle(model, given, ids):
    side = "decoder_" if model.config.is_encoder_decoder else ""
    return model(**{**given, side + "input_ids": ids.to(model.device)}, use_cache=False).logits[:, -1]


def state(name, model, notes):
    state, given = prefilled(name, model)
    for token in REPLY.T[:10]:
        state.step(token)
    state.extend(REPLY[:, 10:14])
    return verdict(state.logits, oracle(model, given, state.tokens))


def quantized(name, model, notes):
    model = build(name, window=56).to(model.device)

    def extended(**options):
        (state := prefilled(name, model, **options)[0]).extend(REPLY.repeat(1, 3))
        return state

    return packed(extended, REPLY[:, :10])


def saved(name, model, notes):
    state, given = prefilled(name, model)
    state.extend(REPLY[:, :12])
    with TemporaryDirectory() as folder:
        state.save(f"{folder}/state")
        state = cachekit.load(f"{folder}/state", model)
    state.select([1, 1, 0])
    verdicts = []
    for length in (state.length - 2, 1):
        state.rewind(length)
        verdicts.append(verdict(state.logits, oracle(model, given, state.tokens[[2, 0]])[[1, 1, 0]]))
    return worst(verdicts)


def store(name, model, notes):
    prefixes, verdicts = cachekit.PrefixCache(10**8), []
    for seed, hits in [(0, 0), (1, 0), (0, 1)]:
        state, given = prefilled(name, model, prefixes.prefill, [seed])
        state.step(REPLY[:1, 0])
        verdicts.append(
            verdict(state.logits, oracle(model, given, state.tokens)) if prefixes.hits == hits else "MISSES"
        )
    return worst(verdicts)


def batcher(name, model, notes):
    """Each request has another input, and they join at different steps."""
    batcher, cases = cachekit.Batcher(model, eos_token_id=None, do_sample=False, max_new_tokens=6), []
    for seed in range(3):
        state, given = prefilled(name, model, seeds=[seed])
        cases.append((batcher.add(given, logprobs=5), given, state.tokens[0].tolist()))
        batcher.step()
    batcher.run()
    return worst(
        last_step(own, oracle(model, given, torch.tensor([start + own.tokens[:-1]]))[0]) for own, given, start in cases
    )


def patch(name, model, notes):
    def call(short=False, **options):
        return lambda: generated(model, **inputs(name, model, short=short), max_new_tokens=10, **options), None

    return patched({"greedy": call(), "padded": call(short=True), "beams": call(num_beams=2)}, notes)


CHECKS = {"state": state, "quantized": quantized, "save": saved, "store": store, "batcher": batcher, "patch": patch}
