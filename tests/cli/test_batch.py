import gzip
import json
import os
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
import transformers
import xxhash
from filelock import FileLock
from transformers import AutoModelForCausalLM

from cachekit.batching.scheduler import Scheduler
from cachekit.cli import conversation
from cachekit.cli.batch import run as batch_run
from cachekit.model.description import config_facts
from cachekit.model.digests import checkpoint_digest
from cachekit.plan.options import GENERATION_OPTIONS
from tests import zoo
from tests.batching.helpers import alone, logprobs
from tests.helpers import close

SAMPLED = [{"prompt": f"Count to {number}", "max_new_tokens": 2 + 3 * number} for number in range(8)]
SEEDED = ("--temperature", 2, "--seed", 5, "--max-rows", 2)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "in.jsonl"


def write(file, lines):
    file.write_bytes(b"".join((own if isinstance(own, bytes) else json.dumps(own).encode()) + b"\n" for own in lines))
    return file


def results(file):
    lines = file.with_suffix(".results.jsonl").read_bytes().splitlines()
    return sorted(map(json.loads, lines), key=lambda result: result["line"])


def test_each_line_gets_what_decode_gives_with_its_options(run, folder, file):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    system, turn = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi\u2028there"}
    chat = tokenizer.apply_chat_template([system, turn], add_generation_prompt=True, return_dict=True)["input_ids"]
    raw = tokenizer("Once")["input_ids"]
    sampled = alone(model, raw, 3, max_new_tokens=4, do_sample=True, temperature=2.0)
    lines = [
        json.dumps({"prompt": turn["content"], "id": "é", "metadata": {"a": [1]}}, ensure_ascii=False).encode(),
        b"",
        {"messages": [turn], "max_new_tokens": 2.0, "logprobs": 2, "prompt": None, "repetition_penalty": 1},
        {"prompt": "Once", "raw": True, "temperature": 2, "seed": 3},
        {"prompt": "Once", "raw": True, "temperature": 2, "seed": 3, "stop_strings": tokenizer.decode(sampled[:2])},
        {"prompt": "Once", "raw": True, "top_p": 0.9, "seed": 3.0},
    ]
    status, out, err = run(
        "batch", folder, write(file, lines), "--max-new-tokens", 4, "--system", "Be brief.", "--json"
    )
    found, greedy = results(file), alone(model, chat, max_new_tokens=4)
    nucleus = alone(model, raw, 3, max_new_tokens=4, do_sample=True, top_p=0.9)
    assert [own["tokens"] for own in found] == [greedy, greedy[:2], sampled, sampled[:2], nucleus]
    assert [own["line"] for own in found] == [1, 3, 4, 5, 6] and found[3]["finish_reason"] == "stop"
    assert (found[0]["id"], found[0]["metadata"], found[0]["text"]) == ("é", {"a": [1]}, tokenizer.decode(greedy))
    close(torch.tensor(found[1]["logprobs"]), logprobs(model, chat, greedy[:2]))
    assert status == 0 and json.loads(out)["finished"] == 5 and "5 of 5 requests done" in err


