"""`transformers serve` under the launcher, with OpenAI's client. It runs only when it is named."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
import torch
import transformers

from tests import zoo
from tests.helpers import SMOL

QUESTIONS = ["My name is Ada.", "I live in Oslo.", "Name a fruit.", "Name a colour.", "What is my name?"]
NEW = 6


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("hybrid"), transformers.AutoTokenizer.from_pretrained(SMOL)
    zoo.tiny_model("qwen3_5_text", vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@contextmanager
def server(name, folder, batching):
    """Yields a client, and a function that returns the tokens reused and computed by the latest call."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, log = probe.getsockname()[1], folder / "log"
    launcher = ["-m", "cachekit", "run", "--store-dir", folder / "store", "--strict", "--log", "--"]
    serve = ["-m", "transformers.cli.transformers", "serve", name, "--host", "127.0.0.1", "--port", port]
    options = ["--device", "cpu", "--dtype", "float32", *["--continuous-batching"] * batching]
    command = list(map(str, [sys.executable, *launcher, sys.executable, *serve, *options]))

    def latest():
        time.sleep(0.5)  # the last token reaches the client first
        return tuple(
            map(int, re.findall(r"served: \d+ prompt tokens, (\d+) reused, (\d+) computed", log.read_text())[-1])
        )

    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True) as process:
        try:
            while True:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                assert process.poll() is None, log.read_text()
                time.sleep(0.5)
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0), latest
        finally:
            os.killpg(process.pid, signal.SIGTERM)


@pytest.mark.parametrize("batching", [False, True], ids=["generate", "continuous"])
@pytest.mark.parametrize("kind", ["smol", "hybrid"])
def test_chats_a_disconnect_and_a_restart(kind, batching, hybrid, tmp_path):
    name = SMOL if kind == "smol" else hybrid
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def encoded(messages):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]

    def stream(messages, count=NEW):
        return client.chat.completions.create(
            model=name, messages=messages, max_tokens=count, temperature=0, stream=True
        )

    def turn(messages, text):
        asked = [*messages, {"role": "user", "content": text}]
        reply = "".join(own.delta.content or "" for chunk in stream(asked) for own in chunk.choices)
        expected = model.generate(ids := encoded(asked), max_new_tokens=NEW, do_sample=False)[0, ids.shape[1] :]
        assert reply == tokenizer.decode(expected, skip_special_tokens=True)
        return [*asked, {"role": "assistant", "content": reply}]

    def assert_only_the_new_was_computed(chat):
        """A reply's last token was never fed, and its text may be cut into other tokens than it was made of."""
        (reused, computed), earlier = latest(), encoded(chat[:-3]).shape[1]
        print(f"turn {len(chat) // 2}: {reused} reused, {computed} computed")
        assert reused + computed == encoded(chat[:-1]).shape[1] and reused >= earlier + (NEW - 2) * (kind == "smol")

    with server(name, tmp_path, batching) as (client, latest):
        with ThreadPoolExecutor(3) as pool:
            chat, *_ = pool.map(lambda first: turn(turn([], first), QUESTIONS[1]), QUESTIONS[:1] + QUESTIONS[2:4])
        with stream([{"role": "user", "content": "Tell a long story."}], 300) as abandoned:
            next(chunk for chunk in abandoned if chunk.choices[0].delta.content)
        for text in QUESTIONS[2:]:
            chat = turn(chat, text)
        assert_only_the_new_was_computed(chat)
    with server(name, tmp_path, batching) as (client, latest):
        assert_only_the_new_was_computed(turn(chat, "And my town?"))
