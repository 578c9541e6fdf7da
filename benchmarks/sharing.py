"""What forks, stored prefixes and unequal prompts cost, each as a ratio."""

import statistics
from functools import partial

import torch

import cachekit
from benchmarks.harness import ROUNDS, take_turns
from cachekit.cli.bench.models import describe, load
from cachekit.cli.bench.options import Setup
from cachekit.cli.bench.report import results_table
from tests.helpers import fed, forwards, tiny

FORKS, FORKED, SHARED, LONGEST, STORED, PROMPTS = 64, 4000, 2000, 400, 10_000, 512


def ids(model, rows, length, vocab=None):
    return torch.randint(3, vocab or model.config.vocab_size, (rows, length))


def forks(model, **options):
    state = cachekit.prefill(model, ids(model, 1, FORKED), **options)
    many = state.fork(FORKS)
    many.step(ids(model, 1, FORKS)[0])
    return many.cache.nbytes / state.cache.nbytes


def questions(model):
    store, prefix, sizes = cachekit.PrefixCache(1 << 40), ids(model, 1, SHARED), []
    for question in ids(model, 8, 20):
        store.prefill(model, torch.cat([prefix, question[None]], 1))
        sizes.append(store.nbytes)
    return sizes[-1] / sizes[0]


def unequal(model):
    lengths = torch.tensor([LONGEST, *torch.randint(5, 70, (29,))])
    mask = torch.arange(LONGEST) >= LONGEST - lengths[:, None]
    with forwards(model) as seen:
        cachekit.prefill(model, ids(model, 30, LONGEST), mask)
    return fed(seen) / int(lengths.sum())


def time_ratio(ours, peer, prompts, device):
    """The median, turn by turn. A state is let go inside its turn, or those of all turns would pile up."""
    ways = {"ours": lambda prompt: ours(prompt).length, "peer": lambda prompt: peer(prompt).length}
    runs, failures = take_turns(ways, prompts, device)
    for result in failures.values():
        raise cachekit.CacheError(result["failed"])
    return statistics.median(a.seconds / b.seconds for a, b in zip(runs["ours"], runs["peer"], strict=True))


def through_an_empty_store(model, prompt):
    return cachekit.PrefixCache(1 << 40).prefill(model, prompt)


def miss(model):
    """On a tiny model, where the forward hides the least."""
    store = cachekit.PrefixCache(1 << 40)
    for _ in range(STORED // 500):
        store.prefill(model, ids(model, 500, 12, vocab=77))
    prompts = ids(model, 51, 12)
    prompts[:, 0] = torch.arange(77, 128)  # no stored prefix begins with these
    full, empty = partial(store.prefill, model), partial(through_an_empty_store, model)
    return time_ratio(full, empty, prompts[:, None], model.device)


def batch(model):
    stored, plain = partial(through_an_empty_store, model), partial(cachekit.prefill, model)
    return time_ratio(stored, plain, [ids(model, PROMPTS, 8) for _ in range(ROUNDS)], model.device)


def measure(setup: Setup):
    model, _ = load(setup)
    torch.manual_seed(0)
    rows = [
        (f"Bytes of {FORKS} forks of {FORKED:,} tokens, each stepped once", "the prompt's", forks(model)),
        ("The same at 4 bits", "the prompt's", forks(model, cache_implementation="quantized")),
        (f"Bytes of a store with eight 20-token questions on {SHARED:,} tokens", "one question's", questions(model)),
        (f"Tokens fed for 30 prompts of 5 to {LONGEST} tokens", "their real tokens", unequal(model)),
        ("The same on a tiny Qwen3.5, a hybrid", "their real tokens", unequal(tiny("qwen3_5_text"))),
        (f"Time of a miss among {STORED:,} prefixes, on a tiny Llama", "an empty store's", miss(tiny("llama"))),
        (f"Time of {PROMPTS} prompts of 8 tokens through the store", "a plain prefill's", batch(model)),
    ]
    results = {label: {"over": peer, "ratio": ratio} for label, peer, ratio in rows}
    return {"setup": describe(setup, model), "contenders": results}


def render(report):
    return results_table(report["contenders"], {"over": "{over}", "ratio": "{ratio:.2f}"})