BAD = [
    (b'{"prompt": "a",}', "not JSON"),
    (b'{"prompt": "caf\xe9"}', "UTF-8"),
    (b'{"prompt": "\\ud800"}', "half of a character"),
    (b'{"prompt": "a", "prompt": "b"}', "twice"),
    (b"[" * 100_000, "100 levels"),
    (b'{"prompt": "a\0\r"}', "not JSON"),
    ({"prompt": "a", "stop": "b", "stop_strings": "c"}, "twice"),
    ({"prompt": "a", "do_sample": "no"}, "True or False"),
    ("text", "not a JSON object"),
    ({"id": 3}, "either"),
    ({"prompt": ""}, "some text"),
    ({"prompt": "a", "max_token": 3}, "Did you mean 'max_tokens'"),
    ({"prompt": "a", "Temperture": 3}, "Did you mean 'temperature'"),
    ({"prompt": "a", "max_tokens": "1.000"}, "thousands"),
    ({"prompt": "a", "presence_penalty": 1}, "no presence_penalty"),
    ({"prompt": "a", "tools": [{"type": "function"}]}, "no place for tools"),
    ({"prompt": "a", "raw": True, "system": "b"}, '"system" needs one'),
    ({"prompt": "a", "n": 10**6}, "limit"),
    ({"url": "/v1/embeddings", "body": {"input": "a"}}, "/v1/embeddings"),
    ({"body": {"messages": [{"role": "user", "content": "a"}], "audio": {}}}, "no audio"),
    ({"prompt": "a", "cache_implementation": "static"}, "command line"),
    ({"prompt": "a", "encoder_no_repeat_ngram_size": 10**30}, "limit"),
    ({"prompt": "a", "seed": -1}, "seed"),
    ({"prompt": "a", "temperature": "hot"}, "temperature"),
    ({"prompt": "a", "temperature": 0, "do_sample": True}, "greedy"),
    ({"prompt": "a", "num_beams": 2, "logprobs": 1}, "num_beams"),
    ({"prompt": "a", "max_new_tokens": 10**12}, "Lower max_new_tokens"),
    ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "Message 1"),
    ({"messages": [{"role": "user", "content": "a"}], "raw": True}, "raw"),
    ({"messages": [{"role": "User", "content": "a"}]}, "role 'User'"),
    ({"prompt": "a", "temperature": float("nan")}, "at least 0"),
    ({"prompt": "a", "temperature": 1e-45}, "NaN"),
]


def test_bad_lines_are_reported_by_number_and_run_once_they_are_mended(run, folder, file):
    lines = [{"prompt": "a"}, *(line for line, _ in BAD), {"prompt": "b"}]
    status, _, err = run("batch", folder, write(file, lines), "--max-new-tokens", 2)
    said = dict(line.split(": ", 2)[1:] for line in err.splitlines() if line.startswith("cachekit: line"))
    assert [words for number, (_, words) in enumerate(BAD, 2) if words not in said[f"line {number}"]] == []
    assert status == 1 and [own["line"] for own in results(file)] == [1, len(lines)]
    write(file, [lines[0], *[{"prompt": "c"}] * len(BAD), lines[-1], {"prompt": "added"}])
    status, _, err = run("batch", folder, file, "--max-new-tokens", 2)
    assert status == 0 and "2 of them earlier" in err and len(results(file)) == len(lines) + 1


@pytest.mark.parametrize("cut", [0, 1, 30])
def test_a_run_that_resumes_gives_what_a_whole_one_does(run, folder, file, cut, monkeypatch):
    """The file may end after a result, before its line break, or within it."""
    monkeypatch.setattr(batch_run, "_QUEUED", 1)
    run("batch", folder, write(file, SAMPLED[:5]), *SEEDED)
    whole, output = results(file), file.with_suffix(".results.jsonl")
    kept = b"".join(output.read_bytes().splitlines(keepends=True)[:3])
    output.write_bytes(kept[: len(kept) - cut])
    report = json.loads(run("batch", folder, file, *SEEDED, "--json")[1])
    assert results(file) == whole and report["finished"] == 2 + (cut > 1)
    assert len({own["tokens"][0] for own in whole}) > 1


def test_an_interrupt_keeps_what_is_finished_and_progress_reaches_a_log(run, folder, file, monkeypatch):
    rounds, original = iter(range(100)), Scheduler.round

    def interrupted(scheduler):
        if next(rounds) == 6:
            raise KeyboardInterrupt
        original(scheduler)

    monkeypatch.setattr(Scheduler, "round", interrupted)
    monkeypatch.setattr(batch_run, "_QUIET", 0)
    status, _, err = run("batch", folder, write(file, SAMPLED))
    assert status == 130 and "1/8 requests" in err and "2 of 8 requests done" in err and len(results(file)) == 2


