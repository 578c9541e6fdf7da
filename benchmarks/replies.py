"""Tokens a second in real replies to twelve tasks, with and without lookahead, and beside llama.cpp.

MODEL is a SmolLM2. llama.cpp needs what it does for `engines`. The time runs from a reply's first token to its last.
"""

import statistics
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

import torch
import transformers
from typer import Option

import cachekit
from benchmarks.engines import clock
from benchmarks.harness import take_turns
from benchmarks.tasks import TASKS
from cachekit.cli.bench.models import describe
from cachekit.cli.bench.options import Only, Setup, Tokens, chosen
from cachekit.cli.options import Model
from cachekit.formatting import table

OURS, PLAIN, ROWS = "cachekit", "lookahead=False", 32
SERVERS = {"llama.cpp": "", "llama.cpp n-grams": "--spec-type ngram-simple"}
SAMPLED = {"temperature": 0.7, "top_p": 0.9}
SERVER_SAMPLING = {**SAMPLED, "samplers": ["temperature", "top_k", "top_p"], "top_k": 50}  # as transformers samples


@dataclass(frozen=True)
class Case:
    tokens: Tokens = 128
    threads: Annotated[int, Option(min=1, help="For each contender.")] = 2
    rounds: Annotated[int, Option(min=1, help="Turns of each contender on each task.")] = 3
    only: Only = None


class Reply(NamedTuple):
    speed: float  # tokens a second
    tokens: list
    steps: int | None = None


def prompt_of(tokenizer, task):
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(task.turns)]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def by_cachekit(model, lookahead, count, rows, is_sampled, **options):
    ids = torch.tensor(rows)
    options |= {"do_sample": True, **SAMPLED} if is_sampled else {"do_sample": False}
    torch.manual_seed(0)
    with cachekit.patch(strict=True, lookahead=lookahead) as patch, clock() as times:
        new = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)[
            :, ids.shape[1] :
        ]
    return Reply((new.numel() - len(new)) / (times[-1] - times[1]), new.tolist(), patch.calls[-1].steps)


def by_llama_cpp(complete, count, rows, is_sampled):
    """It makes its own reply, which parts from ours at the first near-tie or draw."""
    sampling = SERVER_SAMPLING if is_sampled else {}
    reply = complete(rows[0], count, reuse=True, ignore_eos=False, seed=0, **sampling)
    return Reply(1000 * (len(reply["tokens"]) - 1) / reply["timings"]["predicted_ms"], [reply["tokens"]])


def servers(model, tokenizer, case, names, folder, stack):
    from benchmarks.llama_cpp import server, write_gguf

    write_gguf(model, tokenizer, path := Path(folder, "model.gguf"))
    started = {name: stack.enter_context(server(path, SERVERS[name], case.threads)) for name in names}
    return {name: partial(by_llama_cpp, complete, case.tokens) for name, complete in started.items()}


def race(ways, rounds, *arguments, **options):
    runs, failures = take_turns(
        {name: lambda _, way=way: way(*arguments, **options) for name, way in ways.items()}, range(rounds)
    )
    if failures:
        raise RuntimeError(failures)
    replies = {name: [run.output for run in own] for name, own in runs.items()}
    found = {"speeds": {name: statistics.median(reply.speed for reply in own) for name, own in replies.items()}}
    if ours := replies.get(OURS):
        found["gains"] = {
            name: statistics.median(mine.speed / theirs.speed for mine, theirs in zip(ours, own, strict=True))
            for name, own in replies.items()
            if name != OURS
        }
        found |= {"tokens": len(ours[-1].tokens[0]), "steps": ours[-1].steps}
        found["same_tokens"] = all(own.tokens == ours[0].tokens for own in ours + replies.get(PLAIN, []))
    return found


def measure(name: Model, case: Case):
    torch.set_num_threads(case.threads)
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    names = chosen(dict.fromkeys([OURS, PLAIN, *SERVERS]), case.only)
    ours = {
        own: partial(by_cachekit, model, mode, case.tokens)
        for own, mode in ((OURS, None), (PLAIN, False))
        if own in names
    }
    # So that the first task does not pay for the process's first recordings.
    counting = [tokenizer("One, two, three, four. " * 8)["input_ids"]]
    by_cachekit(model, None, case.tokens, counting, False, eos_token_id=None)
    with TemporaryDirectory() as folder, ExitStack() as stack:
        others = [own for own in SERVERS if own in names]
        ways = ours | (servers(model, tokenizer, case, others, folder, stack) if others else {})
        tasks = {
            own: race(ways, case.rounds, [prompt_of(tokenizer, task)], task.is_sampled) for own, task in TASKS.items()
        }
    short = {own: partial(way.func, *way.args[:2], min(case.tokens, 24)) for own, way in ours.items()}
    batch = race(short, case.rounds, [prompt_of(tokenizer, TASKS["story"])], True, num_return_sequences=ROWS)
    return {
        "setup": describe(Setup(name, threads=case.threads), model),
        "workload": asdict(case),
        "tasks": tasks | {"geometric mean": mean_of(list(tasks.values())), f"{ROWS} at once": batch},
    }


def mean_of(results):
    kinds = [kind for kind in ("speeds", "gains") if kind in results[0]]
    return {
        kind: {name: statistics.geometric_mean(own[kind][name] for own in results) for name in results[0][kind]}
        for kind in kinds
    }


def render(report):
    names = list(report["tasks"]["geometric mean"]["speeds"])
    lines = [["tokens a second (our gain)", *names, "tokens", "steps", "same tokens"]]
    for task, found in report["tasks"].items():
        gains = {name: f" ({gain:.2f})" for name, gain in found.get("gains", {}).items()}
        cells = [
            f"{found['speeds'][name]:.1f}{gains.get(name, '')}" if name in found["speeds"] else "" for name in names
        ]
        lines.append([task, *cells, *(str(found.get(key, "")) for key in ("tokens", "steps", "same_tokens"))])
    return table(lines)
