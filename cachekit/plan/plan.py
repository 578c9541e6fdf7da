"""What a cache will hold, before it holds anything."""

import warnings
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedConfig

from cachekit.errors import CacheError, whole_number
from cachekit.formatting import format_bytes, table
from cachekit.model.architectures import Traits, traits_of
from cachekit.model.kinds import LayerSpec, context_of, decoder_of, layer_specs, mask_ignores_window
from cachekit.model.wrappers import unwrap
from cachekit.plan.options import Memory, memory_of, merge_options
from cachekit.plan.packing import Packing
from cachekit.plan.paging import Heads, Paging
from cachekit.plan.shapes import LayerShape, Shapes
from cachekit.plan.sizing import Sizing
from cachekit.versions import check_transformers

# For models whose context has no limit, such as Mamba and BLOOM.
_DEFAULT_CONTEXT = 2048
_MARGIN = 4  # over the size that a config implies


@dataclass(frozen=True)
class LayerPlan:
    """One layer of a `CachePlan`: its `kind`, such as "full" or "sliding", its `window` or None, and its `nbytes`."""

    kind: str
    window: int | None
    nbytes: int
    note: str = ""


@dataclass(frozen=True, repr=False)
class CachePlan:
    """The layers and bytes of a cache with `batch_size` rows of `length` tokens. Get one from `plan_cache`.

    It prints as a table, and `Cache(plan)` builds it. Members other than `nbytes` and `layers` may change.
    """

    model_type: str
    batch_size: int = field(compare=False)
    length: int = field(compare=False)
    dtype: torch.dtype
    specs: tuple[LayerSpec, ...]
    sizing: Sizing
    packing: Packing | None
    traits: Traits
    hidden_size: int
    has_encoder: bool
    shapes: Shapes = field(compare=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CachePlan":
        return self

    def unreserved(self) -> "CachePlan":
        """For rows that come and go, so that nothing can be allocated ahead."""
        return replace(self, sizing=replace(self.sizing, reserved=False, floor=0, headroom=0))

    @cached_property
    def layers(self) -> tuple[LayerPlan, ...]:
        """Each layer's `.kind`, `.window` and `.nbytes`, in the model's order."""
        shapes = self.shapes.layers
        # A model that loops over its layers appends cache layers as it runs; only the probe sees those.
        specs = [*self.specs, *(shape.spec or LayerSpec("dummy", "none") for shape in shapes[len(self.specs) :])]
        return tuple(map(self._layer, specs, shapes))

    @property
    def nbytes(self) -> int:
        """The bytes of all layers at the plan's length, for rows that share nothing."""
        return sum(layer.nbytes for layer in self.layers)

    def nbytes_at_most(self, rows: int, length: int) -> int:
        """Exact sizes take a run on the meta device, so this generous bound settles the usual case."""
        return rows * self.sizing.slots(self.sizing.held(length)) * self._token_bytes_at_most

    @cached_property
    def _token_bytes_at_most(self) -> int:
        widest = 16 * (self.hidden_size or 1 << 20) * self.dtype.itemsize
        if any(spec.kind not in ("full", "sliding", "chunked") for spec in self.specs):
            return len(self.specs) * widest
        try:  # a config's heads may not tell all, as when a model loops over its layers
            return sum(min(_MARGIN * layer.token_bytes, widest) for layer in self.shapes.estimate())
        except CacheError:
            return len(self.specs) * widest

    @property
    def can_be_traced(self) -> bool:
        """Whether the caller's own forward over its cache can be one graph."""
        is_plain = not (self.packing or self.sizing.offloaded or self.has_stock_layers or self.has_encoder)
        return is_plain and not any(spec.streams for spec in self.specs)

    @cached_property
    def widest_window(self) -> int:
        return max(spec.window or 0 for spec in self.specs)

    @cached_property
    def forgets(self) -> bool:
        """Whether some layer may be unable to go back by itself."""
        return any(spec.kind not in ("full", "indexed", "none") or spec.pools for spec in self.specs)

    @cached_property
    def has_stock_layers(self) -> bool:
        return any(spec.kind == "stock" for spec in self.specs)

    @cached_property
    def first_layer(self) -> int:
        """The first that stores anything."""
        return next((index for index, spec in enumerate(self.specs) if spec.kind != "none"), 0)

    @cached_property
    def why_stock_layers(self) -> str | None:
        types = ", ".join(sorted({spec.layer_type for spec in self.specs if spec.kind == "stock"}))
        if types and self.traits.stock_layers:
            return "with {}={!r} its code accepts only transformers' own layers".format(*self.traits.stock_layers)
        return f"only transformers has layers of type {types}" if types else None

    @cached_property
    def why_not_exported(self) -> str | None:
        """An exported graph keeps the branches that it was traced with, and nothing checks them when it runs."""
        if any(spec.kind in ("indexed", "compressed") for spec in self.specs):
            return "its indexer branches on whether the length passes its top-k, which only compile=True follows"
        return None

    def packing_for(self, spec: LayerSpec) -> Packing | None:
        # A compressed layer's keys serve as its values too, and most of what it holds is in its streams.
        if self.packing is None or not spec.attends or spec.kind in ("stock", "compressed"):
            return None
        return self.packing if self.packing.gains(spec.window, self.dtype.itemsize) else None

    def _layer(self, spec: LayerSpec, shape: LayerShape) -> LayerPlan:
        notes = ["estimated from the config"] if self.shapes.estimated else []
        row, packing = 0, self.packing_for(spec)
        if spec.kind == "stock":
            notes.append(f"transformers' own growing, exact layer for {spec.layer_type}")
            row = min(self.length, spec.window or self.length) * shape.token_bytes
            row += round(self.length * shape.stream_bytes_per_token)
        elif shape.per_token:
            keys, values = shape.per_token
            row = Paging(keys, values, spec.window, packing).row_bytes(self.sizing.slots(self.length))
            row += sum(
                self._stream_bytes(spec, pool, shape.entries[n]) for n, pool in spec.streams if n in shape.entries
            )
        if packing and shape.per_token:
            notes.append(f"{packing.key_bits}-bit keys, {packing.value_bits}-bit values ({packing.backend})")
        elif self.packing and spec.kind not in ("none", "stock"):
            notes.append("exact: the window is too small to gain" if spec.window and not spec.streams else "exact")
        if packing and spec.streams:
            notes.append("the index is exact")
        return LayerPlan(spec.kind, spec.window, self.batch_size * (row + shape.state_bytes), "; ".join(notes))

    def _stream_bytes(self, spec: LayerSpec, pool: int, entry: Heads) -> int:
        """A token's share of an entry and its flag, as `memory/streams.py` lays them out, and the last entry."""
        paging = Paging(entry._replace(width=-(-entry.width // pool)), entry._replace(width=1), None, None)
        return paging.row_bytes(self.sizing.slots(self.length)) + spec.pools * entry.width * entry.dtype.itemsize

    def summary(self) -> dict[str, Any]:
        return {
            "model_type": self.model_type,
            "memory": "quantized" if self.packing else self.sizing.name,
            "batch_size": self.batch_size,
            "length": self.length,
            "dtype": str(self.dtype).removeprefix("torch."),
        }

    def __repr__(self) -> str:
        title = "{model_type}: {memory} cache, {batch_size} x {length:,} tokens, {dtype}".format(**self.summary())
        title += f", rolling at {self.sizing.limit:,}" if self.sizing.rolls else ""
        rows = [("layers", "kind", "window", "each", "total", "")]
        ordered = sorted(range(len(self.layers)), key=lambda index: self.layers.index(self.layers[index]))
        for layer, group in groupby(ordered, key=self.layers.__getitem__):
            indices = list(group)
            sizes = format_bytes(layer.nbytes), format_bytes(layer.nbytes * len(indices))
            rows.append((_ranges(indices), layer.kind, str(layer.window or "-"), *sizes, layer.note))
        rows.append(("all", "", "", "", format_bytes(self.nbytes), "without cross-attention" * self.has_encoder))
        return f"{title}\n{table(rows)}"


def _ranges(indices: list[int]) -> str:
    """[0, 1, 2, 4] -> "0-2,4". A long list is cut, with its count."""
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0])]
    names = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ",".join(names) if len(names) <= 4 else f"{names[0]},{names[1]},...,{names[-1]} ({len(indices)})"


def plan_cache(
    model_or_config: Any,
    generation_config: GenerationConfig | None = None,
    *,
    batch_size: int = 1,
    length: int | None = None,
    dtype: torch.dtype | str | None = None,
    **overrides: Any,
) -> CachePlan:
    """Return the layers and bytes of the cache that `prepare_cache` would build. It needs only a config.

    The size is for `batch_size` rows of `length` tokens in `dtype`, by default the model's. `length` defaults to
    `max_cache_len`, else to the model's context. Beams and return sequences multiply the batch. `generation_config` and
    `overrides` are as for `prepare_cache`. Print the result to see a table.
    """
    if isinstance(model_or_config, str):
        raise CacheError("Expected a transformers model or config, not a name. Pass AutoConfig.from_pretrained(name).")
    options = merge_options(getattr(model_or_config, "generation_config", None), generation_config, overrides)
    rows = whole_number("batch_size", batch_size) * max(options.num_beams or 1, options.num_return_sequences or 1)
    return make_plan(model_or_config, memory_of(options), rows, length, dtype)


def make_plan(
    source: Any, memory: Memory, rows: int = 1, length: int | None = None, dtype: torch.dtype | str | None = None
) -> CachePlan:
    check_transformers()
    model = None if isinstance(source, PreTrainedConfig) else unwrap(source)
    config = source if model is None else model.config
    specs, decoder = layer_specs(config), decoder_of(config)
    sizing, packing = memory
    if length is None:
        length = sizing.limit or context_of(config) or _DEFAULT_CONTEXT
    sizing.check(length := sizing.held(whole_number("length", length)))
    if mask_ignores_window(config, specs):
        warnings.warn(
            f"This {config.model_type} config names a window that the model's own mask ignores. The cache slides, as "
            "transformers' does, so past the window results differ from a forward without a cache. "
            "To keep every token, set the config's sliding_window to None.",
            stacklevel=1,  # one location, so Python shows it once
        )
    dtype = _dtype(dtype or (config.dtype if model is None else model.dtype) or torch.float32)
    shapes = Shapes(config, None if model is None else type(model), dtype, specs)
    width = getattr(decoder, "hidden_size", 0)
    facts = traits_of(config), width, bool(config.is_encoder_decoder), shapes
    return CachePlan(config.model_type, rows, length, dtype, specs, sizing, packing, *facts)


def _dtype(given: torch.dtype | str) -> torch.dtype:
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        raise CacheError(f"dtype must be float32, bfloat16, float16 or float64, not {given!r}.")
    assert isinstance(dtype, torch.dtype)
    return dtype