def test_results_of_anything_else_are_never_mixed_in_or_overwritten(run, folder, file):
    run("batch", folder, write(file, SAMPLED[:2]))
    output = file.with_suffix(".results.jsonl")
    before = output.read_bytes()
    for options in (["--temperature", 1], ["--nbits", 4], ["--dtype", "bf16"], ["--template", "{prompt}?"]):
        assert "another model or other options" in run("batch", folder, file, *options)[2]
    for name, old, new in [("config.json", "1e-06", "1e-05"), ("chat_template.jinja", "helpful", "terse")]:
        changed = shutil.copytree(folder, file.parent / name) / name
        changed.write_text(changed.read_text().replace(old, new))
        assert "another model or other options" in run("batch", changed.parent, file)[2]
    assert "is not a result" in run("batch", folder, file, "--output", file)[2]
    output.write_bytes(before + b'{"line": 9, "te')
    assert run("batch", folder, file)[0] == 0 and not list(file.parent.glob("*.lock"))
    with FileLock(f"{output}.lock"):
        assert "Another run" in run("batch", folder, file)[2]
    assert output.read_bytes() == before and len(file.read_bytes().splitlines()) == 2


def test_standard_input_goes_to_standard_output_and_the_cache_options_hold(run, folder, monkeypatch):
    plans, original = [], Scheduler.round
    monkeypatch.setattr(Scheduler, "round", lambda own: plans.append((own.cache.plan, own.max_rows)) or original(own))
    status, out, _ = run("batch", folder, "-", "--nbits", 4, "--max-rows", 3, stdin=json.dumps(SAMPLED[0]))
    assert (status, len(json.loads(out)["tokens"]), plans[0][1]) == (0, 2, 3) and plans[0][0].packing


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (b"", [], "is empty"),
        (b'[\n{"prompt": "a"},\n]', [], "line 3, column 1"),
        (b'{"text": "a"}', [], "No line of"),
        (b'{"prompt": "a"}', ["--template", "{{prompt}}"], "names no column"),
        (b'{"prompt": "a"}', ["--output", "/no/such/folder/out"], "Cannot write"),
        (b'{"prompt": "a"}', ["--output", "-", "--json"], "standard output"),
        (b'{"prompt": "a"}', ["--raw", "--system", "a"], "--raw"),
    ],
)
def test_what_cannot_work_is_refused_before_a_model_loads(run, file, content, options, words):
    status, _, err = run("batch", "./no-model", write(file, [content]), *options)
    assert status == 1 and words in err and os.listdir(file.parent) == [file.name]


def nested(levels):
    return b'{"prompt": "a", "id": ' + b"[" * (levels - 1) + b"]" * (levels - 1) + b"}"


def test_a_line_over_a_limit_is_refused_alone(run, folder, file):
    deep = [*map(nested, (101, 950, 990)), nested(950).replace(b"id", b"seed")]
    large = [{"prompt": "a", name: 10**400} for name in ("repetition_penalty", "temperature", "id")]
    large += [b'{"prompt": "a", "id": %s}' % number for number in (b"-1e400", b"9" * 5000)]
    status, _, err = run("batch", folder, write(file, [nested(100), *deep, *large]), "--max-new-tokens", 1)
    assert (status, err.count("100 levels deep"), err.count("1.8e308")) == (1, len(deep), len(large))
    assert [own["line"] for own in results(file)] == [1]


def test_results_are_json_and_no_escape_code_reaches_the_terminal(run, folder, file):
    code = "\x1b[2J\x9b\x07\x7f"
    lines = [{"prompt": "a", "id": float("nan"), "metadata": [code, -float("inf")]}]
    lines += [{"prompt": "a", name: code} for name in sorted(GENERATION_OPTIONS)]
    _, out, err = run("batch", folder, write(file, lines), "--max-new-tokens", 1, "--output", "-")
    found = {own["line"]: own for own in (json.loads(line, parse_constant=pytest.fail) for line in out.splitlines())}
    assert (found[1]["id"], found[1]["metadata"]) == ("NaN", [code, "-Infinity"])
    assert (out + err).replace("\n", "").isprintable() and "\\u001b[2J" in err


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"]])
def test_escape_codes_in_a_streamed_reply_stay_text(run, folder, command, monkeypatch):
    reply = transformers.AutoTokenizer.from_pretrained(folder)("a\x1b[2J\tb\r\nc\rd")["input_ids"]
    monkeypatch.setattr(conversation, "decode", lambda *args, **kwargs: torch.tensor(reply)[:, None])
    assert run(command[0], folder, *command[1:], stdin="Hi\n")[1] == "a\\u001b[2J\tb\r\nc\\u000dd\n"


