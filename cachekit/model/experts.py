"""Finds a model's experts."""

from collections.abc import Iterator
from typing import Any


def are_experts(attributes: dict[str, Any]) -> bool:
    """Whether a module with these attributes holds a layer's experts, stacked as transformers has them."""
    return "_is_expert_parallel" in attributes


def experts_of(model: Any) -> Iterator[tuple[Any, int]]:
    """Each such module, and how many of its experts a token takes."""
    for block in model.modules():
        for experts in [own for own in block.children() if are_experts(vars(own))]:
            # The block or its router knows. In Gemma 4 only the config does.
            counts = [own.top_k for own in block.modules() if isinstance(getattr(own, "top_k", None), int)]
            yield experts, counts[0] if counts else getattr(experts.config, "top_k_experts", 1)
