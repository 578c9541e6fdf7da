import json

import pytest

from cachekit.cli.bench import contenders, speed
from tests.helpers import SMOL

pytestmark = pytest.mark.slow
QUICK = ("--warmup", 1, "--tokens", 3, "--no-compile")


@pytest.fixture(autouse=True)
def small_probe(monkeypatch):
    monkeypatch.setattr(speed, "_PROBE_BYTES", 1 << 20)


def test_every_contender_is_measured_and_compared(run, folder):
    report = json.loads(run("bench", folder, *QUICK, "--context", 30, "--batch", 2, "--reserve", 64, "--json")[1])
    assert report["same_tokens"] and {"stock-generate", "stock-static", "cachekit"} < report["contenders"].keys()
    assert all(result["cache_bytes"] > 0 < result["tokens_per_second"] for result in report["contenders"].values())


def test_a_contender_that_fails_or_differs_is_reported(run, folder, monkeypatch):
    original = contenders._decode
    monkeypatch.setattr(contenders, "_decode", lambda *a, **k: ((t + 1, cache) for t, cache in original(*a, **k)))
    status, out, _ = run("bench", folder, *QUICK, "--quantized")
    assert status == 0 and "stock-quanto failed" in out and "same tokens: no" in out


def test_quality_falls_with_the_width(run, folder):
    only = "cachekit-8bit,cachekit-4bit,cachekit-2bit"
    report = json.loads(
        run("bench", folder, "--quality", "LICENSE", "--context", 256, "--only", only, "--no-recall", "--json")[1]
    )
    exact, *others = (result["mean_kl"] for result in report["contenders"].values())
    assert exact == 0 < others[0] < others[1] < others[2]


def test_planted_facts_are_recalled_from_a_whole_cache_and_lost_with_the_entries(run):
    options = ["--quality", "LICENSE", "--context", 190, "--only", "cachekit-keep10", "--dtype", "fp32", "--json"]
    report = json.loads(run("bench", SMOL, *options)[1])["recall"]
    exact, small = report["contenders"].values()
    assert (report["tokens"], report["facts"]) == (190, 3) and exact["recalled"] > small["recalled"]
    assert small["cache_bytes"] < exact["cache_bytes"] / 4


def test_a_window(run):
    report = json.loads(run("bench", SMOL, *QUICK, "--window", 8, "--only", "stock-generate,cachekit", "--json")[1])
    assert report["same_tokens"] and report["contenders"]["cachekit"]["cache_bytes"] == 11 * 30 * 2 * 3 * 64 * 4
