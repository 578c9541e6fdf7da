"""Which prompts a model and a cache can take."""

from math import inf

from cachekit.errors import CacheError
from cachekit.model.profile import Profile
from cachekit.plan.plan import CachePlan
from cachekit.prompts.prompt import Prompt


def check_fits(profile: Profile, plan: CachePlan, prompt: Prompt) -> None:
    plan.sizing.check(prompt.length)
    if plan.sizing.rolls and (plan.sizing.limit or 0) > (profile.context or inf) and profile.has_position_table:
        raise CacheError(
            f"rolling_length is {plan.sizing.limit}, and the model has positions for {profile.context}. Lower it."
        )
    for media in prompt.media:
        if not media.mask.all() and (reason := profile.why_no_padding(media.stop)):
            raise CacheError(
                f"{reason}, and images or audio are read with their padding. Run rows of unequal length apart."
            )
    if prompt.media and prompt.two_way not in (0, prompt.media[0].stop):
        reason = f"The images or audio must be read again along with the new text: {profile.why_two_way}"
    elif outgrows_its_regime(profile, prompt, max(prompt.totals)):
        reason = f"Past {profile.rope_threshold} tokens this model must read its prompt again along with all the text"
    else:
        return
    raise CacheError(f"{reason}. Prefill the whole conversation anew.")


def outgrows_its_regime(profile: Profile, prompt: Prompt, tokens: int) -> bool:
    """Whether a forward that must end where it does would use other rotary frequencies than a row of `tokens` needs."""
    stops = [stop for stop in (prompt.two_way, *(media.start or media.stop for media in prompt.media)) if stop]
    if not stops or profile.rope_threshold is None or profile.dynamic_rope:
        return False
    return profile.is_long(tokens) != profile.is_long(max(prompt.counts(min(stops))))