def test_results_of_the_first_format_resume_after_their_lines_have_moved(run, folder, file):
    """Their key is worked out here as release 0.2.0 did it."""
    lines = [{"prompt": "a", "id": 1, "metadata": "x", "repetition_penalty": 1.5}, *[{"prompt": "b"}] * 2]
    model, tokenizer = (kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, transformers.AutoTokenizer))
    replies = dict.fromkeys("system temperature top_p top_k repetition_penalty stop seed".split())
    facts = [
        checkpoint_digest(model),
        config_facts(model.config),
        model.generation_config.to_diff_dict() | {"transformers_version": None},
        [tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.get_vocab()],
        [False, None, {"max_new_tokens": 1, "raw": False, "replies": replies}],
    ]
    settings = xxhash.xxh3_128_hexdigest(json.dumps(facts, sort_keys=True, default=repr).encode())
    keys = [xxhash.xxh3_64_hexdigest(json.dumps([settings, own], sort_keys=True).encode()) for own in lines]
    write(file.with_suffix(".results.jsonl"), [{"line": number, "key": key} for number, key in enumerate(keys, 1)])
    assert "other options" in run("batch", folder, write(file, lines), "--max-new-tokens", 2)[2]
    status, _, err = run("batch", folder, write(file, [lines[1], *lines]), "--max-new-tokens", 1)
    assert status == 0 and "4 of 4 requests done, 3 of them earlier" in err and len(results(file)) == 4


def test_lines_may_be_deleted_moved_and_repeated(run, folder, file):
    a, b, c = ({"prompt": own, "max_tokens": 4} for own in "abc")
    run("batch", folder, write(file, [a, b, a, c]), *SEEDED)
    status, _, err = run("batch", folder, write(file, [c, a | {"id": 7}, a, a]), *SEEDED)
    assert status == 0 and "3 of them earlier" in err and "moved, changed or deleted" in err
    resumed = {tuple(own["tokens"]) for own in results(file)}
    run("batch", folder, write(fresh := file.with_name("fresh.jsonl"), [b, a, a, c, a]), *SEEDED)
    assert len(resumed) == 5 and resumed == {tuple(own["tokens"]) for own in results(fresh)}


def test_two_ranks_are_killed_and_one_goes_on(run, folder, file):
    lines = [{"prompt": f"Say {number}", "max_tokens": 30} for number in range(40)]
    ranks = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        ranks += ["--master-port", probe.getsockname()[1], "-m", "cachekit", "batch", folder, write(file, lines)]
    output, deadline = file.with_suffix(".results.jsonl"), time.monotonic() + 300

    def have_both_written():
        whole = output.read_bytes().split(b"\n")[:-1] if output.exists() else []
        return len({json.loads(own)["line"] % 2 for own in whole}) == 2

    with subprocess.Popen(list(map(str, [*ranks, *SEEDED]))) as process:
        while not have_both_written() and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        for own in (*psutil.Process(process.pid).children(), process):
            own.kill()
    with FileLock(f"{output}.lock", timeout=60):  # a killed process takes a moment to let go of it
        assert have_both_written()
    status, out, err = run("batch", folder, file, *SEEDED, "--json")
    assert status == 0, err
    report = json.loads(out)
    assert 2 <= report["finished_earlier"] < 40 and [own["line"] for own in results(file)] == list(range(1, 41))
    run("batch", folder, write(fresh := file.with_name("fresh.jsonl"), lines[:4]), *SEEDED)
    assert [own["tokens"] for own in results(file)[:4]] == [own["tokens"] for own in results(fresh)]


@pytest.mark.parametrize("name", ["t5", "llama"])
def test_encoders_and_a_checkpoints_beams(run, folder, file, name):
    tokenizer, path = transformers.AutoTokenizer.from_pretrained(folder), file.parent / name
    make = zoo.tiny_special_model if name == "t5" else zoo.tiny_model
    model, tokenizer.chat_template = make(name, vocab_size=len(tokenizer)), None
    model.generation_config.num_beams = 3
    for own in (model, tokenizer):
        own.save_pretrained(path)
    lines = [{"prompt": "One two", "n": 2}, {"prompt": "One two", "num_beams": 1}]
    assert run("batch", path, write(file, lines), "--max-new-tokens", 4)[0] == 0
    (beams, greedy), ids = results(file), torch.tensor([tokenizer("One two")["input_ids"]])
    expected = model.generate(ids, max_new_tokens=4, num_return_sequences=2)[:, -4:].tolist()
    assert [own["tokens"] for own in beams["choices"]] == expected and beams["finish_reason"] == "length"
    assert greedy["tokens"] == model.generate(ids, max_new_tokens=4, num_beams=1)[0, -4:].tolist()


