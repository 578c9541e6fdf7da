"""The commands in CONTRIBUTING.md that are too long for the suite, as far as they can be tried in a moment."""

import sys

import pytest
import transformers

from tests import release, zoo
from tests.benchmarks import gathered
from tests.sweep import SECTIONS, faults, survey


@pytest.mark.parametrize(("failing", "status"), [("nothing", 0), ("pytest", 1), ("tests.sweep", 1)])
def test_each_check_of_a_release_runs_on_that_release_and_counts(failing, status, monkeypatch, capsys):
    calls = []

    def call(command, env=None, cwd=None):
        calls.append((command, env))
        return int(failing in command)

    monkeypatch.setattr(release.subprocess, "call", call)
    assert release.main(["5.26.0", "llama"]) == status
    (install, _), *checks = calls
    assert install[-1] == "transformers==5.26.0" and checks[-1][0] == [sys.executable, "-m", "tests.sweep", "llama"]
    assert [env["PYTHONPATH"] for _, env in checks] == [install[-2]] * 3
    assert capsys.readouterr().out.count("FAILED") == status


def test_a_release_with_a_new_option_fails(monkeypatch):
    monkeypatch.setattr("cachekit.plan.table.OPTIONS", vars(transformers.GenerationConfig()).keys() - {"top_k"})
    with pytest.raises(SystemExit, match="does not know: top_k"):
        exec(release.OPTIONS, {})


def test_an_architecture_that_cannot_be_built_is_a_fault_and_no_crash(monkeypatch):
    monkeypatch.setitem(zoo.OVERRIDES, "llama", {"num_attention_heads": 0})
    cells, note = survey(next(iter(SECTIONS)), "llama")
    assert cells and faults(cells) == cells and note


@pytest.mark.slow
def test_the_benchmark_of_models_that_gather_gives_a_figure(monkeypatch):
    monkeypatch.setattr(gathered, "SIZES", {})
    monkeypatch.setattr(gathered, "CONTEXTS", [8])
    monkeypatch.setattr(gathered, "THREADS", [1])
    monkeypatch.setattr("cachekit.cli.bench.floor._BYTES", 1 << 20)
    (speedup,) = gathered.speedups("bloom")
    assert float(speedup) > 0
