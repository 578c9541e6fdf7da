"""One forward of a model over a cache."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from cachekit.errors import CacheError
from cachekit.hf.cache import Cache
from cachekit.hf.encoder_decoder import outer
from cachekit.hf.masks import Padding, unpadded
from cachekit.kernels.products import fast_products
from cachekit.model.profile import Profile
from cachekit.model.wrappers import is_spread
from cachekit.plan.plan import CachePlan
from cachekit.plan.sizing import Sizing
from cachekit.prompts.prompt import Source
from cachekit.steps.prepared import run_prepared
from cachekit.steps.settings import Compile, Compiling, compiling_of
from cachekit.steps.stepper import Stepper, stepper_for

# Any other input is part of a prompt, which `generate` passes in its first iteration only.
_STEP_INPUTS = frozenset(
    "attention_mask cache cache_position decoder_attention_mask decoder_position_ids encoder_outputs logits_to_keep "
    "position_ids use_cache".split()
)
_NOT_COMPILING = Compiling(False)


class NotFilled(CacheError):
    """A forward left the cache with other tokens than it was given."""


@dataclass(frozen=True, eq=False)
class Runner:
    """Calls the model, eagerly or through the graph that its `stepper` has. For other settings, `replace` it."""

    profile: Profile
    call: Any  # the model, or what wraps it
    first_position: int
    chunk: int | None = None
    compiling: Compiling = _NOT_COMPILING
    stepper: Stepper | None = None
    resets_rotary: bool = True  # or a model with dynamic frequencies keeps those of its longest input, as in `generate`
    # These two are for a prefill.
    output_flags: dict[str, Any] = field(default_factory=dict)  # output_hidden_states and output_attentions
    progress: Callable[[int], None] | None = None  # is told how many columns have been fed

    @classmethod
    def of(cls, profile: Profile, **settings: Any) -> "Runner":
        return cls(profile, profile.call, profile.first_position, **settings)

    def compiling_for(self, given: Any, compile: Compile, options: Any) -> Compiling:
        """Whoever compiled the `given` model wants a compiled step, and only ours is one graph over this cache."""
        implied = compile is None and self.call is not given
        return compiling_of(implied or compile, options, lenient=implied)

    def compiled_for(self, cache: Cache, compiling: Compiling) -> "Runner":
        """It may refuse, so call it before any forward."""
        return replace(self, stepper=stepper_for(self.profile, cache, compiling), compiling=compiling)

    @property
    def model(self) -> Any:
        return self.profile.model

    @property
    def device(self) -> torch.device:
        return self.profile.device

    @property
    def prepares_inputs(self) -> bool:
        return self.call is self.profile.call and self.profile.prepares_inputs

    @property
    def _defers_masks(self) -> bool:
        """Other code than the model's own may keep a mask or trace it, so it gets an ordinary tensor."""
        version = self.profile.watch.latest
        return not (version.hooked or version.foreign or version.compiled or self.output_flags)

    def forward(
        self,
        cache: Cache,
        inputs: dict[str, Any],
        start: int,
        stop: int,
        pads: list[int],
        positions: torch.Tensor | None,
        source: Source | None = None,
        history: torch.Tensor | None = None,
        keep: int = 1,
    ) -> torch.Tensor:
        """Feed columns `start` to `stop`, of which each row's first `pads` are padding.

        Returns the logits after the last `keep` of them, `[batch, keep, vocab]`.
        With `history`, the ids up to `stop`, the model's own `prepare_inputs_for_generation` has the last word.
        """
        device, encoded = self.device, None if source is None else (source.hidden, source.mask)

        def arguments() -> dict[str, Any]:
            moved = {name: _moved(value, device) for name, value in inputs.items()}
            mask = unpadded(pads, stop).to(device, torch.long) if any(pads) else None
            cache.cachekit_padding = Padding(mask, pads) if self._defers_masks else None
            places = None if positions is None else positions.to(device)
            return self.profile.convention.arguments(moved, outer(cache), start, mask, places, encoded, keep)

        def eager(given: dict[str, Any] | None = None) -> torch.Tensor:
            given = given or arguments()
            # Inference mode saves a few percent, but what is made in it can never be changed outside. A first
            # forward, transformers' own layers and changing rotary frequencies all make tensors that are kept.
            keeps_tensors = stop - start > 1 or not start or self.profile.rope_threshold or cache.plan.has_stock_layers
            with (
                torch.no_grad() if keeps_tensors else torch.inference_mode(),
                fast_products(device, self.model.dtype, len(pads) * (stop - start)),
            ):
                return self.call(**given, **self.output_flags).logits

        self.profile.check_positions(stop - min(pads))
        if (reason := self.profile.watch.latest.why_freed) and not self.profile.foreign:  # a hook may gather them
            raise CacheError(reason)
        cache.core.before_forward()
        if self.resets_rotary:
            self.profile.reset_rotary()
        try:
            with self.profile.watch.own_forward():
                stepper = self.stepper if stop - start == keep else None
                if history is not None:
                    with torch.no_grad():
                        given = self._prepared(arguments(), history.to(device), start, stop)
                    call = partial(eager, given)
                    logits = run_prepared(stepper, cache, given, pads, call) if stepper and start else call()
                elif stepper and positions is not None and list(inputs) in (["input_ids"], ["inputs_embeds"]):
                    logits = stepper.run(cache, next(iter(inputs.values())), positions, pads, encoded, eager)
                else:
                    logits = eager()
        finally:
            cache.cachekit_padding = None
        if reason := cache.core.why_not_filled(stop):
            cause = self.profile.why_foreign() or "gradient checkpointing may be on, which model.eval() turns off"
            raise NotFilled(f"{type(self.model).__name__} {reason}: {cause}. Use model.generate for this model.")
        if self.progress is not None:
            self.progress(stop)
        return logits[:, -keep:].to(torch.promote_types(logits.dtype, torch.float32), copy=True)

    def _prepared(self, given: dict[str, Any], history: torch.Tensor, start: int, stop: int) -> dict[str, Any]:
        prefix = self.profile.convention.prefix
        names = given.keys() - {prefix + "input_ids", "return_dict"}
        prepared = self.model.prepare_inputs_for_generation(
            history,
            next_sequence_length=stop - start,
            is_first_iteration=not start or not names <= _STEP_INPUTS,
            **{"attention_mask": None, **{name: given[name] for name in names}},
        )
        if not start and prepared.get("cache") is None:
            prepared["cache"] = given["cache"]  # it wants to start anew, which an empty cache does too
        return {**prepared, "return_dict": True}

    def add_layers(self, cache: Cache, count: int, source: Source | None) -> None:
        """A model that loops over its layers adds cache layers in its first forward. Have it add them now."""
        if len(cache.layers) < count:
            self._probe(cache, source)

    def homes(self, plan: CachePlan, source: Source | None) -> dict[str, torch.device]:
        """The device of each part of a cache, where that may not be the model's."""
        if not (plan.sizing.offloaded or is_spread(self.model)):
            return {}
        self._probe(cache := Cache(replace(plan, sizing=Sizing(offloaded=plan.sizing.offloaded))), source)
        core = cache.core
        parts = {**core.parts(), **core.parts(cross=True)}
        homes = {name: t.device for name, part in parts.items() for t in part.record().tensors.values() if t.ndim > 1}
        return homes | {f"{layer}.tokens": group.layout.device for layer, group in core.pager.groups.items()}

    def _probe(self, cache: Cache, source: Source | None) -> None:
        token = torch.zeros(1, 1, dtype=torch.long, device="cpu")
        cache.core.show([], 0)
        self.forward(cache, {"input_ids": token}, 0, 1, [0], token, source and source.select([0]))


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):  # as a rule, and a tree is slow to walk
        return value.to(device)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def state_runner(model: Any) -> Runner:
    """Refuses a model that only its own `generate` can run."""
    if reason := (profile := Profile(model)).why_no_state():
        raise CacheError(f"{reason}.")
    return Runner.of(profile)
