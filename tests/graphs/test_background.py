import gc
import subprocess
import sys
import time

import psutil
import pytest
import torch
from torch._dynamo.utils import counters

import cachekit
from cachekit.graphs.programs import _programs
from tests import zoo
from tests.helpers import assert_right, left_padded, tokens

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CACHEKIT_CACHE", str(tmp_path))
    gc.collect()  # ends any child of an earlier test


def two_layers(seed=0):
    return zoo.tiny_model("lfm2", seed=seed, num_hidden_layers=2, layer_types=["conv", zoo.FULL])


def wait_for_child(model):
    (program,) = _programs[model].values()
    program.build.child.wait(600)
    return program


def sampled(model, compile, pause=None):
    state = cachekit.prefill(model, tokens(2, 14), left_padded(14, 0, 5), compile=compile)
    torch.manual_seed(0)
    for count, _ in enumerate(cachekit.decode(state, max_new_tokens=70, do_sample=True)):
        if count == 5 and pause:
            pause(model)
    assert_right(model, state)
    return state.tokens.tolist(), torch.rand(1)


@pytest.mark.filterwarnings("error:cachekit")
def test_the_compiled_step_takes_over_unnoticed_and_is_kept_for_the_next_process():
    model, before = two_layers(), dict(counters["stats"])
    assert sampled(model, "background", wait_for_child) == sampled(model, False)
    assert [program.verdict.passed for program in _programs[model].values()] == [True] and counters["stats"] == before
    script = """
import torch
from cachekit.graphs.background import Build
from tests.graphs.test_background import _programs, sampled, two_layers
torch.set_num_threads(1)
model, Build._launch = two_layers(seed=1), None
sampled(model, "background")
assert [program.verdict.passed for program in _programs[model].values()] == [True]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_without_a_compiler_there_is_one_warning(monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    model = zoo.tiny_model("llama", num_hidden_layers=1)
    with pytest.warns(UserWarning, match="cannot compile .*compiler") as caught:
        assert sampled(model, "background", wait_for_child) == sampled(model, False)
        sampled(model, "background")
    assert sum("cachekit" in str(warning.message) for warning in caught) == 1


def test_one_child_runs_at_a_time():
    model = zoo.tiny_model("llama")
    for rows in (1, 2):
        cachekit.prefill(model, tokens(rows, 9), compile="background").step([4] * rows)
    assert [program.build.child is not None for program in _programs.pop(model).values()] == [True, False]


@pytest.mark.parametrize("end", ["raise KeyboardInterrupt", "os.kill(os.getpid(), 9)"])
def test_no_process_is_left_behind(end):
    script = f"""
import os, psutil, cachekit
from tests.helpers import tiny, tokens
cachekit.prefill(tiny("llama"), tokens(1, 9), compile="background").step([4])
print(*(child.pid for child in psutil.Process().children()), flush=True)
{end}
"""
    (child,) = map(int, subprocess.run([sys.executable, "-c", script], capture_output=True).stdout.split())
    for _ in range(100):
        if not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE:
            return
        time.sleep(0.05)
    pytest.fail("the compiler's process is still running")
