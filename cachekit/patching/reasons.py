"""The reasons to leave a `generate` call to transformers. The first that applies reaches `.calls` as it is."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from cachekit.errors import CacheError, one_line
from cachekit.graphs.limits import can_replay, obstacle
from cachekit.hf.flash import has_known_attention
from cachekit.model.storage import why_transformed
from cachekit.patching.outputs import against_outputs
from cachekit.plan.options import is_offloaded, is_served
from cachekit.plan.plan import make_plan
from cachekit.plan.sizing import Sizing
from cachekit.plan.table import By, new_options, not_honoured
from cachekit.prompts.media import has_media
from cachekit.prompts.upstream import syncs_ranks

if TYPE_CHECKING:
    from cachekit.patching.request import GenerateRequest


def against_our_cache(request: "GenerateRequest", unknown_inputs: list[str]) -> Iterator[str]:
    """With any of these, cachekit builds no cache for the call."""
    profile, given = request.profile, request.passed
    if profile.traits.refusal:
        yield f"cachekit cannot serve {profile.name}, as {profile.traits.refusal}"
    if request.cache is not None and not request.has_our_cache:
        yield f"the call brings a {type(request.cache).__name__}"
    if request.option("use_cache") is False:
        yield "use_cache=False asks for no cache"
    if "custom_generate" in given:
        yield "custom_generate has a loop of its own"
    yield from filter(None, [profile.why_own_loop()])
    yield from (f"cachekit does not serve {name}" for name in not_honoured(By.PATCH, request.option))
    for name, unset in new_options().items():
        if request.option(name) not in (None, unset):
            yield f"cachekit does not know transformers' option {name}"
    if request.has_encoder or has_media(given):
        yield from filter(None, [profile.why_no_media()])
    yield from (f"cachekit cannot carry the input {name}" for name in unknown_inputs)
    if not (request.input_ids is None or (isinstance(request.input_ids, torch.Tensor) and request.input_ids.ndim == 2)):
        yield "the ids are not a tensor [batch, tokens]"
    if request.has_encoder and request.option("guidance_scale"):
        yield "cachekit does not serve guidance_scale with an encoder"
    # A draft model needs these too, so they must stay among generate's own arguments.
    if request.speculates and (request.has_encoder or has_media(given) or "inputs_embeds" in given):
        yield "cachekit does not speculate with an encoder, images, audio or embeddings"
    if has_media(request.media) and (request.input_ids is None or "inputs_embeds" in given):
        yield "cachekit reads images and audio only along with input_ids"
    if not request.has_our_cache:
        yield from _against_building(request)


def _against_building(request: "GenerateRequest") -> Iterator[str]:
    model, name, config = request.model, request.option("cache_implementation"), request.option("cache_config")
    if not is_served(name):
        yield f"cachekit has no {name!r} cache"
    if is_offloaded(name) and model.device.type != "cpu":
        yield "on an accelerator transformers' offloaded cache fetches ahead"
    if request.profile.call is not model:
        yield "the model's owner has compiled it"
    if isinstance(config, dict) and config.get("backend") == "hqq" and config.get("nbits") in (1, 3):
        yield "only transformers' cache packs 1 or 3 bits"
    if reason := why_transformed():
        yield reason
    if not has_known_attention(model.config):
        yield f"the model's attention is {model.config._attn_implementation}, not sdpa, eager or flash attention"
    if not model._supports_default_dynamic_cache():
        yield f"{request.profile.name} has a cache class of its own"
    if request.speculates and request.profile.traits.no_rollback:
        yield f"{request.profile.name} cannot take a draft back"
    try:
        plan = make_plan(model, (Sizing(), None))
    except CacheError as error:
        yield one_line(error).rstrip(".")
        return
    if name not in (None, "dynamic", "hybrid", "quantized") and not request.option("disable_compile"):
        is_graph = (request.asks_to_compile or can_replay(model, plan)) and not obstacle(model, plan)
        if model.device.type != "cpu" and request.compile is not False and not is_graph:
            yield "on an accelerator transformers compiles over a static cache, and cachekit has no graph for it"


def against_our_forwards(request: "GenerateRequest") -> Iterator[str]:
    """With any of these, transformers runs the forwards, though it may do so over cachekit's cache."""
    profile = request.profile
    if syncs_ranks(request.model, request.passed.get("synced_gpus")):
        yield "with synced_gpus every rank must run the same number of forwards"
    if request.option("token_healing"):
        yield "token_healing rewrites the prompt"
    if profile.why_two_way and (request.speculates or request.asks_for_chunks):
        yield f"the call splits the prompt, and {profile.why_two_way}"
    yield from against_outputs(request)
    if profile.adapters.by_row and (reason := _why_no_adapter_names(request)):
        yield f"cachekit does not serve adapter_names {reason}"
    if not (reason := profile.why_foreign()):
        return
    # A state has had its prompt prepared by the model's own code, and the test of `per_token` has run that too.
    is_prepared = request.origin is not None or (profile.watch.is_per_token and profile.prepares_inputs)
    if any(code.per_call or (code.input_step and not is_prepared) for code in profile.foreign):
        yield reason
    if request.speculates or (has_media(request.media) and request.copies > 1):
        yield reason
    # Otherwise cachekit can give the model the forwards that transformers would. Code that may expect transformers'
    # own cache gets ours only in a call that needs it.
    if (
        not (doubtful := next((code for code in profile.foreign if code.needs_stock), None))
        or not profile.why_not_per_token()
    ):
        return
    reason = f"the model has {doubtful.what}, which may expect transformers' own cache"
    rows = request.copies * len(
        request.passed.get("inputs_embeds", () if request.input_ids is None else request.input_ids)
    )
    store = request.store
    unusable = reason if store is None else store.why_unusable(profile, max(rows, request.copies), request.scope)
    if unusable and not (
        request.has_our_cache or request.asks_for_quantized or request.asks_to_compile or request.rolls
    ):
        yield unusable


def _why_no_adapter_names(request: "GenerateRequest") -> str | None:
    """PEFT refuses some of these, in its own words."""
    adapters = request.profile.adapters
    inputs = request.passed.get("inputs", request.passed.get("input_ids"))
    reasons = {
        f"where {adapters.why_fixed}": adapters.why_fixed,
        "with these adapters": adapters.has_variants or not (adapters.mixes and adapters.active),
        "with a cache, drafts, images or audio": request.has_our_cache or request.speculates or request.media,
        "unless each row has one": inputs is None or len(inputs) * request.copies != len(request.adapters),
    }
    return next((reason for reason, applies in reasons.items() if applies), None)
