"""Whole calls as people make them, on stock, under the patch and on llama.cpp, with whole and with quantized weights.

MODEL is a SmolLM2. llama.cpp needs what it does for `engines`. The time runs from the call to its last token.
"""

import copy
import statistics
import time
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import gguf
import torch

import cachekit
from benchmarks.llama_cpp import gguf_type, server, write_gguf
from benchmarks.replies import SAMPLED, SERVER_SAMPLING, Case, Reply, prompt_of, race
from benchmarks.tasks import TASKS
from cachekit.cli.bench.models import describe
from cachekit.cli.bench.options import Setup, chosen
from cachekit.cli.bench.report import results_table
from cachekit.cli.loading import load_model
from cachekit.cli.options import Dtype, Model
from cachekit.cli.planning import weights_of
from cachekit.kernels.products import fast_products

CALLS = ("chat", "summarise", "edit Python")
OURS = {"stock": None, "cachekit": None, "cachekit 8-bit": 8, "cachekit 4-bit": 4}
THEIRS = {"llama.cpp": None, "llama.cpp Q8_0": "Q8_0", "llama.cpp Q4_0": "Q4_0"}
SCORED = 512  # tokens of prose, for the error


def timed(call, *arguments):
    started = time.perf_counter()
    tokens = call(*arguments)
    return Reply(len(tokens) / (time.perf_counter() - started), [tokens])


def by_generate(model, context, count, ids, is_sampled):
    torch.manual_seed(0)
    options = {"do_sample": True, **SAMPLED} if is_sampled else {"do_sample": False}
    with context():
        return model.generate(torch.tensor([ids]), max_new_tokens=count, **options)[0, len(ids) :].tolist()


def by_llama_cpp(complete, count, ids, is_sampled):
    return complete(ids, count, ignore_eos=False, seed=0, **SERVER_SAMPLING if is_sampled else {})["tokens"]


@torch.no_grad()
def predictions(model, ids):
    with fast_products(model.device, model.dtype, ids.shape[1]):
        return model(ids).logits.float().log_softmax(-1)


@torch.no_grad()
def rounded_as(kind, model):
    """A copy with the weights of that file. llama.cpp also rounds its activations, which this leaves out."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if own := gguf_type(name, weight, kind):
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.float().numpy(), own), own)))
    return model


def measure(name: Model, case: Case):
    torch.set_num_threads(case.threads)
    model, tokenizer = load_model(setup := Setup(name, Dtype.auto, threads=case.threads))
    exact = predictions(model, text := torch.tensor([tokenizer(topics["objects"])["input_ids"][:SCORED]]))
    ways, found = {}, {}
    with TemporaryDirectory() as folder, ExitStack() as stack:
        for own in chosen(OURS | THEIRS, case.only):
            if own in OURS:
                source = replace(setup, weight_bits=OURS[own])
                twin, size = (
                    load_model(source)[0] if OURS[own] else model,
                    weights_of(source, model.config, model.dtype),
                )
                way = partial(
                    by_generate, twin, nullcontext if own == "stock" else partial(cachekit.patch, strict=True)
                )
            else:
                write_gguf(model, tokenizer, path := Path(folder, own), THEIRS[own])
                twin, size = rounded_as(THEIRS[own], model), path.stat().st_size
                way = partial(by_llama_cpp, stack.enter_context(server(path, "", case.threads)))
            kl = (exact.exp() * (exact - predictions(twin, text))).sum(-1).mean()
            ways[own], found[own] = partial(timed, way, case.tokens), {"mib": size / 2**20, "kl": float(kl)}
            if own != "stock":  # so that the first task does not pay for the process's first recordings
                ways[own](tokenizer("One, two, three, four. " * 8)["input_ids"], False)
        for task in CALLS:
            speeds = race(ways, case.rounds, prompt_of(tokenizer, TASKS[task]), TASKS[task].is_sampled)["speeds"]
            for own, speed in speeds.items():
                found[own][task] = speed
    for own in found.values():
        own["mean"] = statistics.geometric_mean(own[task] for task in CALLS)
    return {"setup": describe(setup, model), "workload": asdict(case), "contenders": found}


def render(report):
    speeds = {task: f"{{{task}:.1f}}" for task in (*CALLS, "mean")}
    columns = speeds | {"weights, MiB": "{mib:.0f}", "mean KL": "{kl:.4f}"}
    return f"tokens a second, with the prompt's time\n{results_table(report['contenders'], columns)}"
