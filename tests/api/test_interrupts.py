"""An interrupt at lines all through each operation. `--examples 10000` tries every line."""

import random
from contextlib import suppress
from functools import partial

import pytest
import torch

import cachekit
from tests.helpers import MEMORY, close, left_padded, oracle, tokens
from tests.interrupts import at_line
from tests.rounding import following
from tests.shallow import shallow

pytestmark = pytest.mark.slow
OPERATIONS = {
    "step": lambda state, path: state.step([4, 5]),
    "extend": lambda state, path: state.extend(tokens(2, 20), left_padded(20, 0, 17)),
    "rewind": lambda state, path: state.rewind(21),
    "select": lambda state, path: state.select([1, 1, 0]),
    "save": lambda state, path: state.save(path),
}


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("name", "memory"), [("gemma2", "static"), ("falcon_h1", "packed"), ("deepseek_v32", "growing")]
)
def test_no_line_leaves_a_dead_or_wrong_state(name, memory, operation, tmp_path, pytestconfig):
    model, run = shallow(name), OPERATIONS[operation]
    expected = {}
    with following():
        start = cachekit.prefill(model, tokens(2, 33), left_padded(33, 0, 8), **MEMORY[memory])
        run(done := start.fork(), tmp_path / "state")
        for state in (start.fork(), done):
            state.step(torch.full((len(state.tokens),), 7))
            expected[state.tokens.shape] = oracle(model, state.tokens, state.attention_mask, state.logits)
    lines = at_line(10**9, partial(run, start.fork(), tmp_path / "state"))
    count = min(3 * pytestconfig.getoption("--examples"), lines)
    for line in [*random.Random(0).sample(range(1, lines + 1), count), *range(lines - 40, lines, 5)]:
        state = start.fork()
        with suppress(KeyboardInterrupt):
            at_line(line, partial(run, state, tmp_path / "state"))
        state.step(torch.full((len(state.tokens),), 7))
        close(state.logits, expected[state.tokens.shape])
