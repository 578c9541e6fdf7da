"""transformers' causal mapping."""

import copy
from functools import partial
from tempfile import TemporaryDirectory

import torch

import cachekit
from cachekit.graphs.replay import replays_of
from cachekit.model.profile import Profile
from tests import zoo
from tests.helpers import MEMORY, Counting, left_padded, oracle, tokens
from tests.masked import choices, masked_logits
from tests.sweep.verdicts import LOGITS, agree, generated, last_step, packed, patched, verdict, worst

IDS, MASK = tokens(2, 21), left_padded(21, 0, 6)
REASONS = {
    "bounded already": "bounded",
    "indexer": "indexed",
    "attention code": "gathers",
    "outside its attention": "gathers",
    "a bias or a mask": "bias",
}
names, build = zoo.architectures, zoo.tiny_model


def judged(model, state):
    return verdict(state.logits, oracle(model, state.tokens, state.attention_mask))


def decoded(model, mask=None, **options):
    state = cachekit.prefill(model, IDS, mask, **options)
    for token in tokens(12, 2, seed=1):
        state.step(token)
    return state


def stock(name, model, notes, **options):
    result = model.generate(IDS.to(model.device), max_new_tokens=12, use_cache=True, **LOGITS, **options)
    expected = [oracle(model, ids) for ids in (IDS, result.sequences[:, :-1])]
    return verdict(torch.stack([result.logits[0], result.logits[-1]]), torch.stack(expected)).lower()


def stock_quantized(name, model, notes):
    stock(name, model, notes, cache_implementation="quantized", cache_config={"q_group_size": 8})
    return "runs"


def growing(name, model, notes):
    state = decoded(model, prefill_chunk_size=8)
    if "stock" in {layer.kind for layer in state.cache.plan.layers}:
        notes.append("served through transformers' own growing layers")
    return judged(model, state)


def quantized(name, model, notes):
    model, ids = build(name, window=56).to(model.device), tokens(2, 100)
    return packed(partial(cachekit.prefill, model, ids[:, :80]), ids[:, 80:])


def beams(name, model, notes):
    state = cachekit.prefill(model, IDS)
    for step in range(10):
        state.select([[0, 0, 1, 1], [1, 0, 3, 3], [0, 0, 2, 3]][min(step, 2)])
        state.step(tokens(1, 4, step)[0])
    return judged(model, state)


def rewind(name, model, notes):
    state, verdicts = decoded(model), set()
    for length in (31, 22, 6):
        state.rewind(length)
        verdicts.add(judged(model, state))
    return worst(verdicts)


def save(name, model, notes):
    with TemporaryDirectory() as folder:
        decoded(model).save(f"{folder}/state")
        (state := cachekit.load(f"{folder}/state", model)).step([4, 5])
    return judged(model, state)


def store(name, model, notes):
    prefixes = cachekit.PrefixCache(10**8)
    prefixes.prefill(model, IDS[:1, :15])
    state = prefixes.prefill(model, IDS[:1])
    return judged(model, state) if prefixes.tokens_reused == 15 else "MISSES"


def batched(model, **options):
    """Rows of unequal length that begin alike. They join and leave at different steps, in repeating text."""
    stem, batcher = tokens(1, 6)[0].tolist() * 4, cachekit.Batcher(model, eos_token_id=None, do_sample=False, **options)
    prompts, requests = [[*stem, 4, 5], [*stem, *range(6, 12), *stem[:3]], stem[2:9]], []
    for prompt, count in zip(prompts, (9, 4, 8), strict=True):
        requests.append(batcher.add(prompt, max_new_tokens=count, logprobs=5))
        batcher.step()
    batcher.run()
    rows = [torch.tensor([prompt + own.tokens[:-1]]) for prompt, own in zip(prompts, requests, strict=True)]
    return worst(last_step(own, oracle(model, row)[0]) for own, row in zip(requests, rows, strict=True))


