"""Lets transformers' decoding loops take their steps through our graphs and kernels."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.modeling_outputs import CausalLMOutputWithPast

from cachekit.engine.rules import keeps_to_itself, stock_name
from cachekit.hf.cache import Cache
from cachekit.hf.contents import Contents
from cachekit.hf.encoder_decoder import inner
from cachekit.patching.scores import QuickProcessors
from cachekit.patching.served import ServedCall

_STEP_ARGUMENTS = {"cache", "cache_position", "logits_to_keep", "return_dict", "tokenizer", "use_cache"}


class NotingCriteria(StoppingCriteriaList):
    """Notes which rows have stopped, as the loop keeps that to itself."""

    stopped: torch.Tensor | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = super().__call__(*args, **kwargs)
        self.stopped = result if self.stopped is None else self.stopped | result
        return result

    @property
    def pads(self) -> bool:
        """Whether the loop gives pad tokens to rows that have stopped. Without an end token it samples on."""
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
        self.served: ServedCall | None = None  # once the prefill was ours
        self.criteria: NotingCriteria | None = None
        self._is_unobserved = False
        self._is_steady = False  # the engine takes all further steps, and needs nothing of the loop but its tokens
        self._rewind_generator: Callable[[], object] | None = None
        self._drafts: tuple[Cache, int] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def speculate(self, cache: Cache, earlier: int) -> None:
        """The loop checks drafts on `cache`, which holds `earlier` columns before the loop's ids."""
        self._drafts = cache, earlier

    def look_at(self, arguments: dict[str, Any]) -> None:
        """Find out whether a loop with these runs any of the caller's code between two steps."""
        rules = [*arguments.get("stopping_criteria", [None]), *arguments.get("logits_processor", [None])]
        streamer = arguments.get("streamer")  # a caller may have replaced a method on one of transformers' own
        plain = streamer is None or bool(stock_name(streamer) and vars(streamer).keys().isdisjoint(dir(type(streamer))))
        self._is_unobserved = plain and all(map(keeps_to_itself, rules)) and not arguments.get("synced_gpus")

    def sample(self, loop: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run `GenerationMixin._sample`."""
        if "stopping_criteria" in kwargs:
            kwargs["stopping_criteria"] = self.criteria = NotingCriteria(kwargs["stopping_criteria"])
        self.look_at(kwargs)
        config, processors = kwargs.get("generation_config"), kwargs.get("logits_processor")
        if config and config.do_sample and type(processors) is LogitsProcessorList and self._model.device.type == "cpu":
            kwargs["logits_processor"] = quick = QuickProcessors(processors)
            quick.keeps_scores = bool(config.output_scores)
        # The loop records its events on the current device.
        with torch.cuda.device(device if (device := self._model.device).type == "cuda" else -1):
            result = loop(self, *args, **kwargs)
        if self._rewind_generator is not None:
            self._rewind_generator()
        return result

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], config: Any) -> Any:
        """Beside a compiled forward the loop stays a step ahead of the device, and takes one step too many."""

        def decide() -> bool:
            if (served := self.served) is None or not self._is_unobserved or config.is_assistant:
                return False
            stepper = served.engine.stepper
            served.loop_stops_late = bool(
                stepper and stepper.on_device and not (served.is_seen or served.profile.foreign)
            )
            if served.loop_stops_late:  # a state's fork, which nobody will see, so the loop need not crop it
                vars(model_kwargs["cache"]).pop("_is_user_defined", None)
            return served.loop_stops_late

        return _Later(decide)

    def get_compiled_call(self, config: Any) -> Any:
        return self.__call__

    def prepare_inputs_for_generation(self, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        if self._is_steady:
            return {"input_ids": input_ids[:, -1:], "cache": kwargs["cache"]}
        if self._drafts is not None:
            cache, earlier = self._drafts
            if inner(kwargs.get("cache")) is cache and (held := cache.get_seq_length()):
                kwargs["next_sequence_length"] = new = input_ids.shape[1] + earlier - held
                if not kwargs.get("is_first_iteration") or self.served is not None:
                    cache.activate_past_recording(recurrent_states_to_keep=new - 1)
        if self._is_plain:
            # What the model's own version adds is in its traits, so that these steps match our prefill.
            return GenerationMixin.prepare_inputs_for_generation(self._model, input_ids, **kwargs)
        inputs = self._model.prepare_inputs_for_generation(input_ids, **kwargs)
        if self.served is None and isinstance(own := kwargs.get("cache"), Cache) and _starts_anew(inputs, input_ids):
            own.reset()  # or the model would make a cache of its own
            inputs["cache"] = own
        return inputs

    def _update_model_kwargs_for_generation(self, outputs: Any, model_kwargs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._is_steady:
            return model_kwargs
        return self._model._update_model_kwargs_for_generation(outputs, model_kwargs, *args, **kwargs)

    @property
    def _is_plain(self) -> bool:
        """Whether cachekit serves the call, and no override has a say in a step's inputs."""
        return self.served is not None and not any(code.input_step for code in self.served.profile.foreign)

    def _reorder_cache(self, cache: Any, rows: torch.Tensor) -> Any:
        """Beams only trade their sequences."""
        if self.served is not None and (contents := self.served.cache.core.contents) is not None:
            self.served.cache.core.commit(lambda: contents.select(rows.tolist()))
        elif cache is not None:
            cache.reorder_cache(rows)
        return cache

    def __call__(self, **inputs: Any) -> Any:
        """One forward of the loop. The usual step goes to `ServedCall.step`, and any other to `ServedCall.forward`."""
        if (served := self.served) is None:
            return self._model(**inputs)
        if self._is_steady:
            return self._step(served, served.cache.core.contents, inputs["input_ids"], inputs["cache"])
        if not (self._is_unobserved and served.needs_no_watch and self._is_plain and self._drafts is None):
            served.check_model()
        if not self._is_plain:
            return served.forward(inputs, None)
        given = {name: value for name, value in inputs.items() if value is not None and value is not False}
        prefix = served.request.prefix
        cache, tokens = given["cache"], given[prefix + "input_ids"]
        known = {prefix + name for name in ("input_ids", "position_ids", "attention_mask")} | _STEP_ARGUMENTS
        others = given.keys() - known - ({"encoder_outputs", "attention_mask"} if prefix else set())
        contents = served.cache.core.contents if self._drafts is None and tokens.shape[1] == 1 else None
        if contents and _goes_to_the_engine(served, contents, others):
            outputs = self._step(served, contents, tokens, cache)
            self._is_steady = self._is_unobserved and served.needs_no_watch and not others
            return outputs
        if (
            served.loop_stops_late
            and self.criteria
            and self.criteria.stopped is not None
            and self.criteria.stopped.all()
        ):
            self._overran(tokens.device)
            return CausalLMOutputWithPast(logits=served.prefilled.logits[:, None], cache=cache)
        return served.forward(inputs, others)

    def _step(self, served: ServedCall, contents: Any, tokens: torch.Tensor, cache: Any) -> Any:
        stopped, pads = (self.criteria.stopped, self.criteria.pads) if self.criteria else (None, False)
        logits = served.step(contents, tokens, stopped, pads)[:, None]
        if self._is_steady:
            return SimpleNamespace(logits=logits)
        if served.stopped.all():
            self._overran(tokens.device)
        return CausalLMOutputWithPast(logits=logits, cache=cache)

    def _overran(self, device: torch.device) -> None:
        """The step too many must not use up random numbers."""
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        self._rewind_generator = partial(generator.set_state, generator.get_state())


def _goes_to_the_engine(served: ServedCall, contents: Contents, other_inputs: set[str]) -> bool:
    """Whether a step of one token is made from the rows' tokens, and not from the loop's inputs."""
    if served.profile.rope_threshold or served.cache.plan.sizing.rolls or contents.why_no_padding:
        return True  # only the engine can compute rows again, or feed them apart
    # Foreign code may remove tokens, which only transformers' own steps allow.
    return not (other_inputs or served.profile.why_not_per_token())


def _starts_anew(inputs: dict[str, Any], all_ids: torch.Tensor) -> bool:
    """Whether a forward is to take the whole text with no cache, as Phi-3's does past its original length."""
    has_cache = inputs.get("cache") is not None or any(isinstance(value, Cache) for value in inputs.values())
    return not has_cache and getattr(inputs.get("input_ids"), "shape", None) == all_ids.shape
