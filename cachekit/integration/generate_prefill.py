"""Brings a cache to the end of `generate`'s prompt, and notes afterwards what its loop has fed."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationConfig

from cachekit.decoding.ledger import Ledger
from cachekit.decoding.prefill import fill_first_that_fits, open_timeline
from cachekit.decoding.prefix import Key
from cachekit.decoding.prompt import Prompt
from cachekit.decoding.rewind import only_appends, restored_on_failure, starts_anew, sync_to_prompt
from cachekit.decoding.runner import Runner
from cachekit.decoding.timeline import Timeline
from cachekit.integration.request import Request
from cachekit.layers.base import repeated_rows
from cachekit.layers.cache import Cache
from cachekit.model.identity import stamp_of
from cachekit.steps.settings import compiling_of
from cachekit.steps.stepper import stepper_for


class GeneratePrefill:
    """Making one runs the prefill, all but the last `held_back` tokens. `prompts` are what the call may mean."""

    def __init__(
        self,
        request: Request,
        cache: Cache,
        prompts: list[Prompt],
        config: GenerationConfig,
        held_back: int,
        cleanup: ExitStack,
    ) -> None:
        self.request, self.profile, self.cleanup = request, request.profile, cleanup
        self.copies, self.beams = max(config.num_beams, config.num_return_sequences), config.num_beams > 1
        self.store, self.key = request.store, Key()
        if self.store is not None and self.store._why_unusable(self.profile, prompts[0].rows * self.copies):
            self.store = None
        # Whether anything will use the cache after this call.
        self.outlives = request.has_our_cache or self.store is not None or bool(config.return_dict_in_generate)

        self.runner = runner = Runner(self.profile, config.prefill_chunk_size)
        if request.source is not None:
            runner.first_position = request.source.runner.first_position
        config.compile_config = request.option("compile_config")  # not generate's copy of it
        compiling = compiling_of(request.compile, config, lenient=request.source is None)
        stepper = stepper_for(self.profile, cache, compiling)  # may refuse, which must come before any forward
        self.timeline = open_timeline(runner, cache, prompts[0], stamp_of(request.model) if self.outlives else None)
        self.held_back, self.reused = held_back, 0
        self.logits = fill_first_that_fits(self.timeline, prompts, self._fill)
        runner.stepper = stepper
        self.tokens = sum(self.prompt.totals)
        self.pads = [self.prompt.length - total for total in self.prompt.totals for _ in range(self.copies)]
        self.reading = self.profile.watch.read()

    @property
    def prompt(self) -> Prompt:
        return self.timeline.prompt

    def _fill(self, timeline: Timeline, whole: Prompt) -> torch.Tensor:
        """Leaves each row in the cache once for each beam or sample, and in the ledger once. Returns their logits."""
        prompt, copied = whole.cut(whole.length - self.held_back), repeated_rows(whole.rows, self.copies)
        with ExitStack() as undo:
            anew = self.request.source is None and starts_anew(timeline, whole)
            if self.request.has_our_cache:
                undo.enter_context(restored_on_failure(timeline.cache, not anew and only_appends(timeline, prompt)))
            if anew:
                timeline.forget()
            if (as_given := self.profile.why_fed_as_given()) and self.copies > 1:  # each copy may differ
                if timeline.ledger.fed and timeline.prompt.rows == prompt.rows:
                    timeline.select(copied)
                self._compute(timeline, prompt.select(copied))
                logits, self.reused = timeline.logits(), self.reused // self.copies
                ledger = replace(timeline.ledger, checkpoints=()).select(list(range(0, len(copied), self.copies)))
            else:
                distinct, rows = (prompt, None) if timeline.ledger.fed or as_given else _distinct(prompt)
                self._compute(timeline, distinct)
                if rows is not None:
                    timeline.select(rows)
                    self.reused += sum(prompt.totals) - sum(distinct.totals)
                timeline.mark()
                logits, ledger = timeline.logits()[copied], timeline.ledger
                if self.copies > 1:
                    timeline.cache._select(copied)
            timeline.commit(replace(ledger, prompt=whole))
            self.cleanup.push(undo.pop_all())
        return logits

    def _compute(self, timeline: Timeline, prompt: Prompt) -> None:
        if self.store is not None:
            self.key = self.store._key(timeline)
            self.reused = self.store._fill(timeline, prompt, self.key)
        else:
            self.reused = sync_to_prompt(timeline, prompt)
        timeline.settle()

    def lay_out(self, model_kwargs: dict[str, Any], device: torch.device) -> None:
        """From here on transformers counts, and must count as the cache is laid out."""
        name, real = self.request.side + "attention_mask", self.prompt.left_padded()[1]
        if any(self.pads) and not self.profile.traits.mask_new_tokens_only:
            model_kwargs[name] = real.repeat_interleave(self.copies, 0).to(device, torch.long)
        elif name in model_kwargs:
            model_kwargs[name] = None
        for name in self.profile.encoder_inputs if self.request.side else ():
            model_kwargs.pop(name, None)
        if model_kwargs.get("position_ids") is not None:
            positions = (real.cumsum(1) - 1).clamp(min=0) + self.timeline.offsets(self.prompt)
            model_kwargs["position_ids"] = positions.repeat_interleave(self.copies, 0).to(device)

    def check_model(self) -> None:
        """Call before each step. If a processor or a streamer has changed the model, the store gets nothing."""
        if self.store is not None or self.runner.stepper is not None:
            now = self.profile.watch.read()
            if (now.structure, now.weights) != (self.reading.structure, self.reading.weights):
                self.store = None

    def crosses_threshold(self, new: int) -> bool:
        """Whether a step of `new` tokens is the first to need the rotary frequencies for long inputs."""
        if self.profile.threshold is None or self.profile.dynamic_rope or self.timeline.ledger.long:
            return False
        return self.profile.is_long(self.timeline.cache.get_seq_length() + new - min(self.pads))

    def compute_again(self, generated: torch.Tensor) -> torch.Tensor:
        """Replace all keys by those for the prompt and `generated`, and return the logits after them."""
        timeline, cache = self.timeline, self.timeline.cache
        prompt = _with_generated(self.prompt.select(repeated_rows(self.prompt.rows, self.copies)), generated)
        cache._clear()
        logits = Timeline(self.runner, cache, Ledger(prompt, (0,) * prompt.rows), rewindable=False).logits()
        timeline.commit(replace(timeline.ledger, long=True, logits=None, checkpoints=()))
        return logits

    def record(self, generated: torch.Tensor) -> None:
        """Note what transformers' loop has fed, so that the next call can match against it."""
        timeline, profile = self.timeline, self.profile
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
        else:
            ledger = ledger.select(repeated_rows(prompt.rows, self.copies))
            if held > ledger.fed:
                prompt = _with_generated(ledger.prompt, generated[:, : held - prompt.length])
                long = ledger.long or (profile.dynamic_rope and profile.is_long(max(prompt.totals)))
                ledger = replace(ledger, prompt=prompt, counts=prompt.totals, fed=held, logits=None, long=long)
        timeline.commit(replace(ledger, foreign=ledger.foreign or bool(profile.foreign)))
        if self.store is not None:
            self.store._keep(timeline, self.key)


def _with_generated(prompt: Prompt, generated: torch.Tensor) -> Prompt:
    return prompt.append(generated.cpu(), prompt.mask.new_ones(generated.shape))


def _distinct(prompt: Prompt) -> tuple[Prompt, list[int] | None]:
    """The prompt with each row once, and which of those each row is. None if all rows differ."""
    if prompt.rows == 1 or prompt.embeds or prompt.media or prompt.source:
        return prompt, None
    keys = [tuple(prompt.real(row).tolist()) + tuple(prompt.mask[row].tolist()) for row in range(prompt.rows)]
    first = {key: row for row, key in reversed(list(enumerate(keys)))}
    if len(first) == prompt.rows:
        return prompt, None
    kept = sorted(first.values())
    return prompt.select(kept), [kept.index(first[key]) for key in keys]
