"""How a step's time and the cache grow with length, on tiny models: `python -m tests.benchmarks.growth`."""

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
ROLLING, TURNS = 1024, 20


def rolling():
    """A state at each of three ages, which then take turns to decode through two rolls."""
    model = zoo.tiny_model("gpt2", max_position_embeddings=ROLLING, num_hidden_layers=2)
    state, states = cachekit.prefill(model, tokens(1, ROLLING), cache_config={"rolling_length": ROLLING}), {}
    for age in range(1, TURNS + 1):
        if age in (1, TURNS // 2, TURNS):
            states[age * ROLLING] = state.fork()
        list(cachekit.decode(state, max_new_tokens=ROLLING, eos_token_id=None))
    seconds, sizes = ({age: [] for age in states} for _ in range(2))
    for token in tokens(ROLLING - 4, 1):
        for age, own in states.items():
            started = time.perf_counter()
            own.step(token)
            seconds[age].append(time.perf_counter() - started)
            sizes[age].append(own.cache.nbytes)
    for age in states:
        print(f"rolling, after {age:,}: {statistics.mean(seconds[age]) * 1000:.2f} ms, {format_bytes(max(sizes[age]))}")


def growing():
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


if __name__ == "__main__":
    torch.set_num_threads(1)
    growing()
    rolling()
