"""Lets transformers' decoding loops take their steps through our graphs and kernels."""

from functools import partial
from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutputWithPast

from cachekit.decoding.runner import Runner
from cachekit.kernels.products import fast_products
from cachekit.layers.encoder_decoder import inner
from cachekit.steps.stepper import give_up


class StandIn:
    """Takes the model's place as `self` in one loop. Nothing on the model changes, so other threads see nothing."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._route: tuple[Runner, list[int]] | None = None  # with each row's padding, once the prefill was ours

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _valid_auto_compile_criteria(self, *args: Any, **kwargs: Any) -> bool:
        return False

    def __call__(self, **inputs: Any) -> Any:
        if self._route is None:
            return self._model(**inputs)
        runner, pads = self._route
        given = {name: value for name, value in inputs.items() if value is not None and value is not False}
        side, cache = runner.convention.side, given.pop("cache")
        tokens, positions = given.pop(side + "input_ids"), given.pop(side + "position_ids", None)
        eager = partial(self._eager, runner, tokens.numel(), inputs)
        keep = given.pop("logits_to_keep", 0)
        encoded = (given.pop("encoder_outputs")[0], given.pop("attention_mask", None)) if side else None
        others = given.keys() - {side + "attention_mask", "use_cache", "return_dict", "cache_position"}
        if runner.stepper is not None and others:
            if runner.stepper.compiling.mode:
                give_up(runner.stepper.compiling, f"generate gives each step {min(others)}")
            runner.stepper = None
        if runner.stepper is None:
            return eager()
        if positions is None:
            positions = torch.arange(tokens.shape[1]).expand_as(tokens) + cache.get_seq_length()
        logits = runner.stepper.run(inner(cache), tokens, positions, pads, encoded, lambda: eager().logits)
        return CausalLMOutputWithPast(logits=logits[:, -keep:], cache=cache)

    def _eager(self, runner: Runner, rows: int, inputs: dict[str, Any]) -> Any:
        with fast_products(runner.device, rows):
            return self._model(**inputs)
