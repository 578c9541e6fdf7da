import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cachekit.engine.tree import Tree
from cachekit.prompts.prompt import common_length

words = st.lists(st.integers(0, 2), min_size=1, max_size=7).map(tuple)


def nodes(tree):
    return 1 + sum(map(nodes, tree.children.values()))


@settings(max_examples=200)
@given(st.lists(words, max_size=30), words)
def test_the_tree_finds_what_a_scan_would(toggled, query):
    tree, held = Tree(), set()
    for word in toggled:
        tree.remove(np.array(word)) if word in held else tree.put(np.array(word), word)
        held ^= {word}
    length, within, beyond = tree.match(np.array(query))
    assert length == max((common_length(np.array(word), np.array(query)) for word in held), default=0)
    assert within == sorted(word for word in held if query[: len(word)] == word)
    assert not length or (beyond or within[-1])[:length] == query[:length]
    assert nodes(tree) <= max(2 * len(held), 1)
