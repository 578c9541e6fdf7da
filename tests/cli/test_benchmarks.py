"""`python -m benchmarks`: each benchmark once, on a tiny model and with little to do."""

import json
import os
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import transformers

import cachekit
from benchmarks import NAMES, harness
from benchmarks.__main__ import main
from benchmarks.tasks import TASKS
from cachekit.cli.bench import models
from tests import zoo
from tests.gpu import TINY
from tests.helpers import SMOL

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(TINY | {"vocab_size": 128}))
    return f"--random-weights {config}"


@pytest.fixture
def results(run, monkeypatch):
    """Runs a benchmark with some of its module's names replaced, and checks that its table has every contender."""

    def results(command, **replaced):
        benchmark = import_module(f"benchmarks.{command.split()[0]}")
        for name, value in replaced.items():
            monkeypatch.setattr(benchmark, name, value)
        status, out, err = run(*command.split(), "--json", main=main)
        assert status == 0, err
        report = json.loads(out)
        text = benchmark.render(report)
        assert "failed" not in text and all(name in text for name in report.get("contenders", ()))
        return report.get("contenders", text)

    return results


def test_the_benchmarks_are_listed_and_documented(capsys):
    main([])
    listed, root = capsys.readouterr().out, Path(harness.__file__).parents[1]
    manual = (root / "docs/benchmarks.md").read_text()
    assert all(name in listed and f"`{name}`" in manual for name in NAMES)
    with pytest.raises(SystemExit, match="no benchmark 'nothing'"):
        main(["nothing"])


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("lookup --batch 2", "Drop --batch"),
        ("requests --new-tokens 9-3", "such as 20-200"),
        ("prefill --only nobody", "No contender 'nobody'"),
    ],
)
def test_a_mistake_gets_one_line(run, model, command, cause):
    status, out, err = run(*command.split(), *model.split(), main=main)
    assert status and not out and err.count("\n") == 1 and cause in err


def test_contenders_take_turns_and_one_that_fails_drops_out():
    order = []
    ways = {"a": order.append, "b": lambda given: 1 / given, "c": lambda given: order.append(-given)}
    runs, failures = harness.take_turns(ways, [1, 0, 2])
    assert order == [1, -1, 0, 0, 2, -2] and list(runs) == ["a", "c"] and "ZeroDivision" in failures["b"]["failed"]


@pytest.mark.parametrize(
    ("command", "compared"),
    [("beams --beams 3 --tokens 4", 1), ("prefill", 1), ("reuse --context 50", 4), ("score --context 10", 1)],
)
def test_cachekit_gives_stocks_tokens(results, model, command, compared):
    found = results(f"{command} {model}")
    assert [result["same_tokens"] for name, result in found.items() if "cachekit" in name] == [True] * compared


def test_requests_get_the_same_replies_every_way(results, model):
    found = results(f"requests {model} --batch 3 --prompt-tokens 4-30 --new-tokens 2-5")
    assert [result["same_replies"] for result in found.values()] == [3] * 4
    assert all(0 < result["median_wait_seconds"] < result["median_seconds"] for result in found.values())


def test_lookup_counts_forwards(results, model):
    """With an output layer of zeros every token is 0, so after two of them each draft is accepted."""

    def constant(setup):
        model, tokenizer = models.load(setup)
        model.lm_head.weight.zero_()
        return model, tokenizer

    found = results(f"lookup {model} --lookup 1 --tokens 8 --prompt abc", load=constant)
    assert [result["tokens_per_forward"] for result in found.values()] == [8 / 5] * 2


def test_a_cold_start_has_empty_caches_and_the_next_has_the_same(results, model):
    seen = []

    def in_this_process(function, *arguments, environment):
        folders = [Path(environment[name]) for name in ("CACHEKIT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")]
        seen.append([len(list(folder.iterdir())) for folder in folders])
        for folder in folders:
            (folder / "built").touch()
        return function(*arguments)

    found = results(f"cold {model} --no-compile --quantized --tokens 2 --context 3", in_a_process=in_this_process)
    assert list(found) == ["cachekit", "cachekit-again", "cachekit-4bit", "cachekit-4bit-again"]
    assert seen == [[0, 0, 0], [1, 1, 1]] * 2 and all("wait_seconds" in result for result in found.values())


def test_a_first_call_is_timed_with_and_without_kernels_on_disk(results, model):
    folders = []

    def in_this_process(function, *arguments, environment):
        folders.append(environment["CACHEKIT_CACHE"])
        return function(*arguments)

    found = results(f"first_call {model} --context 3", in_a_process=in_this_process, ROUNDS=1)
    assert found["cachekit"]["same_tokens"] and folders[0] == folders[2] != folders[3]


def test_replies_are_timed_and_compared_with_and_without_lookahead(results):
    tasks = {name: TASKS[name] for name in ("chat", "story")}
    text = results(
        f"replies {SMOL} --only cachekit,lookahead=False --tokens 3 --rounds 1 --threads 1", TASKS=tasks, ROWS=2
    )
    assert text.count("True") == 3 and "geometric mean" in text
    assert len(TASKS) == 12 == 2 * sum(task.is_sampled for task in TASKS.values())


