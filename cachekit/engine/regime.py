"""What keeps rows apart or together: rotary frequencies that change with the length, two-way prompts, foreign code."""

from math import inf

from cachekit.engine.runner import Runner
from cachekit.errors import CacheError
from cachekit.memory.sequence import EMPTY, Regime, Sequence
from cachekit.model.profile import Profile
from cachekit.prompts.prompt import Prompt, Row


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
    """Whether a row can share no forward with the rows of other prompts."""
    return bool(profile.why_fed_as_given()) or goes_token_by_token(profile, row)


def goes_token_by_token(profile: Profile, row: Row) -> bool:
    """Whether each token after its prompt needs a forward of its own, to see what it would see in a step."""
    if profile.rope_threshold is not None and (row.media or (profile.dynamic_rope and profile.is_long(row.total))):
        return True
    return bool(row.two_way)


def can_stop(profile: Profile, row: Row, regime: Regime, length: int) -> bool:
    """Whether a forward may end there. The model picks its rotary frequencies by the last position in a forward."""
    return (profile.is_long(length) or not regime.long_rope) and row.whole_before(length) == length


def first_stop(profile: Profile, total: int) -> int:
    """The least that a forward must reach for its keys to be those of a row of `total` tokens."""
    return (profile.rope_threshold or 0) + 1 if profile.is_long(total) else 0


def room_in_regime(profile: Profile, length: int) -> float:
    """How many tokens can follow `length` before the rotary frequencies change."""
    return inf if profile.rope_threshold is None or profile.is_long(length) else profile.rope_threshold - length


def restarted(profile: Profile, sequence: Sequence, regime: Regime) -> Sequence:
    """Empty if its keys are of another regime. With dynamic frequencies a row keeps its old keys, as with stock."""
    grows_long = profile.dynamic_rope and sequence.regime == regime._replace(long_rope=False)
    return sequence if sequence.regime == regime or grows_long else EMPTY


def check_one_regime(profile: Profile, prompt: Prompt, shortest: int) -> None:
    """Rows in lockstep all get the longest one's rotary frequencies."""
    if profile.rotates_otherwise(shortest, max(prompt.totals)):
        raise CacheError(
            f"Past {profile.rope_threshold} tokens the model changes its rotary frequencies for a whole "
            "batch, and beside images or foreign code the shorter rows would get them too. Run those apart."
        )
