"""The decode loop."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig

from cachekit.api.state import DecodeState
from cachekit.engine.engine import read_back
from cachekit.engine.rolling import check_can_roll
from cachekit.engine.rules import allow_any_length, check_generator, check_honoured, rules_for
from cachekit.engine.sampler import NO_SCORES, Sampler
from cachekit.engine.state import InnerState
from cachekit.errors import CacheError
from cachekit.graphs.settings import compiling_of
from cachekit.plan.options import CACHE_OPTIONS, check_rolls_as, merge_options, state_defaults
from cachekit.prompts.prompt import Prompt

_ELSEWHERE = {
    "compile": "Pass it to prefill, or pass compile_config=transformers.CompileConfig() here.",
    "lookahead": "Pass it to prefill.",
    "prefix_allowed_tokens_fn": "Pass it to state.generate, or a PrefixConstrainedLogitsProcessor here.",
    "assistant_model": "Pass it to state.generate.",
    "streamer": "It yields the tokens itself; state.generate takes a streamer.",
}


def decode(
    state: DecodeState,
    generation_config: GenerationConfig | None = None,
    *,
    logits_processor: Any = None,
    stopping_criteria: Any = None,
    tokenizer: Any = None,
    generator: torch.Generator | None = None,
    **overrides: Any,
) -> Iterator[torch.Tensor]:
    """Generate from `state`, yielding one `[batch]` tensor of tokens a step. Each is added to the state.

    >>> tokens = list(cachekit.decode(state, max_new_tokens=20, do_sample=True, temperature=0.7))

    Tokens are chosen and stopped as in `model.generate`. The options come from `overrides`, then `generation_config`,
    then the state's prefill and the model. One that is given as None is off. A row that has stopped yields the pad
    token. `generator` seeds this call alone, and `stop_strings` needs `tokenizer`.

    You may `break` at any token and go on later. For beams or speculation, use `state.generate`.
    """
    if not isinstance(state, DecodeState):
        raise CacheError(f"decode takes a DecodeState, not {type(state).__name__}. Get one from cachekit.prefill.")
    inner = state.inner
    prompt, engine = inner.contents().prompt, inner.engine
    if 0 in prompt.totals:
        raise CacheError(
            f"Row {prompt.totals.index(0)} has no tokens to go on from. Extend it, or drop it with select."
        )
    options = _options(inner, generation_config, overrides)
    check_generator(generator, engine.device)
    history, processors, criteria = rules_for(
        engine.profile, prompt, options, logits_processor, stopping_criteria, tokenizer
    )
    if engine.cache.plan.sizing.rolls:
        check_can_roll(engine.cache.plan.sizing, prompt, options.max_length - history.shape[1], options)
        allow_any_length(criteria)
    pad = 0 if options._pad_token_tensor is None else int(options._pad_token_tensor)
    if (options.compile_config, options.disable_compile) != (
        inner.options.compile_config,
        inner.options.disable_compile,
    ):
        engine = engine.compiled(compiling_of(engine.compiling.mode or None, options))
    sampler = Sampler(processors, criteria, bool(options.do_sample), generator, pad, engine.compiling)
    if engine is not inner.engine:
        inner.engine, inner.options = engine, copy.copy(inner.options)
        inner.options.compile_config, inner.options.disable_compile = options.compile_config, options.disable_compile
    return _loop(inner, prompt, history, sampler)


def _options(state: InnerState, given: GenerationConfig | None, overrides: dict[str, Any]) -> GenerationConfig:
    if late := sorted(CACHE_OPTIONS.intersection(overrides)):
        raise CacheError(f"{late[0]} sets up the cache, which this state already has. Pass it to prefill.")
    for name in overrides.keys() & _ELSEWHERE.keys():
        raise CacheError(f"decode does not take {name}. {_ELSEWHERE[name]}")
    check_rolls_as(state.cache.plan.sizing, given)
    options = merge_options(state_defaults(state.options, given, overrides), given, overrides)
    check_honoured(options, "decode yields one token a row", "state.generate(...)")
    return options


def _loop(state: InnerState, prompt: Prompt, history: torch.Tensor, sampler: Sampler) -> Iterator[torch.Tensor]:
    """Each turn feeds the last token if that is still due, chooses the next, and adds it to the state."""
    out_of_budget, finished = False, state.last.stopped.to(history.device)
    while not (out_of_budget or state.last.stopped.all()):
        if state.last.prompt is not prompt:
            raise CacheError("The state was changed while decode was running on it. Call decode again to go on.")
        state.cache.plan.sizing.check(prompt.length + 1)
        contents = state.completed(can_wait=False)  # for the device
        history, finished, valid, out_of_budget = sampler(history, contents.logits, finished)
        if state.last is not contents:  # a processor has used the state
            contents = state.contents(can_wait=False)
        tokens = history[:, -1].clone()
        arrival = partial(_arrived, prompt, ~contents.stopped, read_back(tokens, finished, valid))
        # It is lazy so that the last token costs no forward.
        state.append(contents, arrival, lazy=True, arriving=None if out_of_budget else tokens)
        prompt = state.last.prompt
        del contents  # or its recurrent state would outlive it
        yield tokens


def _arrived(prompt: Prompt, real: torch.Tensor, wait: Callable[[], torch.Tensor]) -> tuple[Prompt, torch.Tensor]:
    """The prompt with the step's tokens, and the rows that have finished."""
    tokens, finished, valid = wait()
    if not valid.all():
        raise CacheError(NO_SCORES)
    return prompt.append(tokens[:, None], real[:, None]), finished.bool()
