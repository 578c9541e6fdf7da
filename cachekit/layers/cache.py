"""The cache: a list of layers, and the operations that must reach all of them or none."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers

from cachekit.errors import CacheError
from cachekit.integration.hooks import Lease
from cachekit.layers.attention import AttentionLayer
from cachekit.layers.base import Layer, Rows, crop_layers, repeated_rows, row_list
from cachekit.layers.cross import CrossLayer
from cachekit.layers.indexed import IndexedLayer
from cachekit.layers.recurrent import HybridLayer, RecurrentLayer
from cachekit.layers.stock import EmptyLayer, StockLayer
from cachekit.model.kinds import LayerSpec
from cachekit.plan.plan import CachePlan
from cachekit.plan.shapes import stock_layer
from cachekit.storage.memory import device_memory, require_memory
from cachekit.storage.packed import PackedStore
from cachekit.storage.part import Part, Record

Snapshot = dict[str, Record]

_LAYERS: dict[str, Callable[[LayerSpec, CachePlan], Any]] = {
    "full": AttentionLayer,
    "sliding": AttentionLayer,
    "chunked": AttentionLayer,
    "indexed": IndexedLayer,
    "conv": RecurrentLayer,
    "recurrent": RecurrentLayer,
    "hybrid": HybridLayer,
    "none": EmptyLayer,
    "stock": lambda spec, plan: stock_layer(spec),
}


class Cache(transformers.Cache):
    """A `transformers.Cache` built from a plan. Each layer allocates on its first update."""

    def __init__(self, plan: CachePlan) -> None:
        if not isinstance(plan, CachePlan):
            raise CacheError(f"Cache takes a CachePlan, not {type(plan).__name__}. Call prepare_cache(model).")
        super().__init__(layers=[_LAYERS[spec.kind](spec, plan) for spec in plan._specs])
        for index, layer in enumerate(self.layers):
            if isinstance(layer, AttentionLayer) and not (plan._sizing.reserved or plan._sizing.limit):
                layer.store.lead = index % 32
        self.plan = plan
        self._edits = 0  # lets a DecodeState see that someone else wrote here
        self._ledger: Any = None  # which tokens these are, if cachekit fed them
        self._stock_call: tuple[int, Any] | None = None  # the last edit of a call left to transformers, and its note
        self._spread = False  # whether the layers lie on several devices
        self._padding: torch.Tensor | None = None  # the mask of the forward that is running
        self._cross = [CrossLayer() for _ in plan._specs if plan._has_encoder]
        self._replays: dict[int, Any] = {}  # captured steps over these very buffers, by their number of tokens
        self._hooks = Lease()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_replays": {}}

    @property
    def nbytes(self) -> int:
        """The memory that the cache holds, spare slots included."""
        return sum(part.nbytes for part in self._parts().values())

    @property
    def batch_size(self) -> int:
        return next((layer.rows for layer in self._own_layers() if layer.rows), -1)

    @property
    def is_compileable(self) -> bool:
        return False

    def __iter__(self) -> Iterator[tuple[Any, Any, torch.Tensor | None]]:
        for layer in self.layers:
            window = getattr(layer, "sliding_window", None)
            yield (
                getattr(layer, "keys", None),
                getattr(layer, "values", None),
                window and torch.tensor(window, device="cpu"),
            )

    def __repr__(self) -> str:
        return f"cachekit.Cache({self.plan.model_type}, {len(self)} layers, {self.get_seq_length()} tokens)"

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if layer_idx < len(self.layers) and isinstance(self.layers[layer_idx], EmptyLayer):
            return max(layer.length for layer in self._own_layers())
        return super().get_seq_length(layer_idx)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layer: Any = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if not hasattr(layer, "update"):
            raise CacheError(
                f"This cache was made for a {self.plan.model_type} with no attention in layer {layer_idx}. "
                "Call prepare_cache with the model that will use it."
            )
        if key_states is not None and key_states.ndim == 4 and type(layer) is not EmptyLayer:
            length, new = layer.get_seq_length(), key_states.shape[2]
            if length == 0 or self.plan._sizing.limit:
                self._admit(layer_idx, length, new, key_states)
            if (
                self.plan._packing
                and (mask := self._padding) is not None
                and mask.shape == (len(key_states), length + new)
            ):
                kwargs["real"] = mask[:, length:] != 0
        result = layer.update(key_states, value_states, *args, **kwargs)
        self._edits += 1
        return result

    def update_conv_state(
        self, conv_states: torch.Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> torch.Tensor:
        if state_idx == 0 and isinstance(layer := self.layers[layer_idx], RecurrentLayer):
            self._admit(layer_idx, layer.state.length, conv_states.shape[-1], conv_states)
        result = super().update_conv_state(conv_states, layer_idx, state_idx, **kwargs)
        self._edits += 1
        return result

    def update_recurrent_state(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = super().update_recurrent_state(*args, **kwargs)
        self._edits += 1
        return result

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        if state_idx == 0:
            self.plan._sizing.check(self.layers[layer_idx].state.length + 1)
        self._edits += 1
        super().increase_count(layer_idx, state_idx)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        if layer_idx is not None and isinstance(layer := self.layers[layer_idx], RecurrentLayer):
            return layer.states_to_keep()
        return super().get_recurrent_states_to_keep(layer_idx)

    def reset(self) -> None:
        self._edits += 1
        self._ledger = self._padding = None
        for layer in self._own_layers():
            layer.reset()

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last `-tokens_to_remove` tokens exactly, or refuse and change nothing."""
        crop_layers(self._own_layers(), tokens_to_remove)
        self._edits += bool(tokens_to_remove)

    def reorder_cache(self, beam_idx: Rows) -> None:
        if (batch := self.batch_size) > 0:
            self._select(row_list(beam_idx, batch), cross=False)

    def batch_select_indices(self, indices: Rows) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if (batch := self.batch_size) > 0:
            self._select(repeated_rows(batch, repeats), cross=False)

    # The rest is for cachekit's own use.

    def _own_layers(self) -> list[Layer]:
        return [layer if isinstance(layer, Layer) else StockLayer(layer) for layer in self.layers]

    def _parts(self) -> dict[str, Part]:
        layers = [*enumerate(self._own_layers()), *enumerate(self._cross)]
        return {f"{index}.{name}": part for index, layer in layers for name, part in layer.parts.items()}

    def _admit(self, layer_idx: int, length: int, new: int, given: torch.Tensor) -> None:
        self.plan._sizing.check(length + new)
        if length == 0 and layer_idx == 0:
            self._check_memory(
                given.shape[0], new + self.plan._sizing.headroom * self.plan._sizing.reserved, given.device
            )

    def _check_memory(self, rows: int, length: int, device: torch.device) -> None:
        plan = self.plan
        device = torch.device("cpu") if plan._sizing.offloaded else device
        # Exact sizes take a run on the meta device, so a generous bound settles the usual case.
        bound = (
            rows * plan._sizing.slots(length) * len(self.layers) * 16 * (plan._width or 1 << 20) * plan.dtype.itemsize
        )
        if bound > device_memory(device) and not self._spread:
            length = min(length, plan._sizing.limit or length)
            try:
                nbytes = replace(plan, batch_size=rows, length=length).nbytes
            except CacheError:
                return  # the model cannot be sized ahead; each allocation still checks itself
            require_memory(nbytes, device)

    def _expect(self, rows: int, length: int, device: torch.device) -> None:
        """Check that the cache can reach `length`, and have it allocate for that in one go."""
        self.plan._sizing.check(length)
        self._check_memory(rows, length, device)
        for layer in self._own_layers():
            layer.expect(length)

    def _check_rows(self, rows: int) -> None:
        if rows > self.batch_size and not self._spread:
            device = next(tensor.device for part in self._parts().values() for tensor in part.tensors.values())
            require_memory(self.nbytes // self.batch_size * rows, device)

    def _select(self, rows: list[int], cross: bool = True) -> None:
        self._check_rows(len(rows))
        self._edits += 1
        for layer in [*self._own_layers(), *(self._cross if cross else ())]:
            layer.select(rows)

    def _clear(self) -> None:
        """`reset`, of cross-attention too."""
        self.reset()
        for layer in self._cross:
            layer.reset()

    def _takes_graph(self, new: int) -> bool:
        """A graph leaves only the last recurrent state, so it cannot serve a step that may be taken back."""
        return all(new == 1 and not layer.state.depth for layer in self.layers if isinstance(layer, RecurrentLayer))

    def _make_room(self, new: int, capacity: int) -> int | None:
        """Prepare for `new` tokens to be written in place. Returns how many are packed, or None if they cannot be."""
        layers = [layer for layer in self.layers if isinstance(layer, AttentionLayer) and layer.store.length]
        for layer in layers:
            layer.expect(capacity)
        fit = [layer.store.make_room(new) for layer in layers]
        packed = {layer.store.packed for layer in layers if isinstance(layer.store, PackedStore)}
        return max(packed, default=0) if all(fit) and len(packed) <= 1 else None

    def _count_to(self, length: int) -> None:
        self._edits += 1
        for layer in self.layers:
            for part in layer.parts.values():
                if part.length:
                    part.count_to(length)

    def _snapshot(self, ahead: float | None = None, rows: list[int] | None = None) -> Snapshot:
        """Copy what `ahead` more tokens would destroy; with None, everything."""
        return {name: part.record(ahead, rows) for name, part in self._parts().items()}

    def _restore(self, snapshot: Snapshot) -> None:
        self._edits += 1
        for name, part in self._parts().items():
            if name in snapshot:
                part.restore(snapshot[name])
            else:
                part.reset()  # of a layer that the model added since

    def _load(self, snapshot: Snapshot) -> None:
        """Take over records from a file, allocating no more than they hold."""
        self._edits += 1
        for name, part in self._parts().items():
            part.load(snapshot[name])

    @property
    def _can_realign(self) -> bool:
        return all(layer.can_realign for layer in self._own_layers())

    def _realign(self, snapshot: Snapshot, rows: list[int]) -> None:
        self._edits += 1
        for name, part in self._parts().items():
            part.realign(snapshot[name], rows)

    @property
    def _complete(self) -> bool:
        return all(part.complete for part in self._parts().values())

    def _slide(self, shifts: list[int]) -> None:
        self._edits += 1
        for part in self._parts().values():
            part.slide(shifts)

    def _reach(self, length: int) -> int:
        """The greatest length up to `length` that every layer can be cut to exactly."""
        layers = [layer for layer in self._own_layers() if layer.length]
        while (reached := min((layer.reach(length) for layer in layers), default=0)) < length:
            length = reached
        return length

    def _lowest_cut(self) -> int:
        """The least length near which the layers can go back without a checkpoint."""
        return bisect_left(range(self.get_seq_length() + 1), True, key=lambda length: self._reach(length) > 0)

    def _stop_recording(self) -> None:
        for layer in self._own_layers():
            layer.stop_recording()
