"""Tests the caller's word that a model's foreign code treats each token by itself."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cachekit.engine.runner import Batch, Runner
from cachekit.errors import CacheError
from cachekit.graphs.cuts import taken_apart
from cachekit.hf.factory import build_cache
from cachekit.hf.module_calls import Args, Forward, Hook, Kwargs, hooks_of, run_after, run_before, taken_over
from cachekit.kernels.verdicts import noise_on
from cachekit.memory.sequence import EMPTY
from cachekit.model.foreign import names_of
from cachekit.model.profile import Profile
from cachekit.plan.plan import make_plan
from cachekit.plan.sizing import Sizing
from cachekit.prompts.prompt import Prompt, Source, rows_of

_LENGTH = 6
_BANNED = 500  # a logit that is this far below the best is a hook's way to rule a token out
_COARSE = 0.15  # in half precision, where rounding alone moves the logits of SmolLM2-135M by 5%


def check_per_token(profile: Profile) -> None:
    """Call before a call's first forward. It does nothing unless the word was given for code that is untested."""
    watch = profile.watch
    if not (watch.word.holders and profile.foreign) or watch.is_per_token or profile.why_no_state():
        return
    if profile.why_random() or profile.why_two_way or any(code.per_call for code in profile.foreign):
        return  # such a model is fed as given in any case
    ordinary = [token for token in range(profile.vocab // 8, profile.vocab // 8 + 64) if token < profile.vocab]
    ordinary = [token for token in ordinary if token not in profile.placeholders] * _LENGTH * 2
    ids = torch.tensor(ordinary[: 2 * _LENGTH], device="cpu").view(2, -1)
    noise = noise_on(profile.device)
    source = Source(noise(profile.dtype, 2, 4, profile.decoder.hidden_size)) if profile.has_encoder else None
    prompt = Prompt(ids, ids >= 0, source=source)

    with taken_over(around=(without_effect := _HooksWithoutEffect())):
        together = _logits(profile, prompt, [_LENGTH])
    # Hooks often single out a forward's first tokens, or its last, or a forward of one token.
    ends = [_LENGTH - 1 if profile.traits.cold_scan == "refuse" else 1, _LENGTH - 1]
    apart = torch.cat([_logits(profile, prompt.select([row]), [end, _LENGTH]) for row, end in enumerate(ends)])
    error = _difference(together, apart)
    if not error <= (_COARSE if profile.dtype.itemsize < 4 or torch._C._is_any_autocast_enabled() else 0.001):
        raise CacheError(
            f"per_token does not hold for this model, which has {profile.foreign[0].what}: two rows differ by "
            f"{error:.1%} when they are fed apart and in pieces. Make that code ignore a token's row and its place "
            "in the forward, or do without per_token."
        )
    for name in without_effect.names:
        warnings.warn(
            f"per_token cannot test {name}, as its edit changes nothing in the test's {_LENGTH} tokens. If its "
            "strength is 0, call per_token again at each other one. If it waits for a later place in the forward, do "
            "without per_token.",
            stacklevel=1,
        )
    watch.word.tested.add(watch.read().structure)


def _difference(expected: torch.Tensor, found: torch.Tensor) -> float:
    """Of two sets of logits, at the worst token, over their spread. Banned ones would make any spread huge."""
    floor = expected.amax(2, keepdim=True) - _BANNED
    allowed, errors = expected.where(expected >= floor, torch.nan), found.maximum(floor) - expected.maximum(floor)
    # A softmax ignores their means.
    error, spread = ((own - own.nanmean(2, keepdim=True)).nan_to_num().norm(dim=2) for own in (errors, allowed))
    return float((error / spread).where(error > 0, 0).max())


class _HooksWithoutEffect:
    """An `Around` that finds hooks which write and change no value, as at a strength of 0. Any such hook would pass."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}

    def __call__(self, module: Any, forward: Forward, args: Args, kwargs: Kwargs) -> Any:
        for hook in hooks_of(module, before=True):
            args, kwargs = self._watch(hook, (args, kwargs), partial(run_before, [hook], module, args, kwargs))
        output = forward(*args, **kwargs)
        for hook in hooks_of(module, before=False):
            output = self._watch(hook, output, partial(run_after, [hook], module, args, kwargs, output))
        return output

    def _watch(self, hook: Hook, given: Any, run: Callable[[], Any]) -> Any:
        old = taken_apart(given)[1]
        marks, values = _marks(old), [own.clone() for own in old]
        new = taken_apart(result := run())[1]
        if _marks(new) != marks and len(new) == len(old) and all(map(torch.equal, new, values)):
            self.names[f"the hook {'.'.join(names_of(hook.function)[0])}"] = None
        return result


def _marks(tensors: list[torch.Tensor]) -> list[tuple[int, int]]:
    """They change if a tensor is replaced or written to. In inference mode torch counts no writes."""
    return [(own.data_ptr(), 0 if own.is_inference() else own._version) for own in tensors]


def _logits(profile: Profile, prompt: Prompt, stops: list[int]) -> torch.Tensor:
    """After each token."""
    runner = Runner.of(profile, build_cache(profile.model, make_plan(profile.model, (Sizing(), None))))
    try:
        with runner.cache.core.running():
            batch = runner.show(Batch(rows_of(prompt), [EMPTY] * prompt.rows, 0, [0] * prompt.rows))
            logits = torch.cat([runner.forward(batch, stop, keep=stop - batch.start) for stop in stops], 1)
    except Exception as error:
        error.add_note("This was per_token's test, on rows of its own. Code that needs your rows must do without it.")
        raise
    return logits.float().nan_to_num()
