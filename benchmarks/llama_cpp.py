"""Gives llama.cpp's server the weights and the workloads of the other benchmarks.

MODEL is a Llama with SmolLM's tokenizer. It needs gguf, and on PATH a `llama-server` that was built for this processor.
"""

import json
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import gguf
import torch

from benchmarks.harness import CPU, generate
from benchmarks.requests import random_asks
from cachekit.cli.bench.meters import seconds_each
from cachekit.cli.bench.models import describe, load
from cachekit.cli.bench.options import Setup, Workload
from cachekit.cli.bench.report import results_table
from cachekit.cli.options import Model

STEPS, LONG, SHARED, QUESTION = 96, 7900, 2000, 20
COLUMNS = {
    "ms a step, short prompt": "{short_step_ms:.1f}",
    f"at {LONG:,} tokens": "{long_step_ms:.1f}",
    f"first token, {SHARED + QUESTION:,} new ones": "{first_token_seconds:.2f} s",
    f"with {SHARED:,} seen before": "{reused_seconds:.2f} s",
    "tokens/s, many requests": "{tokens_per_second:.1f}",
}
EXACT = {"flash attention": "--flash-attn on", "plain attention": "--flash-attn off"}
PACKED = "--flash-attn on --cache-type-k q4_0 --cache-type-v q4_0"  # which needs flash attention


def gguf_type(name, weight, kind):
    """In a file of a quantized `kind`, such as "Q4_0", the embedding keeps 8 bits. None for a weight that stays."""
    is_rounded = kind and weight.ndim == 2
    return gguf.GGMLQuantizationType["Q8_0" if "embed_tokens" in name else kind] if is_rounded else None


def write_gguf(model, tokenizer, path, kind=None):
    """A Llama with SmolLM's tokenizer, by default in its own dtype. llama.cpp wants the norms in float32."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers a head's two halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        rounded, name = gguf_type(name, weight, kind), names.get_name(name, try_suffixes=(".weight",))
        weight = weight.detach()
        if rounded:
            writer.add_tensor(name, gguf.quantize(weight.float().numpy(), rounded), raw_dtype=rounded)
        elif weight.ndim == 2 and weight.dtype is torch.bfloat16:
            writer.add_tensor(name, weight.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, (weight if weight.ndim == 2 else weight.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def server(path, options, threads=1):
    """On loopback. Yields a function from a prompt's ids and a count to the server's reply."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def send(*request):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request(*request)
        return json.load(connection.getresponse())

    def complete(ids, new, reuse=False, **options):
        greedy = {"samplers": ["top_k"], "top_k": 1, "ignore_eos": True, "return_tokens": True}
        reply = send(
            "POST",
            "/completion",
            json.dumps({"prompt": ids, "n_predict": new, "cache_prompt": reuse} | greedy | options),
        )
        assert reply.get("tokens_predicted") == new or reply.get("stop_type") == "eos", reply
        return reply

    options += f" --port {port} --host 127.0.0.1 -t {threads} --cache-ram 0"
    command = ["llama-server", "-m", path, *options.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError):
                    if send("GET", "/health").get("status") == "ok":
                        break
                time.sleep(0.2)
            assert process.poll() is None, f"{command} has ended"
            yield complete
        finally:
            process.kill()


def step_ms(reply):
    """By the server's own clock. The first token comes from the prefill."""
    return reply["timings"]["predicted_ms"] / (STEPS - 1)


def long_step_ms(complete, ids):
    return step_ms(complete((ids * LONG)[:LONG], STEPS))


def figures(path, options, ids, expected, vocab):
    shared, random = (ids * SHARED)[:SHARED], Random(0)

    def first_token(reuse):
        return seconds_each(lambda: complete(shared + random.choices(range(vocab), k=QUESTION), 1, reuse), CPU, 1)

    with server(path, f"--parallel 1 {options}") as complete:
        short = complete(ids, STEPS)
        assert short["tokens"][: len(expected)] == expected, "llama.cpp is not running the same model"
        found = {
            "short_step_ms": step_ms(short),
            "long_step_ms": long_step_ms(complete, ids),
            "first_token_seconds": first_token(reuse=False),
            "reused_seconds": first_token(reuse=True),
        }
    asks = random_asks(vocab)
    options += f" --parallel {len(asks)} --ctx-size {512 * len(asks)}"
    with server(path, options) as complete, ThreadPoolExecutor(len(asks)) as pool:
        seconds = seconds_each(lambda: list(pool.map(lambda ask: complete(*ask), asks)), CPU, 1)
    return found | {"tokens_per_second": sum(ask.new for ask in asks) / seconds}


def measure(name: Model):
    subprocess.run(["llama-server", "--version"], check=True, stdout=sys.stderr)
    model, tokenizer = load(setup := Setup(name))
    prompt = Workload().ids(tokenizer, CPU)
    ids, expected = prompt[0].tolist(), generate(model, prompt, 16)[0].tolist()
    with TemporaryDirectory() as folder:
        write_gguf(model, tokenizer, path := Path(folder, "model.gguf"))
        results = {row: figures(path, options, ids, expected, len(tokenizer)) for row, options in EXACT.items()}
        with server(path, f"--parallel 1 {PACKED}") as complete:
            results["q4_0 cache"] = {"long_step_ms": long_step_ms(complete, ids)}
    return {"setup": describe(setup, model), "contenders": results}


def render(report):
    return results_table(report["contenders"], COLUMNS)
