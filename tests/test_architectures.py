"""One architecture for each trait that the other tests do not meet. `python -m tests.sweep` runs them all."""

import pytest

from tests.sweep import faults, survey

TRAITS = {
    "bloom": "ALiBi, and attention without the interface",
    "mimo_v2_flash": "keys wider than values, and sinks",
    "dots3_note_text": "shapes that differ by layer",
    "gemma3n_text": "layers that share keys",
    "inkling2_loop_text": "layers that are added by looping",
    "deepseek_v32": "an index, whose layer class differs between releases",
    "dory": "loops that take only stock layers",
    "qwen4_exp_text": "a compressed index beside recurrent state",
    "nemotron_h": "layers that hold nothing",
    "jamba": "a scan that starts from zero",
    "zaya": "several conv states in a layer",
    "gpt_neo": "a window from the number of keys",
    "roberta": "positions that start after the pad token",
    "bart": "no position_ids",
    "moshi": "a window that the mask ignores",
    "rwkv": "a cache of its own",
}
COLUMNS = ("growing", "static", "quantized", "padding", "beams", "rewind", "save", "patch")


@pytest.mark.parametrize("name", TRAITS)
def test_nothing_is_silently_wrong(name):
    cells, _ = survey(name, COLUMNS)
    assert not faults(cells) and cells["growing"] == {"moshi": "warned", "rwkv": "refused"}.get(name, "right")
