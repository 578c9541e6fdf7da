import weakref

import pytest

from cachekit.graphs import capture, replay, trials
from tests.graphs.stand_in import Device


@pytest.fixture
def device(monkeypatch):
    stand_in = Device(monkeypatch)
    monkeypatch.setitem(capture.CAPTURERS, "cpu", stand_in.capture)
    monkeypatch.setattr(replay, "_replays", weakref.WeakKeyDictionary())
    monkeypatch.setattr(trials, "_verdicts", weakref.WeakKeyDictionary())
    return stand_in


@pytest.fixture
def recorded(monkeypatch):
    """The steps that a CPU has recorded for itself. Only what a GPU does otherwise needs the `device`."""
    seen, record = [], replay.Replay.__init__
    monkeypatch.setattr(replay.Replay, "__init__", lambda *args: seen.append(record(*args)))
    monkeypatch.setattr(replay, "_replays", weakref.WeakKeyDictionary())
    return seen
