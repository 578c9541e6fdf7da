import json
import subprocess
import sys

import pytest

from cachekit.cli.textfile import read_text
from tests.helpers import SMOL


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
