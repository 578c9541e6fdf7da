"""What is a change to a model, and what only looks like one."""

import threading
import time

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import cachekit
from cachekit import Batcher, CacheError, PrefixCache
from cachekit.model.profile import Profile
from tests import zoo
from tests.helpers import assert_right, greedy, lora, tokens, watching

IDS = tokens(1, 40)
ROW = IDS[0].tolist()
pytestmark = pytest.mark.filterwarnings("error:The model's")


def small(name="llama", **fields):
    return zoo.tiny_model(name, num_hidden_layers=2, **fields)


def reused(model, calls=3):
    store = PrefixCache(1e8)
    with store.scope("mine"):
        for call in range(calls):
            store.prefill(model, torch.cat([IDS, tokens(1, 3 + call) * 0 + call], 1))
    return store.tokens_reused


def toggle_checkpointing(model):
    model.gradient_checkpointing_enable()
    model.gradient_checkpointing_disable()


def record_once(model):
    with model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: setattr(module, "seen_last", out)):
        model(IDS)


HARMLESS = {
    "training without dropout": lambda model: model.train(),
    "checkpointing on and off": toggle_checkpointing,
    "a time": lambda model: setattr(model, "last_used", time.time()),
    "a lock": lambda model: setattr(model.model.layers[0], "mutex", threading.Lock()),
    "what a hook has left": record_once,
}


@pytest.mark.parametrize("change", HARMLESS)
def test_a_state_does_not_mind_what_no_forward_reads(change, tmp_path):
    state = cachekit.prefill(model := small(), IDS)
    HARMLESS[change](model)
    state.step(torch.tensor([4]))
    state.save(tmp_path / "state")
    assert_right(other := small(), cachekit.load(tmp_path / "state", other))


def test_training_mode_counts_where_there_is_dropout():
    state = cachekit.prefill(model := small(attention_dropout=0.1), IDS)
    model.train()
    with pytest.warns(UserWarning, match="training changed"):
        state.step(torch.tensor([4]))


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text", "qwen3_5_text", "mixtral", "mamba2", "jamba"])
def test_no_attribute_of_transformers_own_is_taken_for_a_stray(name):
    assert Profile(zoo.tiny_model(name)).watch.walk.strays == set()


@pytest.mark.parametrize("edit", [lambda m: m.resize_token_embeddings(140, mean_resizing=False), "pad"])
def test_a_file_opens_with_the_checkpoint_of_an_edited_model(edit, tmp_path):
    model = small()
    edit(model) if callable(edit) else setattr(model.config, "pad_token_id", 2)
    cachekit.prefill(model, IDS).save(tmp_path / "state")
    model.save_pretrained(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_right(again, cachekit.load(tmp_path / "state", again))


def test_a_hook_that_records_on_its_module_keeps_its_hits():
    mlp = (model := small()).model.layers[0].mlp
    mlp.register_forward_hook(lambda module, args, out: setattr(module, "seen_last", out))
    assert reused(model) == 80
    mlp.seen_all = []
    mlp.register_forward_hook(lambda module, args, out: module.seen_all.append(out))
    assert reused(model) >= 40 and reused(model) == 80


def test_8_bit_weights_keep_their_hits(tmp_path):
    small(hidden_size=128).save_pretrained(tmp_path)
    bits = BitsAndBytesConfig(load_in_8bit=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=bits, device_map="cpu")
    model(IDS)  # the first moves the scales
    assert reused(model) == 80


def test_a_method_that_is_replaced_on_one_module_is_foreign_code():
    (store := PrefixCache(1e8)).prefill(model := small("gemma"), IDS)
    model.model.layers[0].input_layernorm._norm = lambda hidden: hidden * 3
    with pytest.warns(UserWarning, match="a replaced _norm"):
        assert_right(model, store.prefill(model, IDS))


class Scaled(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.register_buffer("_factor", torch.tensor(factor), persistent=False)

    def forward(self, weight):
        return weight * self._factor


def by_hook(model, strength):
    calls = 0

    def steer(module, args, out):
        nonlocal calls
        calls += 1
        return out + strength

    model.model.layers[0].register_forward_hook(steer)
    return model


def by_buffer(model, strength):
    torch.nn.utils.parametrize.register_parametrization(model.model.layers[0].mlp.up_proj, "weight", Scaled(strength))
    return model


@pytest.mark.parametrize("steered", [by_hook, by_buffer])
def test_a_file_is_refused_beside_the_same_code_with_another_strength(steered, tmp_path):
    cachekit.prefill(steered(small(), 1.0), IDS).save(tmp_path / "state")
    assert_right(same := steered(small(), 1.0), cachekit.load(tmp_path / "state", same))
    with pytest.raises(CacheError, match=r"strength|_factor"):
        cachekit.load(tmp_path / "state", steered(small(), 3.0))


def reloaded(model, folder):
    model.save_pretrained(folder)
    model.load_adapter(folder / "b", "a")


@pytest.mark.parametrize("change", [reloaded, lambda model, folder: model.merge_adapter(["b"])])
def test_a_waiting_request_fails_if_its_adapters_name_comes_to_mean_another(change, tmp_path):
    request = (batcher := Batcher(model := lora(), max_new_tokens=3)).add(ROW)
    change(model, tmp_path)
    model.eval()
    batcher.run()
    assert request.tokens == [] and "adapter changed" in str(request.error)


def test_a_waiting_request_fails_if_its_hooks_setting_changes():
    layer = (model := small()).model.layers[0]
    layer.my_strength = 0.0
    layer.register_forward_hook(lambda module, args, out: out + module.my_strength)
    request = (batcher := Batcher(model, max_new_tokens=3)).add(ROW)
    layer.my_strength = 3.0
    batcher.run()
    assert request.tokens == [] and "hooks changed" in str(request.error)


@pytest.mark.filterwarnings("ignore:The model's")
@pytest.mark.parametrize("door", ["state", "batcher"])
def test_an_adapter_that_is_switched_off_and_on_within_a_forward_leaves_nothing_in_the_store(door):
    """As another thread would."""
    model, store = lora(), PrefixCache(1e8)
    with watching(
        model.get_base_model(),
        lambda *_: [model.base_model.disable_adapter_layers(), model.base_model.enable_adapter_layers()],
    ):
        store.prefill(model, IDS) if door == "state" else list(
            Batcher(model, prefix_cache=store, max_new_tokens=2).add(ROW)
        )
    store.prefill(model, IDS)
    assert store.tokens_reused == 0
    store.prefill(model, IDS)
    assert store.tokens_reused > 0


def with_sparse_weight(model):
    linear = model.model.layers[0].mlp.up_proj
    linear.weight = torch.nn.Parameter(linear.weight.detach().to_sparse_csr(), requires_grad=False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "add",
    [
        with_sparse_weight,
        lambda model: model.model.register_buffer("graph", torch.eye(4).to_sparse()),
        lambda model: model.add_module("value_head", torch.nn.LazyLinear(1)),
    ],
)
def test_tensors_without_an_address_do_no_harm(add):
    add(model := small())
    assert_right(model, cachekit.prefill(model, IDS))
    with cachekit.patch():
        assert model.generate(IDS, max_new_tokens=3).tolist() == greedy(model, IDS, 3).tolist()
