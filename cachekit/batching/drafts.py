"""Guesses at a request's next tokens: from its own text, or from a draft model."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from cachekit.batching.choice import drawn, like_groups
from cachekit.batching.job import Job
from cachekit.batching.memory import Sizes
from cachekit.engine.engine import Engine
from cachekit.engine.regime import regime_of
from cachekit.engine.resume import resumed
from cachekit.engine.tree import Tree
from cachekit.errors import CacheError, whole_number
from cachekit.graphs.settings import Compiling
from cachekit.hf.factory import build_cache
from cachekit.memory.sequence import EMPTY, Sequence
from cachekit.model.profile import Profile
from cachekit.plan.plan import make_plan
from cachekit.plan.sizing import Sizing
from cachekit.prompts.prompt import Prompt, Row, rows_of


class DraftModel:
    def __init__(self, model: Any, target: Profile) -> None:
        profile = Profile.for_state(model)
        if profile.has_encoder or profile.why_two_way:
            raise CacheError("assistant_model must be a causal model with no encoder. Use prompt_lookup_num_tokens.")
        if profile.vocab != target.vocab:
            raise CacheError(
                f"assistant_model has {profile.vocab} tokens and the model {target.vocab}. "
                "On a batch they must share a tokenizer. Pick another, or use prompt_lookup_num_tokens."
            )
        cache = build_cache(profile.model, make_plan(profile.model, (Sizing(), None)))
        self.engine, self.device = Engine.of(profile, cache), target.device
        token = torch.zeros(1, 1, dtype=torch.long, device="cpu")
        (row,) = rows_of(Prompt(token, token == 0))
        self.sizes = Sizes(self.fed([row], [EMPTY])[0], row, cache.plan.has_stock_layers)
        self.engine = self.engine.compiled(Compiling(None))

    def fed(self, rows: list[Row], sequences: list[Sequence]) -> list[Sequence]:
        with self.engine.cache.core.running():
            return self.engine.extend(rows, sequences)

    def propose(self, counts: dict[Job, int]) -> dict[Job, list[int]]:
        """A draft is drawn with the noise that its step will have, which makes the two models agree most often."""
        self.engine.profile.watch.read()
        drafts: dict[Job, list[int]] = {job: [] for job in counts}
        going = [job for job in counts if job.total + counts[job] <= (self.engine.profile.context or np.inf)]
        self._catch_up(going)
        for ahead in range(max(counts.values())):
            if not (going := [job for job in going if ahead < counts[job]]):
                break
            sequences = [job.drafter.trail[-1] if ahead else job.drafter.sequence for job in going]
            for job, own in zip(going, self.fed([j.row.extended(drafts[j]) for j in going], sequences), strict=True):
                job.drafter.trail = (*job.drafter.trail[:ahead], own)
            going = [job for jobs in like_groups(going) for job in self._guess(jobs, ahead, drafts)]
        return drafts

    def _catch_up(self, jobs: list[Job]) -> None:
        """Those that hold nothing start from another's prompt, where they can."""
        if all(job.drafter.sequence.length for job in jobs):
            return
        donors: dict[Hashable, Tree[Job]] = defaultdict(Tree)  # by scope
        for job in sorted(jobs, key=lambda job: not job.drafter.sequence.length):
            if not job.drafter.sequence.length:
                row, (shared, within, beyond) = job.row, donors[job.scope].match(job.row.ids)
                if donor := beyond or (within and within[-1]):
                    regime, limit = regime_of(self.engine.profile, row), min(shared, row.total - 1)
                    job.drafter.sequence = resumed(donor.drafter.sequence, row, regime, limit)
                (job.drafter.sequence,) = self.fed([row], [job.drafter.sequence])
            donors[job.scope].put(job.row.ids, job)

    def _guess(self, jobs: list[Job], ahead: int, drafts: dict[Job, list[int]]) -> list[Job]:
        """Add a token to the drafts of like jobs, and return those of which the draft model is sure enough to go on."""
        logits = torch.stack([job.drafter.trail[-1].logits for job in jobs]).to(self.device, torch.float32)
        scores, tokens, _ = drawn(jobs, logits, ahead)
        chances = scores.softmax(1).gather(1, tokens[:, None])[:, 0]
        for job, token in zip(jobs, tokens.tolist(), strict=True):
            drafts[job].append(token)
        return [job for job, chance in zip(jobs, chances.tolist(), strict=True) if chance >= job.drafter.confidence]


