"""One patched `generate` call. transformers' loops run as ever; the cache and the prefill are ours."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from cachekit.decoding.identity import stamp_of
from cachekit.decoding.inputs import build_prompt
from cachekit.decoding.ledger import ledger_of
from cachekit.decoding.prefill import check_owner, open_timeline
from cachekit.decoding.prefix import PrefixCache
from cachekit.decoding.prompt import Prompt, Source, checked_mask, checked_tokens
from cachekit.decoding.rewind import only_appends, restored_on_failure, retell
from cachekit.decoding.runner import Runner
from cachekit.decoding.timeline import Timeline
from cachekit.errors import CacheError
from cachekit.factory import build_cache
from cachekit.integration.request import Request
from cachekit.integration.stand_in import StandIn
from cachekit.layers.base import repeated_rows
from cachekit.layers.cache import Cache
from cachekit.layers.encoder_decoder import inner, outer
from cachekit.plan.options import generate_memory
from cachekit.plan.planner import make_plan
from cachekit.steps.settings import compiling_of
from cachekit.steps.stepper import stepper_for

Original = Callable[..., Any]


class Call:
    def __init__(self, request: Request, store: PrefixCache | None, source: Timeline | None) -> None:
        self.request, self.model, self.source = request, request.model, source
        self.store = store if request.cache is None else None
        # Whether anything will use the cache after this call.
        self.outlives = (
            request.has_our_cache or self.store is not None or bool(request.option("return_dict_in_generate"))
        )
        self.cache: Cache | None = request.cache if isinstance(request.cache, Cache) else None
        self.timeline: Timeline | None = None
        self.copies = 1  # of each prompt, for beams or samples
        self.beams = False
        self.given_length = 0  # of the ids that generate's result begins with
        self.lead = 0  # tokens in the cache before those ids
        self.speculating = False
        self.cleanup = ExitStack()
        self.stand_in = StandIn(self.model)

    def run(self, generate: Original) -> Any:
        request = self.request
        if self.source is not None and not request.served and (self.source.prompt.media or self.source.prompt.has_gaps):
            raise CacheError(
                "With these options generate runs the whole prompt itself, which it cannot do from a state with "
                "images or with padding between tokens. Call model.generate with a left-padded prompt."
            )
        stripped = request.media if request.served else {}
        with self.cleanup:
            result = generate(self.model, **{k: v for k, v in request.arguments.items() if k not in stripped})
            if self.timeline is not None and self.outlives:
                self._record(self.timeline, getattr(result, "sequences", result))
        return result

    # The hooks. Each stands in for the GenerationMixin method of its name.

    def prepare_cache_for_generation(
        self,
        original: Original,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: Any,
        batch_size: int,
        max_cache_length: int,
    ) -> Any:
        request = self.request
        self.copies = max(generation_config.num_beams, generation_config.num_return_sequences)
        self.beams = generation_config.num_beams > 1
        if request.has_our_cache:
            if request.arguments.get("cache_implementation") is not None:
                raise CacheError(
                    "generate got both a cache and cache_implementation. Pass the latter to prepare_cache."
                )
            generation_config.cache_implementation = None
        if self.cache is not None:
            check_owner(self.model, self.cache)
            if not request.served:
                self._leave_to_stock(self.cache, model_kwargs, generation_config, batch_size)
        elif request.served:
            drafts = generation_config.prompt_lookup_num_tokens or generation_config.num_assistant_tokens
            memory = generate_memory(generation_config, max_cache_length + drafts * request.speculates)
            plan = make_plan(self.model, memory, batch_size * self.copies)
            self.cache = build_cache(self.model, plan)
            model_kwargs["cache"] = outer(self.cache)
            return None
        return original(self.model, generation_config, model_kwargs, generation_mode, batch_size, max_cache_length)

    def prefill(
        self,
        original: Original,
        input_ids: torch.Tensor,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not self._start(input_ids, generation_config, model_kwargs, held_back=0):
            return original(self.model, input_ids, generation_config, model_kwargs, *args, **kwargs)
        assert self.timeline is not None and self.timeline.ledger.logits is not None
        logits = self.timeline.ledger.logits.repeat_interleave(self.copies, 0)
        return CausalLMOutputWithPast(logits=logits[:, None], cache=model_kwargs["cache"])

    def sample(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        return original(self.stand_in if self.request.served else self.model, *args, **kwargs)

    beam_search = sample

    def assisted_decoding(self, original: Original, input_ids: torch.Tensor, **kwargs: Any) -> Any:
        if self.cache is not None:
            self.speculating = True
            # The first forward checks a draft too, and must have the prompt's last token to do so.
            if input_ids.shape[0] == 1:
                self._start(input_ids, kwargs["generation_config"], kwargs, held_back=1)
            self.cleanup.callback(self.cache._stop_recording)
        return self.sample(original, input_ids, **kwargs)

    def prepare_inputs_for_generation(
        self, original: Original, input_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if self.speculating and self.cache is not None and inner(kwargs.get("cache")) is self.cache and not args:
            held = self.cache.get_seq_length()
            if held:
                kwargs["next_sequence_length"] = new = input_ids.shape[1] + self.lead - held
                if not kwargs.get("is_first_iteration") or self.timeline is not None:
                    self.cache.activate_past_recording(recurrent_states_to_keep=new - 1)
        return original(self.model, input_ids, *args, **kwargs)

    def _leave_to_stock(self, cache: Cache, model_kwargs: dict[str, Any], config: GenerationConfig, rows: int) -> None:
        """transformers will prefill a caller's cache. It cannot tell what matches, so a whole prompt starts anew."""
        given = self.request.input_ids
        given = model_kwargs.get("inputs_embeds") if given is None and not self.request.side else given
        length = 1 if given is None else given.shape[1]
        whole = self._mask_length(model_kwargs, config, length) <= length
        restart = whole and ledger_of(cache) is not None
        self.cleanup.enter_context(restored_on_failure(cache, only_appends=not restart))
        if restart:
            cache._clear()
        self._continue_unknown(cache, length, whole, rows)

    def _mask_length(self, model_kwargs: dict[str, Any], config: GenerationConfig, default: int) -> int:
        mask = model_kwargs.get(self.request.side + "attention_mask")
        # generate drops a mask of ones and notes its length.
        return getattr(config, "_mask_length", default) if mask is None else mask.shape[1]

    def _continue_unknown(self, cache: Cache, length: int, whole: bool, rows: int) -> None:
        if whole and length <= (held := cache.get_seq_length()):
            raise CacheError(
                f"The cache holds {held} tokens that cachekit did not see, and the prompt has only {length}. "
                "Pass those tokens and at least one more, or fill the cache with cachekit.prefill."
            )
        if self.copies > 1 and cache.batch_size == rows:
            outer(cache).batch_repeat_interleave(self.copies)

    def _start(
        self, input_ids: torch.Tensor, config: GenerationConfig, model_kwargs: dict[str, Any], held_back: int
    ) -> bool:
        """Bring the cache to the prompt's end, less `held_back` tokens. False leaves the prefill to transformers."""
        cache = self.cache
        if cache is None or not self.request.served:
            return False
        runner = Runner(self.model, config.prefill_chunk_size)
        side = self.request.side
        embeds, mask = None if side else model_kwargs.get("inputs_embeds"), model_kwargs.get(side + "attention_mask")
        self.given_length = input_ids.shape[1]
        length = self.given_length if embeds is None else embeds.shape[1]
        rows = input_ids.shape[0] // self.copies
        earlier = self._mask_length(model_kwargs, config, length) - length
        self.lead = max(earlier, 0)
        known = ledger_of(cache)
        if cache.get_seq_length() and known is None:
            self.cleanup.enter_context(restored_on_failure(cache, only_appends=True))
            self._continue_unknown(cache, length, earlier <= 0, rows)
            return False

        if mask is not None and not self.request.media and not mask.any(1).all():  # generate takes empty rows
            self._leave_to_stock(cache, model_kwargs, config, rows)
            return False
        ids, embeds, mask = (t if t is None else t[:: self.copies] for t in (input_ids, embeds, mask))
        if self.source is not None:
            prompt = self.source.prompt
        elif earlier > 0:
            prompt = _continued(runner, known.prompt if known else None, ids, mask, earlier)
        else:
            inputs = {**self.request.media, "inputs_embeds": embeds}
            prompt = build_prompt(runner, ids if embeds is None else None, mask, inputs)
        if side and self.source is None:
            encoded = model_kwargs["encoder_outputs"][0], model_kwargs.get("attention_mask")
            prompt = replace(prompt, source=Source.of(*(t if t is None else t[:: self.copies] for t in encoded)))
            if earlier > 0 and known and not all(known.prompt.shared(row, prompt, row) for row in range(rows)):
                raise CacheError(
                    "The mask asks to continue, and the encoder's input has changed. Pass the whole prompt."
                )
        padded = min(prompt.totals) < prompt.length
        # Where generate numbers positions otherwise than the model's forward, its tokens come first.
        if runner.first_position or (padded and (side or not runner.takes_padding(prompt.length))):
            self._leave_to_stock(cache, model_kwargs, config, rows)
            return False
        if held_back and (runner.threshold or min(prompt.totals) == 1 or not prompt.mask[:, -1].all()):
            self._leave_to_stock(cache, model_kwargs, config, rows)
            return False

        compiling = compiling_of(self.request.compile, config, lenient=self.source is None)
        stepper = stepper_for(self.model, cache, compiling)
        self.timeline = timeline = self._fill(runner, cache, prompt.cut(prompt.length - held_back), known is None)
        runner.stepper = stepper
        prompt = replace(prompt, media=timeline.prompt.media)
        timeline.commit(replace(timeline.ledger, prompt=prompt))
        if self.copies > 1:
            cache._select(repeated_rows(prompt.rows, self.copies))
        # From here on transformers counts, and must count as the cache is laid out.
        real = prompt.left_padded()[1].repeat_interleave(self.copies, 0)
        if padded or mask is not None:
            unpadded = not padded or runner.traits.mask_new_tokens_only
            model_kwargs[side + "attention_mask"] = None if unpadded else real.to(input_ids.device, torch.long)
        if model_kwargs.get("position_ids") is not None:
            positions = (prompt.left_padded()[1].cumsum(1) - 1).clamp(min=0) + timeline.offsets(prompt)
            model_kwargs["position_ids"] = positions.repeat_interleave(self.copies, 0).to(input_ids.device)
        self.stand_in._route = runner, (~real).sum(1).tolist()
        return True

    def _fill(self, runner: Runner, cache: Cache, prompt: Prompt, cold: bool) -> Timeline:
        """Compute the prompt, and each of its distinct rows once."""
        distinct, rows = _distinct_rows(prompt) if cold else (prompt, None)
        timeline = open_timeline(runner, cache, distinct, stamp_of(self.model) if self.outlives else None)
        if self.request.has_our_cache:
            appends = only_appends(timeline, distinct)
            self.cleanup.enter_context(restored_on_failure(cache, appends))
        if self.store is not None:
            self.store._fill(timeline, distinct)
        else:
            retell(timeline, distinct)
        timeline.settle()
        if rows is not None:
            timeline.select(rows)
        timeline.mark()
        return timeline

    def _record(self, timeline: Timeline, sequences: torch.Tensor) -> None:
        """Note what transformers' loop has fed, so that the next call can match against it."""
        cache, ledger = timeline.cache, timeline.ledger
        prompt, held = ledger.prompt, cache.get_seq_length()
        if self.beams:
            # The cache's rows are the last live beams, not the sequences returned, so only the prompt is of use.
            cache._select(list(range(0, cache.batch_size, self.copies)))
            if ledger.checkpoints and ledger.checkpoints[-1].column == ledger.fed:
                cache._restore(ledger.checkpoints[-1].snapshot)
            elif cache._reach(ledger.fed) == ledger.fed:
                cache.crop(ledger.fed - held)
            else:
                return timeline.forget()
        elif held > ledger.fed:
            ledger = ledger.select(repeated_rows(prompt.rows, self.copies))
            new = sequences[:, self.given_length :][:, : held - prompt.length].cpu()
            prompt = ledger.prompt.append(new, torch.ones_like(new, dtype=torch.bool))
            long = ledger.long or (timeline.runner.drifts and timeline.runner.is_long(max(prompt.totals)))
            ledger = replace(ledger, prompt=prompt, counts=prompt.totals, fed=held, logits=None, long=long)
        else:
            ledger = ledger.select(repeated_rows(prompt.rows, self.copies))
        timeline.commit(ledger)
        if self.store is not None:
            self.store._keep(timeline)


