"""How to build one tiny model that reads more than text, and inputs for it as its processor would make them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def every(rows):
    """The items of all rows, in the order in which a processor lays them out."""
    return [item for row in rows for item in row]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    fields: dict = field(default_factory=dict)  # config fields, beyond those that the zoo shrinks by itself
    build: Callable | None = None  # (window, seed) -> model, where fields are not enough
    adjust: Callable | None = None  # (model) -> None, after it is built


@dataclass(frozen=True, kw_only=True)
class Inline(Recipe):
    """Images or audio stand among the prompt's tokens. An item is one image or clip, known by its seed."""

    tokens: Callable  # (model) -> the ids that stand for one item
    media: Callable  # (model, each row's items) -> the inputs that hold the items
    types: Callable = lambda model, ids: {}  # the inputs that have one entry for each token


@dataclass(frozen=True, kw_only=True)
class Encoded(Recipe):
    """The decoder reads an encoder's output, or the model makes its prompt by itself."""

    inputs: Callable  # (model, a seed for each row, whether the last row is shorter) -> arguments for generate
