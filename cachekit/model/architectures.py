"""The table of exceptions: every architecture that needs more than its config says, with the reason."""

from dataclasses import dataclass
from functools import cache
from typing import Any


@dataclass(frozen=True)
class Traits:
    # Why cachekit builds no cache for it. Patched `generate` leaves such a model to transformers.
    refusal: str | None = None
    # No cache can serve it, so patched `generate` runs it without one.
    uncached: bool = False
    # Why its attention layers must be transformers' own.
    stock_layers: str | None = None
    # The config names a window that the model's mask does not apply.
    mask_ignores_window: bool = False
    # Mamba-1's scan starts from zero whatever the cache holds. "replay": its per-token path can take over.
    # "refuse": it has no such path, so a warm state takes one token a forward.
    cold_scan: str | None = None
    # The model multiplies its input by the mask, so the mask covers the new tokens alone.
    mask_new_tokens_only: bool = False
    # The model counts padding as positions: always (True), or from the length in this config field.
    counts_padding: bool | str = False
    # It takes no position_ids and needs none, as ALiBi depends on distances alone.
    relative_positions: bool = False
    # A step's recurrent state cannot be recorded token by token, so speculation cannot take tokens back.
    no_rollback: bool = False
    # Positions start after the pad token's id.
    positions_after_pad: bool = False
    # Why its step cannot run with the position in a tensor, as a compiled or replayed step must.
    no_graph: str | None = None
    # Its step makes tensors from Python data or reads them back, which a CUDA graph cannot record.
    no_capture: bool = False
    # Its images, audio or encoder are tested under the patch. Other such models go to transformers unless asked.
    inputs_tested: bool = False


# Model types, and the traits that they share. A type may stand in several rows.
_TABLE: list[tuple[str, dict[str, Any]]] = [
    ("minimax reformer rwkv xlnet xlstm", {"refusal": "it has a cache class of its own"}),
    ("recurrent_gemma", {"refusal": "it keeps its state on the model, where two caches would corrupt each other"}),
    ("blt", {"refusal": "its hashes, patcher and global layers see only the ids of one call", "uncached": True}),
    ("openai-gpt", {"refusal": "it takes no cache"}),
    ("cpmant prophetnet xlm", {"refusal": "its results with any cache differ from those without"}),
    ("dory", {"stock_layers": "its loops accept only transformers' own layer classes"}),
    ("moshi kyutai_speech_to_text", {"mask_ignores_window": True}),
    ("mamba falcon_mamba jamba", {"cold_scan": "replay"}),
    ("zamba", {"cold_scan": "refuse"}),
    ("mamba falcon_mamba", {"mask_new_tokens_only": True}),
    ("git minimax_m3_vl_text", {"counts_padding": True}),
    ("llama4_text", {"counts_padding": "floor_scale"}),
    ("bloom mpt t5 mt5 umt5", {"relative_positions": True}),
    ("zamba zaya", {"no_rollback": True}),
    (
        "camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod",
        {"positions_after_pad": True},
    ),
    ("dbrx git mpt mvp roformer trocr", {"no_graph": "it branches or slices on the position or on its data"}),
    ("gpt_neo", {"no_graph": "it applies its window from the number of keys"}),
    ("ctrl mllama_text_model", {"no_graph": "torch.compile cannot trace it"}),
    ("jetmoe phimoe xglm xmod", {"no_capture": True}),
    ("bart t5 whisper llava llava_next qwen2_vl gemma3 janus", {"inputs_tested": True}),
]


def traits_of(config: Any) -> Traits:
    """The traits of a full config's own type and of its decoder's."""
    return _traits(config.model_type, getattr(getattr(config, "text_config", None), "model_type", None))


@cache
def _traits(*model_types: str | None) -> Traits:
    rows = [traits for names, traits in _TABLE if set(model_types).intersection(names.split())]
    return Traits(**{name: value for traits in rows for name, value in traits.items()})
