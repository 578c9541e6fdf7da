"""Brings a cache to the end of `generate`'s prompt, and notes afterwards what its loop has fed."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationConfig

from cachekit.decoding.inputs import build_prompt
from cachekit.decoding.ledger import ledger_of
from cachekit.decoding.prefill import open_timeline
from cachekit.decoding.prefix import PrefixCache
from cachekit.decoding.prompt import Prompt, Source, checked_mask, checked_tokens
from cachekit.decoding.rewind import only_appends, restored_on_failure, retell
from cachekit.decoding.runner import Runner
from cachekit.decoding.timeline import Timeline
from cachekit.errors import CacheError
from cachekit.integration.request import Request
from cachekit.integration.stand_in import StandIn
from cachekit.layers.base import repeated_rows
from cachekit.layers.cache import Cache
from cachekit.layers.encoder_decoder import outer
from cachekit.model.identity import stamp_of
from cachekit.steps.settings import compiling_of
from cachekit.steps.stepper import stepper_for


class Opening:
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
        self.cleanup = ExitStack()
        self.stand_in = StandIn(self.model)

    def check_stock_can_prefill(self) -> None:
        """It sees only generate's arguments, which lack a state's images and those that we took out."""
        if self.source is not None and (self.source.prompt.media or self.source.prompt.has_gaps):
            raise CacheError(
                "With these options generate runs the whole prompt itself, which it cannot do from a state with "
                "images or with padding after a token. Call model.generate with a left-padded prompt."
            )
        if self.request.served and self.request.media:
            raise CacheError(
                "cachekit cannot read images or audio into this cache: it holds unknown tokens, or the model cannot "
                "take this padding. Pass an empty cache and rows of equal length, or call generate without the patch."
            )

    def leave_to_stock(self, cache: Cache, model_kwargs: dict[str, Any], config: GenerationConfig, rows: int) -> None:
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

    def _once(self, tensor: torch.Tensor | None) -> torch.Tensor | None:
        """Without the copies of each row that `generate` made for beams or samples."""
        return None if tensor is None else tensor[:: self.copies]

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

    def start(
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
            self.leave_to_stock(cache, model_kwargs, config, rows)
            return False
        ids, embeds, mask = input_ids[:: self.copies], self._once(embeds), self._once(mask)
        if self.source is not None:
            prompt = self.source.prompt
        elif earlier > 0:
            prompt = _continued(runner, known.prompt if known else None, ids, mask, earlier)
        else:
            inputs = {**self.request.media, "inputs_embeds": embeds}
            prompt = build_prompt(runner, ids if embeds is None else None, mask, inputs)
        if side and self.source is None:
            encoded = model_kwargs["encoder_outputs"][0], model_kwargs.get("attention_mask")
            prompt = replace(prompt, source=Source.of(*map(self._once, encoded)))
            if earlier > 0 and known and not all(known.prompt.shared(row, prompt, row) for row in range(rows)):
                raise CacheError(
                    "The mask asks to continue, and the encoder's input has changed. Pass the whole prompt."
                )
        padded = min(prompt.totals) < prompt.length
        # Where generate numbers positions otherwise than the model's forward, its tokens come first.
        if runner.first_position or (padded and (side or not runner.takes_padding(prompt.length))):
            self.leave_to_stock(cache, model_kwargs, config, rows)
            return False
        if held_back and (runner.threshold or min(prompt.totals) == 1 or not prompt.mask[:, -1].all()):
            self.leave_to_stock(cache, model_kwargs, config, rows)
            return False

        config.compile_config = self.request.option("compile_config")  # not generate's copy of it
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

    def record(self, timeline: Timeline, sequences: torch.Tensor) -> None:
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
