import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest
import transformers
from prompt_toolkit import PromptSession
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

import cachekit
from cachekit.cli import chat, textfile
from cachekit.cli.textfile import read_text
from tests.api.test_rolling import predicted
from tests.batching.helpers import alone
from tests.helpers import SMOL, assert_right, tiny

pytestmark = pytest.mark.slow


def test_generate_answers(run):
    status, out, err = run("generate", SMOL, "What is the capital of France?", "--max-new-tokens", 12)
    assert status == 0 and "Paris" in out and "tokens/s" in err and "MiB" in err


def test_a_long_prompt_shows_progress(run, folder):
    status, out, err = run(
        "generate", folder, "--prompt-file", "-", "--json", "--max-new-tokens", 2, stdin="a b " * 600
    )
    assert status == 0 and "prefill 512/" in err and len(json.loads(out)["tokens"]) == 2


def test_chat_feeds_only_each_new_turn_and_resumes(run, tmp_path):
    common = ("chat", SMOL, "--json", "--max-new-tokens", 24, "--dtype", "fp32")
    first, second = map(json.loads, run(*common, stdin="My name is Ada.\nSay my name.\n")[1].splitlines())
    assert second["reused_tokens"] >= first["prompt_tokens"] + len(first["tokens"]) - 1
    run(*common, "--save", tmp_path / "chat", stdin="My name is Ada.\n")
    resumed = json.loads(run(*common, "--resume", tmp_path / "chat", stdin="Say my name.\n")[1])
    assert (resumed["text"], resumed["reused_tokens"]) == (second["text"], second["reused_tokens"])


def test_plan_reads_a_name_a_folder_or_a_file(run, folder, tmp_path):
    found = json.loads(run("plan", SMOL, "--batch", 2, "--length", 1024, "--dtype", "bf16", "--json")[1])
    assert found["nbytes"] == 2 * 1024 * 30 * 2 * 3 * 64 * 2
    (file := tmp_path / "saved.json").write_text((folder / "config.json").read_text(), "utf-16")
    assert run("plan", folder) == run("plan", file) and "sliding" in run("plan", file)[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("generate ./nowhere hi", "no such file or folder"),
        ("generate MODEL", "either a PROMPT or --prompt-file"),
        ("generate MODEL --prompt-file nothing.txt", "Cannot read nothing.txt"),
        ("generate MODEL hi --max-new-tokens 0", "--max-new-tokens"),
        ("generate MODEL hi --nbits 3", "8, 4 or 2"),
        ("generate MODEL hi --device gpu", "device 'gpu'"),
        ("generate MODEL hi --save no/where", "Cannot write"),
        ("generate MODEL hi --resume LICENSE", "damaged"),
        ("generate MODEL hi --save MODEL/config.json", "not a saved state"),
        ("generate MODEL hi --device meta", "device 'meta'"),
        ("plan MODEL --backend fp8 --nbits 2", "packs 8 bits"),
        ("generate MODEL hi --store-dir=", "--store-dir is empty"),
        ("generate MODEL caf\udce9", "Use UTF-8"),
        ("generate MODEL hi --compress 30", "between 0 and 1"),
        ("generate MODEL hi --compress 0.3 --rolling-length 50", "Drop --compress"),
        ("generate MODEL hi --keep-first 3", "Add --rolling-length"),
        ("plan LICENSE", "not valid JSON"),
        ("plan MODEL --revision v2", "on this disk"),
        ("plan MODEL --colour", "--colour"),
        ("bench MODEL --only nobody", "No contender 'nobody'"),
    ],
)
def test_a_mistake_gets_one_line(run, folder, arguments, cause):
    status, out, err = run(*(word.replace("MODEL", str(folder)) for word in arguments.split()))
    assert status and not out and err.count("\n") == 1 and cause in err


