"""Packed caches against the same model on their dequantized keys and values, at or near exact ones' tolerance."""

import pytest
import torch

import cachekit
from cachekit.engine import chunks
from tests.dequantized import DEFAULTS, Trail
from tests.helpers import KINDS, LAYERS, PACKED, Counting, close, fed, forwards, left_padded, tokens
from tests.shallow import shallow

SETTINGS = {
    "default": {},
    "2": {"nbits": 2},
    "k4v2": {"key_bits": 4, "value_bits": 2},
    "fp8": {"backend": "fp8", "nbits": 8},
    "small": PACKED,  # 8 bits
}
PACKING = [layer for layer, memory in KINDS if memory == "packed"]
WITH_MORE = ("indexed", "hybrid", "hybrid-sliding")  # other state must stay in step with their blocks
MODELS = LAYERS | {"mixed": ("qwen2", 56)}  # a sliding and a full layer, with no experts to slow it


@pytest.fixture(autouse=True)
def whole_batches(monkeypatch):
    """The oracle repeats whole rectangles, so pad as on an accelerator. test_sharing.py has the rows that go alone."""
    monkeypatch.setattr(chunks, "UNPADDED_DEVICES", set())


def cases(*pairs):
    return pytest.mark.parametrize(("layer", "setting"), pairs)


class Run:
    """A model, a setting, and the logits that states gave by their length."""

    def __init__(self, layer, setting, **options):
        config, (name, window) = SETTINGS[setting], MODELS[layer]
        self.block, self.recent = ((DEFAULTS | config)[key] for key in ("q_group_size", "residual_length"))
        # Large blocks gain only in a wider window.
        window = 256 if window > 8 and self.block == 64 else window
        self.model = shallow(name, window)
        self.options = {"cache_implementation": "quantized", "cache_config": config, **options}
        self.trail, self.logits = Trail(self.model, config), {}
        # A length at which a block falls due. Every window has wrapped around by then.
        self.due = (5 if self.block == 64 else 10) * self.block + self.recent

    def mask(self, length, *pads):
        return left_padded(length, *pads)

    def prefill(self, length, *pads):
        state = cachekit.prefill(self.model, tokens(len(pads), length), self.mask(length, *pads), **self.options)
        return self.note(state)

    def feed(self, state, *sizes):
        for size in sizes:
            new = tokens(len(state.tokens), size, seed=1000 + state.length)
            state.step(new[:, 0]) if size == 1 else state.extend(new)
            self.note(state)

    def note(self, state):
        self.logits = {length: logits for length, logits in self.logits.items() if length < state.length}
        self.logits[state.length] = state.logits
        return state

    def select(self, rows):
        self.trail.select(rows)
        self.logits = {length: logits[rows] for length, logits in self.logits.items()}

    def check(self, state):
        expected = self.trail.replay(state.cache, state.tokens, state.attention_mask)
        for length, logits in self.logits.items():
            close(logits, expected[:, length - 1], self.trail.noise)


@pytest.mark.slow
@cases(
    *((layer, "small") for layer in PACKING),
    *((layer, "default") for layer in ("mixed", "chunked", "latent", "indexed", "hybrid")),
    *(("full", setting) for setting in ("2", "k4v2", "fp8")),
)
def test_steps_and_extends_across_block_boundaries(layer, setting):
    run = Run(layer, setting)
    with run.trail.recording():
        # The second row's first tokens lie on both sides of a boundary.
        state = run.prefill(run.due - 2, 0, run.block - 2)
        # The long extend starts with a block due, and passes another.
        run.feed(state, 1, 1, 1, run.block - 3, 2, max(run.block, 17) + 3, 1, 16, 1)
    run.check(state)


@cases(("full", "default"), ("mixed", "small"))
def test_a_reserved_cache_packs_its_first_block_in_a_step(layer, setting):
    run = Run(layer, setting, max_cache_len=200)
    with run.trail.recording():
        state = run.prefill(run.block + run.recent - 2, 0, 3)
        run.feed(state, 1, 1, 1, 1)
    run.check(state)


