"""Decides when a step also feeds a guess, and keeps what that has computed until its tokens are asked for."""

import warnings
from itertools import accumulate, islice
from math import prod
from operator import mul
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from cachekit.engine.costs import Costs
from cachekit.engine.guesses import GAP, Corpus, Trail, character_of, text_of
from cachekit.engine.runner import Runner
from cachekit.engine.verification import Answers, why_no_drafts
from cachekit.errors import CacheError
from cachekit.graphs.autocast import autocast_dtype
from cachekit.memory.sequence import Sequence
from cachekit.model.foreign import shows_operators
from cachekit.model.profile import Profile
from cachekit.model.storage import is_weight_only
from cachekit.model.walk import WEIGHTS, Version
from cachekit.plan.packing import SHORT_STEP
from cachekit.plan.plan import CachePlan
from cachekit.prompts.prompt import Row

_COUNTS = (2, 4, 8, 16)  # tokens in a row of a step, each of which takes a recording
_LEAST_GAIN = 1.03

Guesses = dict[int, list[int]]  # by a row's place among the rows
Forgone = dict[tuple[int, int], float]  # the steps that guesses would have saved, by rows and tokens in a row
_forgone: "WeakKeyDictionary[Any, Forgone]" = WeakKeyDictionary()  # by model


class Note(NamedTuple):
    """What is known of a row beyond its sequence."""

    trail: Trail | None = None
    answers: Answers | None = None
    made_under: Any = None  # the `_circumstances` of those answers


