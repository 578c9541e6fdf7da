"""Which prompts a model and a cache can take."""

from cachekit.decoding.prompt import Prompt
from cachekit.errors import CacheError
from cachekit.layers.cache import Cache
from cachekit.model.profile import Profile


def check_fits(profile: Profile, cache: Cache, prompt: Prompt) -> None:
    cache.plan._sizing.check(prompt.length)
    reason = profile.why_no_padding(prompt.length) if min(prompt.totals) < prompt.length else None
    if reason and (prompt.pads_early or prompt.two_way):
        raise CacheError(
            f"{reason}, so padded rows would come out wrong. Run rows of unequal length in separate states."
        )
    if prompt.media and prompt.two_way not in (0, prompt.media[0].stop):
        reason = f"The images or audio must be read again along with the new text: {profile.why_two_way}"
    elif outgrows_its_regime(profile, prompt, max(prompt.totals)):
        reason = f"Past {profile.threshold} tokens this model must read its prompt again along with all the text"
    elif reason := why_rows_stay_apart(cache, prompt):
        reason = f"Images or audio cannot follow here: {reason}"
    if reason:
        raise CacheError(f"{reason}. Prefill the whole conversation anew.")


def outgrows_its_regime(profile: Profile, prompt: Prompt, tokens: int) -> bool:
    """Whether a forward that must end where it does would use other rotary frequencies than a row of `tokens` needs."""
    stops = [stop for stop in (prompt.two_way, *(media.start or media.stop for media in prompt.media)) if stop]
    if not stops or profile.dynamic_rope:
        return False
    return profile.is_long(tokens) != profile.is_long(max(prompt.counts(min(stops))))


def why_rows_stay_apart(cache: Cache, prompt: Prompt) -> str | None:
    """Later media needs every row to end at the same column."""
    if any(media.start and prompt.cut(media.start).has_gaps for media in prompt.media) and not cache._can_realign:
        return "the rows ended at different columns, and a packed, indexed or stock layer cannot line them up"
    return None
