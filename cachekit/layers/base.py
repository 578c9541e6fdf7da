"""The operations that every layer has, written once over its parts."""

from collections.abc import Sequence

import torch

from cachekit.errors import CacheError, whole_number
from cachekit.storage.part import Part

Rows = torch.Tensor | Sequence[int]


class Layer:
    is_compileable = False
    is_croppable = True
    can_realign = True  # whether single rows can be moved along the token axis

    @property
    def parts(self) -> dict[str, Part]:
        return {}

    @property
    def length(self) -> int:
        return max((part.length for part in self.parts.values()), default=0)

    @property
    def rows(self) -> int | None:
        return next((part.rows for part in self.parts.values() if part.length), None)

    def expect(self, length: int) -> None:
        """Learn the length that the coming updates will reach."""

    def stop_recording(self) -> None:
        """Undo `activate_past_recording`."""

    def reach(self, length: int) -> int:
        """The greatest length up to `length` that this layer can be cut to exactly."""
        return min((part.reach(length) for part in self.parts.values()), default=length)

    def cut(self, length: int) -> None:
        for part in self.parts.values():
            part.cut(length)

    def select(self, rows: list[int]) -> None:
        for part in self.parts.values():
            if part.tensors:
                part.select(rows)

    def get_seq_length(self) -> int:
        return self.length

    def reset(self) -> None:
        for part in self.parts.values():
            part.reset()

    def crop(self, tokens_to_remove: int) -> None:
        crop_layers([self], tokens_to_remove)

    def reorder_cache(self, beam_idx: Rows) -> None:
        if self.rows:
            self.select(row_list(beam_idx, self.rows))

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.rows:
            self.select(repeated_rows(self.rows, repeats))


def crop_layers(layers: Sequence[Layer], tokens_to_remove: int) -> None:
    """Cut all the layers, or none."""
    if int(tokens_to_remove) > 0:
        raise CacheError(f"crop takes a negative count: crop(-{tokens_to_remove}) removes {tokens_to_remove} tokens.")
    count = whole_number("The number of tokens to crop", -tokens_to_remove, 0)
    filled = [layer for layer in layers if layer.length]
    if count > (held := min((layer.length for layer in filled), default=0)):
        raise CacheError(f"Cannot crop {count} tokens from a cache that holds {held}. To empty it, call reset().")
    if not all(part.can_cut(layer.length - count) for layer in filled for part in layer.parts.values()):
        raise CacheError(
            f"Cannot crop {count} tokens exactly: a sliding or recurrent layer no longer holds what came before them. "
            "Use DecodeState.rewind, which recomputes what is missing."
        )
    for layer in filled:
        layer.cut(layer.length - count)


def row_list(rows: Rows, batch: int) -> list[int]:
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
    return [row for row in range(batch) for _ in range(repeats)]
