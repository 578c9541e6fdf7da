"""The store's folder. A new `PrefixCache` on a copy of the model stands for another process."""

import copy
import errno
import os
import random
import shutil
import stat
import subprocess
import sys
import threading
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open

import cachekit
from cachekit import CacheError, PrefixCache
from cachekit.store.disk import tier
from cachekit.store.disk.folder import Folder
from tests import media_zoo, zoo
from tests.batching.helpers import assert_as_alone
from tests.helpers import (
    MEMORY,
    assert_right,
    close,
    every_kind,
    fed,
    forwards,
    longrope,
    lora,
    options_for,
    set_up,
    steer,
    tiny,
    tokens,
)

pytestmark = pytest.mark.filterwarnings("error:The prefix store")
IDS = tokens(1, 150)


def stored(folder, model, *prompts, **options):
    store = PrefixCache(1e8, directory=folder)
    states = [store.prefill(model, prompt, **options) for prompt in prompts]
    store.flush()
    return states[-1]


def computed(folder, model, prompt, **options):
    """The tokens that a new store has to feed."""
    with forwards(model) as seen:
        state = stored(folder, model, prompt, **options)
    assert_right(model, state)
    return fed(seen)


def files(folder, kind="*"):
    return sorted(folder.glob(f"*/*/{kind}/*"))


def nbytes(folder):
    return sum(path.stat().st_size for path in files(folder))


@pytest.mark.slow
@every_kind
def test_a_new_store_goes_on_as_the_one_that_wrote_it_would(kind, tmp_path):
    model, memory, tolerance = set_up(kind)
    later = [IDS, torch.cat([IDS, tokens(1, 9, 1)], 1), torch.cat([IDS[:, :131], tokens(1, 5, 2)], 1)]
    stored(tmp_path, model, IDS, **memory)
    first, twin, counts = PrefixCache(1e8), copy.deepcopy(model), []
    first.prefill(model, IDS, **memory)
    for prompt in later:
        states = []
        for store, own in (first, model), (PrefixCache(0, directory=tmp_path), twin):
            with forwards(own) as seen:
                states.append(store.prefill(own, prompt, **memory))
            counts.append(fed(seen))
            states[-1].extend(tokens(1, 3, 3))
            store.flush()
        close(*(state.logits for state in states), 1e-5)
        assert_right(model, states[1], tolerance)
    probe = kind[0] == "stock"  # a token that has the model add its own cache layers
    assert counts[::2] == counts[1::2] and counts[1] == 0 and counts[3] <= 10 and counts[5] <= 136 - 118 + probe


def test_pages_are_stored_once_stay_packed_and_are_read_only_as_needed(tmp_path, monkeypatch):
    model, long, read = tiny("llama"), tokens(1, 640), []
    size = stored(tmp_path / "a", model, long).cache.nbytes
    stored(tmp_path / "a", model, *(torch.cat([long, tokens(1, 3, seed)], 1) for seed in range(4)))
    packed = stored(tmp_path / "b", model, long, cache_implementation="quantized").cache.nbytes
    assert size < nbytes(tmp_path / "a") < 1.1 * size and nbytes(tmp_path / "b") < 1.1 * packed < size / 2
    original = Folder.read
    monkeypatch.setattr(Folder, "read", lambda self, path: read.append(path.parent.name) or original(self, path))
    rows = torch.cat([long[:, :100].repeat(3, 1), torch.tensor([[121], [122], [123]])], 1)
    assert computed(tmp_path / "a", model, rows) == 3 and read.count("parts") == 2


def test_a_running_request_may_write_the_last_page_meanwhile_and_never_waits(tmp_path, monkeypatch):
    model, go, original = tiny("falcon_h1"), threading.Event(), tier.Disk._run
    monkeypatch.setattr(tier.Disk, "_run", lambda *args: go.wait(60) and original(*args))
    state = (store := PrefixCache(0, directory=tmp_path)).prefill(model, IDS)
    list(cachekit.decode(state, max_new_tokens=20, eos_token_id=None))
    assert not files(tmp_path)
    go.set()
    store.flush()
    assert computed(tmp_path, model, torch.cat([IDS, tokens(1, 2, 1)], 1)) == 2


