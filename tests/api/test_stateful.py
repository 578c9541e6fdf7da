"""Random sequences of every operation against the oracle. Some are interrupted, in the model or at any line of ours."""

import sys
import weakref
from contextlib import nullcontext
from tempfile import TemporaryDirectory

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import cachekit
from cachekit.engine import chunks
from cachekit.graphs import capture, replay
from tests.graphs.stand_in import Device
from tests.graphs.test_replay import capturable
from tests.helpers import GROWING, LOGITS, close, every_kind, failing, left_padded, oracle, set_up, tokens
from tests.interrupts import at_line

pytestmark = pytest.mark.slow
seeds = st.integers(0, 999)
# A number is the line of cachekit's code, counted as it runs. A short call may end before it.
failures = st.sampled_from([None, None, None, "first", "second"]) | st.integers(1, 3000) | st.integers(1, 400)


class Conversation(RuleBasedStateMachine):
    """Keeps its own `ids` and `mask`, so that the state's are checked too."""

    def __init__(self, model, options, tolerance, patches):
        super().__init__()
        self.model, self.tolerance, self.patches = model, tolerance, patches
        self.options = {**options, "prefill_chunk_size": 19}
        self.store = cachekit.PrefixCache(10**7)

    def attempt(self, failure, action, ids=None, mask=None):
        """After an interrupt the state is as it was or, if it came at the very end, as `action` leaves it."""
        in_model = failing(self.model, failure == "second") if isinstance(failure, str) else nullcontext()
        try:
            with in_model:
                at_line(failure if isinstance(failure, int) else sys.maxsize, action)
        except KeyboardInterrupt:
            if ids is None or isinstance(failure, str) or not self.has(ids, mask):
                return
        if ids is not None:
            self.ids, self.mask = ids, mask

    def has(self, ids, mask):
        return torch.equal(self.state.tokens, ids) and torch.equal(self.state.attention_mask, mask)

    def longer(self, ids, mask):
        return torch.cat([self.ids, ids], 1), torch.cat([self.mask, mask.long()], 1)

    @initialize(length=st.sampled_from([6, 30, 70]), pad=st.sampled_from([0, 0, 4]), accelerator=st.booleans())
    def start(self, length, pad, accelerator):
        """As on an accelerator, prompts are padded and steps replay a graph."""
        self.patches.setattr(chunks, "UNPADDED_DEVICES", set() if accelerator else {"cpu"})
        self.patches.setitem(capture.CAPTURERS, "cpu", Device(self.patches).capture)
        if not accelerator:
            self.patches.delitem(capture.CAPTURERS, "cpu")
        self.ids, self.mask = tokens(2, length), left_padded(length, 0, pad)
        self.state = self.store.prefill(self.model, self.ids, self.mask, **self.options)

    @rule(count=st.sampled_from([1, 2, 9, 25]), ragged=st.booleans(), seed=seeds, failure=failures)
    def extend(self, count, ragged, seed, failure):
        ids = tokens(len(self.ids), count, seed)
        mask = ids % 3 > 0 if ragged else ids > 0
        self.attempt(failure, lambda: self.state.extend(ids, mask), *self.longer(ids, mask))

    @rule(seed=seeds, failure=failures)
    def step(self, seed, failure):
        ids = tokens(len(self.ids), 1, seed)
        self.attempt(failure, lambda: self.state.step(ids[:, 0]), *self.longer(ids, ids > 0))

    @rule(count=st.integers(1, 12), failure=failures)
    def decode(self, count, failure):
        def run():
            live = ~self.state.finished
            for token in cachekit.decode(self.state, max_new_tokens=count, eos_token_id=list(range(3, 20))):
                self.ids, self.mask = self.longer(token[:, None], live[:, None])
                live = ~self.state.finished

        self.attempt(failure, run)
        if isinstance(failure, int) and not self.has(self.ids, self.mask):  # just before a token was yielded
            self.ids, self.mask = self.longer(self.state.tokens[:, -1:], self.state.attention_mask[:, -1:])

    @rule(back=st.sampled_from([0, 1, 3, 12, 40]), failure=failures)
    def rewind(self, back, failure):
        length = max(self.ids.shape[1] - back, 5)
        self.attempt(failure, lambda: self.state.rewind(length), self.ids[:, :length], self.mask[:, :length])

    @rule(picks=st.lists(st.integers(0, 5), min_size=1, max_size=3), fork=st.booleans(), failure=failures)
    def select(self, picks, fork, failure):
        rows = [pick % len(self.ids) for pick in picks]

        def run():
            state = self.state.fork(2) if fork else self.state
            state.select([2 * row + 1 for row in rows] if fork else rows)
            self.state = state

        self.attempt(failure, run, self.ids[rows], self.mask[rows])

    @rule(failure=failures)
    def save_and_load(self, failure):
        def run():
            self.state.save(f"{folder}/state")
            self.state = cachekit.load(f"{folder}/state", self.model)

        with TemporaryDirectory() as folder:
            self.attempt(failure, run)

    @rule(seed=seeds, back=st.integers(1, 5), stored=st.booleans(), failure=failures)
    def edit(self, seed, back, stored, failure):
        ids = self.ids.clone()
        ids[:, -back] = tokens(len(ids), 1, seed)[:, 0]

        def run():
            if stored:
                self.state = self.store.prefill(self.model, ids, self.mask, **self.options)
            else:
                self.state = cachekit.prefill(self.model, ids, self.mask, cache=self.state.fork().cache)

        self.attempt(failure, run, ids, self.mask)

    @rule(beams=st.sampled_from([1, 2]))
    def generate(self, beams):
        result = self.state.generate(max_new_tokens=2, num_beams=beams, **LOGITS)
        close(result.logits[0][::beams], oracle(self.model, self.ids, self.mask), self.tolerance)

    @rule(way=st.sampled_from(["greedy", "beams", "draft", "draft"]), failure=failures)
    def patched_call_on_a_lent_cache(self, way, failure):
        (twin := self.state.fork()).select([0] if way == "draft" else list(range(len(self.ids))))
        cache, (ids, mask) = twin.cache, (tensor[: len(twin.tokens)] for tensor in (self.ids, self.mask))
        ids, mask = torch.cat([ids, ids[:, -5:-2]], 1), torch.cat([mask, torch.ones_like(mask[:, :3])], 1)
        options = {"greedy": {}, "beams": {"num_beams": 2}, "draft": {"prompt_lookup_num_tokens": 4}}[way]
        results = []
        with cachekit.patch(strict=True):
            arguments = {"attention_mask": mask, "cache": cache, "max_new_tokens": 5, **options}
            self.attempt(failure, lambda: results.append(self.model.generate(ids, **arguments)))
        if results:
            ids, mask = results[0], torch.cat([mask, torch.ones_like(results[0][:, mask.shape[1] :])], 1)
        close(
            cachekit.prefill(self.model, ids, mask, cache=cache).logits, oracle(self.model, ids, mask), self.tolerance
        )

    @rule()
    def read(self):
        close(self.state.logits, oracle(self.model, self.ids, self.mask), self.tolerance)

    @invariant()
    def keeps_its_tokens(self):
        assert self.has(self.ids, self.mask)

    def teardown(self):
        if hasattr(self, "state"):
            self.read()


@every_kind
@pytest.mark.filterwarnings("error:cachekit")
def test_any_mix_of_operations_matches_the_oracle(kind, pytestconfig, monkeypatch):
    model, options, tolerance = set_up(kind)
    model = model if kind[0] in GROWING else capturable(model)
    monkeypatch.setattr(replay, "_replays", weakref.WeakKeyDictionary())
    limits = settings(max_examples=pytestconfig.getoption("--examples"), stateful_step_count=12)
    run_state_machine_as_test(lambda: Conversation(model, options, tolerance, monkeypatch), settings=limits)
