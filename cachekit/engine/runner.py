"""One forward of a model over a cache."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch.utils._pytree import tree_map_only

from cachekit.engine.batch import Batch
from cachekit.errors import CacheError
from cachekit.hf.cache import Cache
from cachekit.hf.encoder_decoder import outer
from cachekit.hf.masks import Padding, unpadded
from cachekit.kernels.products import fast_products
from cachekit.memory.sequence import EMPTY
from cachekit.model.profile import Profile
from cachekit.model.wrappers import is_spread
from cachekit.plan.sizing import Sizing
from cachekit.prompts.prompt import Prompt, Source
from cachekit.prompts.row import rows_of
from cachekit.steps.limits import padded_rows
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
    cache: Cache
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
    def of(cls, profile: Profile, cache: Cache, **settings: Any) -> Self:
        return cls(profile, cache, profile.call, profile.first_position, **settings)

    def compiled(self, compiling: Compiling) -> Self:
        """It may refuse, so call it before any forward."""
        return replace(self, stepper=stepper_for(self.profile, self.cache, compiling), compiling=compiling)

    @property
    def model(self) -> Any:
        return self.profile.model

    @property
    def device(self) -> torch.device:
        return self.profile.device

    @property
    def _defers_masks(self) -> bool:
        """Other code than the model's own may keep a mask or trace it, so it gets an ordinary tensor."""
        version = self.profile.watch.latest
        return not (version.hooked or version.foreign or version.compiled or self.output_flags)

    def places(self, going: list[int], rows: int | None) -> list[int | None]:
        """The rows of a step. A graph serves one batch size, so all `rows` of one prompt keep their places.

        Without that number the rows come and go, and fillers, here None, bring them up to one of a few sizes.
        """
        if self.stepper is None:
            return [*going]
        if rows is not None:
            return [*range(rows)]
        return [*going, *[None] * (padded_rows(len(going), bool(self.compiling.mode)) - len(going))]

    def show(self, batch: Batch) -> Batch:
        """Have the cache hold its rows. Those that it has just computed are there already."""
        core, sources = self.cache.core, [(row.prompt.source, row.index) for row in batch.rows if row.prompt.source]
        if len(core.layers) < (layers := next(filter(None, batch.sequences)).layers):
            self.add_layers(layers, sources[0][0] if sources else None)
        core.show(batch.sequences, batch.start, batch.stored_pads)
        if sources and (core.source is None or not batch.start):
            core.source = Source.joined(sources)
        return batch

    def forward(
        self,
        batch: Batch,
        stop: int,
        keep: int = 1,
        inputs: dict[str, Any] | None = None,
        positions: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Feed the columns up to `stop` of a batch that is shown. By default their inputs are the rows' own tokens.

        Returns the logits after the last `keep` of them, `[rows, keep, vocab]`.
        """
        profile, cache, device, start, pads = self.profile, self.cache, self.device, batch.start, batch.pads
        given = inputs or batch.inputs(profile, stop)
        places = batch.positions(self.first_position, stop) if positions is None else positions
        encoded = (source.hidden, source.mask) if (source := cache.core.source) else None

        def arguments() -> dict[str, Any]:
            moved = {name: _moved(value, device) for name, value in given.items()}
            mask = unpadded(pads, stop).to(device, torch.long) if any(pads) else None
            cache.cachekit_padding = Padding(mask, pads) if self._defers_masks else None
            return profile.convention.arguments(moved, outer(cache), start, mask, places.to(device), encoded, keep)

        def eager(prepared: dict[str, Any] | None = None) -> torch.Tensor:
            prepared = prepared or arguments()
            # Inference mode saves a few percent, but what is made in it can never be changed outside. A first
            # forward, transformers' own layers and changing rotary frequencies all make tensors that are kept.
            keeps_tensors = stop - start > 1 or not start or profile.rope_threshold or cache.plan.has_stock_layers
            with (
                torch.no_grad() if keeps_tensors else torch.inference_mode(),
                fast_products(device, self.model.dtype, len(pads) * (stop - start)),
            ):
                return self.call(**prepared, **self.output_flags).logits

        profile.check_positions(stop - min(pads))
        if (reason := profile.watch.latest.why_freed) and not profile.foreign:  # a hook may gather them
            raise CacheError(reason)
        cache.core.before_forward()
        if self.resets_rotary:
            profile.reset_rotary()
        try:
            with profile.watch.own_forward():
                stepper = self.stepper if stop - start == keep else None
                if self.call is profile.call and profile.prepares_inputs:
                    with torch.no_grad():
                        prepared = self._prepared(arguments(), batch.history(profile, stop).to(device), start, stop)
                    call = partial(eager, prepared)
                    logits = run_prepared(stepper, cache, prepared, pads, call) if stepper and start else call()
                elif stepper and list(given) in (["input_ids"], ["inputs_embeds"]):
                    logits = stepper.run(cache, next(iter(given.values())), places, pads, encoded, eager)
                else:
                    logits = eager()
        finally:
            cache.cachekit_padding = None
        if reason := cache.core.why_not_filled(stop):
            cause = profile.why_foreign() or "gradient checkpointing may be on, which model.eval() turns off"
            raise NotFilled(f"{type(self.model).__name__} {reason}: {cause}. Use model.generate for this model.")
        batch.start = stop
        if self.progress is not None:
            self.progress(stop)
        return logits[:, -keep:].to(torch.promote_types(logits.dtype, torch.float32), copy=True)

    def _prepared(self, given: dict[str, Any], history: torch.Tensor, start: int, stop: int) -> dict[str, Any]:
        """As the model's own `prepare_inputs_for_generation` has them, after the ids in `history`."""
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

    def add_layers(self, count: int, source: Source | None) -> None:
        """A model that loops over its layers adds cache layers in its first forward. Have it add them now."""
        if len(self.cache.layers) < count:
            self._probe(source)

    def homes(self, source: Source | None) -> dict[str, torch.device]:
        """The device of each part of a cache, where that may not be the model's."""
        plan = self.cache.plan
        if not (plan.sizing.offloaded or is_spread(self.model)):
            return {}
        cache = Cache(replace(plan, sizing=Sizing(offloaded=plan.sizing.offloaded)))
        replace(self, cache=cache)._probe(source)
        parts = {**cache.core.parts(), **cache.core.parts(cross=True)}
        homes = {name: t.device for name, part in parts.items() for t in part.record().tensors.values() if t.ndim > 1}
        return homes | {f"{layer}.tokens": group.layout.device for layer, group in cache.core.pager.groups.items()}

    def _probe(self, source: Source | None) -> None:
        token = torch.zeros(1, 1, dtype=torch.long, device="cpu")
        rows = rows_of(Prompt(token, token == 0, source=source))
        self.forward(self.show(Batch(rows, [EMPTY], 0, [0])), 1, positions=token)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):  # as a rule, and a tree is slow to walk
        return value.to(device)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def compiling_for(profile: Profile, compile: Compile, options: Any) -> Compiling:
    """Whoever compiled the model wants a compiled step, and only ours is one graph over this cache."""
    implied = compile is None and profile.call is not profile.given
    return compiling_of(implied or compile, options, lenient=implied)
