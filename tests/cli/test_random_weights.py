"""`--random-weights`, and the tests of the step benchmark that need no more than it."""

import json

import pytest
import torch
import transformers

from cachekit.cli.bench import contenders, models, speed
from cachekit.cli.options import Loading, ModelSource
from tests.gpu import TINY

pytestmark = pytest.mark.slow


@pytest.fixture
def config(tmp_path):
    (file := tmp_path / "config.json").write_text(json.dumps({**TINY, "torch_dtype": "bfloat16"}))
    return file


@pytest.fixture
def report(run, config, monkeypatch):
    def report(options):
        status, out, err = run("bench", "--random-weights", config, "--no-compile", "--json", *options.split())
        assert status == 0, err
        return json.loads(out)

    monkeypatch.setattr(speed, "_PROBE_BYTES", 1 << 20)
    return report


@pytest.mark.parametrize(("name", "weights"), [("Llama-3.1-8B", 8_030_261_248), ("qwen3-0.6b", 596_049_920)])
def test_a_shape_has_as_many_weights_as_its_model(name, weights):
    config = models.random_config(ModelSource(name))
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() == weights


def test_a_file_and_its_folder_give_the_same_weights_in_the_asked_type(config):
    auto, same, half = (
        models.random_model(Loading(str(path), dtype, device="cpu"))[0]
        for path, dtype in [(config, "auto"), (config.parent, "bf16"), (config, "fp16")]
    )
    assert (auto.dtype, half.dtype, auto.training) == (torch.bfloat16, torch.float16, False)
    assert all(map(torch.equal, auto.parameters(), same.parameters()))


@pytest.mark.parametrize(
    ("arguments", "changes", "cause"),
    [
        ("some/name", {}, "llama-3.1-8b, qwen3-0.6b"),
        ("LICENSE", {}, "not valid JSON"),
        ("CONFIG", {"model_type": "t5"}, "encoder-decoder"),
        ("CONFIG", {"hidden_size": "wide"}, "hidden_size"),
        ("CONFIG", {"vocab_size": 1 << 40}, "fewer layers"),
        ("CONFIG --revision v2", {}, "downloads nothing"),
        ("CONFIG --quality LICENSE", {}, "cannot go with --quality"),
    ],
)
def test_a_mistake_gets_one_line(run, config, arguments, changes, cause):
    config.write_text(json.dumps(TINY | changes))
    status, out, err = run("bench", "--random-weights", *arguments.replace("CONFIG", str(config)).split())
    assert status and not out and err.count("\n") == 1 and cause in err


def test_a_block_of_steps_has_one_wait_at_each_end(report, monkeypatch):
    """On a clock that advances by a second for each of cachekit's tokens."""
    clock, waits, decode = [0], [], contenders._decode

    def ticking(*args, **options):
        for step in decode(*args, **options):
            clock[0] += 1
            yield step

    monkeypatch.setattr(contenders, "_decode", ticking)
    monkeypatch.setattr(speed, "now", lambda device: waits.append(clock[0]) or clock[0])
    found = report("--only cachekit-reserved --context 5 --reserve 18 --warmup 2 --tokens 10 --block 4")
    assert waits == [0, 1, 1, 3, 3, 7, 7, 11, 11, 13]
    result = found["contenders"]["cachekit-reserved"]
    assert (result["step_ms"], result["slowest_over_median"]) == (1000, 1)


def test_stock_generate_takes_turns_by_blocks_too(report):
    assert report("--only stock-generate,cachekit --warmup 1 --tokens 5 --block 2")["same_tokens"]
