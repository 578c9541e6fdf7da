"""`generate` with drafts on a batch, which transformers refuses. Each row accepts its own number of tokens."""

from dataclasses import replace
from math import inf
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessorList
from transformers import RepetitionPenaltyLogitsProcessor as RepetitionPenalty
from transformers.generation import GenerateDecoderOnlyOutput

from cachekit.batching.drafts import DraftModel, drafter_for
from cachekit.batching.job import Job
from cachekit.batching.memory import Budget
from cachekit.batching.sampler import JobSampler
from cachekit.batching.scheduler import Scheduler
from cachekit.engine.prefill import lined_up
from cachekit.engine.resume import resumed
from cachekit.engine.rolling import rolled_prompt
from cachekit.engine.rules import BY_ROW, Rules, stock_name
from cachekit.engine.verification import why_no_drafts
from cachekit.errors import CacheError
from cachekit.hf.cache import Cache
from cachekit.hf.contents import Contents
from cachekit.hf.factory import build_cache
from cachekit.memory.sequence import EMPTY
from cachekit.patching.request import GenerateRequest
from cachekit.patching.served import ServedCall
from cachekit.prompts.prompt import rows_of


class BatchSpeculation:
    """Making one checks the call. `arguments` are those of transformers' assisted loop."""

    def __init__(self, request: GenerateRequest, cache: Cache, ids: torch.Tensor, arguments: dict[str, Any]) -> None:
        self.ids, self.config, self.streamer = ids, arguments["generation_config"], arguments.get("streamer")
        self.processors, self.criteria = arguments["logits_processor"], arguments["stopping_criteria"]
        if reason := why_no_drafts(request.profile, cache.plan):
            raise CacheError(f"A batch of this model cannot speculate: {reason}. Drop the draft model or the lookup.")
        for rule in [*self.processors, *self.criteria]:
            if stock_name(rule) not in BY_ROW:
                raise CacheError(
                    f"With drafts on a batch, or on a rolling or compressed cache, {type(rule).__name__} would not be "
                    "called in step. Drop it or the drafts, or use cachekit.Batcher, where each request has its own."
                )
        self.pad = self.config._pad_token_tensor
        if self.pad is None and self.config.stop_strings:
            raise CacheError("With drafts on a batch, a row that has stopped is padded. Pass pad_token_id.")
        assistant = None if self.config.prompt_lookup_num_tokens else arguments.get("assistant_model")
        model = None if assistant is None else DraftModel(assistant, request.profile)
        given = vars(request.arguments.get("generation_config") or GenerationConfig()) | request.arguments
        self.drafters = [drafter_for(self.config, model, given) for _ in ids]
        wanted = ("scores", "logits") if self.config.return_dict_in_generate else ()
        self.kept = [name for name in wanted if getattr(self.config, f"output_{name}")]

    def run(self, served: ServedCall, shown: Any) -> Any:
        """`shown` is the cache as the caller is to see it."""
        served.engine = replace(served.engine, resets_rotary=True)
        engine = replace(served.engine, cache=build_cache(served.engine.model, served.cache.plan.unreserved()))
        scheduler = Scheduler(engine, Budget(engine, inf), len(self.ids), None)
        jobs, streamed = self._jobs(served.prefilled), 0
        scheduler.arrivals += jobs
        while scheduler.has_work:
            scheduler.round()
            for job in jobs:
                if job.error is not None:
                    raise job.error
            if self.streamer is not None:
                for column in self._columns(jobs, streamed).T:
                    self.streamer.put(column)
                    streamed += 1
            served.check_model()
        if self.streamer is not None:
            self.streamer.end()
        new = self._columns(jobs)
        if served.outlives:
            served.cache.core.commit(lambda: _contents(served, jobs, new[:, :-1]))
        sequences = torch.cat([self.ids, new.to(self.ids.device)], 1)
        if not self.config.return_dict_in_generate:
            return sequences
        kept = {name: _steps([self._kept[job][name] for job in jobs], new.shape[1]) for name in self.kept}
        return GenerateDecoderOnlyOutput(sequences=sequences, cache=shown, **kept)

    def _jobs(self, prefilled: Contents) -> list[Job]:
        jobs, self._kept = [], dict[Job, dict[str, list[torch.Tensor]]]()
        for row, sequence, drafter in zip(rows_of(prefilled.prompt), prefilled.sequences, self.drafters, strict=True):
            processors = LogitsProcessorList(_for_row(rule, row.index) for rule in self.processors)
            rules = Rules(self.ids[row.index : row.index + 1], processors, self.criteria)
            jobs.append(job := Job(row, JobSampler(rules, bool(self.config.do_sample)), sequence.without_checkpoints()))
            job.drafter, job.keeps_sequence = drafter, True
            job.sampler.kept = self._kept[job] = {name: [] for name in self.kept}
        return jobs

    def _columns(self, jobs: list[Job], start: int = 0) -> torch.Tensor:
        """As far as every row has come, with padding after a row's stop."""
        counts = [len(job.generated) for job in jobs]
        stop = min(
            (count for count, job in zip(counts, jobs, strict=True) if job.reason != "stop"), default=max(counts)
        )
        pad = 0 if self.pad is None else int(self.pad)
        rows = [[step.token for step in job.generated[start:stop]] for job in jobs]
        return torch.tensor([row + [pad] * (stop - start - len(row)) for row in rows], dtype=torch.long, device="cpu")


def _for_row(rule: Any, row: int) -> Any:
    padding = rule.prompt_ignore_length if type(rule) is RepetitionPenalty else None
    return RepetitionPenalty(rule.penalty, padding[row : row + 1]) if isinstance(padding, torch.Tensor) else rule


def _steps(rows: list[list[torch.Tensor]], count: int) -> tuple[torch.Tensor, ...]:
    """With zeros after a row's stop."""
    blank = torch.zeros_like(rows[0][0])
    return tuple(torch.stack([row[step] if step < len(row) else blank for row in rows]) for step in range(count))


def _contents(served: ServedCall, jobs: list[Job], fed: torch.Tensor) -> Contents:
    """As `generate` leaves a cache: with all but the last column, and with the padding if the caller may see it."""
    counts = torch.tensor([len(job.generated) - 1 for job in jobs], device="cpu")
    real = (torch.arange(fed.shape[1], device="cpu") < counts[:, None]) | served.is_seen
    sizing, whole, sequences = served.cache.plan.sizing, served.prefilled.prompt.append(fed, real), []
    prompt, before = rolled_prompt(sizing, whole), served.prefilled.prompt.totals
    for job, old, row in zip(jobs, served.prefilled.sequences, rows_of(prompt), strict=True):
        dropped = sizing.dropped(before[row.index] + len(job.generated) - 1)
        sequence = replace(job.sequence, checkpoints=() if dropped else old.checkpoints)
        if dropped != whole.totals[row.index] - row.total:  # its padding has made it roll once more
            sequence = EMPTY
        is_beyond = sequence.length > row.total  # `max_time` has cut the batch short
        sequences.append(resumed(sequence, row, sequence.regime, row.total) if is_beyond else sequence)
    contents = replace(served.prefilled, prompt=prompt, sequences=tuple(sequences))
    return lined_up(served.engine, contents)
