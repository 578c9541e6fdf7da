"""Models of two layers, for tests that take many forwards."""

from functools import cache

from tests import zoo


@cache
def shallow(name, window=8, vocab=zoo.VOCAB, seed=0):
    """The second layer shows what the first one's attention got wrong. Shared between tests, so never change it."""
    fields = {"num_hidden_layers": 2, "vocab_size": vocab}
    if kinds := vars(zoo.tiny_model(name).config).get("layer_types"):
        fields["layer_types"] = kinds[:2]
    return zoo.tiny_model(name, window=window, seed=seed, **fields)
