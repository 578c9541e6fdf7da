import sys

import torch
import transformers

from tests.media_zoo import CLASSES, RECIPES, UNBUILT, prompt, text, tiny_model
from tests.media_zoo.recipe import Inline

OPTIONS = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def check(name):
    """A model that ignored an input would hide a cache that loses it."""
    model, recipe = tiny_model(name), RECIPES[name]

    def logits(inputs):
        found = model.generate(**inputs, **OPTIONS).logits[0]
        assert found.isfinite().all(), "the logits are not finite"
        return found

    if isinstance(recipe, Inline):
        start, middle, end = text(3), text(4, 1), text(5, 2)
        rows = [[start, 0, middle, 1, end], [start, 2, middle, 1, end], [start, 0, middle, 2, end]]
        first, *others = (logits(prompt(name, model, row)) for row in [*rows, [start, 0, text(4, 3), 1, end]])
        logits(prompt(name, model, [start, 0, middle], [start, 1, middle, end]))
    else:
        first, *others = (logits(recipe.inputs(model, [seed], False)) for seed in (0, 1))
        logits(recipe.inputs(model, [0, 1], True))
    assert min((first - other).abs().max() for other in others) > 0.02, "an input hardly changes the logits"


def main(names):
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    faults = {} if names else dict.fromkeys(CLASSES.keys() - RECIPES.keys() - UNBUILT.keys(), "it has no recipe")
    for name in names or RECIPES:
        try:
            check(name)
        except Exception as error:
            faults[name] = f"{type(error).__name__}: {error}"[:300]
    for name, fault in sorted(faults.items()):
        print(name, fault, sep=": ")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
