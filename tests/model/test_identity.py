"""Keys are shared, kept and saved only under the identity of the model that made them."""

import copy
import gc
import pickle
import shutil
import sys
import warnings
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask, sliding_window_causal_mask_function
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

import cachekit
from cachekit import Batcher, CacheError, PrefixCache
from cachekit.model import content, foreign, identity
from cachekit.model.profile import Profile
from tests import media_zoo, zoo
from tests.batching.helpers import ids
from tests.fixtures import folders, states
from tests.helpers import assert_right, close, fed, forwards, greedy, lora, oracle, served, tokens

IDS = tokens(1, 40)
ROW = IDS[0].tolist()


def small(**fields):
    return zoo.tiny_model("llama", num_hidden_layers=2, **fields)


def attention(model):
    return model.model.layers[0].self_attn


@contextmanager
def swapped(first, second):
    def swap():
        for one, other in ((first, second.data.clone()), (second, first.data.clone())):
            one.data.copy_(other)

    swap()
    yield
    swap()


@contextmanager
def written(tensor, place=...):
    """Through `.data`, which torch does not count as a write."""
    old = tensor.data.clone()
    tensor.data[place] += 1
    yield
    tensor.data.copy_(old)


@contextmanager
def setting(owner, name, value):
    old = getattr(owner, name, None)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if old is None else setattr(owner, name, old)


@contextmanager
def registered(registry, function=None, **bound):
    registry["sdpa"] = function or partial(registry._global_mapping["sdpa"], **bound)
    try:
        yield
    finally:
        del registry["sdpa"]


