"""Reads each layer's kind and window from a config."""

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.weak import WeakIdKeyDictionary
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING

from cachekit.errors import CacheError, check_layers, whole_number
from cachekit.model.architectures import Traits, traits_of


class Stream(NamedTuple):
    """What a sparse layer stores beside its keys and values: an indexer's keys, or compressed keys and values."""

    name: str
    pool: int  # tokens to an entry


@dataclass(frozen=True)
class LayerSpec:
    layer_type: str  # transformers' name
    kind: str  # ours; "stock" where transformers' own layer serves
    window: int | None = None
    states: int = 0  # conv and recurrent state pairs
    cold_scan: str | None = None  # the model's trait of that name
    streams: tuple[Stream, ...] = ()

    @property
    def pools(self) -> bool:
        """Whether it holds tokens that have yet to be pooled into a stream's entry."""
        return self.kind == "compressed" or any(stream.pool > 1 for stream in self.streams)

    @property
    def attends(self) -> bool:
        return self.kind not in ("conv", "recurrent", "none")


# Layer type -> kind, the field that holds its window, and its kind when that window is off.
_KINDS = {
    "full_attention": ("full", None, "full"),
    "sliding_attention": ("sliding", "sliding_window", "full"),
    "chunked_attention": ("chunked", "attention_chunk_size", "full"),
    "conv": ("conv", None, "conv"),
    "linear_attention": ("recurrent", None, "recurrent"),
    "hybrid": ("hybrid", None, "hybrid"),
    "hybrid_sliding": ("hybrid", "sliding_window", "hybrid"),
    **dict.fromkeys(("dummy", "mlp", "moe"), ("none", None, "none")),
}
if getattr(DYNAMIC_LAYER_TYPE_MAPPING.get("indexed_attention"), "__name__", "") == "DynamicCompressedLayer":
    _KINDS["indexed_attention"] = ("indexed", None, "indexed")
# Layer type -> its streams, which pool as many tokens as `compress_rates` says.
_COMPRESSED = {
    "compressed_sparse_attention": ("compressor", "indexer"),
    "heavily_compressed_attention": ("compressor",),
}
for _type in _COMPRESSED:
    if getattr(DYNAMIC_LAYER_TYPE_MAPPING.get(_type), "__name__", "") == "DynamicSlidingWindowCompressedLayer":
        _KINDS[_type] = ("compressed", "sliding_window", "compressed")


_decoders = WeakIdKeyDictionary()  # for an encoder-decoder's config: what it held, and its decoder's


def decoder_of(config: Any) -> Any:
    try:
        if not config.is_encoder_decoder:
            return config.get_text_config(decoder=True)
        # transformers copies all of it each time, which came to a tenth of a short call's first token.
        if _decoders.get(config, [None])[0] != (held := repr(vars(config))):
            _decoders[config] = held, config.get_text_config(decoder=True)
        return _decoders[config][1]
    except ValueError as error:
        raise CacheError(f"{type(config).__name__} has several decoders. Pass the one that generates.") from error


def context_of(config: Any) -> int | None:
    context = getattr(decoder_of(config), traits_of(config).context_field, None)
    return context if isinstance(context, int) and context > 0 else None


def layer_specs(config: Any) -> tuple[LayerSpec, ...]:
    traits = traits_of(config)
    if traits.refusal:
        raise CacheError(f"cachekit cannot serve {config.model_type}: {traits.refusal}. Use model.generate instead.")
    decoder = decoder_of(config)
    layers = layer_configs(decoder)
    types = _declared_types(decoder) or [_implied_type(layer) for layer in layers]
    sharing = getattr(decoder, "kv_sharing_modes", None) or [None] * len(types)
    indexers = [*(getattr(decoder, "indexer_types", None) or ()), *[None] * len(types)]
    return tuple(
        _spec("dummy" if mode == "reuse" else name, layer, traits, indexer != "shared" and not traits.indexes_keys)
        for name, layer, mode, indexer in zip(types, layers, sharing, indexers, strict=False)
    )


