"""One patched `generate` call. transformers' loops run as ever; the cache and the prefill are ours."""

from collections.abc import Callable
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from cachekit.engine.prefill import check_owner
from cachekit.engine.rules import allow_any_length
from cachekit.engine.runner import NotFilled
from cachekit.errors import CacheError, check_rows
from cachekit.formatting import format_bytes
from cachekit.hf.cache import Cache
from cachekit.hf.encoder_decoder import outer
from cachekit.hf.factory import build_cache
from cachekit.memory.allocation import device_memory
from cachekit.patching import stock_calls
from cachekit.patching.batch_speculation import BatchSpeculation
from cachekit.patching.draft_stops import run_to_the_stop
from cachekit.patching.generate_prompt import DecoderInputs, LeftToStock, read_prompts
from cachekit.patching.handover import hand_over
from cachekit.patching.request import GenerateRequest
from cachekit.patching.served import ServedCall
from cachekit.patching.settings import ActivePatches, CallReport
from cachekit.patching.stand_in import StandIn
from cachekit.plan.options import generate_memory
from cachekit.plan.plan import make_plan
from cachekit.prompts.prompt import Prompt, Source

Original = Callable[..., Any]
_REMOVES_TOKENS = "foreign code removes tokens from the cache"


class Call:
    """`run` calls transformers' `generate`, which calls back for the cache, and then for one of its three loops.

    The loop runs with a `StandIn` for the model, and itself calls back for the `prefill`. From there on either
    `served` takes the steps, or `request.reason` says why not.
    """

    def __init__(self, request: GenerateRequest, patches: ActivePatches) -> None:
        self.request, self.model, self.patches = request, request.model, patches
        self.cache: Cache | None = request.cache if request.has_our_cache else None
        self.stand_in = StandIn(self.model)
        embeds, mask = None if request.has_encoder else request.passed.get("inputs_embeds"), request.mask
        self.given = DecoderInputs(request.input_ids, embeds, mask, mask.shape[-1] if torch.is_tensor(mask) else None)
        self.prompts: list[Prompt] | None = None  # read early, where the call has images or audio
        self.served: ServedCall | None = None
        self.first_outputs: Any = None  # of a prefill after which transformers takes over
        self.before: stock_calls.StockCall | None = None  # what the cache held, if transformers goes on from it
        self.reused = self.new_tokens = self.rounds = 0  # the last are of transformers' loop

    def run(self, generate: Original) -> Any:
        undo = self.cache.core.undo_point() if self.cache is not None else None
        try:
            result = generate(self.model, **self._arguments())
            self._finish(result if isinstance(result, torch.Tensor) else getattr(result, "sequences", None))
        except BaseException:
            if self.cache is not None and undo is not None:
                self._stop_recording()
                undo()
            raise
        finally:
            self._report()
        return result

    # These stand in for `GenerationMixin`'s private methods of the same names, and get those as `original`.

    def prepare_cache_for_generation(
        self,
        original: Original,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: Any,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        request, config = self.request, generation_config
        copies = max(config.num_beams, config.num_return_sequences)
        if request.builds_cache:
            for name in request.defaults.keys() - {"prefill_chunk_size"}:
                setattr(config, name, request.defaults[name])
            drafts = config.prompt_lookup_num_tokens or config.num_assistant_tokens
            memory = generate_memory(config, max_cache_length + (drafts if request.speculates else 0))
            self.cache = build_cache(self.model, make_plan(self.model, memory, batch_size * copies))
            model_kwargs["cache"] = outer(self.cache)
        elif request.has_our_cache:
            config.cache_implementation = None  # the cache wins over the checkpoint's choice
            if request.reason is not None:
                self._copy_rows(batch_size, copies)
        if not request.builds_cache:
            original(self.model, config, model_kwargs, generation_mode, batch_size, max_cache_length)
        if self.cache is not None and request.profile.traits.replaces_cross_cache:
            del model_kwargs["cache"]  # until the prefill

    def sample(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self.request.reason:
            return original(self.model, *args, **kwargs)
        self._allow_any_length(kwargs)
        return self.stand_in.sample(original, *args, **kwargs)

    def beam_search(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._allow_any_length(kwargs)
        self.stand_in.look_at(kwargs)
        return original(self.model if self.request.reason else self.stand_in, *args, **kwargs)

    def prefill(
        self,
        original: Original,
        input_ids: torch.Tensor,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        model = self.model if self.request.reason else self.stand_in  # as the loop has it
        self._start(input_ids, generation_config, model_kwargs, held_back=0)
        if self.first_outputs is not None:
            return vars(self).pop("first_outputs")
        if self.served is None:
            return original(model, input_ids, generation_config, model_kwargs, *args, **kwargs)
        if self.served.prefill_outputs:
            return self.served.prefill_outputs.pop()
        return CausalLMOutputWithPast(logits=self.served.prefilled.logits[:, None], cache=model_kwargs["cache"])

    def assisted_decoding(self, original: Original, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        if self.cache is not None and self.request.reason is None and self._needs_a_batcher(input_ids):
            speculation = BatchSpeculation(self.request, self.cache, input_ids, kwargs)
            self._start(input_ids, kwargs["generation_config"], kwargs, held_back=0)
            if self.served is not None:
                return speculation.run(self.served, kwargs["cache"])
        if len(input_ids) > 1:
            raise CacheError(
                f"transformers speculates only with batch_size = 1, and this call is left to it: "
                f"{self.request.reason}. Drop the draft model or the lookup, or pass one row."
            )
        if self.cache is None:
            return original(self.model, input_ids, **kwargs)
        # The first forward checks a draft too, and must have the prompt's last token to do so.
        self._start(input_ids, kwargs["generation_config"], kwargs, held_back=1)
        self.stand_in.speculate(self.cache, self.given.earlier)
        return run_to_the_stop(partial(original, self.stand_in), self.cache, input_ids, kwargs)

    def has_unfinished_sequences(self, original: Original, *args: Any, **kwargs: Any) -> bool:
        self.rounds += (goes_on := original(self.model, *args, **kwargs))
        return goes_on

    def _allow_any_length(self, arguments: dict[str, Any]) -> None:
        if self.request.reason is None and self.request.rolls:
            allow_any_length(arguments.get("stopping_criteria", []))

    def _needs_a_batcher(self, input_ids: torch.Tensor) -> bool:
        """transformers' loop for drafts takes one row, on a cache that only grows, and feeds its last token again."""
        held = self.request.held
        ends_compressed = held is not None and int(self.given.tokens) in held.compressed
        return len(input_ids) > 1 or self.request.rolls or ends_compressed

    # Before and after transformers' `generate`.

    def _finish(self, sequences: Any) -> None:
        """Have the cache know its tokens, for the next call that brings it."""
        self._stop_recording()
        if torch.is_tensor(sequences) and sequences.ndim == 2:
            start = self.given.ids.shape[1] if torch.is_tensor(self.given.ids) else 0
            eos, pad = map(self.request.option, ("eos_token_id", "pad_token_id"))
            self.new_tokens = _count_new(sequences[:, start:], eos, pad)
        if self.served is not None:
            self.served.record(sequences[:, self.given.ids.shape[1] :])
        elif self.cache is not None:
            stock_calls.note(self.request, self.cache, self.given, self.before, sequences)
        if self.cache is not None and self.request.option("return_dict_in_generate"):
            self.cache.core.lend()

    def _stop_recording(self) -> None:
        if self.cache is not None and (self.request.speculates or self.served is not None):
            self.cache.core.stop_recording()

    def _arguments(self) -> dict[str, Any]:
        """Check the call, and return what transformers gets: not the images or audio, if cachekit reads those."""
        request = self.request
        self._check_copies()
        if self.cache is not None:
            if request.arguments.get("cache_implementation") is not None:
                raise CacheError(
                    "generate got both a cache and cache_implementation. Pass the latter to prepare_cache."
                )
            check_owner(self.model, self.cache)
            if request.origin is None:
                self.cache.core.lend()
            self.before = stock_calls.what_it_continues(request, self.given)
        if request.media and request.reason is None and request.input_ids is not None:
            try:  # now, as transformers could not run the prompt once they have been taken out
                self.prompts = read_prompts(request, self.given, held_back=int(request.speculates))
            except LeftToStock as reason:
                request.reason = str(reason)
        request.check_stock_can_serve()
        ours = request.reason is None or self._leave_to_stock()
        return {name: value for name, value in request.arguments.items() if not (ours and name in request.media)}

    def _check_copies(self) -> None:
        """Before transformers repeats the inputs for each beam or sample."""
        counts = [self.request.option(name) for name in ("num_beams", "num_return_sequences")]
        if (copies := max((count for count in counts if isinstance(count, int)), default=1)) == 1:
            return
        check_rows(rows := copies * (len(self.given.ids) if torch.is_tensor(self.given.ids) else 1))
        profile = self.request.profile
        if self.request.reason is None and (nbytes := 4 * rows * profile.vocab) > device_memory(profile.device):
            raise CacheError(
                f"The scores of {rows:,} rows take {format_bytes(nbytes)}, which is more than {profile.device} has. "
                "Lower num_beams or num_return_sequences."
            )

    def _leave_to_stock(self) -> bool:
        """Returns whether the cache has read the call's images all the same."""
        request = self.request
        if self.patches.strict:
            raise CacheError(
                f"cachekit would leave this call to transformers, as {request.reason}. Patch without strict=True to "
                "allow that."
            )
        lost = {name for name in request.defaults if not request.builds_cache or name == "prefill_chunk_size"}
        if lost:
            self.patches.warn_of_defaults(lost, str(request.reason))
        if not request.has_our_cache:
            return False
        has_images = hand_over(request, self.given)
        if not (held := request.cache.get_seq_length()):
            self.before = None
        if isinstance(mask := self.given.mask, torch.Tensor):
            self.reused = int(mask[..., :held].count_nonzero())
        elif held:
            self.reused = self.given.tokens // (self.given.length + self.given.earlier) * held
        return has_images

    def _report(self) -> None:
        tokens, reason, steps = self.given.tokens, self.request.reason, (max(self.rounds - 1, 0), 0)
        if self.served is not None:
            tokens, self.reused, steps = self.served.tokens, self.served.reused, astuple(self.served.engine.tally)
        if reason is not None and self.patches.strict:
            reason, tokens = f"refused the call, as {reason}", 0
        elif reason is not None:
            left = "the call" if self.cache is None else "the forwards, over cachekit's cache,"
            reason = f"left {left} to transformers, as {reason}"
        elif self.served is None:
            reason = "the call failed before the end of its prefill"
        counts = tokens, self.reused, tokens - self.reused, self.new_tokens, *steps
        self.patches.report(CallReport(self.served is not None, reason, *counts))

    # The prefill.

    def _start(
        self, input_ids: torch.Tensor, config: GenerationConfig, model_kwargs: dict[str, Any], held_back: int
    ) -> None:
        """Run the prefill, or find a reason to leave it to transformers."""
        request, copies = self.request, max(config.num_beams, config.num_return_sequences)
        first, self.given = self.given, _given(request, input_ids, config, model_kwargs, copies)
        if self.cache is not None and request.has_encoder and first.earlier and self.given.length > first.length:
            raise CacheError(
                "The mask asks to continue, and generate has put the decoder's start token before the new ids. "
                "Pass all of decoder_input_ids."
            )
        if self.cache is not None and request.profile.traits.replaces_cross_cache:
            model_kwargs["cache"] = outer(self.cache)
        if request.reason is not None or self.cache is None:
            return None
        try:
            prompts = self.prompts or read_prompts(request, self.given, held_back)
        except LeftToStock as reason:
            return self._leave_the_forwards(str(reason), copies)
        if (chunk := request.defaults.get("prefill_chunk_size")) is not None:
            whole = request.output_flags and f"{min(request.output_flags)} takes the prompt in one forward"
            if why_not := request.profile.why_not_per_token() or request.profile.why_two_way or whole:
                self.patches.warn_of_defaults(["prefill_chunk_size"], why_not)
            else:
                config.prefill_chunk_size = chunk
        try:
            self.served = self.stand_in.served = ServedCall(request, self.cache, prompts, config, held_back)
        except NotFilled as error:
            if (
                request.profile.foreign
                and not request.has_our_cache
                and error.size == (len(input_ids), prompts[0].length)
            ):
                return self._go_on_from(error)
            if not request.profile.foreign or self.prompts:  # transformers no longer has the images
                raise
            return self._leave_the_forwards(_REMOVES_TOKENS, copies)
        return self.served.lay_out(model_kwargs, input_ids.device)

    def _go_on_from(self, error: NotFilled) -> None:
        """The prefill stands as the hooks have left it, so that none is called twice. transformers takes the steps."""
        assert self.cache is not None
        self.request.reason = _REMOVES_TOKENS
        self.request.check_stock_can_serve()
        self._leave_to_stock()
        error.restore()
        self.cache.core.leave_note(None)
        self.first_outputs = error.outputs

    def _leave_the_forwards(self, reason: str, copies: int) -> None:
        self.request.reason = reason
        self.request.check_stock_can_serve()
        self._leave_to_stock()
        self._copy_rows(len(self.given.ids), copies)

    def _copy_rows(self, rows: int, copies: int) -> None:
        """transformers copies the rows of its inputs for beams or samples, but not those of a cache."""
        if self.cache is not None and copies > 1 and self.cache.batch_size == rows:
            outer(self.cache).batch_repeat_interleave(copies)


def _count_new(generated: torch.Tensor, eos: Any, pad: Any) -> int:
    """Without the padding after a row's end. Where an end token is the pad token, its first counts."""
    ends, count = [] if eos is None else torch.as_tensor(eos, device="cpu").flatten().tolist(), 0
    for row in generated.tolist():
        length = next((place + 1 for place, token in enumerate(row) if token in ends), len(row))
        while ends and length > 1 and row[length - 1] == pad and pad not in ends:  # another criterion has ended it
            length -= 1
        count += length
    return count


def _given(
    request: GenerateRequest, ids: torch.Tensor, config: GenerationConfig, model_kwargs: dict[str, Any], copies: int
) -> DecoderInputs:
    """The inputs as `generate` has completed them, without the copies of each row that it made."""

    def once(tensor: Any) -> Any:
        return tensor[::copies] if isinstance(tensor, torch.Tensor) else None

    prefix = request.prefix
    mask, source = once(model_kwargs.get(prefix + "attention_mask")), None
    if prefix and (encoded := model_kwargs.get("encoder_outputs")) is not None:
        source = Source(*map(once, request.profile.encoded(encoded, model_kwargs.get("attention_mask"))))
        text = request.passed.get("inputs", request.passed.get("input_ids"))
        if torch.is_tensor(text) and text.shape == source.hidden.shape[:2] and not text.is_floating_point():
            source = replace(source, tokens=text)
    # generate drops a mask of ones and notes its length.
    columns = getattr(config, "_mask_length", None) if mask is None else mask.shape[-1]
    return DecoderInputs(once(ids), None if prefix else once(model_kwargs.get("inputs_embeds")), mask, columns, source)