NARROW = {"mask_function": sliding_window_causal_mask_function(4), "allow_is_causal_skip": False}
# Each changes a model's keys within a block.
CHANGES = {
    "weights": lambda model: written(attention(model).v_proj.weight),
    "swapped weights": lambda model: swapped(attention(model).k_proj.weight, attention(model).v_proj.weight),
    "buffer": lambda model: written(model.model.rotary_emb.inv_freq),
    "attribute": lambda model: setting(attention(model), "scaling", 1.0),
    "rotary": lambda model: setting(model.model.rotary_emb, "attention_scaling", 2.0),
    "activation": lambda model: setting(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "config": lambda model: setting(model.config, "is_causal", False),
    "function": lambda model: setting(modeling_llama, "rotate_half", lambda x: x),
    "another model's function": lambda model: setting(modeling_llama, "rotate_half", modeling_cohere.rotate_half),
    "torch's function": lambda model: setting(torch.nn.functional, "silu", lambda x, inplace=False: x.tanh()),
}
ALL_CHANGES = CHANGES | {
    "one value": lambda model: written(attention(model).v_proj.weight, (7, 9)),
    "hook": lambda model: attention(model).register_forward_hook(lambda module, args, out: (out[0] + 1, *out[1:])),
    "autocast": lambda model: torch.autocast("cpu"),
    "bound attention": lambda model: registered(ALL_ATTENTION_FUNCTIONS, is_causal=False),
    "bound mask": lambda model: registered(ALL_MASK_ATTENTION_FUNCTIONS, lambda **given: sdpa_mask(**given | NARROW)),
}
quiet = pytest.mark.filterwarnings("ignore:The prefix store was skipped", "ignore:The model's", "ignore:Each request")


@quiet
@pytest.mark.parametrize("change", ALL_CHANGES)
def test_a_changed_model_misses_in_memory_and_in_the_folder_and_leaves_nothing_wrong(change, tmp_path):
    model, store = small(), PrefixCache(1e8, directory=tmp_path / "first")
    store.prefill(model, IDS[:, :20])
    store.flush()
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    with ALL_CHANGES[change](model):
        for own in (PrefixCache(0, directory=tmp_path / "copy"), store):
            own.prefill(model, IDS[:, :30])
            own.flush()
            assert own.hits == 0
    for own in (PrefixCache(0, directory=tmp_path / "copy"), store):
        assert_right(model, own.prefill(model, IDS))
        assert own.tokens_reused == 20


@pytest.mark.parametrize("platform", ["the same", "another"])
@pytest.mark.parametrize("change", ALL_CHANGES)
def test_a_file_is_refused_by_a_changed_model(change, platform, tmp_path, monkeypatch):
    cachekit.prefill(small(), IDS).save(path := tmp_path / "state")
    if platform == "another":
        monkeypatch.setattr(content, "_platform", lambda profile: "another")
    assert_right(model := small(), cachekit.load(path, model))
    # Only a library's own code could tell these from what an upgrade changes.
    is_lenient = platform == "another" and change in ("activation", "torch's function")
    with ALL_CHANGES[change](model), nullcontext() if is_lenient else pytest.raises(CacheError, match="was saved with"):
        cachekit.load(path, model)


def test_a_file_is_refused_by_a_model_with_other_rotary_settings(tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
    cachekit.prefill(small(rope_parameters=yarn), IDS).save(tmp_path / "state")
    for other in ({"attention_factor": 1.0}, {"beta_fast": 2.0}):
        with pytest.raises(CacheError, match="another setting of"):
            cachekit.load(tmp_path / "state", small(rope_parameters=yarn | other))


def test_a_file_opens_after_what_an_upgrade_or_another_device_changes(tmp_path, monkeypatch):
    cachekit.prefill(small(), IDS).save(tmp_path / "state")
    (model := small()).train().set_attn_implementation("eager")
    frequencies = model.model.rotary_emb.inv_freq
    frequencies.copy_(frequencies.nextafter(frequencies + 1))
    assert_right(model, cachekit.load(tmp_path / "state", model))
    monkeypatch.setattr(content.transformers, "__version__", "5.27.99")
    attention(model).new_attribute = model.config.new_key = 3
    for layer in model.model.layers:
        del layer.mlp.hidden_size
    assert_right(model, cachekit.load(tmp_path / "state", model))


@pytest.mark.parametrize("change", [*CHANGES, "autocast"])
def test_a_live_state_goes_on_after_one_warning_and_is_then_nobodys(change, tmp_path):
    state = cachekit.prefill(model := small(), IDS)
    untouched = state.fork()
    # Autocast gives keys of another dtype, but for a device that the model is not on.
    block = torch.autocast("mps") if change == "autocast" else CHANGES[change](model)
    with block, pytest.warns(UserWarning, match="keeps its old keys") as said:
        state.step([4])
        state.step([5])
        assert state.generate(max_new_tokens=2).shape == (1, 44)
        with pytest.raises(CacheError, match="changed after this state was made"):
            untouched.save(tmp_path / "state")
    assert len([own for own in said if "old keys" in str(own.message)]) == 1 + (change != "autocast")
    with pytest.raises(CacheError, match="changed after this state was made"):
        state.save(tmp_path / "state")
    with pytest.raises(CacheError, match="filled by another model"):
        cachekit.prefill(model, state.tokens, cache=state.cache)
    untouched.save(tmp_path / "state")
    assert_right(model, cachekit.load(tmp_path / "state", model))


@pytest.mark.filterwarnings("error")
def test_steered_keys_are_saved_and_loaded_only_beside_the_hook_that_made_all_of_them(tmp_path):
    partly = cachekit.prefill(model := small(), IDS)
    with ALL_CHANGES["hook"](model):
        partly.step([4])
        (whole := cachekit.prefill(model, IDS)).save(tmp_path / "state")
        assert_right(model, cachekit.load(tmp_path / "state", model))
        with pytest.raises(CacheError, match="hooks or other foreign code changed"):
            partly.save(tmp_path / "other")
    with pytest.raises(CacheError, match="hooks or other foreign code changed"):
        whole.save(tmp_path / "other")
    with pytest.raises(CacheError, match=r"saved with a forward hook.*this model has no hooks"):
        cachekit.load(tmp_path / "state", model)


@pytest.mark.filterwarnings("error")
def test_what_a_forward_notes_on_its_model_is_no_change(tmp_path):
    (model := small()).lm_head.register_forward_hook(lambda module, args, output: setattr(module, "seen", output + 0))
    for own in (model, zoo.tiny_model("big_bird"), zoo.tiny_model("xglm", max_position_embeddings=41)):
        (state := cachekit.prefill(own, IDS)).extend(tokens(1, 9))
        state.save(tmp_path / "state")
        assert_right(own, cachekit.load(tmp_path / "state", own))


@quiet
@pytest.mark.parametrize("door", ["patch", "batcher"])
@pytest.mark.parametrize("undone", ["in the call", "after it"])
@pytest.mark.parametrize("change", [*CHANGES, "hook", "one value"])
def test_a_processor_that_changes_the_model_leaves_nothing_wrong_in_the_store(change, undone, door, tmp_path):
    if (change, undone) == ("one value", "in the call"):
        change = "weights"  # only reading every weight at every token could see that
    model, store, blocks = small(), PrefixCache(1e8, directory=tmp_path), []

    def processor(history, scores):
        if history.shape[1] == 41:
            blocks.append(ALL_CHANGES[change](model))
            blocks[0].__enter__()
        if history.shape[1] == 43 and undone == "in the call":
            blocks.pop().__exit__(None, None, None)
        return scores

    try:
        if door == "patch":
            with served(prefix_cache=store):
                row = model.generate(IDS, logits_processor=[processor], max_new_tokens=6)[0].tolist()
        else:
            row = ROW + list(
                Batcher(model, prefix_cache=store).add(ROW, logits_processor=[processor], max_new_tokens=6)
            )
    finally:
        for block in blocks:
            block.__exit__(None, None, None)
    assert_right(model, store.prefill(model, torch.tensor([row])))
    assert store.tokens_reused == 40


@quiet
@pytest.mark.parametrize("change", ["weights", "one value", "buffer", "config", "autocast"])
def test_keys_of_a_request_that_waited_are_filed_under_the_model_that_made_them(change, tmp_path):
    model, store = small(), PrefixCache(1e8, directory=tmp_path)
    batcher = Batcher(model, prefix_cache=store, max_new_tokens=2, max_rows=1)
    first, request = batcher.add([*ROW[:20], 4]), batcher.add(ROW, logprobs=0)
    list(first)
    with ALL_CHANGES[change](model):
        batcher.run()
        if change != "autocast":
            close(torch.tensor(request.logprobs[0]), oracle(model, IDS)[0].log_softmax(0).max())
    store.flush()
    assert store.tokens_reused == 0
    assert_right(model, PrefixCache(0, directory=tmp_path).prefill(small(), IDS))


@pytest.mark.parametrize("change", ["weights", "one value"])
def test_a_request_that_waited_takes_no_prefix_from_before_a_change(change):
    batcher = Batcher(model := small(), max_new_tokens=2, max_rows=1)
    first, second = batcher.add([*ROW[:-1], 4]), batcher.add(ROW, logprobs=0)
    list(first)
    with ALL_CHANGES[change](model):
        batcher.run()
        close(torch.tensor(second.logprobs[0]), oracle(model, IDS)[0].log_softmax(0).max(), 1e-5)


@contextmanager
def adapter_b(model):
    model.set_adapter("b")
    yield
    model.set_adapter("a")


def steered(model, by):
    return model.lm_head.register_forward_hook(lambda module, args, output: output.roll(by, -1))


@pytest.mark.parametrize(
    ("at_add", "later"),
    [
        (adapter_b, lambda model: nullcontext()),
        (lambda model: nullcontext(), lambda model: model.disable_adapter()),
        (lambda model: steered(model, 1), lambda model: nullcontext()),
        (lambda model: steered(model, 1), lambda model: steered(model, 2)),
    ],
    ids=["adapter", "no adapter", "hook", "another hook"],
)
def test_a_waiting_request_runs_as_it_was_added_or_fails(at_add, later):
    batcher = Batcher(model := lora(), max_new_tokens=3)
    with at_add(model):
        early, expected = batcher.add(ROW), greedy(model, IDS, 3)[0, 40:].tolist()
        has_hooks = bool(Profile.for_state(model).foreign)
    with later(model):
        late = batcher.add(ROW)
        batcher.run()
        assert late.tokens == greedy(model, IDS, 3)[0, 40:].tolist()
    assert early.tokens == ([] if has_hooks else expected)
    assert ("changed between this request's add and its turn" in str(early.error)) == has_hooks


def test_a_waiting_request_does_not_mind_an_adapter_that_is_loaded_or_was_active_meanwhile():
    import peft

    request = Batcher(model := lora(), max_new_tokens=3).add(ROW)
    model.add_adapter("c", peft.LoraConfig(target_modules=["k_proj", "q_proj"]))
    with adapter_b(model.eval()):
        pass
    assert list(request) == greedy(model, IDS, 3)[0, 40:].tolist()


@pytest.mark.parametrize("change", ["attribute", "buffer", "hook"])
def test_a_running_request_goes_on_after_one_warning(change):
    request = (batcher := Batcher(model := small(), max_new_tokens=4)).add(ROW)
    batcher.step()
    with ALL_CHANGES[change](model), pytest.warns(UserWarning, match="while requests were unfinished") as said:
        batcher.run()
    assert len(said) == 1 and len(request.tokens) == 4


@pytest.mark.parametrize("name", folders.ENTRIES)
def test_a_folder_of_the_last_release_still_hits(name, tmp_path, monkeypatch):
    monkeypatch.setattr(content.transformers, "__version__", folders.TRANSFORMERS)
    store, model = (
        PrefixCache(0, directory=shutil.copytree(folders.FOLDER, tmp_path / "store")),
        folders.model_for(name),
    )
    with forwards(model) as seen:
        state = folders.prefilled(store, name, model)
    assert fed(seen) == 0 and store.hits == 1
    computed = folders.prefilled(PrefixCache(0), name, model)
    for own in (state, computed):
        own.step([4])
    close(state.logits, computed.logits, 4e-3)  # a code may be rounded the other way


def test_a_file_with_its_models_identity_opens_and_tells_another_model():
    path, model = states.FOLDER / "v3" / "with-identity.safetensors", states.model_for("plain")
    assert_right(model, cachekit.load(path, model))
    with written(model.model.rotary_emb.inv_freq), pytest.raises(CacheError, match="inv_freq"):
        cachekit.load(path, model)


@pytest.mark.parametrize("name", ["llama", "falcon_h1", "qwen3_5_text", "gpt_oss", "roberta", "t5", "qwen2_vl"])
def test_transformers_own_functions_are_not_taken_for_replaced_ones(name):
    model = (media_zoo if name in ("t5", "qwen2_vl") else zoo).tiny_model(name)
    lease = cachekit.prepare_cache(model)  # which wraps some of them
    assert not Profile(model).foreign and lease is not None
    assert not [own for module in foreign.SHARED_MODULES for own in foreign.replaced_in(sys.modules[module])]


def test_a_replaced_function_or_method_is_foreign_code():
    model = zoo.tiny_model("gemma2")
    norm = type(model.model.norm)
    for block in (
        setting(sys.modules[norm.__module__], "rotate_half", lambda x: x),
        setting(norm, "_norm", lambda _, x: x),
    ):
        with block, cachekit.patch() as patch:
            model.generate(IDS, max_new_tokens=3)
            assert Profile(model).foreign
        assert not patch.calls[-1].replayed


def test_an_unchanged_model_is_walked_once_and_its_copies_are_their_own():
    through_the_patch(model := small())
    with mock.patch.object(identity, "Walk", wraps=identity.Walk) as walks:
        through_the_patch(model)  # cachekit's own wrappers come and go with each patch, and with the last cache
        cachekit.prefill(model, IDS).step([4])
        through_the_patch(model)
        assert not walks.called
    assert b"cachekit." not in pickle.dumps(model)
    attention(twin := copy.deepcopy(model)).scaling = 1.0
    assert Profile(twin).watch.latest.facts != Profile(model).watch.latest.facts


def through_the_patch(model, **options):
    with served(prefix_cache=options.pop("store", None)):
        return model.generate(IDS, max_new_tokens=3, **options)


CALLS = {
    "generate": through_the_patch,
    "beams": lambda model: through_the_patch(model, num_beams=2),
    "lookup": lambda model: through_the_patch(model, prompt_lookup_num_tokens=2),
    "a returned cache": lambda model: through_the_patch(model, return_dict_in_generate=True),
    "decode": lambda model: list(cachekit.decode(cachekit.prefill(model, IDS), max_new_tokens=3, do_sample=True)),
    "state.generate": lambda model: cachekit.prefill(model, IDS).generate(max_new_tokens=3),
    "a store": lambda model: [store := PrefixCache(1e8), through_the_patch(model, store=store)],
    "batcher": lambda model: list(Batcher(model, max_new_tokens=3).add(ROW)),
    "score": lambda model: cachekit.score(model, [(ROW, [4, 5])]),
}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("call", CALLS)
def test_a_deleted_model_is_freed_at_once(call, no_collector):
    CALLS[call](small())  # what a first call imports may keep its caller's frame
    result = CALLS[call](model := small())
    weight = weakref.ref(model.lm_head.weight)
    del model
    assert weight() is None and result is not None


def test_a_model_that_refers_to_itself_or_loses_a_part_is_freed_too(no_collector):
    through_the_patch(model := small())
    old = [weakref.ref(own) for own in (model.model.layers[1].mlp.up_proj.weight, model.model.rotary_emb.inv_freq)]
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq.clone()
    assert old[1]() is None
    del model.model.layers[1].mlp
    assert old[0]() is None
    (model := small()).itself = [model]
    through_the_patch(model)
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("call", CALLS)
def test_a_weight_whose_storage_is_freed_is_refused(call):
    CALLS[call](model := small())
    model.model.norm.weight.untyped_storage().resize_(0)  # torch's own product with this one would crash
    with pytest.raises(CacheError, match="gather them first"):
        CALLS[call](model)


def test_an_encoders_output_or_a_state_from_before_a_change_is_pointed_out():
    t5, model = copy.deepcopy(media_zoo.tiny_model("t5")), small()
    for own, prompt in ((t5, ids(9)), (model, cachekit.prefill(model, IDS))):
        (batcher := Batcher(own, max_new_tokens=2)).add(prompt)
        with written(next(own.parameters())), warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            batcher.run()
        assert ["old keys or encoder output" in str(warning.message) for warning in said] == [True]
