"""A step and a prefill of patched `generate` over stock's, on random weights, with no lookahead.

A NAME is a built-in shape, which is cut to the layers that fit, or an architecture, which gets four layers of width
1,024. With none it takes all text architectures.
"""

import dataclasses
import statistics
import warnings
from functools import partial
from typing import Annotated

import torch
import transformers
from typer import Argument, Option

from benchmarks.engines import by_cachekit, by_transformers
from benchmarks.harness import CPU, take_turns
from cachekit.cli.bench.options import Tokens
from cachekit.cli.bench.report import failure, results_table
from cachekit.cli.bench.shapes import SHAPES
from cachekit.cli.bench.speed import bandwidth, step_bytes
from cachekit.kernels.compiler import processor
from cachekit.model.architectures import traits_of
from tests import zoo

SIZES = {
    4: "num_key_value_heads swa_num_key_value_heads",
    8: "linear_num_key_heads",
    16: "num_attention_heads n_head n_heads attention_heads decoder_attention_heads num_decoder_attention_heads "
    "encoder_attention_heads swa_num_attention_heads num_heads linear_num_heads linear_num_value_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts",
    32: "mamba_n_heads mamba_num_heads rotary_dim",
    64: "head_dim swa_head_dim d_head d_kv kv_channels qk_rope_head_dim mamba_head_dim query_pre_attn_scalar",
    128: "qk_nope_head_dim v_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim "
    "indexer_head_dim ssm_state_size mamba_d_state mamba_chunk_size chunk_size",
    512: "kv_lora_rank q_lora_rank moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size "
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size shared_intermediate_size",
    1024: "hidden_size d_model n_embd emb_dim embedding_size embedding_dim input_embedding_size output_embedding_size",
    2048: "index_topk",
    3072: "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim d_ff dff dense_intermediate_size "
    "intermediate_size_mlp",
    8192: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions",
}
# Sizes that depend on others.
FITTING = {
    "aria_text": {"intermediate_size": 768},
    "dbrx": {"ffn_config": {"ffn_hidden_size": 768, "moe_num_experts": 16, "moe_top_k": 2}},
    "dots3_note_text": {"per_layer_config": {layer: {"head_dim": 192} for layer in (1, 3)}},
    "falcon_h1": {"mamba_d_ssm": 2048},
    "mamba2": {"num_heads": 32, "state_size": 128},
    "minimax_m3_vl_text": {"index_n_heads": 4, "index_block_size": 128, "index_topk_blocks": 16},
    "opt": {"word_embed_proj_dim": 1024},
}
COLUMNS = {
    "layers": "{layers}",
    "ms a step": "{step_ms:.1f}",
    "speedup": "{step_speedup:.2f}",
    "over its floor": "{over_floor:.2f}",
    "prefill, s": "{prefill_seconds:.2f}",
    "its speedup": "{prefill_speedup:.2f}",
}


@dataclasses.dataclass(frozen=True)
class Case:
    context: Annotated[int, Option(min=1, help="Tokens in a prompt.")] = 64
    batch: Annotated[str, Option(help="Numbers of rows, separated by commas.")] = "1"
    tokens: Tokens = 12
    threads: Annotated[int, Option(min=1, help="For each contender.")] = 2
    rounds: Annotated[int, Option(min=1, help="Turns of each contender, after a short one that is discarded.")] = 3
    dtype: Annotated[str, Option(help="As torch names it.")] = "bfloat16"
    gigabytes: Annotated[float, Option(min=0, help="The most that a built-in shape's weights may take.")] = 8
    beams = 1


def of_shape(name, case):
    def outline(layers):
        config = transformers.AutoConfig.for_model(**SHAPES[name] | {"num_hidden_layers": layers})
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        return model, model.num_parameters() * getattr(torch, case.dtype).itemsize

    layers = SHAPES[name]["num_hidden_layers"]
    while layers > 1 and outline(layers)[1] > case.gigabytes * 1e9:
        layers -= 1
    return type(model := outline(layers)[0]), model.config


def of_architecture(name):
    config = zoo.class_and_config(zoo.CAUSAL_LM[name], name, 256, {})[1]
    kind = (text := getattr(config, "text_config", config)).model_type
    declared = {field.name: field.default for field in dataclasses.fields(text)}
    given = {field for field in declared if declared[field] or field in zoo.OVERRIDES.get(kind, ())}
    sizes = {field: size for size, names in SIZES.items() for field in names.split() if field in given}
    if "num_key_value_heads" in declared:
        sizes["num_key_value_heads"] = 16 if "kv_lora_rank" in sizes else 4
    if "v_head_dim" in sizes and "kv_lora_rank" not in sizes:
        sizes["v_head_dim"] = 64
    if "intermediate_size" in sizes and "moe_intermediate_size" not in sizes and any("experts" in own for own in sizes):
        sizes["intermediate_size"] = 768  # of each expert
    sizes |= FITTING.get(kind, {})
    sizes = {"text_config": sizes} if "text_config" in config.sub_configs else sizes
    return zoo.class_and_config(zoo.CAUSAL_LM[name], name, 256, sizes)


def build(name, case):
    cls, config = of_shape(name, case) if name in SHAPES else of_architecture(name)
    torch.manual_seed(0)
    model = cls._from_config(config, dtype=getattr(torch, case.dtype)).eval()
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)  # greedy, and it never stops early
    return model


def race(model, rows, case):
    vocabulary = len(model.get_input_embeddings().weight)
    ids = torch.randint(3, vocabulary - 8, (rows, case.context), generator=torch.Generator().manual_seed(0))
    prompts = [{"input_ids": own, "attention_mask": torch.ones_like(own)} for own in (ids[:, :4], ids)]
    by_transformers(model, prompts[0], dataclasses.replace(case, tokens=3))
    by_cachekit(model, prompts[1], dataclasses.replace(case, tokens=4))
    ways = {"stock": by_transformers, "cachekit": by_cachekit}
    runs, failures = take_turns(
        {n: partial(way, model, case=case) for n, way in ways.items()}, prompts[1:] * case.rounds
    )
    if failures:
        return next(iter(failures.values()))
    turns = [(*stock.output, *ours.output) for stock, ours in zip(*runs.values(), strict=True)]
    figures = [(first, step, stock_first / first, stock_step / step) for stock_first, stock_step, first, step in turns]
    first, step, prefill_speedup, step_speedup = map(statistics.median, zip(*figures, strict=True))
    floor = step_bytes(model, rows, case.context + case.tokens // 2, quantized=False) / bandwidth(CPU)
    return {
        "layers": model.config.get_text_config(decoder=True).num_hidden_layers,
        "step_ms": 1000 * step,
        "step_speedup": step_speedup,
        "over_floor": step / floor,
        "prefill_seconds": first,
        "prefill_speedup": prefill_speedup,
    }


def results_of(name, case):
    try:
        model = build(name, case)
        return {f"{name} x {rows}": race(model, int(rows), case) for rows in case.batch.split(",")}
    except Exception as error:  # one that fails must not end a run over hundreds
        return {name: failure(error)}


def served():
    return [name for name in zoo.architectures() if not traits_of(transformers.CONFIG_MAPPING[name]).refusal]


def measure(case: Case, names: Annotated[list[str] | None, Argument(help="Such as qwen3.5-0.8b or bloom.")] = None):
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(case.threads)
    results = {}
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        for name in names or served():
            results |= results_of(name, case)
    return {"setup": {"processor": processor(), **dataclasses.asdict(case)}, "contenders": results}


def render(report):
    return results_table(report["contenders"], COLUMNS)
