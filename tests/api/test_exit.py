"""Calls while Python is exiting."""

import subprocess
import sys

import pytest

import cachekit
from tests import zoo
from tests.helpers import assert_right, tokens

PROGRAM = """
import atexit, sys, threading, torch, cachekit
from tests import zoo
from tests.helpers import tokens

torch.set_num_threads(2)
model = zoo.tiny_model("llama", vocab_size=5000)  # so large that its weights are read on several threads
state, store = cachekit.prefill(model, tokens(1, 9)), cachekit.PrefixCache(0, directory=sys.argv[1])
cachekit.patch(prefix_cache=store, strict=True)

def work(seed):
    state.save(f"{sys.argv[1]}/{seed}")
    model.generate(tokens(1, 20, seed), max_new_tokens=2)

atexit.register(work, 1)
threading.Thread(target=lambda: (threading.main_thread().join(), work(2))).start()
"""


@pytest.mark.slow
def test_a_state_is_saved_and_a_store_is_filled_at_exit_and_after_the_main_thread(tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    model, store = zoo.tiny_model("llama", vocab_size=5000), cachekit.PrefixCache(0, directory=tmp_path)
    for seed in (1, 2):
        assert_right(model, cachekit.load(tmp_path / str(seed), model))
        assert_right(model, store.prefill(model, tokens(1, 20, seed)))
    assert store.hits == 2


CHAT = """
import cachekit, torch
from cachekit.store.conversations import CONVERSATIONS
from tests import zoo

cachekit.patch(strict=True)
model = zoo.tiny_model("llama")
model.generate(torch.arange(3, 53)[None], max_new_tokens=1)
assert CONVERSATIONS.nbytes
"""


@pytest.mark.slow
def test_a_process_that_keeps_a_conversation_exits_quietly():
    done = subprocess.run([sys.executable, "-c", CHAT], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
