"""Sparse attention: keys and values, and beside them the streams from which the model picks what to attend to."""

from typing import Any

import torch
from transformers import cache_utils

from cachekit.errors import CacheError
from cachekit.hf.layers.attention import AttentionLayer
from cachekit.memory import streams
from cachekit.memory.lending import AttachedState, LendingPager
from cachekit.memory.pager import stream_number
from cachekit.memory.parts import Part, Tensors
from cachekit.memory.span import Span
from cachekit.model.kinds import LayerSpec

# transformers checks for this class. Older releases have another, and the planner leaves their layers as they are.
_Stock: Any = getattr(cache_utils, "DynamicCompressedLayer", object)


class IndexedLayer(AttentionLayer, _Stock):
    """A stream that pools tokens has state too: `NAME.tail`, the model's unpooled tokens, and its `NAME.last` entry."""

    kinds = ("indexed", "compressed")
    record_past = False

    def __init__(self, spec: LayerSpec, pager: LendingPager, index: int) -> None:
        AttentionLayer.__init__(self, spec, pager, index)
        self.state = AttachedState()

    @property
    def parts(self) -> dict[str, Part]:
        return {"pools": self.state} if self.spec.pools else {}

    @property
    def compression_tails(self) -> Tensors:
        tails = {stream.name: self.state.get(f"{stream.name}.tail") for stream in self.spec.streams}
        return {name: tail for name, tail in tails.items() if tail is not None}

    @property
    def compressed_states(self) -> Tensors:
        """Copies, with zeros for a pool that is not yet full."""
        found = {}
        for name, pool in self.spec.streams:
            if (group := self.pager.group_of(number := stream_number(self.index, name))) and group.length:
                found[name] = streams.final_entries(group, number, pool, self.state.tensors.get(f"{name}.last"))
        return found

    def update_compressed_states(
        self,
        states: torch.Tensor,
        attention_mask: torch.Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: torch.Tensor | None = None,
        groups: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Store `[batch, entries, width]`, which follow each row's last final entry, and return the whole stream."""
        self._check(name, group_size, attention_mask, tail)
        number, counts = stream_number(self.index, name), attention_mask[:, -query_length - 1 :]
        newest = streams.after(self.state.get(f"{name}.last"), states)
        found = self.pager.update(number, *streams.to_columns(newest, counts, group_size))
        slices = found.ordered()[0].to(states.device) if isinstance(found, Span) else found[0]
        if slices.shape[2] != attention_mask.shape[1] - 1:
            raise CacheError(
                f"Layer {self.index} has {attention_mask.shape[1] - 1} keys and {slices.shape[2]} tokens in its "
                f"{name}. Shorten a cache with crop, which cuts both, or reset() it."
            )
        entries = streams.to_entries(slices, attention_mask, group_size, states.shape[2])
        if tail is None or not self.spec.pools:
            return entries[:, 1:]
        self._keep(name, group_size, counts, newest, tail, groups)
        self.state.length = self.pager.length(number)
        self.state.detach_with(entries := streams.with_newest(entries, newest, counts[:, :1], group_size))
        return entries

    def _check(self, name: str, pool: int, counts: torch.Tensor, tail: torch.Tensor | None) -> None:
        if counts.ndim != 2:
            raise CacheError("A cache cannot hold packed sequences. Pass use_cache=False, or one sequence a row.")
        planned = any(own.name == name and own.pool == pool for own in self.spec.streams)
        if not planned or (tail is None if self.spec.pools else tail is not None and tail.shape[1] > 1):
            raise CacheError(
                f"The config does not say that layer {self.index} has a stream {name!r} with {pool} tokens to an "
                "entry. Set its index_group_size, or use model.generate without the patch."
            )

    def _keep(
        self,
        name: str,
        pool: int,
        counts: torch.Tensor,
        newest: torch.Tensor,
        tail: torch.Tensor,
        groups: torch.Tensor | None,
    ) -> None:
        """Write the state after the step, and after each of its tokens that `crop` may return to."""
        new = counts.shape[1] - 1
        tokens = counts[:, -min(new, self.state.depth + 1) :]
        places = tokens // pool - counts[:, :1] // pool
        *between, last = streams.pick(newest, places).unbind(1)
        self.state.advance(f"{name}.last", last, new, between)
        between = []
        if groups is not None and places.shape[1] > 1:
            slots = torch.arange(pool - tail.shape[1], pool, device=tail.device)  # negative in an earlier pool
            tails = streams.pick(torch.cat([groups, tail[:, None]], 1), places[:, :-1])
            between = list(tails.masked_fill((slots >= tokens[:, :-1, None] % pool)[..., None], 0).unbind(1))
        self.state.advance(f"{name}.tail", tail, new, between)

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **kwargs: Any) -> None:
        super().activate_past_recording(recurrent_states_to_keep)
        self.record_past, self.state.depth = True, recurrent_states_to_keep or 0

    def stop_recording(self) -> None:
        super().stop_recording()
        self.record_past, self.state.depth, self.state.past = False, 0, {}