@dataclass
class Drafter:
    """One request's. With no `model`, it looks up its last `ngram` tokens."""

    count: int
    ngram: int = 2
    model: DraftModel | None = None
    confidence: float = 0.0  # a less likely token ends the draft
    adapts: bool = False  # whether `count` follows how well the last draft did
    sequence: Sequence = EMPTY  # the draft model's, of tokens that have been accepted
    trail: tuple[Sequence, ...] = ()  # the same before each token of the draft that is being checked

    def learn(self, drafted: int, accepted: int) -> None:
        if self.trail:
            self.sequence, self.trail = self.trail[min(accepted, len(self.trail) - 1)], ()
        if self.adapts:
            self.count = self.count + 2 if accepted == drafted else max(self.count - 1, 1)


def drafter_for(options: GenerationConfig, model: DraftModel | None, given: dict[str, Any]) -> Drafter | None:
    """As in `generate`, lookup comes first, and a draft model has its own settings. Those `given` outrank them."""
    if options.assistant_ensemble_weight is not None:
        raise CacheError("On a batch, drafts never change what is generated. Drop assistant_ensemble_weight.")
    if count := options.prompt_lookup_num_tokens:
        ngram = whole_number("max_matching_ngram_size", options.max_matching_ngram_size or 2)
        return Drafter(whole_number("prompt_lookup_num_tokens", count), ngram)
    if model is None:
        return None
    layers = GenerationConfig._get_default_generation_params(), vars(model.engine.model.generation_config), given
    own = {name: value for layer in layers for name, value in layer.items() if value is not None}
    if (schedule := own["num_assistant_tokens_schedule"]) not in ("constant", "heuristic", "heuristic_transient"):
        raise CacheError(f"Unknown num_assistant_tokens_schedule {schedule!r}. Use 'constant' or 'heuristic'.")
    count = whole_number("num_assistant_tokens", own["num_assistant_tokens"])
    return Drafter(count, 0, model, float(own["assistant_confidence_threshold"]), schedule != "constant")


def proposals(counts: dict[Job, int], profile: Profile) -> dict[Job, list[int]]:
    """Drafts of at most these lengths."""
    by_model: dict[DraftModel, dict[Job, int]] = defaultdict(dict)
    drafts = {}
    for job, count in counts.items():
        if job.drafter.model is None:
            drafts[job] = looked_up(job.row.ids, job.drafter.ngram, count)
        else:
            by_model[job.drafter.model][job] = count
    for model, own in by_model.items():
        drafts |= model.propose(own)
    for job, draft in drafts.items():
        # Nothing follows a stop token, and the place of an image or an embedding holds no id to feed.
        ends = {*job.sampler.stop_tokens, *profile.placeholders}
        del draft[next((at for at, token in enumerate(draft) if token < 0 or token in ends), len(draft)) :]
    return drafts


def looked_up(ids: np.ndarray, ngram: int, count: int) -> list[int]:
    """What followed the last tokens where they first came. A longer match wins."""
    ends = np.flatnonzero(ids[:-1] == ids[-1])
    for back in range(1, ngram):
        longer = ends[ends >= back]
        if not len(longer := longer[ids[longer - back] == ids[max(-1 - back, -len(ids))]]):
            break
        ends = longer
    return ids[ends[0] + 1 :][:count].tolist() if len(ends) else []
