"""How a step's time and the cache grow with length, on tiny models: `python -m tests.growth`."""

import statistics
import time

import torch

import cachekit
from cachekit.formatting import format_bytes
from tests import zoo
from tests.helpers import tokens

LENGTHS = (8_000, 20_000, 80_000)
CASES = {
    "full": ("llama", {}),
    "full, 4-bit": ("llama", {"cache_implementation": "quantized"}),
    "sliding": ("mistral", {}),
    "recurrent": ("mamba2", {}),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| layers |", " | ".join(f"{length:,} tokens" for length in LENGTHS), "|\n" + "|---" * 4 + "|")
    for label, (name, options) in CASES.items():
        model, states = zoo.tiny_model(name, window=512, num_hidden_layers=2), []
        state = cachekit.prefill(model, tokens(1, 1), **options)
        for length in LENGTHS:
            state.extend(tokens(1, length - state.length))
            states.append(state.fork())
        seconds = [[] for _ in states]
        for token in tokens(200, 1):
            for state, own in zip(states, seconds, strict=True):
                started = time.perf_counter()
                state.step(token)
                own.append(time.perf_counter() - started)
        cells = [
            f"{statistics.median(own) * 1000:.2f} ms, {format_bytes(s.cache.nbytes)}"
            for s, own in zip(states, seconds, strict=True)
        ]
        print(f"| {label} |", " | ".join(cells), "|", flush=True)
