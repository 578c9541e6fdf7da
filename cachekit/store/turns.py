"""Follows a chat with images. Each turn brings all its images again, of which the store has read the first few.

A processor joins the images' tensors, each model in its own way. So the store notes the shapes that they had at each
turn. Cutting a later turn's tensors to those shapes gives back what it read then, which its hashes confirm.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from cachekit.errors import CacheError
from cachekit.model.profile import Profile
from cachekit.prompts.media import TOKEN_TYPES, placeholder_mask, with_media
from cachekit.prompts.prompt import Prompt
from cachekit.prompts.upstream import set_position_offsets

Shapes = dict[str, list[int]]  # of the inputs that hold images or audio


def shapes_of(inputs: dict[str, Any]) -> Shapes:
    sized = {name: own for name, own in inputs.items() if isinstance(own, torch.Tensor | list)}
    return {name: list(getattr(own, "shape", [len(own)])) for name, own in sized.items() if name not in TOKEN_TYPES}


def can_follow(profile: Profile, prompt: Prompt) -> bool:
    """Whether this is one row whose images were given all at once, and whose later ones could be read by themselves."""
    if len(prompt.media) != 1 or prompt.rows != 1 or not prompt.mask.all() or prompt.media[0].start or prompt.two_way:
        return False
    ends_with_an_image = placeholder_mask(profile, prompt)[0, prompt.media[0].stop - 1]
    return bool(ends_with_an_image) and not (profile.why_no_later_media() or profile.foreign or profile.rope_threshold)


class Turns:
    """`noted` gives the shapes of earlier turns whose last image ended these tokens. `is_stored` asks the store."""

    def __init__(
        self,
        profile: Profile,
        prompt: Prompt,
        noted: Callable[[np.ndarray], list[Shapes]],
        is_stored: Callable[[Prompt], bool],
    ) -> None:
        self.profile, self.prompt, self.noted, self.is_stored = profile, prompt, noted, is_stored
        (self.whole,), self.marked = prompt.media, placeholder_mask(profile, prompt)[0]
        self.shapes = shapes_of(self.whole.inputs)
        self.followed: list[tuple[int, Shapes]] = []  # where each earlier turn's images ended, and their shapes

    def split(self) -> Prompt | None:
        """The prompt with its images in the pieces that the store knows, and the rest as one more."""
        try:
            read, before = replace(self.prompt, media=()), Shapes()
            while True:
                rest = self._with_piece(read, self.prompt.length, before, self.shapes) if before else self.prompt
                if (rest is not None and self.is_stored(rest)) or not (found := next(self._turns(read, before), None)):
                    return rest if before else None
                read, before = found
                self.followed.append((read.media[-1].stop, before))
        finally:
            set_position_offsets(self.profile.model, list(self.whole.offsets))

    def _turns(self, read: Prompt, before: Shapes) -> Iterator[tuple[Prompt, Shapes]]:
        """The stored ways to go on from `read`, furthest first."""
        ends = (self.marked[:-1] & ~self.marked[1:]).nonzero()[:, 0] + 1
        for stop in reversed(ends[(ends > (read.media[-1].stop if read.media else 0)) & (ends < self.whole.stop)]):
            for shapes in self.noted(self.prompt.tokens[0, :stop].numpy()):
                if (found := self._with_piece(read, int(stop), before, shapes)) and self.is_stored(found):
                    yield replace(self.prompt, media=found.media), shapes

    def _with_piece(self, read: Prompt, stop: int, before: Shapes, after: Shapes) -> Prompt | None:
        if not before.keys() <= after.keys() <= self.shapes.keys():
            return None
        inputs = {}
        grown = {_modality(name) for name in after if before.get(name) != after[name]}
        for name, value in self.whole.inputs.items():
            if name in TOKEN_TYPES:
                inputs[name] = F.pad(value, (0, stop - value.shape[1]))  # all that follows the images is text
            elif name not in self.shapes:
                inputs[name] = value
            elif name in after and _modality(name) in grown:
                if (piece := _between(value, self.shapes[name], before.get(name), after[name])) is None:
                    return None
                inputs[name] = piece
        done = read.media[-1].stop if read.media else 0
        start = max(done, done + int(self.marked[done:].nonzero()[0]) - 1) if done else 0  # with the token before it
        with suppress(CacheError):
            return with_media(self.profile, read.cut(stop), start, inputs)
        return None


def _modality(name: str) -> str:
    """A turn may add a video and no image."""
    return "video" if re.search("video|second_per_grid", name) else "audio" if re.search("audio|feature", name) else ""


def _between(value: Any, whole: list[int], before: list[int] | None, after: list[int]) -> Any:
    """The part of `value` that came after it had the shape `before`. None unless it grew along just one axis."""
    shapes = [shape for shape in (before, after) if shape is not None]
    if any(len(shape) != len(whole) for shape in shapes):
        return None
    axes = {axis for shape in shapes for axis, size in enumerate(shape) if size != whole[axis]}
    if not axes and before is None:
        return value
    if len(axes) != 1 or (axis := axes.pop()) > 1:
        return None
    start, stop = before[axis] if before else 0, after[axis]
    if not start < stop <= whole[axis]:
        return None
    return value[:, start:stop] if axis else value[start:stop]
