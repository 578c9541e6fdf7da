"""What conversations gain in five turns of a pipeline, and what they cost in calls that never go on from another.

MODEL has a chat template. The peer is the patch with `prefix_cache=False`.
"""

import statistics
import time
from random import Random
from typing import Annotated

import torch
import transformers
from typer import Option

import cachekit
from benchmarks.harness import generate, take_turns
from benchmarks.tasks import TASKS
from cachekit.cli.bench.models import describe
from cachekit.cli.bench.options import Setup
from cachekit.cli.options import Model
from cachekit.formatting import table

TURNS = [TASKS["answer"].turns[0], "When is the Sunday boat?", "Can I bring my dog?", "And a bicycle?", "Sum that up."]
MODES = {"cachekit": None, "prefix_cache=False": False}
PROMPT, REPLY = 40, 50


def chat(pipeline, mode):
    messages, started = [], time.perf_counter()
    with cachekit.patch(strict=True, prefix_cache=mode) as patch:
        for text in TURNS:
            messages = [*messages, {"role": "user", "content": text}]
            messages = pipeline(messages, max_new_tokens=REPLY, do_sample=False)[0]["generated_text"]
    counts = {name: [getattr(call, name) for call in patch.calls] for name in ("prompt_tokens", "computed")}
    return counts | {"seconds": time.perf_counter() - started}


def miss(model, mode, ids):
    with cachekit.patch(strict=True, prefix_cache=mode, lookahead=False):
        generate(model, ids, REPLY, do_sample=False, eos_token_id=None)


def measure(
    name: Model,
    threads: Annotated[int, Option(min=1, help="For each contender.")] = 2,
    rounds: Annotated[int, Option(min=1, help="Calls that never hit, after one that is discarded.")] = 15,
):
    torch.set_num_threads(threads)
    pipeline = transformers.pipeline("text-generation", name, device="cpu")
    model, random = pipeline.model, Random(0)
    prompts = [torch.tensor([random.choices(range(model.config.vocab_size), k=PROMPT)]) for _ in range(rounds + 1)]
    runs, _ = take_turns({own: lambda ids, mode=mode: miss(model, mode, ids) for own, mode in MODES.items()}, prompts)
    ratios = [ours.seconds / theirs.seconds for ours, theirs in zip(*runs.values(), strict=True)][1:]
    return {
        "setup": describe(Setup(name, threads=threads), model),
        "contenders": {own: chat(pipeline, mode) for own, mode in MODES.items()},
        "miss_ratio": statistics.median(ratios),
    }


def render(report):
    lines = [["", "prompt tokens", "computed", "seconds"]]
    for name, found in report["contenders"].items():
        lines.append([name, str(found["prompt_tokens"]), str(found["computed"]), f"{found['seconds']:.1f}"])
    return (
        f"{table(lines)}\nA call of {REPLY} new tokens that never hits takes {report['miss_ratio']:.3f} times as long."
    )
