"""Gives rows more tokens, for a state, a patched call and a batcher: `Engine.extend`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from math import inf

import numpy as np
import torch
import torch.nn.functional as F

from cachekit.engine.forwards import ForwardPlanner, Goals, Scorer, checkpoint_is_due
from cachekit.engine.lookahead import Guesses, Lookahead, Note
from cachekit.engine.regime import in_lockstep, needs_own_forwards, regimes, room_in_regime
from cachekit.engine.resume import before_hidden
from cachekit.engine.runner import Batch, Runner
from cachekit.engine.verification import Answers, Verification
from cachekit.hf.contents import Contents
from cachekit.memory.allocation import to_device
from cachekit.memory.sequence import Regime, Sequence, trimmed
from cachekit.model.adapters import Names
from cachekit.prompts.checks import check_fits
from cachekit.prompts.prompt import Prompt, Row, rows_of

_PLAIN = Regime()


@dataclass(frozen=True, eq=False)
class Engine(Runner):
    """Decides which forwards give rows their tokens.

    A `Row` has tokens, and a `Sequence` is what has been computed of them, with the logits after the last. A forward
    makes new sequences and changes none, so whoever keeps the old ones loses nothing if it fails.

    It works in the cache's layers. If a caller can see those, use it inside `Core.commit` or `Core.running`, which
    show the cache's contents there again afterwards.
    """

    lookahead: Lookahead = field(default_factory=Lookahead)

    def extend(
        self,
        rows: list[Row],
        sequences: Iterable[Sequence],
        goals: Goals | None = None,
        *,
        prompt: Prompt | None = None,
        marks: list[list[int]] | None = None,
        scorers: list[Scorer] | None = None,
        arriving: torch.Tensor | None = None,
        drafts: Guesses | None = None,
        most_guessed: float = inf,
    ) -> list[Sequence]:
        """Each row's sequence at its length in `goals`, by default with all its tokens. The old ones stay as they are.

        `prompt` is theirs if they are the rows of one. `marks` and `scorers` are as for `ForwardPlanner`, and
        `arriving` is for `run_ahead`.

        Behind one token for each row, it may feed equally many more: the caller's `drafts`, or up to `most_guessed` of
        its own. Later calls then need no forward for as long as they bring those tokens.
        """
        result = list(sequences)
        if goals is None:
            goals = {index: row.total for index, row in enumerate(rows)}
        going = [index for index, goal in goals.items() if result[index].length < goal]
        if arriving is not None:
            return self._step(rows, result, going, prompt, arriving)
        if not going or scorers is not None or any(rows[index].total != result[index].length + 1 for index in going):
            return self._planned(rows, result, goals, prompt, marks, scorers)

        notes = dict(zip(going, self.lookahead.take_notes(self, rows, result, going), strict=True))
        if not drafts and all(note.answers for note in notes.values()):
            return self._answered(result, notes)
        for note in notes.values():
            if note.answers:
                note.answers.give_up()
        if (is_step := self._can_step(rows, result, going)) and not drafts and most_guessed:
            room = min(self.room(max(rows[index].total for index in going)), most_guessed)
            guesses = self.lookahead.guesses(self, list(notes.values()), [result[index] for index in going], room)
            drafts = dict(zip(going, guesses, strict=False))
        if drafts and (answered := self._fed_ahead(rows, result, drafts, notes)):
            return answered
        if not is_step:
            return self._planned(rows, result, goals, prompt, marks, scorers)
        self._step(rows, result, going, prompt)
        for index, note in notes.items():
            self.lookahead.leave(result[index], Note(note.trail))
        return result

    def _answered(self, sequences: list[Sequence], notes: dict[int, Note]) -> list[Sequence]:
        """A step from what an earlier forward has computed."""
        for index, (trail, answers, made_under) in notes.items():
            assert answers is not None
            sequences[index], rest = answers.next(sequences[index])
            self.lookahead.leave(sequences[index], Note(trail, rest, made_under))
        self.cache.core.computed += len(notes)
        return sequences

    def _fed_ahead(
        self, rows: list[Row], sequences: list[Sequence], guesses: Guesses, notes: dict[int, Note]
    ) -> list[Sequence] | None:
        """A step with those tokens behind each row's last. None if it must be taken again without them."""
        longer = [row.extended(guesses[index]) if index in guesses else row for index, row in enumerate(rows)]
        planner, fed = ForwardPlanner(self, longer, sequences), dict[int, Answers]()
        for stops in list(planner.batches({index: longer[index].total for index in guesses})):
            forward = Verification(self, *planner.open(stops, is_draft=True)[:2])
            fed |= {i: Answers(forward, place, [rows[i].last, *guesses[i]]) for place, i in enumerate(stops)}
        if not all(answers.forward.is_finite[answers.row] for answers in fed.values()):
            return None
        return self._answered(sequences, {i: self.lookahead.with_answers(self, notes[i], fed[i]) for i in guesses})

    def _step(
        self,
        rows: list[Row],
        result: list[Sequence],
        going: list[int],
        prompt: Prompt | None,
        arriving: torch.Tensor | None = None,
    ) -> list[Sequence]:
        """One token for each row that is `going`, in one forward. It needs no plan, and reads no earlier token."""
        places = self.places(going, len(rows) if prompt else None)
        live = {index: result[index] for index in going}
        shown = [None if index is None else live.get(index) for index in places]
        lengths = [(own or live[going[0]]).length for own in shown]
        start, batch_rows = max(lengths), [rows[going[0] if index is None else index] for index in places]
        batch = self.show(Batch(batch_rows, shown, start, [start - length for length in lengths]))
        tokens = self._last_tokens(batch) if arriving is None else self._in_places(arriving, places)
        logits = self.forward(batch, start + 1, inputs={"input_ids": tokens})

        # Each row's new sequence has its pages as the layers now hold them, and its logits.
        row_logits = logits.squeeze(1).unbind() if len(places) > 1 else [logits.view(-1)]
        collected = self.cache.core.collect(shown, batch.stored_pads, row_logits, self.hidden_of(batch))
        for index, longer in zip(places, collected, strict=True):
            if index is not None and longer:
                result[index] = longer
        self.cache.core.computed += len(going)
        return result

    def _can_step(self, rows: list[Row], sequences: list[Sequence], going: list[int]) -> bool:
        """Whether a token of text after each row that is `going` can share a forward, whatever those tokens are."""
        profile, lengths, forms = self.profile, set(), set()
        if (
            profile.rope_threshold
            or profile.why_fed_as_given()
            or self.output_flags
            or self.cache.plan.has_stock_layers
        ):
            return False
        for index in going:
            row, length = rows[index], sequences[index].length
            is_text = not row.is_embedded(length) and not (row.media and length < row.media[-1].stop)
            if not (length and is_text) or row.two_way or sequences[index].regime != _PLAIN:
                return False
            lengths.add(length)
            forms.add((row.prompt.source and row.prompt.source.form, self._unmixed(row)))
        return len(forms) == 1 and (len(lengths) == 1 or not profile.why_no_padding(max(lengths) + 1))

    def _last_tokens(self, batch: Batch) -> torch.Tensor:
        ids = [[row.last if own else 0] for row, own in zip(batch.rows, batch.sequences, strict=True)]
        return torch.from_numpy(np.array(ids, np.int64))

    def _in_places(self, tokens: torch.Tensor, places: list[int | None]) -> torch.Tensor:
        chosen = [index for index in places if index is not None]
        if len(chosen) < len(tokens):
            tokens = tokens[to_device(torch.tensor(chosen, device="cpu"), tokens.device)]
        tokens = tokens.clamp(0, self.profile.vocab - 1)[:, None]  # a pad token may be any number
        return F.pad(tokens, (0, 0, 0, spare)) if (spare := len(places) - len(chosen)) else tokens

    def _planned(
        self,
        rows: list[Row],
        sequences: list[Sequence],
        goals: Goals,
        prompt: Prompt | None,
        marks: list[list[int]] | None,
        scorers: list[Scorer] | None,
    ) -> list[Sequence]:
        profile, runner = self.profile, self
        if prompt and profile.dynamic_rope and profile.is_long(max(prompt.totals)) and not in_lockstep(self, prompt):
            # The model picks its rotary frequencies for a whole batch, by the longest row.
            runner, groups = replace(self, resets_rotary=True), [[row.index] for row in rows if row.total]
        elif prompt:
            return ForwardPlanner(self, rows, sequences, prompt, marks).run(goals)
        else:
            groups = self.apart(rows)
        for group in groups:
            batch_rows, own = [rows[index] for index in group], None
            if prompt or needs_own_forwards(profile, batch_rows[0]):
                check_fits(profile, self.cache.plan, own := batch_rows[0].as_prompt(goals[group[0]]))
                batch_rows = rows_of(own)
            scoring = scorers and [scorers[index] for index in group]
            planner = ForwardPlanner(runner, batch_rows, [sequences[index] for index in group], own, scorers=scoring)
            for index, longer in zip(group, planner.run(dict(enumerate(map(goals.__getitem__, group)))), strict=True):
                sequences[index] = longer
        return sequences

    def apart(self, rows: list[Row]) -> list[list[int]]:
        """For rows of several prompts: those that may share forwards, and then each of the others by itself."""
        together: dict[Names | None, list[int]] = {}
        alone = []
        for index, row in enumerate(rows):
            if needs_own_forwards(self.profile, row):
                alone.append([index])
            else:
                together.setdefault(self._unmixed(row), []).append(index)
        return [*together.values(), *alone]

    def _unmixed(self, row: Row) -> Names | None:
        """Its adapter, where all rows of a forward must have the same."""
        return row.adapter.names if row.adapter and not self.profile.adapters.mixes else None

    def room(self, length: int) -> float:
        """How many tokens may follow `length` in one forward."""
        limit = min(self.profile.most_tokens or self.profile.context or inf, self.cache.plan.sizing.limit or inf)
        return min(limit - length, room_in_regime(self.profile, length))

    # The rows of one prompt.

    def lacks(self, contents: Contents) -> bool:
        """Whether a row lacks tokens, or holds keys of another regime than its prompt now needs."""
        if any(contents.missing) or self._lacks_hidden(contents):
            return True
        if self.profile.rope_threshold is None and not contents.prompt.two_way:
            return False
        wanted = regimes(self, contents.prompt, rows_of(contents.prompt))
        return any(own.length and own.regime != regime for own, regime in zip(contents.sequences, wanted, strict=True))

    def _lacks_hidden(self, contents: Contents) -> bool:
        layers = self.hidden_layers
        return bool(layers) and not all(own.has_hidden(layers) for own in contents.sequences if own.length)

    def complete(
        self, contents: Contents, marks: list[list[int]] | None = None, ahead: list[Sequence] | None = None
    ) -> Contents:
        """`contents` that lack nothing. A prefill gives `marks`, and `ahead` is what `run_ahead` has computed."""
        if marks is None and not self.lacks(contents):
            return contents
        if ahead is None and not all(contents.missing) and self._lacks_hidden(contents):
            pairs = zip(contents.sequences, rows_of(contents.prompt), strict=True)
            contents = replace(contents, sequences=tuple(before_hidden(*pair, self.hidden_layers) for pair in pairs))
        profile, cache, prompt, missing = self.profile, self.cache, contents.prompt, contents.missing
        keeps_checkpoints = contents.identity is not None and cache.plan.forgets
        marks = (marks or [[]] * prompt.rows) if keeps_checkpoints else None
        if (sequences := ahead) is None:
            if cache.plan.sizing.limit or prompt.media or prompt.two_way:
                check_fits(profile, cache.plan, prompt)
            sequences = self.extend(rows_of(prompt), contents.sequences, prompt=prompt, marks=marks)
        fed = tuple(sequences)
        for index, own in enumerate(fed) if keeps_checkpoints else ():
            if missing[index] and checkpoint_is_due(cache, own, own.length):
                sequences[index] = own.checkpointed()
        contents = contents.computed(
            tuple(sequences) if all(missing) else trimmed(sequences), profile.why_no_padding(prompt.length)
        )
        self.lookahead.follow(fed, contents.sequences)
        cache.core.reserve(contents)
        return contents

    # A step ahead of the host.

    @property
    def can_run_ahead(self) -> bool:
        """Whether the last step was a replay that no hook could see, so that the next may be launched early."""
        stepper = self.stepper
        return bool(stepper and stepper.on_device and stepper.has_replayed and not self.profile.watch.latest.hooked)

    def run_ahead(
        self,
        rows: list[Row],
        sequences: Iterable[Sequence],
        tokens: torch.Tensor,
        going: list[int],
        prompt: Prompt | None = None,
    ) -> list[Sequence] | None:
        """Feed `[rows]` while they are still on their way to the host, so that the device never waits between steps.

        Only the rows that are `going` take theirs. None unless the engine `can_run_ahead` and that is a plain step.
        """
        held, longest = list(sequences), prompt.length if prompt else max([0, *(rows[index].total for index in going)])
        # A token that ends the text may lie past the model's positions or the cache's limit, and is then never fed.
        if not (self.can_run_ahead and self.room(longest) > 0 and self._can_step(rows, held, going)):
            return None
        if any(row.total != own.length for row, own in zip(rows, held, strict=True)):
            return None
        try:
            goals = {index: rows[index].total + 1 for index in going}
            return self.extend(rows, held, goals, prompt=prompt, arriving=tokens)
        except torch.OutOfMemoryError:  # it may be the last token, which needs no forward
            return None


def read_back(*tensors: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Start one copy of these `[rows]` to the host. The result waits for it, and for nothing that was queued later."""
    stacked = torch.stack(tensors)
    if not stacked.is_cuda:
        return stacked.cpu
    arriving = stacked.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(stacked.device).record_event()

    def wait() -> torch.Tensor:
        copied.synchronize()
        return arriving

    return wait
