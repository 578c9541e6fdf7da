import io

import pytest
import transformers

from cachekit.cli import main
from tests import zoo
from tests.helpers import SMOL


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the command. Returns its status, stdout and stderr."""

    def run(*arguments, stdin="", main=main):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny model with a real tokenizer."""
    path, tokenizer = tmp_path_factory.mktemp("model"), transformers.AutoTokenizer.from_pretrained(SMOL)
    zoo.tiny_model("gemma2", vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path