@cases(("mixed", "default"), *((layer, "small") for layer in WITH_MORE))
def test_select_fork_save_and_load(layer, setting, tmp_path):
    run = Run(layer, setting)
    with run.trail.recording():
        state = run.prefill(run.due - 2, 0, run.block + 3)
        for rows in ([1, 0], [1, 1, 0]):  # in place, then into new memory
            state.select(rows)
            run.select(rows)
            run.feed(state, 1)
        fork = state.fork(2)
        run.select([0, 0, 1, 1, 2, 2])
    state.extend(tokens(3, run.block + 17))  # must not reach the fork
    with run.trail.recording():
        fork.save(tmp_path / "state")  # with a block due
        run.feed(fork, 1)
        run.check(fork)
        state = run.note(cachekit.load(tmp_path / "state", run.model))
        run.feed(state, 1, run.block + 17)
    run.check(state)


@cases(("full", "default"), ("mixed", "default"), *((layer, "small") for layer in WITH_MORE))
def test_rewinds_among_exact_tokens_and_into_blocks(layer, setting):
    run = Run(layer, setting)
    with run.trail.recording():
        state = run.prefill(run.due - 2, 0, run.block)  # so that both rows go back to the same column
        run.feed(state, run.block + 20, 1, 1)
        for length in (state.length - 1, run.due + 1, 2 * run.block + run.recent + 3):
            state.rewind(length)
            run.logits.clear()  # what is recomputed sees more of the past rounded
            run.feed(run.note(state), 1)
            run.check(state)


@cases(("full", "default"), ("mixed", "small"), ("hybrid", "small"), ("indexed", "small"))
def test_the_prefix_store(layer, setting):
    run, store = Run(layer, setting), cachekit.PrefixCache(1 << 28)
    first = tokens(1, run.due + 3)
    longer = torch.cat([first, tokens(1, run.block + 20, seed=1)], 1)
    edited = torch.cat([longer[:, :-21], tokens(1, 9, seed=2)], 1)
    with run.trail.recording():
        for hits, ids in enumerate((first, longer, edited)):
            with forwards(run.model) as seen:
                state = run.note(store.prefill(run.model, ids, **run.options))
            assert store.hits == hits and (not hits or fed(seen) < ids.shape[1] / 2)
        run.feed(state, 1)
    run.check(state)


@cases(("mixed", "default"), *((layer, "small") for layer in WITH_MORE))
def test_patched_generate_cold_then_warm(layer, setting):
    run = Run(layer, setting)
    ids, given, found = tokens(2, run.due - 2), run.options, []
    with cachekit.patch(), run.trail.recording():
        for count in (4, 2):
            mask = run.mask(ids.shape[1], 0, 5)
            result = run.model.generate(
                ids,
                attention_mask=mask,
                max_new_tokens=count,
                return_dict_in_generate=True,
                output_logits=True,
                **given,
            )
            assert isinstance(result.cache, cachekit.Cache)
            found += enumerate(result.logits, ids.shape[1] - 1)
            ids, given = torch.cat([result.sequences, tokens(2, 20, seed=1)], 1), {"cache": result.cache}
    held = result.sequences[:, :-1]
    expected = run.trail.replay(result.cache, held, run.mask(held.shape[1], 0, 5))
    for column, logits in found:
        close(logits, expected[:, column], run.trail.noise)


@pytest.mark.slow
def test_a_compiled_step():
    compiler = Counting()
    run = Run("mixed", "default", compile_config=compiler.config)
    with run.trail.recording():
        state = run.prefill(run.due - 2, 0, 5)
    for _ in range(5):
        for index, held in enumerate(state.cache.layers):  # a graph does not call `update`
            run.trail.note(state.cache, index, held.keys[:, :, -1:], held.values[:, :, -1:])
        run.feed(state, 1)
    assert compiler.runs >= 5
    run.check(state)


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="a rewind recomputes only the block that it cuts")
def test_the_newest_tokens_are_exact_after_a_rewind():
    model, ids = shallow("llama"), tokens(1, 200)
    state = cachekit.prefill(model, ids, cache_implementation="quantized")
    state.rewind(130)
    exact = cachekit.prefill(model, ids[:, :130])
    close(*(each.cache.layers[0].keys[:, :, -80:] for each in (state, exact)))