def test_openais_format_is_answered_in_kind(run, folder, file):
    turns = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    ours = [{"system": "Be brief.", "prompt": "Hi", "n": 2, "logprobs": 2}, {"prompt": "Hi", "raw": True, "seed": 1}]
    options = "--max-new-tokens", 4, *SEEDED
    run("batch", folder, write(twin := file.with_name("twin.jsonl"), ours), *options)
    chat, text = results(twin)
    stop = transformers.AutoTokenizer.from_pretrained(folder).decode(text["tokens"][2])
    bodies = {
        "/v1/chat/completions": {"messages": turns, "n": 2, "logprobs": True, "top_logprobs": 2, "presence_penalty": 0},
        "/v1/completions": {"prompt": "Hi", "seed": 1, "stop": [stop]},
    }
    lines = [
        {"custom_id": url, "method": "POST", "url": url, "body": own | {"model": "m"}} for url, own in bodies.items()
    ]
    assert run("batch", folder, write(file, lines), *options)[0] == 0
    assert [(own["custom_id"], own["error"]) for own in results(file)] == [(url, None) for url in bodies]
    first, second = (own["response"]["body"] for own in results(file))
    assert [own["message"]["content"] for own in first["choices"]] == [own["text"] for own in chat["choices"]]
    assert chat["choices"][0]["text"] == chat["text"] != chat["choices"][1]["text"]
    steps = first["choices"][0]["logprobs"]["content"]
    assert [own["logprob"] for own in steps] == pytest.approx(chat["logprobs"], abs=1e-4)
    assert len(steps[0]["top_logprobs"]) == 2 and first["usage"]["total_tokens"] == chat["prompt_tokens"] + 8
    assert [(own["text"], own["finish_reason"]) for own in second["choices"]] == [(text["text"].split(stop)[0], "stop")]
    assert "2 of them earlier" in run("batch", folder, file, *options)[2]


def test_tools_reach_the_template_and_calls_are_parsed(run, folder, file, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(path := shutil.copytree(folder, file.parent / "model"))
    tokenizer.chat_template = "{{ tools | tojson }}" + tokenizer.chat_template
    calls = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
    fields = {"tool_calls": calls, "content": {"close": "<|im_end|>", "content": "text"}}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    tokenizer.save_pretrained(path)
    replies = '<call>{"name": "add", "arguments": {"a": 1}}</call>', '<call>{"name": </call>'
    body = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "add"}}],
    }
    for number, reply in enumerate(replies):
        monkeypatch.setattr("cachekit.batching.batcher.Request.tokens", tokenizer(reply)["input_ids"])
        assert run("batch", path, write(file, [{"custom_id": number, "body": body}]), "--max-new-tokens", 1)[0] == 0
    whole, broken = (own["response"]["body"]["choices"][0] for own in results(file))
    assert whole["message"]["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a": 1}'}
    assert whole["finish_reason"] == "tool_calls" and broken["message"] == {"role": "assistant", "content": reply}


def test_a_spreadsheet_with_a_template_gets_the_answers_of_its_twin(run, folder, file):
    (sheet := file.with_name("sheet.csv.gz")).write_bytes(gzip.compress(b"N;Word;Max Tokens;Who\r\n3;cat;2;Ada\r\n"))
    assert run("batch", folder, sheet, "--template", "Say {word} {n} times", *SEEDED)[0] == 0
    run("batch", folder, write(file, [{"prompt": "Say cat 3 times", "max_new_tokens": 2}]), *SEEDED)
    (found,), (expected,) = results(sheet.with_suffix("")), results(file)
    assert (found["tokens"], found["metadata"], found["line"]) == (expected["tokens"], {"Who": "Ada"}, 2)
