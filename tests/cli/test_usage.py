import pytest


@pytest.mark.parametrize("command", ["generate", "chat", "batch", "plan", "bench"])
def test_a_missing_model_is_named(run, command):
    """Before 0.18, typer lets a missing argument through as None with a recent click."""
    assert run(command) == (2, "", "cachekit: Missing argument 'MODEL'.\n")
