"""Quantized weights and .gguf files on the command line."""

import json

import pytest
import torch
import transformers

from benchmarks.llama_cpp import write_gguf
from cachekit.cli.loading import load_model
from cachekit.cli.options import Loading
from tests import zoo

pytestmark = pytest.mark.slow
ASK = "Hello there", "--raw", "--json", "--max-new-tokens", 4


@pytest.fixture(scope="module")
def llama(folder, tmp_path_factory):
    """With few tokens, as gguf reads each in Python."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder).train_new_from_iterator([ASK[0]], 280)
    model = zoo.tiny_model("llama", vocab_size=len(tokenizer), intermediate_size=128, tie_word_embeddings=True)
    model.save_pretrained(path := tmp_path_factory.mktemp("llama"))
    tokenizer.save_pretrained(path)
    write_gguf(model, tokenizer, path / "model.gguf")
    write_gguf(model, tokenizer, path / "small.gguf", "Q8_0")
    return path


def planned(run, *arguments):
    return json.loads(run("plan", *arguments, "--memory", "1GB", "--json")[1])["weights_bytes"]


@pytest.mark.parametrize("bits", [8, 4])
def test_weights_load_quantized_and_take_what_plan_says(run, llama, tmp_path, bits):
    model, tokenizer = load_model(Loading(str(llama), weight_bits=bits))
    held = sum({own.data_ptr(): own.nbytes for own in model.state_dict().values() if torch.is_tensor(own)}.values())
    saved = planned(run, llama) - (size := planned(run, llama, "--weight-bits", bits))
    assert abs(size - held) < 0.02 * saved
    expected = model.generate(**tokenizer(ASK[0], return_tensors="pt"), max_new_tokens=4)[0, -4:].tolist()
    assert json.loads(run("generate", llama, *ASK, "--weight-bits", bits)[1])["tokens"] == expected
    (file := tmp_path / "in.txt").write_text(ASK[0])
    reports = [json.loads(run("batch", llama, file, *ASK[1:], "--weight-bits", bits)[1]) for _ in range(2)]
    assert [own["finished"] for own in reports] == [1, 0] and "other options" in run("batch", llama, file, *ASK[1:])[2]


def test_plan_counts_a_quantized_checkpoint_by_its_files(run, llama, tmp_path):
    load_model(Loading(str(llama), weight_bits=4))[0].save_pretrained(tmp_path)
    assert 0 <= planned(run, tmp_path) - (tmp_path / "model.safetensors").stat().st_size < 1000
    assert "quantized already" in run("generate", tmp_path, "a", "--weight-bits", 8)[2]
    (tmp_path / "model.safetensors").unlink()
    assert "Without their files" in run("plan", tmp_path / "config.json", "--memory", "1GB")[2]


def test_a_chat_does_not_resume_with_other_bits(run, llama, tmp_path):
    run("generate", llama, *ASK, "--save", tmp_path / "chat")
    assert (
        "--weight-bits must be the same"
        in run("generate", llama, "a", "--resume", tmp_path / "chat", "--weight-bits", 8)[2]
    )


def test_a_width_that_would_change_nothing_is_refused(run, llama, tmp_path):
    """quanto knows no `Conv1D`."""
    zoo.tiny_model("gpt2").save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(llama).save_pretrained(tmp_path)
    for command in (["generate", tmp_path, "a"], ["plan", tmp_path]):
        assert "or try 4" in run(*command, "--weight-bits", 8)[2]


def test_a_gguf_file_gives_the_tokens_of_its_checkpoint(run, llama):
    found, expected = (json.loads(run("generate", own, *ASK)[1])["tokens"] for own in (llama / "model.gguf", llama))
    assert found == expected
    small = load_model(Loading(str(llama / "small.gguf")))[0]
    assert small.dtype is torch.bfloat16 and 0 <= planned(run, llama / "small.gguf") - 2 * small.num_parameters() < 1000
    assert "again" in run("generate", llama / "model.gguf", "a", "--weight-bits", 4)[2]
    assert "no such file" in run("generate", "other.gguf", "a")[2]
    assert "Use 8 or 4" in run("plan", llama, "--weight-bits", 3)[2]
