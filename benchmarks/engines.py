"""A step of transformers, cachekit, llama.cpp and CTranslate2, in turns, on the same weights in the checkpoint's dtype.

MODEL is a SmolLM2, a T5 or a Whisper. It needs gguf, ctranslate2, and on PATH a `llama-server` that was built for this
processor. llama.cpp takes only the first kind, and CTranslate2 computes in float32, as it has no 16-bit code for a CPU.
"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated
from unittest import mock

import torch
import transformers
from typer import Option

import cachekit
from benchmarks.harness import CPU, take_turns
from cachekit.cli.bench.models import describe
from cachekit.cli.bench.options import Setup, Tokens, Workload, chosen
from cachekit.cli.bench.report import results_table
from cachekit.cli.bench.speed import bandwidth, step_bytes
from cachekit.cli.options import Model
from cachekit.errors import CacheError

SAMPLED = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1}
CACHES = {"": "", " q8_0": "-ctk q8_0 -ctv q8_0", " q4_0": "-ctk q4_0 -ctv q4_0"}  # those need flash attention
FLOOR = "floor"  # the time to read the weights and the cache
COLUMNS = {
    "ms a step (range)": "{step_ms:.1f} ({least_ms:.1f}-{most_ms:.1f})",
    "over cachekit's": "{ratio:.2f}",
    "first token, s": "{first_seconds:.3f}",
}


@dataclass(frozen=True)
class Case:
    tokens: Tokens = 64
    threads: Annotated[int, Option(min=1, help="For each contender.")] = 2
    rounds: Annotated[int, Option(min=1, help="Turns of each contender, after one that is discarded.")] = 5
    beams: Annotated[int, Option(min=1, help="Beams for each row.")] = 1
    variants: Annotated[bool, Option("--variants", help="Add cachekit with sampling, and with a LoRA.")] = False
    quantized: Annotated[bool, Option("--quantized", help="Add contenders with quantized caches.")] = False


@contextmanager
def clock():
    """Notes when each token was chosen. A criterion or streamer of its own would be an option of the call."""
    times, is_met = [time.perf_counter()], transformers.MaxLengthCriteria.__call__

    def noting(*args, **kwargs):
        times.append(time.perf_counter())
        return is_met(*args, **kwargs)

    with mock.patch.object(transformers.MaxLengthCriteria, "__call__", noting):
        yield times


# Each contender is a function that gives the seconds to the first token, or None, and those of a step.


def by_transformers(model, inputs, case, **options):
    generate = partial(transformers.GenerationMixin.generate, model)  # Whisper's own would add calls of its own
    with clock() as times:
        generate(**inputs, **options, max_new_tokens=case.tokens, num_beams=case.beams)
    start, first, *_, last = times
    assert len(times) == case.tokens + 1
    return first - start, (last - first) / (case.tokens - 1)


def by_cachekit(*args, **options):
    with cachekit.patch(strict=True, lookahead=False):
        return by_transformers(*args, **options)


def with_loras(model, count=1):
    """Named "0", "1" and so on. Of rank 16, on all linear layers, and in float32, as PEFT makes them."""
    import peft

    options = partial(peft.LoraConfig, r=16, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, options(), "0")
    for number in range(1, count):
        model.add_adapter(str(number), options())
    return model.eval()


def by_llama_cpp(complete, ids, case):
    """It keeps its prompts, so only its first round reads them."""
    with ThreadPoolExecutor(len(ids)) as pool:
        replies = list(pool.map(lambda row: complete(row, case.tokens, reuse=True), ids.tolist()))
    return None, max(reply["timings"]["predicted_ms"] for reply in replies) / 1000 / (case.tokens - 1)


def llama_cpp_ways(model, tokenizer, ids, case, folder, stack, only):
    from benchmarks.llama_cpp import server, write_gguf

    settings = {"llama.cpp": "-fa off"}
    settings |= {f"llama.cpp flash{name}": f"-fa on {own}" for name, own in CACHES.items() if case.quantized or not own}
    sizes = f"--parallel {len(ids)} --ctx-size {len(ids) * (ids.shape[1] + case.tokens + 256)}"
    ways, path = {}, Path(folder, "model.gguf")
    for name, options in settings.items():
        if only(name):
            if not path.exists():
                write_gguf(model, tokenizer, path)
            complete = stack.enter_context(server(path, f"{options} {sizes}", case.threads))
            ways[name] = partial(by_llama_cpp, complete, ids, case)
    return ways


def ctranslate2_way(name, model, tokenizer, inputs, case, folder):
    import ctranslate2

    path = ctranslate2.converters.TransformersConverter(name).convert(str(Path(folder, "ctranslate2")))
    options, beams = {"compute_type": "float32", "intra_threads": case.threads}, {"beam_size": case.beams}
    if "input_features" in inputs:
        engine, ends = ctranslate2.models.Whisper(path, **options), [tokenizer.eos_token_id]
        features = engine.encode(ctranslate2.StorageView.from_array(inputs["input_features"].numpy()))
        prompts = inputs["decoder_input_ids"].tolist()

        def run(count):  # it generates half of `max_length`
            return engine.generate(features, prompts, max_length=2 * count, suppress_tokens=ends, **beams)[
                0
            ].sequences_ids

    elif model.config.is_encoder_decoder:
        engine, rows = (
            ctranslate2.Translator(path, **options),
            [*map(tokenizer.convert_ids_to_tokens, inputs["input_ids"])],
        )

        def run(count):
            return engine.translate_batch(rows, min_decoding_length=count, max_decoding_length=count, **beams)[
                0
            ].hypotheses

    else:
        engine, rows = (
            ctranslate2.Generator(path, **options),
            [*map(tokenizer.convert_ids_to_tokens, inputs["input_ids"])],
        )

        def run(count):
            lengths = {"min_length": count, "max_length": count, "include_prompt_in_result": False}
            return engine.generate_batch(rows, **lengths, **beams)[0].sequences_ids

    def seconds(count):
        start = time.perf_counter()
        made = len(run(count)[0])
        return time.perf_counter() - start, made

    def way():
        """It shows no token's time with beams, so a short call is taken from a long one."""
        (short, few), (long, many) = seconds(4), seconds(case.tokens + 4)
        return None, (long - short) / (many - few)

    return way


