"""What forks, stored prefixes and unequal prompts cost, each as a ratio: `python -m tests.benchmarks.sharing`."""

import statistics
import time

import torch
from transformers import AutoModelForCausalLM

import cachekit
from tests.helpers import SMOL, fed, forwards, tiny


def ids(rows, length, vocab=49152):
    return torch.randint(3, vocab, (rows, length))


def forks(model, **options):
    state = cachekit.prefill(model, ids(1, 4000), **options)
    many = state.fork(64)
    many.step(ids(1, 64)[0])
    return many.cache.nbytes / state.cache.nbytes


def questions(model):
    store, prefix, sizes = cachekit.PrefixCache(1 << 40), ids(1, 2000), []
    for question in ids(8, 20):
        store.prefill(model, torch.cat([prefix, question[None]], 1))
        sizes.append(store.nbytes)
    return sizes[-1] / sizes[0]


def unequal(model):
    lengths = torch.tensor([400, *torch.randint(5, 70, (29,))])
    mask = torch.arange(400) >= 400 - lengths[:, None]
    with forwards(model) as seen:
        cachekit.prefill(model, ids(30, 400, model.config.vocab_size), mask)
    return fed(seen) / int(lengths.sum())


def in_turns(ours, peer, prompts):
    """The median ratio of their times."""

    def seconds(call, prompt):
        started = time.perf_counter()
        call(prompt)
        return time.perf_counter() - started

    return statistics.median(seconds(ours, prompt) / seconds(peer, prompt) for prompt in prompts)


def miss(model):
    """On a tiny model, where the forward hides the least."""
    store, vocab = cachekit.PrefixCache(1 << 40), model.config.vocab_size
    for _ in range(20):
        store.prefill(model, ids(500, 12, 77))
    prompts = ids(51, 12, vocab)
    prompts[:, 0] = torch.arange(77, 128)  # no stored prefix begins with these
    empty = lambda prompt: cachekit.PrefixCache(1 << 40).prefill(model, prompt)  # noqa: E731
    return in_turns(lambda prompt: store.prefill(model, prompt), empty, prompts[:, None])


def batch(model):
    stored = lambda prompt: cachekit.PrefixCache(1 << 40).prefill(model, prompt)  # noqa: E731
    return in_turns(stored, lambda prompt: cachekit.prefill(model, prompt), [ids(512, 8) for _ in range(3)])


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    smol = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    print("| | over | ratio |\n|---|---|---|")
    for label, peer, measure in [
        ("Bytes of 64 forks of 4,000 tokens, each stepped once", "the prompt's", lambda: forks(smol)),
        ("The same at 4 bits", "the prompt's", lambda: forks(smol, cache_implementation="quantized")),
        ("Bytes of a store with eight 20-token questions on 2,000 tokens", "one question's", lambda: questions(smol)),
        ("Tokens fed for 30 prompts of 5 to 400 tokens", "their real tokens", lambda: unequal(smol)),
        ("The same on a tiny Qwen3.5, a hybrid", "their real tokens", lambda: unequal(tiny("qwen3_5_text"))),
        ("Time of a miss among 10,000 prefixes, on a tiny Llama", "an empty store's", lambda: miss(tiny("llama"))),
        ("Time of 512 prompts of 8 tokens through the store", "a plain prefill's", lambda: batch(smol)),
    ]:
        print(f"| {label} | {peer} | {measure():.2f} |", flush=True)
