"""Tiny models for transformers' image-text-to-text, multimodal, seq2seq and speech mappings.

python -m tests.media_zoo [NAME...] checks that each recipe gives a model whose result depends on all its inputs.
"""

import torch
from transformers.models.auto import modeling_auto

from tests import zoo
from tests.helpers import on_device
from tests.media_zoo import audio, encoders, patches, tiles

FAMILIES = (tiles, patches, audio, encoders)
RECIPES = {name: recipe for family in FAMILIES for name, recipe in family.RECIPES.items()}
UNBUILT = {name: reason for family in FAMILIES for name, reason in family.UNBUILT.items()}
# A type that stands in several mappings is built as the last of them has it.
CLASSES = {
    **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
TEXT = range(3, 100)  # ids from 100 up are left for placeholders and markers


def names(kind):
    """The architectures of the installed transformers that have this kind of recipe."""
    return sorted(name for name, recipe in RECIPES.items() if name in CLASSES and isinstance(recipe, kind))


def tiny_model(name, *, window=8, seed=0):
    """A random float32 model in eval mode that never stops early, and never generates a placeholder."""
    recipe = RECIPES[name]
    model = recipe.build(window, seed) if recipe.build else zoo._build(CLASSES[name], name, window, seed, recipe.fields)
    model.generation_config.suppress_tokens = list(range(TEXT.stop, zoo.VOCAB))
    if recipe.adjust:
        with torch.no_grad():
            recipe.adjust(model)
    return model


def text(length, seed=0):
    return torch.randint(TEXT.start, TEXT.stop, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def prompt(name, model, *rows):
    """A processor's output for an `Inline` recipe, padded on the left. A row is a list of id lists and items."""
    recipe = RECIPES[name]
    lines = [[i for part in row for i in (part if isinstance(part, list) else recipe.tokens(model))] for row in rows]
    width = max(map(len, lines))
    ids = torch.tensor([[0] * (width - len(line)) + line for line in lines])
    mask = torch.tensor([[0] * (width - len(line)) + [1] * len(line) for line in lines])
    items = [[part for part in row if not isinstance(part, list)] for row in rows]
    media = recipe.media(model, items) if any(items) else {}
    return on_device(model, {"input_ids": ids, "attention_mask": mask, **recipe.types(model, ids), **media})
