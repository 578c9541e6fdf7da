"""The operations that every layer has, written once over its pages and its parts."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from cachekit.errors import CacheError, check_rows, whole_number
from cachekit.memory.lending import LendingPager
from cachekit.memory.parts import Part
from cachekit.model.kinds import LayerSpec

RowIndices = torch.Tensor | Sequence[int]
LAYERS: dict[str, Any] = {}  # kind -> what builds its layer from a spec, a pager and an index


class Layer:
    """Its keys and values, if it `is_paged`, lie with the `pager`, which it shares with the cache's other layers."""

    kinds: ClassVar[tuple[str, ...]] = ()
    is_paged = is_compileable = False
    is_croppable = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        LAYERS.update(dict.fromkeys(vars(cls).get("kinds", ()), cls))

    def __init__(self, spec: LayerSpec, pager: LendingPager, index: int) -> None:
        self.spec, self.pager, self.index = spec, pager, index

    @property
    def parts(self) -> dict[str, Part]:
        """What it holds besides pages, by the names that a file gives them."""
        return {}

    @property
    def length(self) -> int:
        return (
            self.pager.length(self.index) if self.is_paged else max((p.length for p in self.parts.values()), default=0)
        )

    @property
    def rows(self) -> int | None:
        if self.is_paged and (group := self.pager.group_of(self.index)) and group.length:
            return len(group.tracks)
        return next((part.rows for part in self.parts.values() if part.rows), None)

    def stop_recording(self) -> None:
        """Undo `activate_past_recording`."""

    def get_seq_length(self) -> int:
        return self.length

    def reset(self) -> None:
        reset_layers([self])

    def crop(self, tokens_to_remove: int) -> None:
        crop_layers([self], tokens_to_remove)

    def reorder_cache(self, beam_idx: RowIndices) -> None:
        if self.rows:
            select_rows([self], row_list(beam_idx, self.rows))

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.rows:
            select_rows([self], repeated_rows(self.rows, repeats))


# Each of these takes layers of one pager, and changes them together so that they go on sharing their pages.


def reset_layers(layers: Sequence[Layer]) -> None:
    layers[0].pager.edit(_paged(layers), lambda group: None)
    for part in _parts(layers):
        part.reset()


def select_rows(layers: Sequence[Layer], rows: list[int]) -> None:
    layers[0].pager.edit(_paged(layers), lambda group: group.select(rows), lambda tensor: tensor[rows])
    for part in _parts(layers):
        if part.rows:
            part.select(rows)


def crop_layers(layers: Sequence[Layer], tokens_to_remove: int) -> None:
    """Cut all the layers, or none."""
    if int(tokens_to_remove) > 0:
        raise CacheError(f"crop takes a negative count: crop(-{tokens_to_remove}) removes {tokens_to_remove} tokens.")
    count, pager = whole_number("The number of tokens to crop", -tokens_to_remove, 0), layers[0].pager
    pager.flush()
    filled = [layer for layer in layers if layer.length]
    if count > (held := min((layer.length for layer in filled), default=0)):
        raise CacheError(f"Cannot crop {count} tokens from a cache that holds {held}. To empty it, call reset().")
    groups = {pager.groups[index] for index in _paged(filled) if index in pager.groups}
    if any(
        0 < group.length - count - pad < t.compressed
        for group in groups
        for t, pad in zip(group.tracks, group.pads, strict=True)
    ):
        raise CacheError(f"Cannot crop {count} tokens, as some of those are compressed. Crop fewer, or call reset().")
    if not all(own.can_cut(own.length - count) for own in [*groups, *_parts(filled)]):
        raise CacheError(
            f"Cannot crop {count} tokens exactly: a sliding or recurrent layer, or an index that pools tokens, no "
            "longer holds what came before them. Use DecodeState.rewind, which recomputes what is missing."
        )
    if count:
        pager.edit(_paged(filled), lambda group: group.cut(group.length - count), lambda tensor: tensor[:, :, :-count])
    for part in _parts(filled):
        part.cut(part.length - count)


def _paged(layers: Sequence[Layer]) -> list[int]:
    return layers[0].pager.with_streams(layer.index for layer in layers if layer.is_paged) if layers else []


def _parts(layers: Sequence[Layer]) -> list[Any]:
    return [part for layer in layers for part in layer.parts.values()]


def row_list(rows: RowIndices, batch: int) -> list[int]:
    """Indices, negative ones too, or a boolean mask, as a list of indices."""
    try:
        index = torch.as_tensor(rows, device="cpu")
        if index.ndim == 1 and (chosen := torch.arange(batch, device="cpu")[index].tolist()):
            return chosen
    except (IndexError, TypeError, ValueError, RuntimeError):
        pass
    raise CacheError(f"Cannot select rows {rows!r} from a batch of {batch}. Pass at least one index below {batch}.")


def repeated_rows(batch: int, repeats: int) -> list[int]:
    repeats = whole_number("The number of repeats", repeats)
    check_rows(batch * repeats)
    return [row for row in range(batch) for _ in range(repeats)]
