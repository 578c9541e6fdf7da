"""A step's speedup over stock `generate`, on models whose attention cannot read pages in place.

Each has four random layers of a small real model's size. At the zoo's own size a step is all Python.

python -m tests.benchmarks.gathered [NAME...]
"""

import dataclasses
import itertools
import sys
from unittest import mock

import torch
import transformers

import cachekit
from cachekit.cli.bench import speed
from cachekit.cli.bench.workload import Workload
from cachekit.hf.handle import Handle
from tests import zoo
from tests.helpers import tokens

NAMES = "bloom deepseek_v3 diffllama doge gpt_neo minicpm3 mpt roformer xglm".split()
CONTEXTS, THREADS = (400, 4000), (1, 2)
SIZES = {
    8: "num_attention_heads n_head n_heads num_heads decoder_attention_heads num_decoder_attention_heads",
    32: "qk_rope_head_dim rotary_dim",
    64: "head_dim qk_nope_head_dim v_head_dim",
    256: "kv_lora_rank q_lora_rank",
    512: "hidden_size d_model n_embd emb_dim embedding_size embedding_dim moe_intermediate_size expert_ffn_hidden_size",
    2048: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim d_ff dff",
    8192: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions",
}


class Numbers:
    """Stands for a tokenizer."""

    def __call__(self, text):
        return {"input_ids": list(range(3, 100))}

    def __len__(self):
        return zoo.VOCAB


def gathers(model):
    state = cachekit.prefill(model, tokens(1, 12))
    with mock.patch.object(Handle, "made", autospec=True, side_effect=Handle.made) as made:
        state.step(tokens(1, 1)[0])
    return made.called


def speedups(name):
    declared = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[name]) if field.default}
    sizes = {field: size for size, names in SIZES.items() for field in names.split() if field in declared}
    if "kv_lora_rank" in sizes:
        sizes |= {"num_key_value_heads": 8, "head_dim": 32}
    model = zoo.tiny_model(name, window=256, **sizes)
    options = {"prompt": "", "batch": 1, "tokens": 32, "warmup": 8, "only": "stock-generate,cachekit"}
    options = dict.fromkeys(field.name for field in dataclasses.fields(Workload)) | options  # the rest are off
    for threads, context in itertools.product(THREADS, CONTEXTS):
        torch.set_num_threads(threads)
        report = speed.measure(model, Numbers(), Workload(**options | {"context": context, "threads": threads}))
        stock, ours = report["contenders"].values()
        yield stock.get("failed") or ours.get("failed") or f"{ours['speedup']:.2f}"


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    columns = [f"{context:,} tokens, threads: {threads}" for threads, context in itertools.product(THREADS, CONTEXTS)]
    print("| |", " | ".join(columns), "|\n|---|" + "---|" * len(columns))
    for name in sys.argv[1:] or NAMES:
        if not gathers(zoo.tiny_model(name)):
            sys.exit(f"{name} reads its pages in place. Use cachekit bench.")
        print(f"| {name} |", " | ".join(speedups(name)), "|", flush=True)
