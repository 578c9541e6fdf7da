"""The table of exceptions: every architecture that needs more than its config says, with the reason."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Traits:
    # Why cachekit builds no cache for it. Patched `generate` leaves such a model to transformers.
    refusal: str | None = None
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


def _each(names: str, traits: Traits) -> dict[str, Traits]:
    return dict.fromkeys(names.split(), traits)


_TABLE = {
    **_each("minimax reformer rwkv xlnet xlstm", Traits(refusal="it has a cache class of its own")),
    "recurrent_gemma": Traits(refusal="it keeps its state on the model, where two caches would corrupt each other"),
    "blt": Traits(refusal="transformers cannot run it with a cache"),
    "openai-gpt": Traits(refusal="it takes no cache"),
    **_each("cpmant prophetnet xlm", Traits(refusal="its results with any cache differ from those without")),
    "dory": Traits(stock_layers="its loops accept only transformers' own layer classes"),
    **_each("moshi kyutai_speech_to_text", Traits(mask_ignores_window=True)),
    **_each("mamba falcon_mamba", Traits(cold_scan="replay", mask_new_tokens_only=True)),
    "jamba": Traits(cold_scan="replay"),
    "zamba": Traits(cold_scan="refuse", no_rollback=True),
    **_each("git minimax_m3_vl_text", Traits(counts_padding=True)),
    **_each("bloom mpt", Traits(relative_positions=True)),
    "zaya": Traits(no_rollback=True),
    "llama4_text": Traits(counts_padding="floor_scale"),
    **_each(
        "camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod",
        Traits(positions_after_pad=True),
    ),
}
_ORDINARY = Traits()


def traits_of(config: Any) -> Traits:
    """Look a full config up, by its own type and then by its decoder's."""
    decoder = getattr(config, "text_config", None)
    return _TABLE.get(config.model_type) or _TABLE.get(getattr(decoder, "model_type", ""), _ORDINARY)
