"""Gives llama.cpp's server the weights and the workloads of `cachekit bench`. It needs `llama-server` and gguf."""

import json
import socket
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from random import Random

import gguf

from cachekit.cli.bench.race import ROUNDS
from cachekit.cli.bench.requests import random_asks

PROMPT = "The future of artificial intelligence is"
STEPS, SHARED, QUESTION = 96, 2000, 20


def write_gguf(model, tokenizer, path):
    """A Llama with SmolLM's tokenizer, in float32."""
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
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def server(path, options):
    """One thread, on loopback. Yields a function from a prompt's ids and a count to the server's reply."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def send(*request):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request(*request)
        return json.load(connection.getresponse())

    def complete(ids, new, reuse=False):
        greedy = {"samplers": ["top_k"], "top_k": 1, "ignore_eos": True, "return_tokens": True}
        reply = send(
            "POST", "/completion", json.dumps({"prompt": ids, "n_predict": new, "cache_prompt": reuse} | greedy)
        )
        assert reply.get("tokens_predicted") == new, reply
        return reply

    command = ["llama-server", "-m", path, *f"--port {port} --host 127.0.0.1 -t 1 --cache-ram 0 {options}".split()]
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


def seconds(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def measure(model, tokenizer, path, context, requests):
    """Steps in ms, by the server's own clock. First tokens in seconds, and the requests in tokens a second."""
    write_gguf(model, tokenizer, path)
    inputs = tokenizer(PROMPT, return_tensors="pt")
    ids, random, found = inputs["input_ids"][0].tolist(), Random(0), {}
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=16)[0, len(ids) :].tolist()
    long, shared = (ids * context)[:context], (ids * SHARED)[: min(SHARED, context)]

    def step(reply):
        return reply["timings"]["predicted_ms"] / (STEPS - 1)  # the first token comes from the prefill

    def first_token(reuse):
        return seconds(lambda: complete(shared + random.choices(range(len(tokenizer)), k=QUESTION), 1, reuse))

    with server(path, "--parallel 1") as complete:
        reply = complete(ids, STEPS)
        assert reply["tokens"][: len(expected)] == expected, "llama.cpp is not running the same model"
        found |= {"short": step(reply), "long": step(complete(long, STEPS))}
        for name, reuse in {"new": False, "seen": True}.items():
            found[name] = statistics.median(first_token(reuse) for _ in range(ROUNDS))
    with server(path, "--parallel 1 --flash-attn on --cache-type-k q4_0 --cache-type-v q4_0") as complete:
        found["4-bit"] = step(complete(long, STEPS))
    asks = random_asks(len(tokenizer), requests, (20, 200), (8, 96))
    with server(path, f"--parallel {requests} --ctx-size {512 * requests}") as complete:
        with ThreadPoolExecutor(requests) as pool:
            rounds = [seconds(lambda: list(pool.map(lambda ask: complete(*ask), asks))) for _ in range(ROUNDS)]
        found["requests"] = sum(ask.new for ask in asks) / statistics.median(rounds)
    return found