def _continued(
    runner: Runner, held: Prompt | None, ids: torch.Tensor, mask: torch.Tensor | None, earlier: int
) -> Prompt:
    """The prompt of a call that passes new ids under a mask for everything."""
    if held is None or (held.rows, held.length) != (ids.shape[0], earlier):
        has = "nothing" if held is None else f"{held.rows} x {held.length}"
        raise CacheError(
            f"The mask asks to continue after {ids.shape[0]} x {earlier} tokens, and the cache holds {has}. "
            "generate leaves its last token unfed, so pass that one too, or pass the whole prompt."
        )
    whole = checked_mask(mask, torch.Size((held.rows, earlier + ids.shape[1])))
    return replace(held, mask=held.mask & whole[:, :earlier]).append(
        *checked_tokens(ids, whole[:, earlier:], runner.vocab)
    )


def _distinct_rows(prompt: Prompt) -> tuple[Prompt, list[int] | None]:
    if prompt.rows == 1 or prompt.embeds or prompt.media or prompt.source:
        return prompt, None
    keys = [tuple(prompt.real(row).tolist()) + tuple(prompt.mask[row].tolist()) for row in range(prompt.rows)]
    first = {key: row for row, key in reversed(list(enumerate(keys)))}
    if len(first) == prompt.rows:
        return prompt, None
    kept = sorted(first.values())
    return prompt.select(kept), [kept.index(first[key]) for key in keys]
