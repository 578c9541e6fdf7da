"""Makes Triton's interpreter several times faster."""

import pytest


@pytest.fixture
def quick_interpreter(monkeypatch):
    """It patches all of `triton.language` at each call of a helper. Once a launch, for each module, is enough."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch(*args, **named):
        patched.clear()
        return run(*args, **named)

    # Outside debug mode, it works out whether each sum overflows and drops the answer.
    monkeypatch.setattr(interpreter.TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *args: None)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch)
