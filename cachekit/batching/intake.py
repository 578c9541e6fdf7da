"""From the arguments of `Batcher.add` to a checked job."""

import weakref
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from transformers import GenerationConfig, MaxTimeCriteria, StopStringCriteria

from cachekit.batching.drafts import Drafter, DraftModel, drafter_for
from cachekit.batching.job import Job
from cachekit.batching.sampler import JobSampler
from cachekit.engine.probe import check_per_token
from cachekit.engine.rolling import check_can_roll, rolled_prompt
from cachekit.engine.rules import check_generator, check_honoured, rules_for
from cachekit.engine.state import InnerState
from cachekit.engine.verification import why_no_drafts
from cachekit.errors import CacheError, whole_number
from cachekit.hf.contents import Contents
from cachekit.hf.mixing import check_adapters, mix_of, mixing
from cachekit.memory.sequence import EMPTY, trimmed
from cachekit.model.adapters import BASE, Adapter
from cachekit.model.identity import Identity
from cachekit.model.profile import Profile
from cachekit.plan.options import CACHE_OPTIONS, merge_options, state_defaults
from cachekit.plan.plan import CachePlan
from cachekit.prompts.checks import as_tensor, check_fits
from cachekit.prompts.inputs import checked_layers, whole_prompts
from cachekit.prompts.prompt import Prompt, rows_of
from cachekit.prompts.source import encoded_prompt, padded_source
from cachekit.store.prefixes import Prefixes

_FOR_ALL = CACHE_OPTIONS | {"compile", "compile_config", "disable_compile", "tokenizer", "prefix_cache", "lookahead"}
_ONE_ROW = ("input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask")