def layer_configs(decoder: Any) -> list[Any]:
    """A config for each layer. They differ where the layers' sizes do."""
    for name in ("decoder_layers", "num_hidden_layers"):
        check_layers(getattr(decoder, name, None))
    # In the BART family num_hidden_layers counts the encoder's layers, even in a model that has no encoder.
    if count := getattr(decoder, "decoder_layers", None):
        layers = [decoder] * count
    elif getattr(decoder, "num_hidden_layers", None):
        whole_number("The config's num_hidden_layers", decoder.num_hidden_layers)
        layers = list(decoder.per_layer_config)
    else:
        raise CacheError(f"{type(decoder).__name__} has no num_hidden_layers. Pass a model that generates text.")
    return layers + layers[-1:] * (len(_declared_types(decoder) or ()) - len(layers))


def mask_ignores_window(config: Any, specs: tuple[LayerSpec, ...]) -> bool:
    """Whether the cache slides although a forward without a cache attends to everything."""
    if not any(spec.window for spec in specs):
        return False
    decoder = decoder_of(config)
    declared = any(_declares(decoder, name) for name in ("sliding_window", "attention_chunk_size", "layer_types"))
    return traits_of(config).mask_ignores_window or not declared


def rotary_threshold(decoder: Any) -> tuple[int | None, bool]:
    """The length past which rotary frequencies change, and whether they then go on changing with each token."""
    rope = getattr(decoder, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        kind = parameters.get("rope_type") or ""
        if "dynamic" in kind:
            return decoder.max_position_embeddings, True
        if kind == "longrope" or (kind != "default" and "long_mscale" in parameters):
            return parameters["original_max_position_embeddings"], False
    return None, False


def _declares(config: Any, field: str) -> bool:
    """False for a stray key, which the model's code never reads. Code from outside transformers may read any."""
    cls = type(config)
    return hasattr(cls, field) or field in cls.attribute_map or not cls.__module__.startswith("transformers.")


def _declared_types(decoder: Any) -> list[str] | None:
    return getattr(decoder, "layer_types", None) if _declares(decoder, "layer_types") else None


def _implied_type(layer: Any) -> str:
    if _window(layer, "sliding_window") and getattr(layer, "use_sliding_window", None) is not False:
        return "sliding_attention"
    return "chunked_attention" if _window(layer, "attention_chunk_size") else "full_attention"


def _window(layer: Any, field: str | None) -> int | None:
    value = getattr(layer, field, None) if field else None
    return whole_number(f"The config's {field}", value) if value else None


def _streams(layer_type: str, layer: Any, has_index: bool) -> tuple[Stream, ...] | None:
    """None if the config does not say."""
    if layer_type in _COMPRESSED:
        pool = (getattr(layer, "compress_rates", None) or {}).get(layer_type)
        return tuple(Stream(name, pool) for name in _COMPRESSED[layer_type]) if pool else None
    if layer_type == "indexed_attention" and has_index:
        return (Stream("indexer", getattr(layer, "index_group_size", None) or 1),)
    return ()


def _spec(layer_type: str, layer: Any, traits: Traits, has_index: bool) -> LayerSpec:
    streams = _streams(layer_type, layer, has_index)
    needs_stock = traits.stock_layers and getattr(layer, traits.stock_layers[0], None) == traits.stock_layers[1]
    if layer_type in _KINDS and streams is not None and not needs_stock:
        kind, field, kind_without = _KINDS[layer_type]
        window = _window(layer, field)
        states = getattr(layer, "number_of_conv_states", 1) if kind in ("conv", "recurrent", "hybrid") else 0
        return LayerSpec(layer_type, kind if window else kind_without, window, states, traits.cold_scan, streams)
    if layer_type not in DYNAMIC_LAYER_TYPE_MAPPING:
        raise CacheError(
            f"Neither cachekit nor transformers has a cache layer of type {layer_type!r}. "
            "Import the model's code first, so that it can register one."
        )
    if "config" in inspect.signature(DYNAMIC_LAYER_TYPE_MAPPING[layer_type]).parameters:
        raise CacheError(f"Only transformers can build this release's {layer_type} layers. Use model.generate.")
    slides = getattr(DYNAMIC_LAYER_TYPE_MAPPING[layer_type], "is_sliding", False)
    return LayerSpec(layer_type, "stock", _window(layer, "sliding_window") if slides else None)
