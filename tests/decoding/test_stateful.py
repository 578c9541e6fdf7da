"""Random sequences of every operation, some of them interrupted, against the oracle."""

from contextlib import nullcontext, suppress
from tempfile import TemporaryDirectory

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import cachekit
from tests.helpers import close, every_kind, failing, left_padded, oracle, set_up, tokens

seeds = st.integers(0, 999)
failures = st.sampled_from([None, None, 0, 1])


class Conversation(RuleBasedStateMachine):
    """Keeps its own `ids` and `mask`, so that the state's are checked too."""

    def __init__(self, kind):
        super().__init__()
        self.model, options, self.tolerance = set_up(kind)
        self.options = {**options, "prefill_chunk_size": 19}
        self.store = cachekit.PrefixCache(10**7)

    def failing(self, after):
        return nullcontext() if after is None else failing(self.model, after)

    def append(self, ids, mask):
        self.ids, self.mask = torch.cat([self.ids, ids], 1), torch.cat([self.mask, mask.long()], 1)

    @initialize(length=st.sampled_from([6, 30, 70]), pad=st.sampled_from([0, 0, 4]))
    def start(self, length, pad):
        self.ids, self.mask = tokens(2, length), left_padded(length, 0, pad)
        self.state = self.store.prefill(self.model, self.ids, self.mask, **self.options)

    @rule(count=st.sampled_from([1, 2, 9, 25]), ragged=st.booleans(), seed=seeds, failure=failures)
    def extend(self, count, ragged, seed, failure):
        ids = tokens(len(self.ids), count, seed)
        mask = ids % 3 > 0 if ragged else ids > 0
        with suppress(KeyboardInterrupt), self.failing(failure):
            self.state.extend(ids, mask)
            self.append(ids, mask)

    @rule(seed=seeds, failure=failures)
    def step(self, seed, failure):
        ids = tokens(len(self.ids), 1, seed)
        with suppress(KeyboardInterrupt), self.failing(failure):
            self.state.step(ids[:, 0])
            self.append(ids, ids > 0)

    @rule(count=st.integers(1, 12), failure=failures)
    def decode(self, count, failure):
        with suppress(KeyboardInterrupt), self.failing(failure):
            live = ~self.state.finished
            for token in cachekit.decode(self.state, max_new_tokens=count, eos_token_id=list(range(3, 20))):
                self.append(token[:, None], live[:, None])
                live = ~self.state.finished

    @rule(back=st.sampled_from([0, 1, 3, 12, 40]))
    def rewind(self, back):
        length = max(self.ids.shape[1] - back, 5)
        self.state.rewind(length)
        self.ids, self.mask = self.ids[:, :length], self.mask[:, :length]

    @rule(picks=st.lists(st.integers(0, 5), min_size=1, max_size=3), fork=st.booleans())
    def select(self, picks, fork):
        rows = [pick % len(self.ids) for pick in picks]
        self.state = self.state.fork(2) if fork else self.state
        self.state.select([2 * row + 1 for row in rows] if fork else rows)
        self.ids, self.mask = self.ids[rows], self.mask[rows]

    @rule()
    def save_and_load(self):
        with TemporaryDirectory() as folder:
            self.state.save(f"{folder}/state")
            self.state = cachekit.load(f"{folder}/state", self.model)

    @rule(seed=seeds, back=st.integers(1, 5), stored=st.booleans(), failure=failures)
    def edit(self, seed, back, stored, failure):
        ids = self.ids.clone()
        ids[:, -back] = tokens(len(ids), 1, seed)[:, 0]
        with suppress(KeyboardInterrupt), self.failing(failure):
            if stored:
                self.state = self.store.prefill(self.model, ids, self.mask, **self.options)
            else:
                self.state = cachekit.prefill(self.model, ids, self.mask, cache=self.state.fork().cache)
            self.ids = ids

    @rule(beams=st.sampled_from([1, 2]))
    def generate(self, beams):
        result = self.state.generate(
            max_new_tokens=2, num_beams=beams, return_dict_in_generate=True, output_logits=True
        )
        close(result.logits[0][::beams], oracle(self.model, self.ids, self.mask), self.tolerance)

    @rule()
    def read(self):
        close(self.state.logits, oracle(self.model, self.ids, self.mask), self.tolerance)

    @invariant()
    def keeps_its_tokens(self):
        assert torch.equal(self.state.tokens, self.ids) and torch.equal(self.state.attention_mask, self.mask)

    def teardown(self):
        if hasattr(self, "state"):
            self.read()


@every_kind
def test_any_mix_of_operations_matches_the_oracle(kind, pytestconfig):
    examples = pytestconfig.getoption("--examples")
    run_state_machine_as_test(
        lambda: Conversation(kind), settings=settings(max_examples=examples, stateful_step_count=12)
    )
