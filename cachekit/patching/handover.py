"""Gets a caller's cachekit cache ready for a prefill that transformers runs."""

from cachekit.engine.engine import Engine
from cachekit.engine.prefill import Prefilled, check_shown, first_that_fits, lined_up, prefill_cache, usable_contents
from cachekit.errors import CacheError
from cachekit.patching.generate_prompt import DecoderInputs
from cachekit.patching.request import GenerateRequest
from cachekit.prompts.inputs import whole_prompts
from cachekit.prompts.media import has_media
from cachekit.prompts.prompt import Prompt
from cachekit.prompts.upstream import set_position_offsets


def hand_over(request: GenerateRequest, given: DecoderInputs) -> bool:
    """Returns whether the cache has read the call's images, so that transformers must not be given them.

    transformers cannot tell which tokens match. So a whole prompt starts anew, unless only the cache has its images.
    """
    cache, held = request.cache, request.held.prompt if request.held else None
    if request.origin and held and not held.mask.all():
        why_not = (
            "the state has padding after a token" if held.has_gaps else request.profile.why_no_padding(held.length)
        )
        if why_not:
            raise CacheError(
                f"transformers must run this prompt itself, as {request.reason}. It would be wrong, as {why_not}. "
                "Use decode, or call model.generate on each row without its padding."
            )
    if held is None:
        if not given.earlier and given.length <= (length := cache.get_seq_length()):
            raise CacheError(
                f"The cache holds {length} tokens that cachekit did not see, and the prompt has only {given.length}. "
                "Pass those tokens and at least one more, or fill the cache with cachekit.prefill."
            )
    elif given.earlier:
        check_shown(cache)
        if held.media:
            set_position_offsets(request.model, held.offsets)
    elif held.media and _keep_images(request, given, held):
        return True
    elif request.held and any(request.held.compressed):
        raise CacheError(
            f"transformers must run this prompt itself, as {request.reason}. It would compute the compressed tokens "
            "anew. Use decode, or pass only the new ids under a mask for all tokens."
        )
    else:
        cache.core.clear()
    return False


def _keep_images(request: GenerateRequest, given: DecoderInputs, held: Prompt) -> bool:
    if given.embeds is not None or given.ids is None or "mm_encoder_outputs" in request.passed:
        return False
    prompts = [held] if request.origin else whole_prompts(request.profile, given.ids, given.mask, request.media, held)
    if not any(_needs_the_cache(request, prompt) for prompt in prompts):
        return False
    engine, cache = Engine.of(request.profile, request.cache, resets_rotary=False), request.cache
    contents = usable_contents(engine.model, cache, prompts[0], request.profile.watch.identify(), bool(request.origin))

    def up_to_the_text(prompt: Prompt) -> Prefilled:
        length = max(prompt.media[-1].stop, min(held.agreeing_columns(prompt), prompt.length - 1))
        hopeless = length == prompt.length or prompt.has_gaps or request.option("token_healing")
        if hopeless and _needs_the_cache(request, prompt):
            raise CacheError(
                f"transformers must run this call, as {request.reason}. It cannot go on from the images or audio in "
                "the cache. Pass the whole conversation with all of them, padded on the left."
            )
        return prefill_cache(engine, contents, prompt.cut(length))

    prefilled = cache.core.commit(lambda: lined_up(engine, first_that_fits(prompts, contents, up_to_the_text)[0]))
    check_shown(cache)
    set_position_offsets(request.model, prefilled.prompt.offsets)
    return _needs_the_cache(request, prefilled.prompt)


def _needs_the_cache(request: GenerateRequest, prompt: Prompt) -> bool:
    return len(prompt.media) > has_media(request.media)