def test_ordinary_calls_are_timed_with_their_weights_size_and_error(results, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    model = zoo.tiny_model("llama", vocab_size=len(tokenizer), max_position_embeddings=512)
    stand_ins = {"server": lambda *_: nullcontext(lambda ids, count, **_: {"tokens": ids[:count]}), "SCORED": 9}
    stand_ins |= {"load_model": lambda _: (model, tokenizer), "CALLS": ("chat",)}
    found = results(f"ordinary {SMOL} --tokens 2 --rounds 1 --threads 1", **stand_ins)
    whole, eight, four = (found[f"llama.cpp{kind}"] for kind in ("", " Q8_0", " Q4_0"))
    assert 0 == whole["kl"] < eight["kl"] < four["kl"] and whole["mib"] > eight["mib"] > four["mib"]
    assert all(own["mean"] > 0 for own in found.values())


def test_a_pipelines_chat_computes_no_earlier_prompt_again(results):
    found = results(f"chat {SMOL} --rounds 1 --threads 1", TURNS=["Say hello.", "Again."], REPLY=2, PROMPT=3)
    (first, second), computed = found["cachekit"]["prompt_tokens"], found["cachekit"]["computed"]
    assert computed[1] <= second - first and found["prefix_cache=False"]["computed"] == [first, second]


def test_engines_times_a_step_beside_stock_and_the_floor(results, monkeypatch):
    monkeypatch.setattr("cachekit.cli.bench.speed._PROBE_BYTES", 1 << 20)
    monkeypatch.setattr("benchmarks.engines.llama_cpp_ways", lambda *args: {})
    found = results(f"engines {SMOL} --only stock,cachekit,floor --context 3 --tokens 3 --rounds 1 --threads 1")
    assert list(found) == ["stock", "cachekit", "floor"] and found["cachekit"]["ratio"] == 1
    assert all(result["step_ms"] > 0 for result in found.values())


def test_live_times_each_workload_beside_its_peer(results, model, monkeypatch):
    monkeypatch.setattr("torch.compile", lambda model, fullgraph: model)
    found = results(f"live {model} --tokens 2 --rounds 1", SYSTEM=20, QUESTIONS=2, REQUESTS=2, ADAPTERS=2)
    assert [own["ratio"] == 1 for own in found.values()] == [True, False] * 6


def test_a_new_process_gets_its_environment():
    assert harness.in_a_process(os.getenv, "ONLY_THERE", environment={"ONLY_THERE": "1"}) == "1"
    assert "ONLY_THERE" not in os.environ


def test_restart_gives_stocks_token(results, model):
    def in_this_process(function, *arguments):
        try:
            return function(*arguments)
        finally:
            cachekit.unpatch()

    found = results(f"restart {model}", in_a_process=in_this_process, PREFIX=40, ROUNDS=1)
    assert found["cachekit-folder"]["same_tokens"]


def test_sharing_gives_every_ratio(results, model):
    found = results(f"sharing {model}", FORKS=2, FORKED=20, SHARED=20, LONGEST=70, STORED=0, PROMPTS=2, ROUNDS=1)
    assert [result["ratio"] > 0 for result in found.values()] == [True] * 7


def test_architectures_gives_speedups(results, monkeypatch):
    monkeypatch.setattr("cachekit.cli.bench.speed._PROBE_BYTES", 1 << 20)
    shapes, options = {"tiny": TINY | {"vocab_size": 128}}, "--context 8 --tokens 3 --rounds 1 --dtype float32"
    found = results(f"architectures bloom tiny {options} --gigabytes 0", SIZES={}, SHAPES=shapes)
    assert [(own["layers"], own["step_speedup"] > 0) for own in found.values()] == [(4, True), (1, True)]


def test_growth_has_a_row_for_each_length_and_age(results):
    found = results("growth", CASES={"full": ("llama", {})}, LENGTHS=(4, 200), STEPS=2, ROLLING=16, TURNS=2)
    short, long, young, old = (result["cache_bytes"] for result in found.values())
    assert short < long and young == old


def test_llama_cpp_gets_every_workload(results, model, monkeypatch):
    """With a stand-in for the server, which the tests do not install."""
    setup = models.Setup(model.split()[1], random_weights=True)

    def complete(ids, new, reuse=False):
        return {"tokens": ids, "timings": {"predicted_ms": new - 1}}

    found = results(
        "llama_cpp MODEL",
        load=lambda _: models.load(setup),
        generate=lambda model, ids, new: ids,
        write_gguf=mock.Mock(),
        subprocess=mock.Mock(),
        server=lambda path, options: nullcontext(complete),
    )
    assert [(len(result), result["long_step_ms"]) for result in found.values()] == [(5, 1), (5, 1), (1, 1)]


def test_quality_gives_both_tables_and_both_plots(results, model, monkeypatch):
    """With stand-ins for matplotlib and for the measurement, which `cachekit bench --quality` shares."""
    for name in ("matplotlib", "matplotlib.pyplot"):
        monkeypatch.setitem(sys.modules, name, mock.Mock())
    setup, plots = models.Setup(model.split()[1], random_weights=True), mock.Mock()

    def recall_of(model, tokenizer, workload, kind, names):
        figures = {name: {"cache_bytes": 2**20, "recalled": 2, "facts": [0, 1 + (name == "exact")]} for name in names}
        return {"kind": kind, "tokens": 9, "facts": 3, "contenders": figures}

    def measure(model, tokenizer, workload, with_recall):
        figures = {name: {"mean_kl": 0.5} for name in ("exact", "cachekit-4bit", "stock-quanto-4bit")}
        return {"workload": {"tokens": 9, "prefilled": 2, "step": 1}, "contenders": figures}

    monkeypatch.setattr("cachekit.cli.bench.quality.measure", measure)
    monkeypatch.setattr("cachekit.cli.bench.quality.recall_of", recall_of)
    text = results("quality --licence LICENSE", load=lambda _: models.load(setup), plots=plots)
    assert text.count("0.5000 against 0.5000") == 6 and "360M: facts" in text
    assert plots.kl.called and plots.recall.call_args.args[1] == 6
    assert [line.split()[-1] for line in results("quality --licence LICENSE --alike").splitlines()[:3]] == [
        "9",
        "6",
        "3",
    ]