class Intake:
    """`given` and `overrides` are the batcher's options, and `options` are those over the model's."""

    def __init__(self, profile: Profile, given: Any, overrides: dict[str, Any], tokenizer: Any) -> None:
        self.given, self.tokenizer = given, tokenizer
        self.profile = Profile(profile.given)  # its own, as other threads add while the batcher steps
        self._encoder: Identity | None = None  # as it last ran
        self.assistant, self.overrides = overrides.get("assistant_model"), _without_assistant(overrides)
        _check_switches(overrides)
        self.options = self._over(profile.model.generation_config)
        _check_honoured(self.options)
        self._draft_models: weakref.WeakValueDictionary[int, DraftModel] = weakref.WeakValueDictionary()
        self._own_draft_model = self._draft_model(self.assistant)
        # Building one sorts the whole vocabulary.
        self._stop_strings = lru_cache(maxsize=64)(partial(StopStringCriteria, tokenizer))

    def _over(self, defaults: GenerationConfig) -> GenerationConfig:
        return merge_options(state_defaults(defaults, self.given, self.overrides), self.given, self.overrides)

    def job(
        self,
        given: Any,
        plan: CachePlan,
        store: Prefixes | None,
        *,
        generator: torch.Generator | None = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        logprobs: int | None = None,
        hidden_layers: Any = None,
        adapter: Any = None,
        **overrides: Any,
    ) -> Job:
        profile, state = self.profile, getattr(given, "inner", None)
        profile.watch.read()
        if reason := profile.why_no_state():  # another adapter may be active by now
            raise CacheError(f"{reason}.")
        for name in sorted(overrides.keys() & _FOR_ALL):
            raise CacheError(f"{name} is the same for all requests. Pass it to Batcher.")
        check_generator(generator, profile.device)
        if logprobs is not None and whole_number("logprobs", logprobs, 0) > profile.vocab:
            raise CacheError(f"logprobs={logprobs} is more than the model's {profile.vocab} tokens. Ask for fewer.")
        _check_switches(own := _without_assistant(overrides))
        if overrides.get("assistant_model") is not None:
            own.setdefault("prompt_lookup_num_tokens", None)  # the batcher's would come first
        defaults = self._over(state.options) if isinstance(state, InnerState) else self.options
        _check_honoured(options := merge_options(state_defaults(defaults, None, own), None, own))
        contents = self._of_state(state, plan) if isinstance(state, InnerState) else None
        layers, chosen = checked_layers(hidden_layers), self._adapter(adapter, contents)
        check_per_token(profile)
        mix = mix_of(profile.adapters, [chosen])
        with mixing(mix.adapters, torch.zeros(1, device="cpu")) if mix else nullcontext():  # for an encoder
            prompt = contents.prompt if contents else self._prompt(given, options, plan)
        prompt = replace(prompt, adapters=(chosen,)) if chosen else prompt
        check_fits(profile, plan, kept := rolled_prompt(plan.sizing, prompt))
        criteria = self._with_stop_strings(options, stopping_criteria)
        rules = rules_for(profile, prompt, options, logits_processor, criteria, self.tokenizer)
        sampler = JobSampler(rules, bool(options.do_sample), generator)
        check_can_roll(plan.sizing, kept, sampler.max_new_tokens, options)
        sampler.logprobs = logprobs
        sampler.clocks = [
            own for own in sampler.budgets if type(own) is MaxTimeCriteria and own not in (criteria or ())
        ]
        start = trimmed(contents.sequences, share=1)[0].without_checkpoints() if contents else EMPTY
        job = Job(rows_of(kept)[0], sampler, start, store and store.scopes.name)
        job.hidden_layers = layers
        job.prompt.corpus = store and store.corpus_of(profile, job.scope)
        job.version, job.maker = profile.watch.latest, contents.identity if contents else None
        if prompt.source and not contents:
            job.maker = self._encoder = profile.watch.identify(self._encoder)
        job.drafter = self._drafter(options, overrides, prompt, plan)
        if store is not None and not contents:
            store.warn_if_unusable(profile, 1, job.scope)
        if contents and contents.stopped.all():
            job.end("stop")
        return job

    def _adapter(self, name: Any, contents: Contents | None) -> Adapter | None:
        """None if the request is to follow the model, which cannot run it with another."""
        adapters = self.profile.adapters
        maker = contents.identity if contents else None
        is_changed = maker and maker.version.adapter != self.profile.watch.latest.adapter
        if name is None:
            return None if adapters.why_fixed or is_changed else Adapter(adapters.active or (), was_active=True)
        if not isinstance(name, str):
            raise CacheError(f"adapter must be the name of one adapter, or {BASE!r}, not {name!r}.")
        names = () if name == BASE else (name,)
        if names != adapters.active:
            check_adapters(adapters, [names])
        if contents and (is_changed or names != adapters.active):
            raise CacheError(f"This state was not made under the adapter {name!r}. Pass its tokens instead.")
        return Adapter(names, was_active=names == adapters.active)

    def _of_state(self, state: InnerState, plan: CachePlan) -> Contents:
        theirs, engine = state.cache.plan, state.engine
        if engine.model is not self.profile.model or engine.first_position != self.profile.first_position:
            raise CacheError("This state is of another model, or numbers positions otherwise. Pass its tokens instead.")
        if (theirs.packing, theirs.sizing.offloaded) != (plan.packing, plan.sizing.offloaded):
            raise CacheError(
                "This state has another kind of cache than the batcher. Give both the same cache_implementation and "
                "cache_config, or pass the state's tokens."
            )
        if (theirs.sizing.rolls or plan.sizing.rolls) and _rolling(theirs) != _rolling(plan):
            raise CacheError(
                "This state rolls otherwise than the batcher. Give both the same rolling_length and keep_first, or "
                "pass the state's tokens."
            )
        if state.last.prompt.rows != 1:
            raise CacheError(f"A request is one row, and this state has {state.last.prompt.rows}. Use fork and select.")
        return state.completed()

    def _prompt(self, given: Any, options: GenerationConfig, plan: CachePlan) -> Prompt:
        if isinstance(given, str | bytes):
            raise CacheError("A prompt is token ids, not text. Pass tokenizer(text).")
        inputs = dict(given) if isinstance(given, Mapping) else {"input_ids": given}
        for name in _ONE_ROW:
            if inputs.get(name) is not None:
                inputs[name] = torch.atleast_2d(as_tensor(name, inputs[name]))
        ids, mask = inputs.pop("input_ids", None), inputs.pop("attention_mask", None)
        if self.profile.has_encoder:
            prompt = padded_source(encoded_prompt(self.profile, options, ids, mask, inputs))
        else:
            prompt = whole_prompts(self.profile, ids, mask, inputs, None)[0]
        if prompt.rows != 1:
            raise CacheError(f"A request is one row, and this prompt has {prompt.rows}. Add each by itself.")
        if plan.sizing.held(prompt.length) > (context := self.profile.most_tokens or prompt.length):
            raise CacheError(
                f"The prompt has {prompt.length} tokens, and the model positions for {context}. Shorten it."
            )
        if (chunk := self.options.prefill_chunk_size) is not None and chunk < prompt.two_way:
            raise CacheError(f"The prompt cannot go in chunks: {self.profile.why_two_way}. Drop prefill_chunk_size.")
        return prompt

    def _with_stop_strings(self, options: GenerationConfig, criteria: Any) -> Any:
        """Takes them out of `options`."""
        strings = options.stop_strings
        if strings is None or self.tokenizer is None or not isinstance(criteria, list | tuple | None):
            return criteria
        if not strings or not all(strings):
            raise CacheError("stop_strings is empty, or holds an empty string. Give some text, or pass None.")
        if any(type(rule) is StopStringCriteria for rule in criteria or ()):
            return criteria  # as in `generate`, the caller's takes their place
        options.stop_strings = None
        try:
            return [*(criteria or ()), self._stop_strings(strings if isinstance(strings, str) else tuple(strings))]
        except (AttributeError, ValueError) as error:
            raise CacheError(f"These stop_strings cannot be used with this tokenizer: {error}") from error

    def _draft_model(self, model: Any) -> DraftModel | None:
        if model is None:
            return None
        if (found := self._draft_models.get(id(model))) is None:
            found = self._draft_models[id(model)] = DraftModel(model, self.profile)
        return found

    def _drafter(
        self, options: GenerationConfig, overrides: dict[str, Any], prompt: Prompt, plan: CachePlan
    ) -> Drafter | None:
        if overrides.get("assistant_model") is not None and options.prompt_lookup_num_tokens:
            raise CacheError("A request's drafts come from assistant_model or from prompt lookup. Drop one.")
        model = self._draft_model(overrides.get("assistant_model", self.assistant))
        drafter = drafter_for(options, model, vars(self.given or GenerationConfig()) | self.overrides | overrides)
        if drafter and (reason := why_no_drafts(self.profile, plan)):
            raise CacheError(f"A batch of this model cannot speculate: {reason}. Drop the draft model or the lookup.")
        if drafter and drafter.model and (prompt.media or prompt.embeds or prompt.source):
            raise CacheError("A draft model reads only ids, and this prompt has more. Use prompt_lookup_num_tokens.")
        return drafter


def _rolling(plan: CachePlan) -> tuple[Any, ...]:
    return plan.sizing.rolls, plan.sizing.limit, plan.sizing.keep_first


def _without_assistant(overrides: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in overrides.items() if name != "assistant_model"}


def _check_switches(overrides: dict[str, Any]) -> None:
    for name in ("do_sample", "renormalize_logits", "remove_invalid_values", "use_cache"):
        if overrides.get(name) not in (None, True, False):  # "false" would count as true
            raise CacheError(f"{name} must be True or False, not {overrides[name]!r}.")


def _check_honoured(options: GenerationConfig) -> None:
    check_honoured(options, "A request is one row of tokens", "model.generate", allowed={"prompt_lookup_num_tokens"})