class Lookahead:
    """Serves one state with its forks, or one call or batcher. `mode` is the caller's option.

    `scoped` is the corpus of a named scope. Without one, a row learns only from those that go on from the same prompt.
    """

    def __init__(self, mode: bool | None = False, scoped: Corpus | None = None) -> None:
        self.mode, self.scoped = mode, scoped
        self._notes: WeakKeyDictionary[Sequence, Note] = WeakKeyDictionary()
        self._corpora: WeakValueDictionary[bytes, Corpus] = WeakValueDictionary()  # by prompt
        self._forgone: Forgone = {}
        self._model: tuple[Version | None, Costs | None] = None, None  # no costs if it gets no guesses

    # Notes.

    def take_notes(self, runner: Runner, rows: list[Row], sequences: list[Sequence], going: list[int]) -> list[Note]:
        """For rows that each lack one token. Their trails now end with it, and their answers begin with it."""
        is_on = self.most_guessed(runner, len(going)) > 0
        notes, now = [], None
        for index in going:
            row, (trail, answers, then) = rows[index], self._notes.pop(sequences[index], Note())
            if answers and (answers.tokens[0] != row.last or then != (now := now or _circumstances(runner))):
                answers.give_up()
                answers = None
            if not is_on:
                trail = None
            elif trail:
                trail = trail.followed_by(character_of(row.last, runner.profile.placeholders))
            else:
                # No guess in a first step. A caller who selects rows after every step would never ask for its answers.
                trail = self._new_trail(runner.profile, row)._replace(guess=GAP)
            notes.append(Note(trail, answers, then))
        return notes

    def leave(self, sequence: Sequence, note: Note) -> None:
        if note.trail or note.answers:
            self._notes[sequence] = note

    def with_answers(self, runner: Runner, note: Note, answers: Answers) -> Note:
        """For a forward that has just run."""
        was_eager = not (runner.stepper and runner.stepper.has_replayed)
        if was_eager and not self.mode and answers.forward.logits.shape[:2].numel() <= SHORT_STEP:
            self._model = runner.profile.watch.latest, None  # such a step takes longer than several replayed ones
        return Note(note.trail, answers, _circumstances(runner))

    def follow(self, sequences: tuple[Sequence, ...], copies: tuple[Sequence, ...]) -> None:
        """The copies take the others' places."""
        for old, new in zip(sequences, copies, strict=True):
            if new is not old and (note := self._notes.pop(old, None)):
                self._notes[new] = note

    def give_up(self, sequence: Sequence) -> None:
        if (note := self._notes.pop(sequence, None)) and note.answers:
            note.answers.give_up()

    def _new_trail(self, profile: Profile, row: Row) -> Trail:
        corpus = row.corpus or self.scoped or self._corpora.setdefault(row.hashes[:-1].tobytes(), Corpus())
        text, source = text_of(row.ids, profile.vocab, profile.placeholders), row.prompt.source
        if source and source.tokens is not None:
            text = text_of(source.tokens[row.index].cpu().numpy(), profile.vocab, profile.placeholders) + GAP + text
        return Trail.of(corpus, text)

    # Guesses.

    def most_guessed(self, runner: Runner, rows: int) -> int:
        """For each of that many rows."""
        is_on = self.mode or (self.mode is None and runner.stepper and runner.stepper.is_native)
        return max(SHORT_STEP // rows - 1, 0) if is_on else 0

    def guesses(self, runner: Runner, notes: list[Note], sequences: list[Sequence], room: float) -> list[list[int]]:
        """Equally many for each row, and at most `room`. None at all unless that is likely to save time.

        A forward is saved only while the guesses of all rows are right.
        """
        trails, stepper = [note.trail for note in notes if note.trail], runner.stepper
        if len(trails) < len(notes) or not prod([trail.chance for trail in trails]):
            return []
        if shows_operators() or not (self.mode or (stepper and stepper.has_replayed)):
            return []
        if (costs := self._costs(runner)) is None:
            return []
        # A token that is fed with the one that packs a block would see that block exact, and alone it would not.
        due = [track.until_packing for own in sequences for track in own.tracks.values()]
        most = min(room + 1, SHORT_STEP // len(trails), *[count - 1 for count in due if count])
        rows, length = len(trails), max(own.length for own in sequences)
        plain, sources = costs.step(rows, length), zip(*[trail.guesses() for trail in trails], strict=False)
        found: list[tuple[tuple[int, float], ...]] = []
        best, best_gain = 1, _LEAST_GAIN
        for count in filter(most.__ge__, _COUNTS):
            found += islice(sources, count - 1 - len(found))
            chances = accumulate([prod([chance for _, chance in column]) for column in found], mul)
            cost = costs.step(rows * count, length) / plain
            if (gain := (1 + sum(chances)) / cost) <= best_gain:
                break
            if not self._waits_for_recording(runner, costs, (rows, count), gain - best_gain):
                best, best_gain = count, gain
        columns = [*found, *found[-1:] * best][: best - 1]  # a guess that runs out is filled up
        return [[token for token, _ in row] for row in zip(*columns, strict=True)]

    def _waits_for_recording(self, runner: Runner, costs: Costs, size: tuple[int, int], saving: float) -> bool:
        """A size of step is first used once it would have saved what recording it costs.

        Earlier calls count only where their recordings serve this one, and where a guess changes no bit.
        """
        if self.mode or runner.stepper is None:
            return False
        forgone = _forgone.setdefault(runner.model, {}) if runner.stepper.is_invariant else self._forgone
        if waits := forgone.get(size, 0) < costs.recording:
            forgone[size] = forgone.get(size, 0) + saving
        return waits

    def _costs(self, runner: Runner) -> Costs | None:
        profile, plan, (version, costs) = runner.profile, runner.cache.plan, self._model
        if version is not profile.watch.latest:
            costs = None if why_no_guesses(profile, plan) else Costs.of(profile, plan)
            self._model = profile.watch.latest, costs
        return costs


def _circumstances(runner: Runner) -> tuple[Any, ...]:
    """All but the tokens that a forward's result depends on."""
    stepper, version = runner.stepper, runner.profile.watch.latest
    return version, autocast_dtype(runner.device.type), shows_operators(), stepper and stepper.is_outdated


def why_no_guesses(profile: Profile, plan: CachePlan) -> str | None:
    """A guess must not change what the tokens before it give, and nobody's code may see it."""
    version, walk = profile.watch.latest, profile.watch.walk
    if reason := why_no_drafts(profile, plan):
        return reason
    if version.hooked or version.wrapped:
        return "a hook or a replaced function would see the guesses"
    others = [own for own in walk.tensors(WEIGHTS) if type(own) is not torch.nn.Parameter or own.itemsize == 1]
    if (others or getattr(profile.model, "hf_quantizer", None)) and not (others and all(map(is_weight_only, others))):
        return "its weights are quantized, and a quantizer may scale all tokens of a forward together"
    if any("expert_capacity" in part.attributes for part in walk.modules):
        return "the tokens of a forward compete for its experts"
    return "its rotary frequencies change with the length" if profile.rope_threshold else None


def check_lookahead(mode: Any) -> None:
    if not isinstance(mode, bool | None):
        raise CacheError(f"lookahead must be True, False or None, not {mode!r}.")


def lookahead_for(profile: Profile, plan: CachePlan, mode: bool | None, scoped: Corpus | None = None) -> Lookahead:
    check_lookahead(mode)
    if mode and (reason := why_no_guesses(profile, plan)):
        raise CacheError(f"lookahead=True cannot be honoured: {reason}. Leave it out.")
    return Lookahead(mode, scoped)


def patch_lookahead(profile: Profile, plan: CachePlan, mode: bool | None, scoped: Corpus | None = None) -> Lookahead:
    """A patch serves every model in the process, so it only warns."""
    if mode and (reason := why_no_guesses(profile, plan)):
        warnings.warn(f"The patch's lookahead=True cannot serve this call: {reason}.", stacklevel=1)
    return Lookahead(mode, scoped)
