"""Vision models that take images as `[..., channels, height, width]`."""

import torch

from tests.media_zoo.recipe import Inline, every, noise
from tests.zoo import IMAGE_TOKEN

VISION = {"image_size": 16, "patch_size": 8, "num_hidden_layers": 2}


def placeholders(count):
    return lambda model: [IMAGE_TOKEN] * count


def pixels(model, rows):
    return {"pixel_values": torch.stack([noise(item, 3, 16, 16) for item in every(rows)])}


RECIPES = {
    "llava": Inline(
        fields={"vision_config": VISION, "image_token_index": IMAGE_TOKEN}, tokens=placeholders(4), media=pixels
    ),
}
UNBUILT = {}
