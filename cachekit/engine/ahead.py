"""Feeds a token while it is still on its way to the host, so that the device never waits between two steps."""

from collections.abc import Callable
from dataclasses import replace

import torch

from cachekit.engine.feed import fed
from cachekit.engine.runner import Runner
from cachekit.engine.step import can_step
from cachekit.hf.cache import Cache
from cachekit.hf.contents import Contents
from cachekit.prompts.row import rows_of


def read_back(*tensors: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Start one copy of these `[rows]` to the host. The result waits for it, and for nothing that was queued later."""
    stacked = torch.stack(tensors)
    if not stacked.is_cuda:
        return stacked.cpu
    arriving = stacked.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(stacked.device).record_event()

    def wait() -> torch.Tensor:
        copied.synchronize()
        return arriving

    return wait


def can_feed_ahead(runner: Runner, cache: Cache, contents: Contents) -> bool:
    """Whether the next step will be a replay, and needs to know nothing of its tokens."""
    profile, prompt = runner.profile, contents.prompt
    return (
        runner.stepper is not None
        and runner.stepper.has_replayed
        and not (profile.watch.latest.hooked or any(contents.missing))
        and can_step(runner, cache, rows_of(prompt), list(contents.sequences))
        # A token that ends the text may lie past the model's positions or the cache's limit, and is then never fed.
        and max(prompt.totals) < (profile.context or float("inf"))
        and prompt.length < (cache.plan.sizing.limit or float("inf"))
    )


def fed_ahead(runner: Runner, cache: Cache, contents: Contents, tokens: torch.Tensor, real: torch.Tensor) -> Contents:
    """With one more token, `[rows]` on the device, in each row that is `real`. Call it inside `Core.commit`.

    The result's prompt has zeros in their place, and the caller replaces it once it has the tokens.
    """
    prompt = contents.prompt.append(contents.prompt.tokens.new_zeros(len(real), 1), real[:, None])
    try:
        return fed(runner, cache, replace(contents, prompt=prompt), tokens[:, None])
    except torch.OutOfMemoryError:  # it may be the last token, which needs no forward
        return replace(contents, prompt=prompt)
