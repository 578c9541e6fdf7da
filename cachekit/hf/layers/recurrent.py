"""Layers of conv and recurrent state, alone or beside keys and values."""

import sys
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from cachekit.errors import CacheError
from cachekit.hf.layers.attention import AttentionLayer
from cachekit.hf.layers.base import Layer
from cachekit.memory.allocation import check_alike
from cachekit.memory.lending import LendingPager
from cachekit.memory.parts import FixedState, Part
from cachekit.model.kinds import LayerSpec

States = dict[int, torch.Tensor | None]


class RecurrentLayer(Layer, LinearAttentionCacheLayerMixin):
    kinds: ClassVar[tuple[str, ...]] = ("conv", "recurrent")
    record_past = False

    def __init__(self, spec: LayerSpec, pager: LendingPager, index: int) -> None:
        Layer.__init__(self, spec, pager, index)
        self.number_of_states, self.cold_scan = spec.states, spec.cold_scan
        self.state = FixedState()
        self.step = 1  # tokens in the forward that is running

    @property
    def is_croppable(self) -> bool:  # type: ignore[override]
        return self.record_past

    @property
    def parts(self) -> dict[str, Part]:
        return {"state": self.state}

    def get_seq_length(self) -> int:
        return self.state.length

    @property
    def conv_states(self) -> States:
        return self._states("conv")

    @property
    def recurrent_states(self) -> States:
        return self._states("recurrent")

    @property
    def has_previous_state(self) -> dict[int, bool]:
        return {index: f"conv.{index}" in self.state.tensors for index in range(self.number_of_states)}

    def _states(self, kind: str) -> States:
        # Models write into these. Through a detached alias, that leaves no autograd history in the cache.
        held = [self.state.tensors.get(f"{kind}.{index}") for index in range(self.number_of_states)]
        return {index: None if tensor is None else tensor.detach() for index, tensor in enumerate(held)}

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        """Each state is allocated by its first write."""

    def update_conv_state(
        self, conv_states: torch.Tensor, state_idx: int = 0, conv_kernel_size: int | None = None, **kwargs: Any
    ) -> torch.Tensor:
        """Store the end of `[batch, channels, new]` and return it with the context that its convolution needs."""
        name, new = f"conv.{state_idx}", conv_states.shape[-1]
        if (held := self.state.tensors.get(name)) is not None:
            check_alike(held, conv_states, any_length=True)
            if new > 1 and self.cold_scan == "refuse":
                raise CacheError(
                    "This model forgets its recurrent state when it is given several tokens at once. "
                    "Feed one token a call, or use cachekit.prefill and DecodeState.extend, which do."
                )
            width, context = held.shape[-1], torch.cat([held, conv_states], -1)
        else:
            width = conv_kernel_size or new
            context = F.pad(conv_states, (width - new, 0)) if new < width else conv_states
        between = []
        if self.state.depth:
            tail = context[..., -width - min(new - 1, self.state.depth) :].detach().clone()
            between = list(tail.unfold(-1, width, 1).unbind(-2))[:-1]
        self.state.advance(name, context[..., -width:], new, between)
        self._count(new, state_idx)
        return context

    def _count(self, new: int, state_idx: int) -> None:
        self.step = new
        is_counted = torch.compiler.is_dynamo_compiling() and isinstance(self.pager, LendingPager)  # by a `Ticket`
        if state_idx == 0 and not is_counted:
            self.state.length = self.state.length + new  # not in place: in a graph it is a tensor

    def update_recurrent_state(
        self, recurrent_states: torch.Tensor | list[torch.Tensor], state_idx: int = 0, **kwargs: Any
    ) -> torch.Tensor:
        """Store a state, or the last of a list of states."""
        *between, last = [recurrent_states] if isinstance(recurrent_states, torch.Tensor) else recurrent_states
        name = f"recurrent.{state_idx}"
        if (held := self.state.tensors.get(name)) is not None:
            check_alike(held, last.to(held.dtype))
        return self.state.advance(name, last, self.step, between)

    def increase_count(self, state_idx: int) -> None:
        self._count(1, state_idx)

    def states_to_keep(self) -> int:
        """How many of a step's last tokens the model should run one by one. Of a step with a draft, that is all."""
        if "recurrent.0" not in self.state.tensors:
            return self.state.depth
        return sys.maxsize if self.cold_scan == "replay" else self.state.depth and self.state.depth + 1

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **kwargs: Any) -> None:
        """Let `crop` take back this many tokens."""
        self.record_past, self.state.depth = True, recurrent_states_to_keep or 0

    def stop_recording(self) -> None:
        self.record_past, self.state.depth, self.state.past = False, 0, {}


class HybridLayer(AttentionLayer, RecurrentLayer):
    """Attention and recurrent state side by side."""

    kinds = ("hybrid",)

    def __init__(self, spec: LayerSpec, pager: LendingPager, index: int) -> None:
        AttentionLayer.__init__(self, spec, pager, index)
        RecurrentLayer.__init__(self, spec, pager, index)

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **kwargs: Any) -> None:
        AttentionLayer.activate_past_recording(self, recurrent_states_to_keep)
        RecurrentLayer.activate_past_recording(self, recurrent_states_to_keep)

    def stop_recording(self) -> None:
        AttentionLayer.stop_recording(self)
        RecurrentLayer.stop_recording(self)