def test_code_in_a_repository_runs_only_when_trusted(run, tmp_path):
    (tmp_path / "own.py").write_text(
        "import transformers\n"
        "class Config(transformers.MistralConfig): model_type = 'own'\n"
        "class Model(transformers.MistralForCausalLM): config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "sliding_window": 77, "auto_map": classes}))
    assert "--trust-remote-code" in run("plan", tmp_path)[2]
    assert "sliding  77" in run("plan", tmp_path, "--trust-remote-code")[1]


def test_help_loads_no_torch():
    result = subprocess.run(
        [sys.executable, "-Ximporttime", "-m", "cachekit", "--help"], capture_output=True, text=True
    )
    assert "generate" in result.stdout and "torch" not in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text("Déjà vu,\n\n再见 again\n", encoding, newline=newline)
    assert read_text(tmp_path / "text") == "Déjà vu,\n\n再见 again"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["a", "hi", "再见", "{}[]<>|~^ ±§¶ \x1b[0m 👩‍🔧", "x" * 999 + "é", "1,2;3\t" * 50])
def test_short_and_odd_texts_read_as_they_are(tmp_path, text, encoding):
    (tmp_path / "text").write_text(text, encoding)
    assert read_text(tmp_path / "text") == text


@pytest.mark.parametrize(
    "data", ["Déjà vu, again.".encode("cp1252"), "Déjà vu again.".encode("cp1252"), b"a\0\0\0b\0c"]
)
def test_what_is_not_unicode_is_refused(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(cachekit.CacheError, match="Save it as UTF-8"):
        read_text(tmp_path / "text")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["l", "\x1b[32mok\x1b[0m 1\n" * 99 + ".", "Привет, как дела? " * 9])
def test_utf16_with_no_mark_is_read_in_its_own_byte_order(tmp_path, text, encoding):
    (tmp_path / "text").write_text(text, encoding)
    assert read_text(tmp_path / "text") == text


def reply(run, folder, *options, **given):
    return json.loads(run("generate", folder, "--json", "--max-new-tokens", 6, *options, **given)[1])


def test_sampling_options_are_decodes(run, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"do_sample": True, "top_k": 9, "top_p": 0.5, "repetition_penalty": 9.0, "max_new_tokens": 6}
    expected = alone(model, tokenizer("Hi")["input_ids"], 1, **options)
    flags = ["Hi", "--raw", "--top-k", 9, "--top-p", 0.5, "--repetition-penalty", 9, "--seed", 1]
    assert reply(run, folder, *flags)["tokens"] == expected
    assert (
        reply(run, folder, *flags, "--stop", "never", "--stop", tokenizer.decode(expected[:3]))["tokens"]
        == expected[:3]
    )


def test_a_piped_document_comes_before_the_question(run, folder, tmp_path):
    (tmp_path / "document").write_text("Some text.\n")
    expected = reply(run, folder, "Some text.\n\nWhy?")
    for found in (
        reply(run, folder, "Why?", stdin="Some text.\n"),
        reply(run, folder, "Why?", "--prompt-file", tmp_path / "document"),
    ):
        assert (found["prompt_tokens"], found["tokens"]) == (expected["prompt_tokens"], expected["tokens"])


def test_a_pipe_that_stays_silent_does_not_hang_the_command(monkeypatch):
    monkeypatch.setattr(textfile, "_PATIENCE", 0)
    reading, writing = os.pipe()
    with open(reading) as stdin, open(writing, "w"), pytest.warns(UserWarning, match="--prompt-file -"):
        monkeypatch.setattr("sys.stdin", stdin)
        assert textfile.piped_text() == ""


def test_the_stores_folder_serves_the_next_run(run, folder, tmp_path):
    first, second = (reply(run, folder, "Hello", "--store-dir", tmp_path) for _ in range(2))
    assert (first["reused_tokens"], second["reused_tokens"]) == (0, first["prompt_tokens"])
    assert first["tokens"] == second["tokens"]


def test_reset_forgets_the_chat_but_not_its_system_message(run, folder):
    out = run("chat", folder, "--json", "--max-new-tokens", 3, "--system", "Be brief.", stdin="Hi\nAnd?\n/reset\nHi\n")[
        1
    ]
    first, _, again = map(json.loads, out.splitlines())
    assert (again["prompt_tokens"], again["tokens"]) == (first["prompt_tokens"], first["tokens"])


