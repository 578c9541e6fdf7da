"""A step's speedup over stock `generate`, on models whose attention cannot read pages in place.

Each has four random layers of a small real model's size. At the zoo's own size a step is all Python.
"""

import dataclasses
import itertools
from typing import Annotated

import torch
import transformers
from typer import Argument

from cachekit.cli.bench import speed
from cachekit.cli.bench.options import Decoding, Workload
from cachekit.cli.bench.report import results_table
from tests import zoo

NAMES = "bloom deepseek_v3 diffllama doge gpt_neo minicpm3 mpt roformer xglm".split()
CONTEXTS, THREADS = (400, 4000), (1, 2)
DECODING = Decoding(tokens=32, warmup=8, compile=False)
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


def speedups(name):
    declared = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[name]) if field.default}
    sizes = {field: size for size, names in SIZES.items() for field in names.split() if field in declared}
    if "kv_lora_rank" in sizes:
        sizes |= {"num_key_value_heads": 8, "head_dim": 32}
    model = zoo.tiny_model(name, window=256, **sizes)
    found = {}
    for threads, context in itertools.product(THREADS, CONTEXTS):
        torch.set_num_threads(threads)
        workload = Workload(context=context, only="stock-generate,cachekit")
        stock, ours = speed.measure(model, Numbers(), workload, DECODING)["contenders"].values()
        if "failed" in stock or "failed" in ours:
            return stock if "failed" in stock else ours
        found[f"{context:,} tokens, threads: {threads}"] = ours["speedup"]
    return found


def measure(names: Annotated[list[str] | None, Argument(help="Architectures, such as bloom.")] = None):
    transformers.logging.set_verbosity_error()
    return {"setup": {"model": "four random layers"}, "contenders": {name: speedups(name) for name in names or NAMES}}


def render(report):
    titles = [title for result in report["contenders"].values() for title in result if title != "failed"]
    columns = {title: lambda result, title=title: f"{result[title]:.2f}" for title in titles}
    return results_table(report["contenders"], columns)
