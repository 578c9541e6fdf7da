"""A step whose inputs the model's own `prepare_inputs_for_generation` has made, such as embeddings in place of ids."""

from typing import Any

import torch

from cachekit.graphs.call import Forward
from cachekit.graphs.stepper import Stepper
from cachekit.hf.cache import Cache
from cachekit.hf.masks import unpadded

_UNDERSTOOD = frozenset(
    "input_ids inputs_embeds position_ids attention_mask cache use_cache return_dict logits_to_keep".split()
)


def run_prepared(
    stepper: Stepper, cache: Cache, inputs: dict[str, Any], pads: list[int], eager: Forward
) -> torch.Tensor:
    """The logits of a forward with these `inputs`, through a graph if that would compute the same."""
    given = {name: value for name, value in inputs.items() if value is not None and value is not False}
    if reason := _why_not(given, cache, pads):
        stepper.do_without(f"its own prepare_inputs_for_generation gives {reason}")
        return eager()
    stepper.watch.read()  # it may also have changed the model
    tokens = given["input_ids" if "input_ids" in given else "inputs_embeds"]
    logits = stepper.run(cache, tokens, given["position_ids"], pads, None, eager)
    return logits[:, -given.get("logits_to_keep", 0) :]


def _why_not(given: dict[str, Any], cache: Cache, pads: list[int]) -> str | None:
    if others := given.keys() - _UNDERSTOOD:
        return f"each step {min(others)}"
    if given.get("cache") is not cache or not given.get("use_cache"):
        return "another cache"
    if ("input_ids" in given) == ("inputs_embeds" in given) or not isinstance(given.get("logits_to_keep", 0), int):
        return "inputs that a graph does not take"
    rows, new = given["input_ids" if "input_ids" in given else "inputs_embeds"].shape[:2]
    positions, mask = given.get("position_ids"), given.get("attention_mask")
    if positions is None or (positions.shape, positions.dtype) != ((len(pads), new), torch.long) or rows != len(pads):
        return "other positions than a whole number for each token"
    real = unpadded(pads, cache.get_seq_length() + new)
    is_ours = not any(pads) if mask is None else mask.shape == real.shape and bool((mask.cpu() == real).all())
    return None if is_ours else "a mask that hides more than padding"