def test_a_reset_reaches_the_saved_chat_and_a_bad_byte_costs_only_its_line(run, folder, tmp_path):
    common = ("chat", folder, "--json", "--max-new-tokens", 3, "--store-dir", tmp_path)
    status, out, err = run(*common, "--save", tmp_path / "chat", stdin="a\0\nHi\n/reset\n")
    first, again = json.loads(out), json.loads(run(*common, "--resume", tmp_path / "chat", stdin="Hi\n")[1])
    assert status == 0 and "not sent" in err and first["tokens"] == again["tokens"]
    assert again["reused_tokens"] == again["prompt_tokens"] == first["prompt_tokens"]


def test_ctrl_c_stops_only_the_reply_and_the_turn_is_kept(run, folder, monkeypatch):
    def interrupted(*args, **kwargs):
        yield from itertools.islice(cachekit.decode(*args, **kwargs), 2)
        raise KeyboardInterrupt

    monkeypatch.setattr("cachekit.cli.conversation.decode", interrupted)
    status, out, err = run("chat", folder, "--json", stdin="Hi\nAnd?\n")
    first, second = map(json.loads, out.splitlines())
    assert (status, len(first["tokens"]), err.count("Stopped.")) == (0, 2, 2)
    assert second["reused_tokens"] >= first["prompt_tokens"] - 1  # its last may join with the reply's first
    status, out, _ = run("generate", folder, "Hi", "--raw")
    assert status == 130 and out.strip() and out.endswith("\n")


def test_a_full_cache_ends_the_line_names_the_flag_and_keeps_the_reply(run, folder, tmp_path):
    status, out, err = run("generate", folder, "Hi", "--raw", "--max-cache-len", 5, "--save", tmp_path / "state")
    assert status == 1 and out.strip() and out.endswith("\n") and (tmp_path / "state").exists()
    assert err.splitlines()[-1].startswith("cachekit: The cache may hold 5") and "Raise --max-cache-len" in err


def with_context(folder, path, length):
    config = shutil.copytree(folder, path / "short") / "config.json"
    config.write_text(config.read_text().replace("2048", str(length)))
    return config.parent


