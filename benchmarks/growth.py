"""How a step's time and the cache grow with length, on tiny models."""

import statistics

import torch

import cachekit
from benchmarks.harness import take_turns
from cachekit.cli.bench.report import results_table, size
from tests import zoo
from tests.helpers import tokens

LENGTHS, STEPS = (8_000, 20_000, 80_000), 200
CASES = {
    "full": ("llama", {}),
    "full, 4-bit": ("llama", {"cache_implementation": "quantized"}),
    "sliding": ("mistral", {}),
    "recurrent": ("mamba2", {}),
}
ROLLING, TURNS = 1024, 20


def growing(label, name, options):
    """A state at each length. They then take turns to step."""
    model, states = zoo.tiny_model(name, window=512, num_hidden_layers=2), {}
    state = cachekit.prefill(model, tokens(1, 1), lookahead=False, **options)
    for length in LENGTHS:
        state.extend(tokens(1, length - state.length))
        states[f"{label}, {length:,} tokens"] = state.fork()
    runs, results = take_turns({row: state.step for row, state in states.items()}, tokens(STEPS, 1))
    for row, own in runs.items():
        step_ms = 1000 * statistics.median(run.seconds for run in own)
        results[row] = {"step_ms": step_ms, "cache_bytes": states[row].cache.nbytes}
    return results


def rolling():
    """A state at each of three ages. They then take turns to decode through two rolls."""
    model = zoo.tiny_model("gpt2", max_position_embeddings=ROLLING, num_hidden_layers=2)
    state, states = (
        cachekit.prefill(model, tokens(1, ROLLING), lookahead=False, cache_config={"rolling_length": ROLLING}),
        {},
    )
    for age in range(1, TURNS + 1):
        if age in (1, TURNS // 2, TURNS):
            states[f"rolling, after {age * ROLLING:,}"] = state.fork()
        list(cachekit.decode(state, max_new_tokens=ROLLING, eos_token_id=None))
    steps = {row: state.step for row, state in states.items()}
    runs, results = take_turns(steps, tokens(ROLLING - 4, 1), meter=lambda row: lambda: states[row].cache.nbytes)
    for row, own in runs.items():
        step_ms = 1000 * statistics.mean(run.seconds for run in own)
        results[row] = {"step_ms": step_ms, "cache_bytes": max(run.reading for run in own)}
    return results


def measure():
    torch.set_num_threads(1)
    results = {}
    for label, (name, options) in CASES.items():
        results |= growing(label, name, options)
    return {"setup": {"model": "tiny", "threads": 1}, "contenders": results | rolling()}


def render(report):
    table = results_table(report["contenders"], {"ms a step": "{step_ms:.2f}", "cache": size("cache_bytes")})
    return f"{table}\nA step is the median. When rolling it is the mean, rolls included, and the cache is the largest."