def drafts(name, model, notes):
    """Lookup, whose drafts are mostly wrong here, and the model as its own draft model, whose drafts are right."""
    options = {"assistant_model": model, "num_assistant_tokens": 3, "assistant_confidence_threshold": 0}
    return worst([batched(model, prompt_lookup_num_tokens=3, max_matching_ngram_size=1), batched(model, **options)])


def score(name, model, notes):
    pairs = [(IDS[0], IDS[1, :11]), (IDS[0], IDS[1, 5:8]), (IDS[0, :18], IDS[1, 2:5]), (IDS[1, :2], IDS[0, :2])]
    expected = [oracle(model, torch.cat(pair)[None, :-1])[0].log_softmax(0)[pair[1][-1]] for pair in pairs]
    return verdict(torch.stack([own.logprobs[-1] for own in cachekit.score(model, pairs)]), torch.stack(expected))


def rolling(name, model, notes):
    state = decoded(model, MASK, cache_config={"rolling_length": 22})
    return judged(model, state) if state.length <= 22 else "GROWS"


def compress(name, model, notes):
    state = cachekit.prefill(model, tokens(1, 50))
    try:
        with choices() as kept:
            state.compress(0.6)
    except cachekit.CacheError as error:
        return next((f"refused ({word})" for text, word in REASONS.items() if text in str(error)), "refused")
    verdicts = set()
    for count in (1, 20, 3):
        state.extend(tokens(1, count, count))
        verdicts.add(verdict(state.logits[0], masked_logits(model, state.tokens, kept[0])[-1]))
    return worst(verdicts)


def patch(name, model, notes):
    def call(**options):
        return lambda: generated(copy.deepcopy(model), inputs=IDS, max_new_tokens=12, **options)

    def alone(found):
        rows = [generated(copy.deepcopy(model), inputs=row, max_new_tokens=12) for row in (IDS[:1], IDS[1:, 6:])]
        return all(agree(found[: len(own), row], own[:, 0]) for row, own in enumerate(rows))

    calls = {
        "greedy": (call(), None),
        "padded": (call(attention_mask=MASK), alone),
        "beams": (call(num_beams=3), None),
        # Where stock's static cache is wrong, its default one has the last word.
        "static": (call(cache_implementation="static"), lambda found: agree(found, call()())),
    }
    return patched(calls, notes)


def compiled(name, model, notes):
    """With no graph beyond those of its first step."""
    compiler = Counting()
    (state := cachekit.prefill(model, IDS, padding_for(model), compile_config=compiler.config)).step([4, 5])
    graphs = len(compiler.graphs)
    for token in tokens(12, 2, seed=1):
        state.step(token)
    torch._dynamo.reset()
    return judged(model, state) if len(compiler.graphs) == graphs and compiler.runs else "WRONG"


def replayed(name, model, notes):
    state = cachekit.prefill(model, IDS, padding_for(model))
    list(cachekit.decode(state, max_new_tokens=12, eos_token_id=None))
    result = judged(model, state)
    if state.inner.engine.tally.replayed < 12:
        return "eager" if result == "right" else result
    first, *_ = replays_of(model).values()
    return result if result != "right" else "direct" if first.step.reach else "masked"


def padding_for(model):
    """Rows that cannot share a forward would take a graph each."""
    return None if Profile(model).why_no_padding(40) else MASK


CHECKS = {
    "stock": stock,
    "stock static": lambda *case: stock(*case, cache_implementation="static"),
    "stock quantized": stock_quantized,
    "growing": growing,
    "static": lambda name, model, notes: judged(model, decoded(model, **MEMORY["static"])),
    "quantized": quantized,
    "padding": lambda name, model, notes: judged(model, decoded(model, MASK)),
    "beams": beams,
    "rewind": rewind,
    "save": save,
    "store": store,
    "batcher": lambda name, model, notes: batched(model),
    "drafts": drafts,
    "score": score,
    "rolling": rolling,
    "compress": compress,
    "patch": patch,
    "compiled": compiled,
    "replayed": replayed,
}