def test_a_full_chat_forgets_whole_turns_but_not_its_system_message(run, folder, tmp_path):
    short, common = with_context(folder, tmp_path, 100), ("--json", "--max-new-tokens", 4, "--system", "Be brief.")
    lines = [f"Question {number}?\n" for number in range(9)]
    status, out, err = run("chat", short, *common, "--save", tmp_path / "chat", stdin="".join(lines))
    assert status == 0 and "forgets its oldest" in err and "past the model's context" not in err
    assert max(json.loads(line)["prompt_tokens"] for line in out.splitlines()) <= 96
    model = transformers.AutoModelForCausalLM.from_pretrained(short)
    system, *turns = (state := cachekit.load(tmp_path / "chat", model)).inner.messages
    assert system["content"] == "Be brief." and 0 < len(turns) < 18
    assert [turn["content"] + "\n" for turn in turns[::2]] == lines[-len(turns) // 2 :]
    assert_right(model, state)


def test_generate_never_forgets_a_resumed_document(run, folder, tmp_path):
    short = with_context(folder, tmp_path, 100)
    first = reply(run, short, "a b " * 20, "--save", tmp_path / "state")
    later = reply(run, short, "Why?", "--resume", tmp_path / "state", "--max-new-tokens", 30)
    assert later["prompt_tokens"] > first["prompt_tokens"]


def test_a_rolling_chat_keeps_its_system_message(run, folder, tmp_path):
    options = [
        "--rolling-length",
        48,
        "--system",
        "Answer in French.",
        "--max-new-tokens",
        2,
        "--save",
        tmp_path / "chat",
    ]
    assert run("chat", folder, *options, stdin="a b " * 30)[0] == 0
    state = cachekit.load(tmp_path / "chat", transformers.AutoModelForCausalLM.from_pretrained(folder))
    assert state.length <= 48
    assert "Answer in French." in transformers.AutoTokenizer.from_pretrained(folder).decode(state.tokens[0])


def test_a_rolling_reply_is_whole(run, folder):
    found = reply(run, folder, "a b " * 9, "--raw", "--rolling-length", 8, "--keep-first", 1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = transformers.AutoTokenizer.from_pretrained(folder)("a b " * 9)["input_ids"]
    assert predicted(model, prompt, found["tokens"], length=8, first=1).argmax(1).tolist() == found["tokens"]
    assert len(found["tokens"]) == 6


def test_a_compressed_document_is_small_and_is_not_read_again(run, folder, tmp_path):
    for name, options in [("whole", []), ("small", ["--compress", 0.3])]:
        first = reply(run, folder, "a b " * 200, *options, "--save", tmp_path / name)
    whole, small = ((tmp_path / name).stat().st_size for name in ("whole", "small"))
    later = reply(run, folder, "Why?", "--resume", tmp_path / "small", "--store-dir", tmp_path / "store")
    assert small - 4 * 49152 < 0.75 * whole  # less a second row of logits, which is large beside a tiny cache
    assert first["prompt_tokens"] - 9 < later["reused_tokens"] < later["prompt_tokens"]
    assert later["cache_bytes"] < 0.6 * reply(run, folder, "Why?", "--resume", tmp_path / "whole")["cache_bytes"]


def test_a_chat_is_compressed_once_it_is_long(run, folder, tmp_path):
    lines, common = ["Hi\n", "a b " * 280 + "\n", "Why?\n"], ("chat", folder, "--json", "--max-new-tokens", 2)
    whole, small = (
        [json.loads(line) for line in run(*common, *options, stdin="".join(lines))[1].splitlines()]
        for options in ([], ["--compress", 0.3])
    )
    assert small[0]["cache_bytes"] == whole[0]["cache_bytes"] and small[2]["cache_bytes"] < whole[2]["cache_bytes"] / 2
    assert small[2]["reused_tokens"] >= small[1]["prompt_tokens"] - 1


def test_text_past_the_context_gets_one_warning_and_past_the_memory_a_refusal(run, folder, tmp_path, monkeypatch):
    lines = "a b " * 20 + "\n"
    status, _, err = run("chat", with_context(folder, tmp_path, 40), "--max-new-tokens", 4, stdin=lines * 2)
    assert status == 0 and err.count("past the model's context of 40") == 1
    monkeypatch.setattr("cachekit.cli.conversation.device_memory", lambda device: 1e5)
    assert "Shorten it, or pass --nbits 4" in run("generate", folder, "a b " * 900)[2]


def test_plan_finds_the_longest_context_that_fits_beside_the_weights(run, tmp_path):
    found = json.loads(run("plan", SMOL, "--memory", "0.5GB", "--batch", 2, "--json")[1])
    assert 0 <= found["weights_bytes"] - 2 * 134_515_008 < 1000
    config, room = transformers.AutoConfig.from_pretrained(SMOL), 5 * 10**8 - found["weights_bytes"]
    for name, options in [("exact", {}), ("4-bit", {"cache_implementation": "quantized"})]:
        fits, over = (
            cachekit.plan_cache(config, batch_size=2, length=found["longest"][name] + n, **options) for n in (0, 1)
        )
        assert fits.nbytes <= room < over.nbytes
    assert "weights alone" in run("plan", SMOL, "--memory", "100MiB")[2]
    tiny("mistral").config.save_pretrained(tmp_path)
    assert "no limit" in run("plan", tmp_path, "--memory", "1GB")[1]


def test_a_terminal_has_commands_pasted_lines_and_history(run, folder, tmp_path, monkeypatch):
    keys = "/help\r", "\x1b[200~one\ntwo\x1b[201~\r", "oops\x03a\x1b\rb\r", "\x1b[A\r", "/bye\r", "never\r"
    monkeypatch.setattr(chat, "_from_a_pipe", lambda: chat._from_a_terminal([]))
    with create_pipe_input() as pipe, create_app_session(pipe):
        # Each is typed once its prompt is up, as the history loads with that.
        typed, prompt = iter(keys), PromptSession.prompt
        monkeypatch.setattr(
            PromptSession, "prompt", lambda own: prompt(own, pre_run=lambda: pipe.send_text(next(typed)))
        )
        status, _, err = run("chat", folder, "--max-new-tokens", 1, "--save", tmp_path / "chat")
    state = cachekit.load(tmp_path / "chat", transformers.AutoModelForCausalLM.from_pretrained(folder))
    assert [turn["content"] for turn in state.inner.messages[::2]] == ["one\ntwo", "a\nb", "a\nb"]
    assert status == 0 and "/reset" in err