def test_a_model_from_a_checkpoint_is_the_same_as_the_one_that_was_saved(tmp_path):
    tiny("qwen3_5_text").save_pretrained(tmp_path / "first")
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    first, second = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("first", "second"))
    stored(tmp_path, first, IDS)
    second.generate(IDS[:, :4], max_new_tokens=2)
    assert computed(tmp_path, second, IDS) == 0 == computed(tmp_path, second, IDS, **MEMORY["static"])


def attention(model):
    return model.model.layers[1].self_attn


CHANGES = {
    "weight": lambda model: attention(model).k_proj.weight.data[0, 0].add_(1),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "number": lambda model: setattr(attention(model), "scaling", 1.0),
    "function": lambda model: vars(model.model.layers[0].mlp).update(act_fn=torch.tanh),
    "config": lambda model: setattr(model.config, "rms_norm_eps", 1.0),
    "attention": lambda model: model.set_attn_implementation("eager"),
    "dtype": lambda model: model.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_other_model_misses(tmp_path, change):
    stored(tmp_path, tiny("llama"), IDS)
    CHANGES[change](model := copy.deepcopy(tiny("llama")))
    assert computed(tmp_path, model, IDS) == 150


def test_adapters_caches_and_rotary_regimes_are_kept_apart(tmp_path):
    first, second = lora(), lora()
    stored(tmp_path, first, IDS)
    assert computed(tmp_path, second, IDS) == 0
    second.set_adapter("b")
    assert computed(tmp_path, second, IDS) == 150 == computed(tmp_path, first, IDS, **options_for("packed"))
    assert [computed(tmp_path, longrope(), IDS[:, :length]) for length in (10, 30, 12, 31)] == [10, 30, 2, 1]


def activated(function):
    CHANGES["function"](model := zoo.tiny_model("llama"))
    vars(model.model.layers[0].mlp)["act_fn"] = function
    return model


def quantized(weights, frozen=False):
    from optimum import quanto

    quanto.quantize(model := zoo.tiny_model("llama"), weights=getattr(quanto, weights), exclude="lm_head")
    if frozen:
        quanto.freeze(model)
    return model


@pytest.mark.parametrize(
    ("build", "first", "second"),
    [
        (lambda slope: activated(partial(torch.nn.functional.leaky_relu, negative_slope=slope)), 0.5, 0.1),
        (lambda factor: activated(lambda x: x * factor), 1, 2),
        (activated, lambda x: x.relu(), lambda x: x.tanh()),
        (quantized, "qint8", "qfloat8"),
        (partial(quantized, frozen=True), "qint8", "qfloat8"),
    ],
)
def test_settings_that_are_objects_count(tmp_path, build, first, second):
    assert [computed(tmp_path, build(own), IDS) for own in (first, second, first)] == [150, 150, 0]


def test_a_function_that_is_swapped_on_a_live_model_is_a_miss_there_and_later(tmp_path):
    model, store = activated(torch.relu), PrefixCache(1e8, directory=tmp_path)
    store.prefill(model, IDS[:, :9])
    vars(model.model.layers[0].mlp)["act_fn"] = torch.tanh
    assert_right(model, store.prefill(model, IDS))
    store.flush()
    assert computed(tmp_path, activated(torch.relu), IDS) == 150 - 9


def test_a_model_with_an_unreadable_object_stays_out_of_the_folder(tmp_path):
    attention(model := zoo.tiny_model("llama")).handle = threading.Lock()
    with pytest.warns(UserWarning, match="could not tell this model"):
        stored(tmp_path, model, IDS)
    assert not files(tmp_path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch")
def test_weights_that_torch_ao_hides_are_never_taken_for_others(tmp_path):
    model = torch.ao.quantization.quantize_dynamic(zoo.tiny_model("llama"), dtype=torch.float16)
    with (
        (store := PrefixCache(1e8, directory=tmp_path)).scope("a"),
        pytest.warns(UserWarning, match="skipped.*torch.ao"),
    ):
        store.prefill(model, IDS)
    assert not store.nbytes


def test_a_forked_child_is_not_stuck_on_the_writers_lock(tmp_path):
    store = PrefixCache(0, directory=tmp_path)
    with store.prefixes.disk._lock:
        (child := get_context("fork").Process(target=store.prefill, args=(tiny("llama"), IDS), daemon=True)).start()
    child.join(60)
    assert child.exitcode == 0 and computed(tmp_path, tiny("llama"), IDS) == 0


def test_scopes_are_kept_apart_and_vouch_for_hooks(tmp_path):
    def reused(scope, model):
        with (store := PrefixCache(0, directory=tmp_path)).scope(scope):
            store.prefill(model, IDS)
        store.flush()
        return store.tokens_reused

    plain, hooked = tiny("llama"), copy.deepcopy(tiny("llama"))
    hooked.model.layers[0].register_forward_hook(steer)
    cases = [(1, plain), ("1", plain), (1, hooked), (1, plain), (1, hooked)]
    assert [reused(*case) for case in cases] == [0, 0, 0, 150, 150] and computed(tmp_path, plain, IDS) == 150
    with pytest.raises(CacheError, match="Other processes"):
        reused(("a", object()), plain)


def test_the_patch_a_batcher_score_and_an_encoder_use_it(tmp_path):
    model, options = tiny("falcon_h1"), {"max_new_tokens": 6, "eos_token_id": None}
    with cachekit.patch(prefix_cache=(store := PrefixCache(0, directory=tmp_path))):
        text = model.generate(IDS, **options)[0].tolist()
    store.flush()
    with forwards(model) as seen:
        request = cachekit.Batcher(model, prefix_cache=store).add([*text, 4], logprobs=0, **options)
        list(request)
        cachekit.score(model, [(IDS[0], [5])], prefix_cache=store)
    assert fed(seen) == 2 + 5
    assert_as_alone(model, request, [*text, 4], **options)
    t5, counts = media_zoo.tiny_model("t5"), []
    for seed in (0, 1, 0):
        with forwards(t5) as seen:
            state = stored(tmp_path, t5, tokens(1, 9, seed), decoder_input_ids=IDS[:, :20])
        counts.append(fed(seen))
        state.step([4])
        close(state.logits, t5(tokens(1, 9, seed), decoder_input_ids=state.tokens).logits[:, -1])
    assert counts == [20, 20, 0]


def test_files_are_private_versioned_safetensors(tmp_path):
    stored(tmp_path / "store", tiny("falcon_h1"), IDS)
    for path in [tmp_path / "store", *(tmp_path / "store").rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    for path in files(tmp_path / "store"):
        with safe_open(path, "pt") as file:
            assert (file.metadata()["format"], file.metadata()["version"]) == ("cachekit-prefixes", "1")


def test_the_folder_stays_near_its_cap_and_drops_what_was_used_longest_ago(tmp_path):
    model, cap = tiny("llama"), 5 * cachekit.plan_cache(tiny("llama"), length=128).nbytes
    stores = [PrefixCache(1e8, directory=tmp_path, max_disk_bytes=cap) for _ in range(2)]
    (tmp_path / "prefixes-1" / "mine.txt").write_text("not the store's")
    for seed in range(1, 12):
        for prompt in tokens(1, 128), tokens(1, 128, seed):  # the first is always found in memory
            stores[seed % 2].prefill(model, prompt)
            stores[seed % 2].flush()
        assert nbytes(tmp_path) <= 1.1 * cap
    assert nbytes(tmp_path) > cap / 2 and (tmp_path / "prefixes-1" / "mine.txt").exists()
    assert [computed(tmp_path, model, tokens(1, 128, seed)) for seed in (0, 11, 1)] == [0, 0, 128]


def flip(path, rng):
    data = bytearray(path.read_bytes())
    data[-rng.randint(1, min(len(data), 200))] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flip": flip,
    "cut": lambda path, rng: os.truncate(path, rng.randrange(path.stat().st_size)),
    "zeros": lambda path, rng: path.write_bytes(bytes(path.stat().st_size)),
}


@pytest.mark.parametrize("damage", [*DAMAGE, "another"])
@pytest.mark.parametrize("kind", ["entries", "parts"])
def test_damage_costs_a_miss_and_one_warning_and_heals(tmp_path, kind, damage):
    model, rng = tiny("falcon_h1"), random.Random(0)
    stored(tmp_path, model, IDS)
    before = shutil.copytree(files(tmp_path, kind)[0].parent, tmp_path / "before")
    for number, path in enumerate(paths := files(tmp_path, kind)):
        if damage == "another":
            shutil.copy(before / paths[number - 1].name, path)
        else:
            DAMAGE[damage](path, rng)
    with pytest.warns(UserWarning, match="damaged|misplaced") as said:
        assert computed(tmp_path, model, IDS) == 150
    assert len(said) == 1 and computed(tmp_path, model, IDS) == 0


def test_files_that_vanish_cost_only_a_miss(tmp_path):
    model, store = tiny("gemma2"), PrefixCache(0, directory=tmp_path)
    for remove in (lambda: [path.unlink() for path in files(tmp_path, "parts")], lambda: shutil.rmtree(tmp_path), list):
        stored(tmp_path, model, IDS)
        remove()
        assert_right(model, store.prefill(model, IDS))
        store.flush()
    assert (store.misses, store.hits) == (2, 1)


def test_a_full_disk_costs_one_warning_and_leaves_no_draft(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patches, pytest.warns(UserWarning, match="No space left") as said:
        patches.setattr(os, "replace", full)
        assert_right(tiny("llama"), stored(tmp_path, tiny("llama"), IDS, tokens(1, 70, 1)))
    assert len(said) == 1 and not files(tmp_path)


def test_a_dead_writers_draft_is_removed_and_a_live_ones_is_not(tmp_path):
    stored(tmp_path, tiny("llama"), IDS)
    dead, live = (files(tmp_path, "parts")[0].with_name(f"draft-{name}") for name in "ab")
    dead.touch(), live.touch(), os.utime(dead, (0, 0))
    stored(tmp_path, tiny("llama"), IDS)
    assert (dead.exists(), live.exists()) == (False, True)


def test_what_cannot_be_written_is_said_and_holds_no_memory(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="larger than max_disk_bytes"):
        PrefixCache(0, directory=tmp_path, max_disk_bytes=1000).prefill(tiny("llama"), IDS)
    monkeypatch.setattr(tier, "_LEAST_BACKLOG", 1)
    monkeypatch.setattr(tier.Disk, "_wake", lambda self: None)
    store = PrefixCache(0, directory=tmp_path)
    with pytest.warns(UserWarning, match="faster than the disk"):
        store.prefill(tiny("llama"), tokens(5, 9))
    assert len(store.prefixes.disk._tasks) == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [({"max_disk_bytes": 9}, "Pass directory"), ({"directory": ""}, "path"), ({"directory": __file__}, "Cannot keep")],
)
def test_a_bad_folder_is_refused(options, words):
    with pytest.raises(CacheError, match=words):
        PrefixCache(1, **options)


@pytest.mark.slow
def test_processes_that_are_killed_at_random_never_get_a_wrong_result(tmp_path, pytestconfig):
    """Each worker checks every result itself. The last one exits without a flush."""
    command = [sys.executable, "-m", "tests.api.disk_workers", tmp_path, str(2 * pytestconfig.getoption("--examples"))]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=3000)
    assert result.returncode == 0 and "prefix store" not in result.stderr, result.stderr
    assert result.stdout.count("hit") > 3 and "miss" in result.stdout
    assert computed(tmp_path, zoo.tiny_model("falcon_h1"), tokens(1, 99, 99)) == 0
    assert computed(tmp_path, zoo.tiny_model("falcon_h1"), tokens(1, 99, 98)) == 0
