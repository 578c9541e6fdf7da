"""Lets transformers' decoding loops take their steps through our graphs and kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import GenerationMixin, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutputWithPast

from cachekit.engine.fill import check_shown
from cachekit.hf.cache import Cache
from cachekit.hf.encoder_decoder import inner
from cachekit.integration.generate_prefill import GeneratePrefill
from cachekit.kernels.products import fast_products
from cachekit.steps.prepared import run_prepared
from cachekit.steps.stepper import give_up


class NotingCriteria(StoppingCriteriaList):
    """Notes which rows have stopped, as the loop keeps that to itself."""

    stopped: torch.Tensor | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = super().__call__(*args, **kwargs)
        self.stopped = result if self.stopped is None else self.stopped | result
        return result

    @property
    def pads(self) -> bool:
        """Or the loop goes on with the tokens of rows that have stopped."""
        return any(hasattr(rule, "eos_token_id") for rule in self)


class _Later:
    """A truth value that the loop asks for before the prefill, and that counts only after it."""

    def __init__(self, decide: Callable[[], bool]) -> None:
        self.decide = decide

    def __bool__(self) -> bool:
        return self.decide()


class StandIn:
    """Takes the model's place as `self` in one loop. Nothing on the model changes, so other threads see nothing."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.filled: GeneratePrefill | None = None  # once the prefill was ours
        self.criteria: NotingCriteria | None = None
        self._may_overrun = False
        self._rewind_generator: Callable[[], object] | None = None
        self._drafts: tuple[Cache, int] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def speculate(self, cache: Cache, earlier: int) -> None:
        """The loop checks drafts on `cache`, which holds `earlier` columns before the loop's ids."""
        self._drafts = cache, earlier

    def sample(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run `GenerationMixin._sample`."""
        if "stopping_criteria" in kwargs:
            kwargs["stopping_criteria"] = self.criteria = NotingCriteria(kwargs["stopping_criteria"])
            rules = [*self.criteria, *kwargs.get("logits_processor", [None])]
            streamer = kwargs.get("streamer")
            plain = streamer is None or type(streamer).__module__.startswith("transformers.generation.")
            self._may_overrun = plain and all(map(_keeps_to_itself, rules)) and not kwargs.get("synced_gpus")
        result = loop(self, *args, **kwargs)
        if self._rewind_generator is not None:
            self._rewind_generator()
        return result

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], config: Any) -> Any:
        """Beside a compiled forward the loop stays a step ahead of the device, and takes one step too many."""

        def decide() -> bool:
            if (filled := self.filled) is None or not self._may_overrun or config.is_assistant:
                return False
            stepper = filled.runner.stepper
            filled.runs_ahead = bool(stepper and stepper.replays and not (filled.is_seen or filled.profile.foreign))
            if filled.runs_ahead:  # a state's fork, which nobody will see, so the loop need not crop it
                vars(model_kwargs["cache"]).pop("_is_user_defined", None)
            return filled.runs_ahead

        return _Later(decide)

    def get_compiled_call(self, config: Any) -> Any:
        return self.__call__

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        if self._drafts is not None:
            cache, earlier = self._drafts
            if inner(kwargs.get("cache")) is cache and (held := cache.get_seq_length()):
                kwargs["next_sequence_length"] = new = input_ids.shape[1] + earlier - held
                if not kwargs.get("is_first_iteration") or self.filled is not None:
                    cache.activate_past_recording(recurrent_states_to_keep=new - 1)
        if self._is_plain:
            # What the model's own version adds is in its traits, so that these steps match our prefill.
            return GenerationMixin.prepare_inputs_for_generation(self._model, input_ids, **kwargs)
        return self._model.prepare_inputs_for_generation(input_ids, **kwargs)

    @property
    def _is_plain(self) -> bool:
        return self.filled is not None and not any(code.input_step for code in self.filled.profile.foreign)

    def _reorder_cache(self, cache: Any, rows: torch.Tensor) -> Any:
        """Beams only trade their sequences."""
        if self.filled is not None and (contents := self.filled.cache.core.contents) is not None:
            self.filled.cache.core.commit(lambda: contents.select(rows.tolist()))
        elif cache is not None:
            cache.reorder_cache(rows)
        return cache

    def __call__(self, **inputs: Any) -> Any:
        if (filled := self.filled) is None:
            return self._model(**inputs)
        filled.check_model()
        if not self._is_plain:
            return self._prepared_step(filled, inputs)
        given = {name: value for name, value in inputs.items() if value is not None and value is not False}
        runner, side, cache = filled.runner, filled.request.side, given.pop("cache")
        tokens, positions = given.pop(side + "input_ids"), given.pop(side + "position_ids", None)
        eager = partial(self._eager, runner.device, tokens.numel(), inputs)
        keep = given.pop("logits_to_keep", 0)
        encoded = (
            filled.profile.encoded(given.pop("encoder_outputs"), given.pop("attention_mask", None)) if side else None
        )
        others = given.keys() - {side + "attention_mask", "use_cache", "return_dict", "cache_position", "tokenizer"}
        contents = filled.cache.core.contents if self._drafts is None and tokens.shape[1] == 1 else None
        # Foreign code may remove tokens, which only transformers' own steps allow.
        restarts = filled.profile.threshold or filled.cache.plan.sizing.rolls
        if contents and (restarts or contents.why_no_padding or not (others or filled.profile.foreign)):
            stopped, pads = (self.criteria.stopped, self.criteria.pads) if self.criteria else (None, False)
            logits = filled.step(contents, tokens, stopped, pads)
            if filled.runs_ahead and filled.stopped.all():
                self._overran(tokens.device)
            return CausalLMOutputWithPast(logits=logits[:, None], cache=cache)
        if filled.runs_ahead and self.criteria and self.criteria.stopped is not None and self.criteria.stopped.all():
            self._overran(tokens.device)
            return CausalLMOutputWithPast(logits=filled.prefilled.logits[:, None], cache=cache)
        # Otherwise the model gets transformers' inputs, over the cache as a rectangle.
        check_shown(filled.cache)
        if runner.stepper is not None and others:
            if runner.stepper.compiling.mode:
                give_up(runner.stepper.compiling, f"generate gives each step {min(others)}")
            runner.stepper = None
        if runner.stepper is None:
            return eager()
        if positions is None:
            positions = torch.arange(tokens.shape[1], device="cpu").expand_as(tokens) + cache.get_seq_length()
        logits = runner.stepper.run(inner(cache), tokens, positions, filled.pads, encoded, lambda: eager().logits)
        return CausalLMOutputWithPast(logits=logits[:, -keep:], cache=cache)

    def _prepared_step(self, filled: GeneratePrefill, inputs: dict[str, Any]) -> Any:
        check_shown(filled.cache)
        # A model's own code between two steps may read more of a forward's outputs than a graph gives.
        reads_outputs = any(code.input_step == "_update_model_kwargs_for_generation" for code in filled.profile.foreign)
        if (stepper := filled.runner.stepper) is not None and reads_outputs:
            if stepper.compiling.mode:
                give_up(stepper.compiling, str(filled.profile.why_foreign()))
            stepper = filled.runner.stepper = None
        if stepper is None:
            return self._model(**inputs)
        outputs: list[Any] = []  # of an eager forward, with the attentions or hidden states that were asked for

        def eager() -> torch.Tensor:
            outputs[:] = [self._model(**inputs)]
            return outputs[0].logits

        logits = run_prepared(stepper, filled.cache, inputs, filled.pads, eager)
        return outputs[0] if outputs else CausalLMOutputWithPast(logits=logits, cache=filled.cache)

    def _overran(self, device: torch.device) -> None:
        """The step too many must not use up random numbers."""
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        self._rewind_generator = partial(generator.set_state, generator.get_state())

    def _eager(self, device: torch.device, rows: int, inputs: dict[str, Any]) -> Any:
        with fast_products(device, self._model.dtype, rows):
            return self._model(**inputs)


def _keeps_to_itself(rule: Any) -> bool:
    """Whether nobody can tell that this processor or criterion was called once more."""
    own = type(rule).__module__.startswith("transformers.generation.")
    return own and not any(map(callable, vars(rule).values())) and "SynthID" not in type(rule).__name__
