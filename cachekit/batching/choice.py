"""From many requests' logits to a token for each. Requests with like settings are sampled together."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import torch

from cachekit.batching.job import Job, NewToken, Reason
from cachekit.engine.engine import read_back
from cachekit.engine.sampler import NO_SCORES, choose, is_met
from cachekit.errors import CacheError
from cachekit.memory.allocation import to_device


class Choice:
    """Making one queues the work on the device. `jobs` are those that did not fail in it, in the order of `tokens`."""

    def __init__(self, logits: dict[Job, torch.Tensor], device: torch.device) -> None:
        self.jobs, self.device = list[Job](), device
        self._top = max((job.sampler.logprobs or 0 for job in logits), default=0)
        tables = []
        for jobs in like_groups(list(logits)):
            raw = torch.stack([logits[job] for job in jobs]).to(device, torch.float32)
            try:
                jobs, raw, scores = self._after_own_processors(jobs, raw)
                tables += [self._chosen(jobs, raw, scores)] if jobs else []
                self.jobs += jobs
            except Exception as error:
                for job in jobs:
                    job.end("error", error)
        # float32 holds any token's id exactly, so one copy brings everything to the host.
        table = torch.cat(tables) if tables else torch.zeros(0, 1, device=device)
        self.tokens, self._arrival = table[:, 0].long(), read_back(table)

    def _after_own_processors(self, jobs: list[Job], raw: torch.Tensor) -> tuple[list[Job], torch.Tensor, torch.Tensor]:
        scores = raw.clone() if any(job.sampler.own for job in jobs) else raw
        for place, job in enumerate(jobs):
            try:
                if job.sampler.own:
                    found = job.sampler.own(_on(self.device, job.history()[None]), line := scores[place : place + 1])
                    if getattr(found, "shape", None) != line.shape:
                        raise CacheError(f"A logits processor must return scores of shape {list(line.shape)}.")
                    line.copy_(found)
            except Exception as error:
                job.end("error", error)
        if len(going := [place for place, job in enumerate(jobs) if not job.reason]) < len(jobs):
            return [jobs[place] for place in going], raw[going], scores[going]
        return jobs, raw, scores

    def _chosen(self, jobs: list[Job], raw: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """For each job: its token, whether there was one to sample, its log-probability, and the likeliest tokens."""
        scores, tokens, sound = drawn(jobs, scores)
        for place, job in enumerate(jobs):
            for name, steps in job.sampler.kept.items():
                steps[len(job.generated) :] = [(raw if name == "logits" else scores)[place]]
        table = scores.new_zeros(len(jobs), 3 + 2 * self._top)
        table[:, 0], table[:, 1] = tokens, sound
        if any(job.sampler.logprobs is not None for job in jobs):
            logprobs = (scores if jobs[0].sampler.processed_logprobs else raw).log_softmax(1)
            values, ids = logprobs.topk(self._top)
            table[:, 2:] = torch.cat([logprobs.gather(1, tokens[:, None]), ids, values], 1)
        return table

    def record(self) -> None:
        """Wait for the tokens, and add each to its job."""
        lines = {}
        for job, line in zip(self.jobs, self._arrival()[0].tolist(), strict=True):
            if line[1]:
                lines[job] = line
            else:
                job.end("error", CacheError(NO_SCORES))
        matched = _end_in_stop_strings({job: int(line[0]) for job, line in lines.items()})
        for job, (token, _, logprob, *top) in lines.items():
            try:
                reason = self._why_last(job, int(token), job in matched)
            except Exception as error:
                job.end("error", error)
                continue
            likeliest = list(zip(map(int, top[: job.sampler.logprobs or 0]), top[self._top :], strict=False))
            job.record(NewToken(int(token), logprob, likeliest, reason))

    def _why_last(self, job: Job, token: int, matched: bool) -> Reason | None:
        sampler = job.sampler
        stops, spent = [matched, token in sampler.stop_tokens], [job.remaining == 1]
        if sampler.criteria or sampler.budgets:
            history = np.append(job.history(), token)[None]
            stops += [is_met(rule, _on(self.device, history)) for rule in sampler.criteria]
            spent += [is_met(rule, torch.from_numpy(history)) for rule in sampler.budgets]
        return "stop" if any(stops) else "length" if any(spent) else None


def like_groups(jobs: list[Job]) -> list[list[Job]]:
    groups: dict[Hashable, list[Job]] = defaultdict(list)
    for job in jobs:
        groups[job.sampler.key].append(job)
    return list(groups.values())


def drawn(jobs: list[Job], scores: torch.Tensor, ahead: int = 0) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`choose` for like jobs, `ahead` steps from now.

    A step's noise is drawn once and kept until the step is taken, so neither a draft nor a failure changes what a seed
    gives.
    """
    sampler, history, noise = jobs[0].sampler, None, None
    if sampler.reads_history:  # it penalizes a token once, so a row is padded with one of its own
        rows = [job.history() for job in jobs]
        width = max(map(len, rows))
        history = _on(scores.device, np.stack([np.append(np.full(width - len(row), row[0]), row) for row in rows]))
    if sampler.samples:
        for job in jobs:
            if (step := len(job.generated) + ahead) not in job.noise:
                job.noise[step] = job.sampler.noise(scores[0])
        noise = torch.stack([job.noise[len(job.generated) + ahead] for job in jobs])
    return choose(sampler.joined, history, scores, noise)


def _end_in_stop_strings(tokens: dict[Job, int]) -> set[Job]:
    groups: dict[tuple[int, int], dict[Job, np.ndarray]] = defaultdict(dict)
    rules = {}
    for job, token in tokens.items():
        for rule in job.sampler.stop_strings:
            tail = np.append(job.history(last=max(rule.maximum_token_len, 1)), token)
            key = id(rule.embedding_vec), len(tail)  # transformers keeps one table for each set of strings
            groups[key][job], rules[key] = tail, rule
    found = set()
    for key, tails in groups.items():
        met = rules[key](torch.from_numpy(np.stack(list(tails.values()))), None).tolist()
        found |= {job for job, is_met in zip(tails, met, strict=True) if is_met}
    return found


def _on(device: torch.device, ids: np.ndarray) -> torch.Tensor:
    return to_device(torch.from_numpy(ids), device)