def load(name):
    config = transformers.AutoConfig.from_pretrained(name)
    kind = (
        "SpeechSeq2Seq" if config.model_type == "whisper" else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    )
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name)
    # Plain greedy decoding that never stops early, so that every contender does the same work.
    start = getattr(config, "decoder_start_token_id", None)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0, decoder_start_token_id=start)
    return model


def inputs_for(model, tokenizer, workload):
    if model.config.model_type != "whisper":
        return {"input_ids": (ids := workload.ids(tokenizer, CPU, 40)), "attention_mask": torch.ones_like(ids)}
    start = tokenizer.convert_tokens_to_ids(["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"])
    noise = torch.randn(workload.batch, model.config.num_mel_bins, 3000, generator=torch.Generator().manual_seed(0))
    return {"input_features": noise, "decoder_input_ids": torch.tensor([start] * workload.batch)}


def measure(name: Model, workload: Workload, case: Case):
    torch.set_num_threads(case.threads)
    model, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
    inputs, is_decoder = inputs_for(model, tokenizer, workload), not model.config.is_encoder_decoder
    if case.beams > 1 and is_decoder:
        raise CacheError("llama.cpp has no beams. Use them on a T5 or a Whisper, or run the benchmark `beams`.")

    def only(contender):
        return workload.only is None or contender in map(str.strip, workload.only.split(","))

    ways = {
        "stock": partial(by_transformers, model, inputs, case),
        "cachekit": partial(by_cachekit, model, inputs, case),
    }
    if case.variants:
        ways["cachekit sampled"] = partial(ways["cachekit"], **SAMPLED)
        ways["cachekit LoRA"] = partial(by_cachekit, with_loras(load(name)).get_base_model(), inputs, case)
    if case.quantized:
        ways["cachekit 4-bit"] = partial(ways["cachekit"], cache_implementation="quantized")
    with TemporaryDirectory() as folder, ExitStack() as stack:
        if is_decoder:
            ways |= llama_cpp_ways(model, tokenizer, ids := inputs["input_ids"], case, folder, stack, only)
            nbytes = step_bytes(model, len(ids), ids.shape[1] + case.tokens // 2, quantized=False)
            ways[FLOOR] = lambda: (None, nbytes / bandwidth(CPU))
        if only("CTranslate2"):
            ways["CTranslate2"] = ctranslate2_way(name, model, tokenizer, inputs, case, folder)
        ways = {name: lambda _, way=way: way() for name, way in chosen(ways, workload.only).items()}
        runs, failures = take_turns(ways, range(case.rounds + 1))
    times = {name: [run.output for run in own[1:]] for name, own in runs.items()}
    return {
        "setup": describe(Setup(name, threads=case.threads), model),
        "workload": asdict(case) | {"shape": list(next(iter(inputs.values())).shape)},
        "contenders": {name: result(own, times.get("cachekit")) for name, own in times.items()} | failures,
    }


def result(times, ours):
    firsts, steps = zip(*times, strict=True)
    found = {"step_ms": 1000 * statistics.median(steps), "least_ms": 1000 * min(steps), "most_ms": 1000 * max(steps)}
    if ours:
        found["ratio"] = statistics.median(step / own for step, (_, own) in zip(steps, ours, strict=True))
    return found if None in firsts else found | {"first_seconds": statistics.median(firsts)}


def render(report):
    title = "input {shape}, {beams} beams, {tokens} new tokens, {rounds} rounds".format(**report["workload"])
    return f"{title}\n{results_table(report['contenders'], COLUMNS)}"
