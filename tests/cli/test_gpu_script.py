import json
import os
import sys
import time
import warnings

import pytest
import torch

from tests import gpu

pytestmark = pytest.mark.slow


def test_the_rehearsal_gives_every_figure(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("OUT", str(tmp_path))
    with pytest.raises(SystemExit) as stop:
        gpu.main(["--rehearse"])
    printed = capsys.readouterr().out
    assert stop.value.code == 0, printed
    assert (tmp_path / "tables.txt").read_text() == printed
    assert "test_the_default_step_replays" in (tmp_path / "tests.log").read_text()
    results = json.loads((tmp_path / "results.json").read_text())
    assert "graph_ms" not in results["short"]["contenders"]["stock-generate"]
    calls = results["calls"]["contenders"]["cachekit"]
    assert calls["first"]["captures"] > calls["second"]["captures"] == 0


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no CUDA device"):
        gpu.main([])


def own_id():
    return {"id": os.getpid()}


@pytest.mark.parametrize(
    ("job", "limit", "cause"),
    [((time.sleep, 600), 0, "out of time"), ((os._exit, 3), 60, "died"), ((int, "x"), 60, "x")],
)
def test_a_worker_is_kept_until_a_job_fails(tmp_path, job, limit, cause):
    def result(*job, limit=60):
        worker.start(*job)
        return worker.finish(time.monotonic() + limit)

    worker = gpu.Worker(tmp_path / "log", rehearsal=True)
    try:
        first = result(own_id)
        assert result(own_id) == first
        assert cause in result(*job, limit=limit)["failed"]
        assert result(own_id)["id"] != first["id"]
    finally:
        worker.stop()


def test_the_summary_tells_met_from_missed_and_unmeasured():
    prefill = {"cachekit": {"speedup": 0.95}, "cachekit-4bit": {"speedup": 0.5}}
    eager = {"cachekit": {"second": {"captures": 0, "replays": 0}}}
    text, whole = gpu.summary(
        {"prefill": {"contenders": prefill, "seconds": 1}, "calls": {"contenders": eager, "seconds": 1}}
    )
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert "Prefill of 32,768, over stock's 1.053 <= 1.1 met" in rows
    assert "4-bit prefill of 32,768, over stock's 2 <= 1.25 missed" in rows
    assert "Captures in a second call - <= 0 not measured" in rows and not whole


def test_a_fallback_fails_its_part(monkeypatch):
    monkeypatch.setattr(gpu, "FIGURES", [])
    monkeypatch.setattr(gpu, "_set_up", lambda rehearsal: None)
    monkeypatch.setattr("cachekit.cli.bench.speed.render", str)

    def bench(*arguments, **options):
        warnings.warn("cachekit cannot replay", stacklevel=1)
        print(json.dumps({"setup": {}, "contenders": {"stock": {}}}))

    monkeypatch.setattr(sys.modules["cachekit.cli.app"], "app", bench)
    text, whole = gpu.summary({"short": {**gpu._bench("step", ["model"], rehearsal=True), "seconds": 1}})
    assert "short: FAILED in 1 s\n  cachekit cannot replay" in text and not whole
