"""Gets a caller's cachekit cache ready for a prefill that transformers runs."""

from contextlib import ExitStack

from cachekit.decoding.inputs import whole_prompts
from cachekit.decoding.media import has_media
from cachekit.decoding.prefill import fill, fill_first_that_fits, open_timeline
from cachekit.decoding.prompt import Prompt
from cachekit.decoding.rewind import restored_on_failure
from cachekit.decoding.runner import Runner
from cachekit.decoding.timeline import Timeline
from cachekit.errors import CacheError
from cachekit.integration.generate_prompt import Given
from cachekit.integration.request import Request
from cachekit.integration.upstream import set_position_offsets
from cachekit.model.identity import stamp_of


def hand_over(request: Request, given: Given, cleanup: ExitStack) -> bool:
    """Returns whether the cache has read the call's images, so that transformers must not be given them.

    transformers cannot tell which tokens match. So a whole prompt starts anew, unless only the cache has its images.
    """
    cache, held = request.cache, request.ledger.prompt if request.ledger else None
    if request.source is not None and request.source.prompt.has_gaps:
        raise CacheError(
            "With these options generate runs the prompt itself, which it cannot do from a state with padding after "
            "a token. Call model.generate with a left-padded prompt."
        )
    starts_anew = held is not None and not given.earlier
    cleanup.enter_context(restored_on_failure(cache, only_appends=not starts_anew))
    if held is None:
        if not given.earlier and given.length <= (length := cache.get_seq_length()):
            raise CacheError(
                f"The cache holds {length} tokens that cachekit did not see, and the prompt has only {given.length}. "
                "Pass those tokens and at least one more, or fill the cache with cachekit.prefill."
            )
    elif given.earlier:
        if held.media:
            set_position_offsets(request.model, held.offsets)
    elif held.media and _keep_images(request, given, held):
        return True
    else:
        cache._clear()
    return False


def _keep_images(request: Request, given: Given, held: Prompt) -> bool:
    def needs_the_cache(prompt: Prompt) -> bool:
        return len(prompt.media) > has_media(request.media)

    def up_to_the_text(timeline: Timeline, prompt: Prompt) -> Prompt:
        length = max(prompt.media[-1].stop, min(held.agreeing_columns(prompt), prompt.length - 1))
        if needs_the_cache(prompt) and (length == prompt.length or prompt.has_gaps or request.option("token_healing")):
            raise CacheError(
                f"transformers must run this call, as {request.reason}. It cannot go on from the images or audio in "
                "the cache. Pass the whole conversation with all of them, padded on the left."
            )
        fill(timeline, prompt.cut(length))
        timeline.settle()
        return prompt

    if given.embeds is not None or given.ids is None or "mm_encoder_outputs" in request.given:
        return False
    if request.source is not None:
        prompts = [request.source.prompt]
    else:
        prompts = whole_prompts(request.profile, given.ids, given.mask, request.media, held)
    if not any(map(needs_the_cache, prompts)):
        return False
    timeline = open_timeline(Runner(request.profile), request.cache, prompts[0], stamp_of(request.model))
    prompt = fill_first_that_fits(timeline, prompts, up_to_the_text)
    set_position_offsets(request.model, prompt.offsets)
    return needs_the_cache(prompt)
