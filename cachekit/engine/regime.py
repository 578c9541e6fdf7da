"""Which rows need the rotary frequencies for long inputs, and which must go through the model as one batch."""

from cachekit.engine.runner import Runner
from cachekit.hf.contents import Regime
from cachekit.prompts.prompt import Prompt
from cachekit.prompts.row import Row


def in_lockstep(runner: Runner, prompt: Prompt) -> bool:
    """Whether every forward must have all rows, in their places, as transformers would feed them."""
    profile = runner.profile
    if profile.threshold is not None and (profile.dynamic_rope or prompt.media):
        return True  # the model picks its frequencies for the batch, and these forwards cannot be split
    # Some models attend both ways only in a batch without padding.
    return bool(prompt.two_way or profile.why_fed_as_given() or any(runner.extras.values()))


def regimes(runner: Runner, prompt: Prompt, rows: list[Row]) -> list[Regime]:
    is_long = runner.profile.is_long
    if runner.profile.threshold is not None and in_lockstep(runner, prompt):
        return [Regime(is_long(max(prompt.totals)), row.two_way) for row in rows]
    return [Regime(is_long(row.total), row.two_way) for row in rows]
