"""The cache that callers and models see: transformers' interface over a `Core`."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from cachekit.errors import CacheError
from cachekit.hf.core import Core
from cachekit.hf.hooks import Lease
from cachekit.hf.layers.base import RowIndices, crop_layers, repeated_rows, row_list, select_rows
from cachekit.hf.layers.recurrent import RecurrentLayer
from cachekit.hf.layers.stock import EmptyLayer
from cachekit.hf.masks import Padding
from cachekit.hf.traceable import Ticket
from cachekit.memory.span import Pair
from cachekit.plan.plan import CachePlan


class Cache(transformers.Cache):
    """A `transformers.Cache` whose rows share the memory of what they have in common. Get one from `prepare_cache`.

    It has the methods of transformers' caches, on every kind of layer. Copies are independent and cheap. `.plan` is its
    `CachePlan`. `.layers[i].keys` and `.values` are copies, and the next forward takes over any edit to them.
    """

    cachekit_padding: Padding | None = None  # while a forward of ours runs that can do without masks

    def __init__(self, plan: CachePlan) -> None:
        if not isinstance(plan, CachePlan):
            raise CacheError(f"Cache takes a CachePlan, not {type(plan).__name__}. Call prepare_cache(model).")
        if plan.packing:
            _ = plan.packing.quantizer  # its widths may be wrong, or its library missing
        self.plan, self.core, self._hooks = plan, Core(plan), Lease()
        self._ticket = Ticket(self.core)
        super().__init__(layers=self.core.layers)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _ticket=Ticket(state["core"]))

    def __copy__(self) -> "Cache":
        """Independent too: callers who go on to copy each layer expect that, and pages make it as cheap."""
        return copy.deepcopy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        copy.deepcopy(self.core.pager, memo)  # first, so that the layers' copies find it and share it
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin

    @property
    def layers(self) -> list[Any]:
        return self.core.layers

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        self.core.layers = layers

    @property
    def nbytes(self) -> int:
        """The memory that the cache holds, spare slots included. A page that rows share counts once."""
        return self.core.nbytes

    @property
    def batch_size(self) -> int:
        return self.core.rows or -1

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

    @property
    def _is_traced(self) -> bool:
        return (extent := self.core.pager.extent) is not None and extent.is_traced

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self._is_traced:
            return self.core.pager.length(layer_idx)
        if layer_idx < len(self.layers) and isinstance(self.layers[layer_idx], EmptyLayer):
            return self.core.length
        return super().get_seq_length(layer_idx)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kw: Any
    ) -> Pair:
        """Store a layer's new keys and values, `[batch, heads, new, width]`, and return all that they may attend to."""
        if torch.compiler.is_compiling():
            if self._is_traced and not (key_states.requires_grad or value_states.requires_grad):
                return self._ticket.update(layer_idx, key_states, value_states)
            self._ticket.grow(layer_idx, key_states.shape[2])
            return torch.compiler.disable(self._update_for_a_compiler)(key_states, value_states, layer_idx)
        core = self.core
        layer = core.layers[layer_idx] if layer_idx < len(core.layers) else None
        if layer is None or not hasattr(layer, "update"):
            raise CacheError(
                f"This cache was made for a {self.plan.model_type} with no attention in layer {layer_idx}. "
                "Call prepare_cache with the model that will use it."
            )
        if key_states is None or key_states.ndim != 4 or type(layer) is EmptyLayer:
            return layer.update(key_states, value_states, *args, **kw)
        return core.update(layer_idx, key_states, value_states, *args, **kw)

    def _update_for_a_compiler(self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int) -> Any:
        return tuple(tensor.contiguous() for tensor in self.update(key_states, value_states, layer_idx))

    def update_compressed_states(self, states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._update_stream)(states, layer_idx, *args, **kwargs)
        return self._update_stream(states, layer_idx, *args, **kwargs)

    def _update_stream(self, states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not self.core.is_running:
            self.core.before_forward()
        result = super().update_compressed_states(states, layer_idx, *args, **kwargs)
        if not self.core.is_running:
            self.core.after_write()
        return result

    def update_conv_state(
        self, conv_states: torch.Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> torch.Tensor:
        if state_idx == 0 and isinstance(self.layers[layer_idx], RecurrentLayer):
            self._admit_state(layer_idx, conv_states.shape[-1], conv_states)
        return super().update_conv_state(conv_states, layer_idx, state_idx, **kwargs)

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        if state_idx == 0:
            self._admit_state(layer_idx, 1, None)
        super().increase_count(layer_idx, state_idx)

    def _admit_state(self, layer_idx: int, new: int, given: torch.Tensor | None) -> None:
        if torch.compiler.is_dynamo_compiling():
            self._ticket.count(layer_idx, new)
        else:
            self.core.admit(layer_idx, self.layers[layer_idx].state.length, new, given)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        if layer_idx is not None and isinstance(layer := self.layers[layer_idx], RecurrentLayer):
            return layer.states_to_keep()
        return super().get_recurrent_states_to_keep(layer_idx)

    def reset(self) -> None:
        """Empty the cache. The next batch may be of any size."""
        self.core.reset()

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last `n` tokens, given as `crop(-n)`.

        If a sliding or recurrent layer no longer has what it would need, this raises `CacheError` and changes nothing.
        `DecodeState.rewind` can always go back.
        """
        crop_layers(self.core.own_layers, tokens_to_remove)

    def reorder_cache(self, beam_idx: RowIndices) -> None:
        """Keep these rows, in this order. A row may be named more than once, and no keys are copied."""
        if rows := self.core.rows:
            select_rows(self.core.own_layers, row_list(beam_idx, rows))

    def batch_select_indices(self, indices: RowIndices) -> None:
        """Keep these rows, in this order, as `reorder_cache` does."""
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Have each row `repeats` times in a row. The copies share their memory."""
        if rows := self.core.rows:
            self.core.check_rows(rows * repeats)
            select_rows(self.core.own_layers, repeated_rows(rows, repeats))
