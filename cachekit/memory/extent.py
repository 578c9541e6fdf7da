"""A cache's length in the one form that a compiler takes for a variable from the start: a tensor's size."""

import torch

_LEAST = 2  # it treats sizes of 0 and 1 apart


class Extent:
    """`layers` is how many of them a forward makes longer."""

    def __init__(self, layers: int) -> None:
        self.layers = layers
        self.tensor: torch.Tensor | None = None  # empty. None while the layers' lengths differ
        self.grown: dict[int, int] = {}  # the tokens that each layer has gained since, in a forward that is traced

    def show(self, lengths: set[int]) -> None:
        self.tensor, self.grown = None, {}
        if len(lengths) == 1:
            with torch.inference_mode(False):
                self.tensor = torch.empty(min(lengths) + _LEAST, 0, dtype=torch.uint8, device="cpu")
            # As `maybe_mark_dynamic` does, which would import the compiler.
            vars(self.tensor)["_dynamo_weak_dynamic_indices"] = {0}

    @property
    def is_traced(self) -> bool:
        return torch.compiler.is_dynamo_compiling() and self.tensor is not None

    def length(self, layer: int) -> int:
        assert self.tensor is not None
        return self.tensor.shape[0] - _LEAST + self.grown.get(layer, 0)

    def grow(self, layer: int, new: int) -> None:
        """It sets both members, as the compiler writes them back over what `show` has done while its graph ran."""
        assert self.tensor is not None
        grown = {**self.grown, layer: self.grown.get(layer, 0) + new}
        is_done = len(grown) == self.layers
        self.tensor = self.tensor.new_empty(self.tensor.shape[0] + new * is_done, 0)
        self.grown = {} if is_done else grown
