"""Which rows need the rotary frequencies for long inputs, and which must go through the model as one batch."""

from cachekit.engine.runner import Runner
from cachekit.hf.contents import Regime
from cachekit.model.profile import Profile
from cachekit.prompts.prompt import Prompt
from cachekit.prompts.row import Row


def in_lockstep(runner: Runner, prompt: Prompt) -> bool:
    """Whether every forward must have all rows, in their places, as transformers would feed them."""
    profile = runner.profile
    if profile.rope_threshold is not None and (prompt.media or (profile.dynamic_rope and len(set(prompt.totals)) == 1)):
        return True  # the model picks its frequencies for the batch, and these forwards cannot be split
    # Some models attend both ways only in a batch without padding.
    return bool(prompt.two_way or profile.why_fed_as_given() or any(runner.output_flags.values()))


def regimes(runner: Runner, prompt: Prompt, rows: list[Row]) -> list[Regime]:
    if runner.profile.rope_threshold is not None and in_lockstep(runner, prompt):
        return [Regime(runner.profile.is_long(max(prompt.totals)), row.two_way) for row in rows]
    return [regime_of(runner.profile, row) for row in rows]


def regime_of(profile: Profile, row: Row) -> Regime:
    return Regime(profile.is_long(row.total), row.two_way)


def needs_own_forwards(profile: Profile, row: Row) -> bool:
    """Whether its prompt or its length keeps a row from sharing a forward with the rows of other prompts."""
    if profile.rope_threshold is not None and (
        row.media or (profile.dynamic_rope and row.total > profile.rope_threshold)
    ):
        return True
    return bool(row.two_way)


def can_stop(profile: Profile, row: Row, regime: Regime, length: int) -> bool:
    """Whether a forward may end there. The model picks its rotary frequencies by the last position in a forward."""
    return (profile.is_long(length) or not regime.long_rope) and row.whole_before(length) == length
