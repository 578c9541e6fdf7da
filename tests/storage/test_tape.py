import torch
from hypothesis import given
from hypothesis import strategies as st

from cachekit.plan.sizing import Sizing
from cachekit.storage.tape import Tape


@given(window=st.none() | st.integers(1, 9), slack=st.integers(0, 5), moves=st.lists(st.integers(-9, 40), max_size=25))
def test_a_tape_agrees_with_a_list(window, slack, moves):
    tape, expected = Tape(Sizing().slots, window and window + slack, (window or 1) - 1), []
    for number, move in enumerate(moves):
        if move >= 0:
            new = [100.0 * number + index for index in range(move)]
            before = tape.record(ahead=move)
            tape.append({"x": torch.full((1, 1, move), torch.nan)})
            tape.restore(before)
            tape.append({"x": torch.tensor(new).view(1, 1, -1)})
            expected += new
        elif (length := len(expected) + move) >= 0 and tape.can_cut(length):
            tape.cut(length)
            del expected[length:]
        assert tape.length == len(expected) and tape.first <= tape.needed_from(tape.length)
        if expected:
            assert tape.read("x", tape.first, tape.length).flatten().tolist() == expected[tape.first :]
            assert window is None or tape.slots <= window + slack


def test_growth_is_rare_and_wastes_a_sixteenth_at_most():
    sizes = [Sizing().slots(tokens) for tokens in range(1024, 65536)]
    assert all(tokens <= size <= tokens * 17 / 16 for tokens, size in enumerate(sizes, 1024))
    assert len(set(sizes)) <= 6 * 16 + 1
