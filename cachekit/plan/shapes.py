"""Finds what each layer stores, by running the model on the meta device."""

import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, Cache

from cachekit.errors import CacheError
from cachekit.model.kinds import LayerSpec, decoder_of, layer_configs
from cachekit.plan.paging import Heads

_PROBE_TOKENS = 16


@dataclass
class LayerShape:
    """One row of one layer."""

    per_token: list[Heads] = field(default_factory=list)  # keys, then values
    state_bytes: int = 0
    spec: LayerSpec | None = None  # for a layer that the model added by copying another
    entries: dict[str, Heads] = field(default_factory=dict)  # one entry of each stream
    stream_bytes_per_token: float = 0

    @property
    def token_bytes(self) -> int:
        return sum(count * width * dtype.itemsize for count, width, dtype in self.per_token)


def stock_layer(spec: LayerSpec) -> Any:
    """transformers' own growing layer for `spec`."""
    name = {"full": "full_attention", "none": "dummy"}.get(spec.kind, spec.layer_type)
    if spec.kind == "hybrid" and not spec.window:
        name = "hybrid"
    options = {"sliding_window": spec.window, "number_of_states": spec.states}
    with torch.device("cpu"):  # whatever the default is; the layer moves what it makes to its keys' device
        return DYNAMIC_LAYER_TYPE_MAPPING[name](**{key: value for key, value in options.items() if value})


class Shapes:
    """Measured when first asked for: building a cache does not need them, and a probe takes a moment."""

    def __init__(self, config: Any, model_class: Any, dtype: torch.dtype, specs: tuple[LayerSpec, ...]) -> None:
        self.config, self.model_class, self.dtype, self.specs = config, model_class, dtype, specs

    @property
    def layers(self) -> list[LayerShape]:
        return self._found[0]

    @property
    def estimated(self) -> bool:
        return self._found[1]

    @cached_property
    def _found(self) -> tuple[list[LayerShape], bool]:
        try:
            return self._probe(), False
        except Exception as error:  # model code can fail in any way on tensors that hold no data
            if any(spec.states for spec in self.specs):
                raise CacheError(
                    f"Cannot size {self.config.model_type}'s recurrent state without running it ({error}). "
                    "Fill a cache and read its .nbytes instead."
                ) from error
            return self.estimate(), True

    def _probe(self) -> list[LayerShape]:
        config = copy.deepcopy(self.config)
        cache = Cache(layers=[stock_layer(spec) for spec in self.specs])
        for layer, spec in zip(cache.layers, self.specs, strict=True):
            layer.cachekit_spec = spec
        with torch.device("meta"), torch.no_grad():
            model = self._build(config).eval()
            ids = torch.zeros(1, _PROBE_TOKENS, dtype=torch.long, device="meta")
            if config.is_encoder_decoder:
                model.get_decoder()(input_ids=ids, cache=cache, use_cache=True)
            else:
                model(input_ids=ids, cache=cache, use_cache=True)
        return [_measure(layer) for layer in cache.layers]

    def _build(self, config: Any) -> Any:
        # Eager attention and batched experts are the forms that never branch on data.
        options = {"dtype": self.dtype, "attn_implementation": "eager"}
        if self.model_class is not None:
            model = self.model_class._from_config(config, **options)
        else:
            model = model_from_config(config, trust_remote_code=False, **options)
        for module in model.modules():
            if hasattr(module, "config") and hasattr(module.config, "_experts_implementation"):
                module.config._experts_implementation_internal = "batched_mm"
        return model

    def estimate(self) -> list[LayerShape]:
        """From the config alone."""
        layers = list(zip(self.specs, layer_configs(decoder_of(self.config)), strict=False))
        distinct = {(spec, id(layer)): layer for spec, layer in layers}  # a config is slow to read
        shapes = {key: self._estimate(key[0], layer) for key, layer in distinct.items()}
        return [shapes[spec, id(layer)] for spec, layer in layers]

    def _estimate(self, spec: LayerSpec, layer: Any) -> LayerShape:
        if not spec.attends:
            return LayerShape()
        dtype, width = self.dtype, getattr(layer, "head_dim", None)
        widths = {"indexer": getattr(layer, "index_head_dim", None), "compressor": width} if spec.streams else {}
        entries = {name: Heads(1, own, dtype) for name, _ in spec.streams if (own := widths[name])}
        if rank := getattr(layer, "kv_lora_rank", None):
            return LayerShape([Heads(1, rank, dtype), Heads(1, layer.qk_rope_head_dim, dtype)], entries=entries)
        hidden, heads = getattr(layer, "hidden_size", None), getattr(layer, "num_attention_heads", None)
        if not (hidden and heads):
            raise CacheError(f"Cannot size a cache for {self.config.model_type}. Fill one and read its .nbytes.")
        keys = Heads(getattr(layer, "num_key_value_heads", None) or heads, width or hidden // heads, dtype)
        return LayerShape([keys] * 2, entries=entries)


def model_from_config(config: Any, **options: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModel.from_config(config, **options)
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText.from_config(config, **options)
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def _measure(layer: Any) -> LayerShape:
    def held(*names: str) -> int:
        tensors = [tensor for name in names for tensor in getattr(layer, name, {}).values()]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    pair = [getattr(layer, name, None) for name in ("keys", "values")]
    return LayerShape(
        per_token=[Heads.of(t) for t in pair if t is not None],
        state_bytes=held("conv_states", "recurrent_states", "compression_tails"),
        spec=getattr(layer, "cachekit_spec", None),
        entries={name: Heads.of(t[:, None]) for name, t in getattr(layer, "compressed_states", {}).items()},
        stream_bytes_per_token=held("compressed_states") / _PROBE_TOKENS,
    )
