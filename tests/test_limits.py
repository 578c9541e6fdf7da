"""What is too large is refused at once. Each case runs in a fork, under a cap on its memory and its processor time."""

import json
import multiprocessing
import resource
from pathlib import Path

import psutil
import pytest
import transformers

import cachekit
from cachekit.cli.app import app
from tests.helpers import tiny, tokens

HUGE = 10**9


def patched(**options):
    with cachekit.patch():
        tiny("llama").generate(tokens(1, 4), max_new_tokens=2, **options)


def planned(folder, values):
    (folder / "config.json").write_text(json.dumps(values))
    app(["plan", str(folder)], standalone_mode=False)


def prompted(folder, command, size):
    with (file := folder / "prompt").open("wb") as opened:
        opened.truncate(size)
    app([*command.split(), str(file)], standalone_mode=False)


CASES = {
    "fork": (lambda _: cachekit.prefill(tiny("llama"), tokens(1, 4)).fork(HUGE), "1,048,576"),
    "repeat": (
        lambda _: cachekit.prefill(tiny("llama"), tokens(1, 4)).cache.batch_repeat_interleave(HUGE),
        "TiB",
    ),
    "beams": (lambda _: patched(num_beams=HUGE), "1,048,576"),
    "samples": (lambda _: patched(do_sample=True, num_return_sequences=HUGE), "1,048,576"),
    "state beams": (lambda _: cachekit.prefill(tiny("llama"), tokens(1, 4)).generate(num_beams=HUGE), "1,048,576"),
    "layers": (lambda _: cachekit.plan_cache(transformers.LlamaConfig(num_hidden_layers=10**4)), "2,048"),
    "more layers": (lambda _: cachekit.plan_cache(transformers.LlamaConfig(num_hidden_layers=HUGE)), "2,048"),
    "config": (lambda folder: planned(folder, {"model_type": "qwen3", "num_hidden_layers": HUGE}), "2,048"),
    "inner": (lambda at: planned(at, {"model_type": "gemma3", "text_config": {"num_hidden_layers": HUGE}}), "2,048"),
    "prompt": (lambda folder: prompted(folder, "generate ./none --prompt-file", 200 << 20), "16.0 MiB"),
    "endless": (lambda _: app(["generate", "./none", "--prompt-file", "/dev/zero"], standalone_mode=False), "16.0 MiB"),
}


def capped(action, folder, pipe):
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (400 << 20),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
    try:
        action(Path(folder))
    except cachekit.CacheError as error:
        pipe.send(str(error))


@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_with_the_limit(case, tmp_path):
    (action, limit), context = CASES[case], multiprocessing.get_context("fork")
    patched()  # so that no import counts
    __import__("cachekit.cli.planning")
    ours, theirs = context.Pipe()
    (process := context.Process(target=capped, args=(action, tmp_path, theirs))).start()
    process.join(120)
    assert ours.poll() and limit in ours.recv()


def test_beams_whose_scores_cannot_fit_are_refused(monkeypatch):
    monkeypatch.setattr("cachekit.patching.call.device_memory", lambda device: 10**6)
    with pytest.raises(cachekit.CacheError, match="Lower num_beams"):
        patched(num_beams=10**4)
