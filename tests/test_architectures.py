"""One architecture for each kind of layer and each rare trait. `python -m tests.sweep` runs them all."""

from types import SimpleNamespace

import pytest

import cachekit
from cachekit.model import kinds
from cachekit.model.architectures import traits_of
from tests import media_zoo
from tests.helpers import tiny
from tests.sweep import SECTIONS, faults, survey, table

LAYERS = {
    "full": "llama",
    "sliding": "mistral",
    "chunked": "llama4_text",
    "latent": "deepseek_v3",
    "shared": "gemma3n_text",
    "conv": "lfm2",
    "recurrent": "jamba",  # with a scan that starts from zero
    "hybrid": "falcon_h1",
    "indexed": "deepseek_v32",  # whose layer class differs between releases
    "compressed": "deepseek_v4",
    "none": "nemotron_h",
}
TRAITS = {
    "bloom": "ALiBi, and attention without the interface",
    "mimo_v2_flash": "keys wider than values, and sinks",
    "dots3_note_text": "shapes that differ by layer",
    "inkling2_loop_text": "layers that are added by looping",
    "dory": "loops that copy sliding layers",
    "qwen4_exp_text": "a compressed index beside recurrent state",
    "zaya": "several conv states in a layer",
    "gpt_neo": "a window from the number of keys",
    "roberta": "positions that start after the pad token",
    "bart": "no position_ids",
    "moshi": "a window that the mask ignores",
    "rwkv": "a cache of its own",
}
MEDIA = {
    "qwen3_vl": "positions on three axes, and images that enter several layers",
    "gemma4": "images that attend both ways on sliding layers",
    "mistral3": "markers inside an image",
    "llama4": "padding that counts",
    "smolvlm": "blank images that fill a batch",
    "ovis2": "markers that are read along with the image",
    "molmo2": "images that attend to each other",
    "glm5_next": "values of no width",
    "qwen2_audio": "audio",
    "mllama": "images that each step needs",
}
ENCODERS = {
    "t5": "a bias from relative positions",
    "canary": "an encoder that returns its own mask",
    "cohere_asr_v2": "a mask that is derived again",
    "florence2": "an image in the encoder's prompt",
    "t5gemma": "a cache step of its own",
    "blip-2": "an inner model that generates",
}
TEXT, INLINE, ENCODED = SECTIONS
NAMES = {TEXT: [*LAYERS.values(), *TRAITS], INLINE: MEDIA, ENCODED: ENCODERS}
ROWS = [(section, name) for section, names in NAMES.items() for name in names]


@pytest.mark.slow
@pytest.mark.parametrize(("section", "name"), ROWS, ids=[name for _, name in ROWS])
def test_each_cell_is_as_the_support_table_has_it(section, name):
    pinned = {
        key: cell for key, cell in table.read()[section, name][0].items() if key.split()[0] not in ("stock", "compiled")
    }
    assert survey(section, name, tuple(pinned))[0] == pinned


def test_each_kind_of_layer_is_among_those_and_is_served():
    rows, real = table.read(), {kind for kind, *_ in kinds._KINDS.values()}
    assert LAYERS.keys() - {"latent", "shared"} == real  # the plan has no word for those two
    for kind, name in LAYERS.items():
        assert (rows[TEXT, name][0]["growing"], rows[TEXT, name][0]["patch"]) == ("right", "served")
        assert kind not in real or kind in {layer.kind for layer in cachekit.plan_cache(tiny(name)).layers}


def test_the_table_covers_every_mapping_and_has_no_fault():
    rows = table.read()
    assert list(rows) == [(section, name) for section, checks in SECTIONS.items() for name in checks.names()]
    assert media_zoo.CLASSES.keys() == media_zoo.RECIPES.keys() | media_zoo.UNBUILT.keys()
    assert not [row for row, (cells, _) in rows.items() if faults(cells)]


def test_images_and_encoders_are_served_exactly_where_the_table_proves_them():
    proved = {name for (_, name), (cells, _) in table.read().items() if cells.get("state") in ("right", "warned")}
    checked = {name for name in media_zoo.CLASSES if traits_of(SimpleNamespace(model_type=name)).media_checked}
    assert checked == proved
