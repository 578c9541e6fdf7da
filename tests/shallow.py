"""Models of two layers, for tests that take many forwards, and a way to count those."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import torch.nn.functional as F

from tests import zoo
from tests.helpers import tiny


@cache
def shallow(name, window=8, vocab=zoo.VOCAB, seed=0):
    """The second layer shows what the first one's attention got wrong. Shared between tests, so never change it."""
    fields = {"num_hidden_layers": 2, "vocab_size": vocab}
    if kinds := vars(tiny(name).config).get("layer_types"):
        fields["layer_types"] = kinds[:2]
    return zoo.tiny_model(name, window=window, seed=seed, **fields)


@contextmanager
def embedded(model):
    """Collects the number of tokens in each forward. It sets no hook, so the model looks untouched."""
    counts, embed, weight = [], F.embedding, model.get_input_embeddings().weight

    def counting(ids, table, *args, **kwargs):
        if table is weight:
            counts.append(ids.shape[1])
        return embed(ids, table, *args, **kwargs)

    with mock.patch.object(F, "embedding", counting):
        yield counts
