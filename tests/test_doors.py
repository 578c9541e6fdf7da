"""Requests, states and patched calls share one store and one folder, while the model changes and prompts overflow.

Each result must be the oracle's for the model that it was asked of, or an error.
"""

import random
import warnings
from contextlib import ExitStack, nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model

import cachekit
from cachekit import Batcher, CacheError, PrefixCache
from tests import zoo
from tests.batching.helpers import ids
from tests.helpers import LOGITS, served

BAD = 125
STEMS = [ids(70, seed) for seed in range(2)]


def build(name):
    """Two adapters, and a token that overflows."""
    model = zoo.tiny_model(name, num_hidden_layers=2)
    model.get_input_embeddings().weight[BAD] = torch.inf
    model.generation_config.suppress_tokens = [BAD]
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    model = get_peft_model(model, config, "a")
    model.add_adapter("b", config)
    return model.eval()


class World:
    def __init__(self, name, folder, seed):
        self.model, self.folder, self.random = build(name), folder, random.Random(seed)
        self.layer = self.model.get_base_model().model.layers[0]
        self.weight = self.layer.self_attn.k_proj.weight
        self.first = self.weight.clone()
        self.adapter, self.steering, self.autocast, self.tenant, self.weights = "a", 0, False, None, 0
        self.hook = self.reply = None
        self.requests, self.states, self.seen = [], [], {}
        self.checks = self.hits = 0
        self.restart()

    # What changes.

    def restart(self):
        """As another process would begin."""
        self.finish_requests()
        self.store = PrefixCache(self.random.choice([0, 1e8]), directory=self.folder)
        self.batcher = Batcher(self.model, prefix_cache=self.store, max_rows=2, max_new_tokens=3)

    def write_weights(self):
        self.weights = self.random.choice([own for own in range(3) if own != self.weights])
        new = self.first.clone()
        new[slice(None) if self.weights == 1 else 9] += 0.5 * bool(self.weights)
        self.random.choice([self.weight.data.copy_, self.weight.copy_])(new)

    def switch_adapter(self):
        self.adapter = self.random.choice("ab")
        self.model.set_adapter(self.adapter)

    def steer(self):
        self.hook = self.hook and self.hook.remove()
        self.steering = by = self.random.choice([0, 0, 1, 2])
        if by:
            self.hook = self.layer.register_forward_hook(lambda module, args, output: output.roll(by, -1))

    def switch_autocast(self):
        self.autocast = not self.autocast and self.random.random() < 0.5

    def switch_tenant(self):
        self.tenant = self.random.choice([None, "one", "two"])

    @property
    def setup(self):
        return self.adapter, self.steering, self.autocast, self.weights

    def run(self, action):
        """A scope is the caller's word for the hook, so its name has the strength."""
        name = self.tenant and (self.tenant, self.steering)
        with ExitStack() as stack:
            stack.enter_context(torch.autocast("cpu", enabled=self.autocast))
            stack.enter_context(self.store.scope(name) if name else nullcontext())
            action()
            self.store.flush()

    # The oracle.

    def prompt(self):
        row = self.random.choice(STEMS)[: self.random.choice([40, 70])] + ids(2, self.random.randrange(3))
        return row + [BAD, 7] * (self.random.random() < 0.2)

    def logprobs(self, row):
        return self.model(input_ids=torch.tensor([row]), use_cache=False).logits[0].float().log_softmax(-1)

    def check(self, found, row):
        expected = self.logprobs(row)[-1]
        found = found.float().log_softmax(-1)
        if self.autocast:  # as near to the oracle as that is to float32
            with torch.autocast("cpu", enabled=False):
                tolerance = 3 * (self.logprobs(row)[-1] - expected).nan_to_num().abs().max()
        torch.testing.assert_close(found, expected, atol=tolerance if self.autocast else 1e-3, rtol=0, equal_nan=True)
        self.checks += 1

    def note_use(self, row, reused):
        """A hit needs an earlier call of the same tenant."""
        assert not reused or row[0] in self.seen.get(self.tenant, ())
        self.seen.setdefault(self.tenant, set()).add(row[0])
        self.hits += bool(reused)

    # The doors.

    def prefill(self):
        row, before = self.prompt(), self.store.tokens_reused
        self.states.append(state := self.store.prefill(self.model, torch.tensor([row])))
        self.note_use(row, self.store.tokens_reused - before)
        self.check(state.logits[0], row)

    def generate(self):
        row, change = self.prompt(), self.random.choice([None, None, self.write_weights, self.switch_adapter])
        expected = self.logprobs(row)[-1]

        def processor(history, scores):
            change() if change and history.shape[1] == len(row) + 1 else None
            return scores

        with served(prefix_cache=self.store) if not self.steering else cachekit.patch(prefix_cache=self.store) as patch:
            given = {"input_ids": torch.tensor([row]), "logits_processor": [processor], "max_new_tokens": 4}
            result = self.model.generate(**given, **LOGITS)
        self.note_use(row, patch.calls[-1].reused)
        if not change:
            self.check(result.logits[-1][0], result.sequences[0, :-1].tolist())
        elif not self.autocast:
            torch.testing.assert_close(result.logits[0][0].log_softmax(0), expected, atol=1e-3, rtol=0, equal_nan=True)
        self.reply = result.sequences

    def ask_about_a_reply(self):
        """Two models may have had a part in it."""
        if (row := self.reply) is not None:
            self.note_use(row[0].tolist(), 0)
            self.check(self.store.prefill(self.model, row).logits[0], row[0].tolist())

    def save_and_load(self):
        """An old state may have met any model since. What comes back from a file must be this one's."""
        if self.states:
            state = self.random.choice(self.states)
            try:
                state.step([4]) if self.random.random() < 0.5 else None
                state.save(self.folder / "state")
            except CacheError:
                pass
        try:
            state = cachekit.load(self.folder / "state", self.model)
        except CacheError:
            return
        state.rewind(40)
        self.check(state.logits[0], state.tokens[0].tolist())

    def add_request(self):
        self.note_use(row := self.prompt(), 0)
        self.requests.append((self.batcher.add(row, logprobs=0), row, self.setup[:2], set()))

    def step_requests(self):
        before = [len(request.tokens) + bool(request.job.started) for request, *_ in self.requests]
        self.batcher.step()
        for (request, row, asked, setups), count in zip(list(self.requests), before, strict=True):
            if request.job.started and not count:
                assert asked == self.setup[:2]
            setups.update([self.setup] if request.job.started else [])
            if request.finish_reason:
                self.requests.remove((request, row, asked, setups))
                self.check_request(request, row, setups)

    def check_request(self, request, row, setups):
        if request.error is not None:
            assert isinstance(request.error, CacheError)
        elif setups == {self.setup} and not self.autocast:  # or it went on with old keys, after a warning
            expected = self.logprobs(row + request.tokens)[len(row) - 1 : -1][range(3), request.tokens]
            torch.testing.assert_close(torch.tensor(request.logprobs), expected, atol=1e-3, rtol=0, equal_nan=True)
            self.checks += 1

    def finish_requests(self):
        while self.requests:
            self.step_requests()


CHANGES = ["restart", "write_weights", "switch_adapter", "steer", "switch_autocast", "switch_tenant"]
DOORS = ["prefill", "generate", "ask_about_a_reply", "save_and_load", *["add_request", "step_requests"] * 2]


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_each_result_is_the_oracles_for_the_model_that_it_was_asked_of(name, tmp_path, pytestconfig):
    checks = hits = 0
    for seed in range(max(pytestconfig.getoption("--examples") // 2, 1)):
        world = World(name, tmp_path / str(seed), seed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(80):
                names = CHANGES if world.random.random() < 0.25 else [*DOORS, "finish_requests"]
                world.run(getattr(world, world.random.choice(names)))
        checks, hits = checks + world.checks, hits + world.hits
    assert checks > 20 and hits > 2
