"""Guesses a row's next tokens: they are what followed its last few where those came before.

A text is a string with a character for each token, as Python searches those quickly and needs no index.
"""

from collections.abc import Iterator
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

GAP = "\0"  # stands for all that must never be guessed
LONGEST_MATCH = 32
# The lengths of match that are tried, each with the share of right guesses that is assumed until there are counts.
_RATES = {LONGEST_MATCH: 0.95, 16: 0.9, 10: 0.82, 6: 0.72, 4: 0.6, 3: 0.48, 2: 0.35, 1: 0.2}
_DOUBTFUL = 0.7  # of that, where the match has also gone on otherwise
_NEWEST = 1 / 10  # the weight of a guess in its rate
_TEXTS, _TOKENS = 16, 1 << 16  # that a corpus keeps
_CHARACTERS = 0x110000

Kind = tuple[int, bool]  # the length of a match, and whether it is doubtful


def text_of(ids: np.ndarray, vocab: int, placeholders: list[int]) -> str:
    can_be_fed = (ids >= 0) & (ids < min(vocab, _CHARACTERS - 1)) & ~np.isin(ids, placeholders)
    return ((ids + 1) * can_be_fed).astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")


def character_of(token: int, placeholders: list[int]) -> str:
    return chr(token + 1) if token < _CHARACTERS - 1 and token not in placeholders else GAP


class Corpus:
    """The texts of rows that may learn from one another, and how often each kind of guess has been right for them.

    Threads may share one. An update that is lost between them costs a guess at most.
    """

    def __init__(self) -> None:
        self.texts: tuple[str, ...] = ()  # newest first
        kinds = product(_RATES, (False, True))
        self.rates: dict[Kind, float] = {kind: _RATES[kind[0]] * _DOUBTFUL ** kind[1] for kind in kinds}

    def replace(self, old: str, new: str) -> None:
        others = [text for text in self.texts if text is not old][: _TEXTS - 1]
        self.texts = new, *others[: sum(size <= _TOKENS for size in accumulate(map(len, others)))]


class Trail(NamedTuple):
    """A row's text, of which the last `matched` tokens came before, and were then followed by `guess`."""

    corpus: Corpus
    text: str
    matched: int = 0
    guess: str = GAP
    kind: Kind = (0, False)

    @classmethod
    def of(cls, corpus: Corpus, text: str, most: int = LONGEST_MATCH) -> "Trail":
        """The longest match wins, of up to `most` tokens. Then the row's own text does, and then the latest place."""
        for length in _RATES:
            if length > most or GAP in (tail := text[-length:]) or length > len(text):
                most = min(most, length - 1)
                continue
            for source in (text, *corpus.texts):
                if (place := source.rfind(tail, 0, -1)) >= 0:
                    guess, first = source[place + length], source[source.find(tail) + length]
                    return cls(corpus, text, most, guess, (length, guess != first))
            most = length - 1
        return cls(corpus, text)

    @property
    def chance(self) -> float:
        return 0.0 if self.guess == GAP else self.corpus.rates[self.kind]

    def followed_by(self, character: str) -> "Trail":
        """With the token that really came. That shows whether the guess was right, even if it was never fed."""
        if self.guess != GAP:
            self.corpus.rates[self.kind] += _NEWEST * ((character == self.guess) - self.chance)
        self.corpus.replace(self.text, text := self.text + character)
        return Trail.of(self.corpus, text, self.matched + 1)

    def guesses(self) -> Iterator[tuple[int, float]]:
        """Token after token, each with the chance that it is right if those before it are."""
        trail = self
        while trail.guess != GAP:
            yield ord(trail.guess) - 1, trail.chance
            trail = Trail.of(self.corpus, trail.text + trail.guess, trail.matched + 1)
