import json
import multiprocessing
import os
import subprocess
import sys
import time

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import cachekit
from cachekit import CacheError
from cachekit.memory.pages import Layout
from cachekit.store import files, tensorfile
from tests import zoo
from tests.fixtures import released, states, unpaged
from tests.helpers import MEMORY, assert_right, close, every_kind, left_padded, set_up, tiny, tokens
from tests.rounding import follow


@pytest.fixture
def saved(tmp_path):
    cachekit.prefill(tiny("gemma2"), tokens(2, 40), **MEMORY["packed"]).save(path := tmp_path / "state")
    return path


def rewrite(path, change, **metadata):
    """Edit a file as someone who knows the format could, checksum and all."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    with safe_open(path, "pt") as file:
        old = file.metadata()
    change(header := json.loads(old["state"]), tensors)
    text = json.dumps(header)
    save_file(tensors, path, {**old, "state": text, "checksum": files.checksum(text, tensors), **metadata})


@every_kind
def test_a_loaded_state_continues_with_the_very_same_logits(kind, tmp_path):
    model, options, _ = set_up(kind)
    state = cachekit.prefill(model, tokens(2, 70), left_padded(70, 0, 9), **options)
    list(cachekit.decode(state, max_new_tokens=3))
    state.save(tmp_path / "state")
    loaded = cachekit.load(tmp_path / "state", model)
    for count in (1, 1, 30, 1):
        assert torch.equal(loaded.logits, state.logits) and torch.equal(loaded.tokens, state.tokens)
        for each in (state, loaded):
            each.extend(tokens(2, count))
    assert torch.equal(loaded.logits, state.logits)


@pytest.mark.slow
def test_another_process_continues_with_the_very_same_logits(saved):
    script = f"""
import cachekit, torch
from tests.helpers import tiny
torch.set_num_threads(1)
state = cachekit.load({str(saved)!r}, tiny("gemma2"))
state.step([4, 5])
print(state.logits.tolist())
"""
    (state := cachekit.load(saved, tiny("gemma2"))).step([4, 5])
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == state.logits.tolist()


def test_a_file_holds_live_tokens_only_and_packed_data_stays_packed(tmp_path):
    sizes = []
    for options in ({"cache_implementation": "static"}, {"cache_implementation": "quantized"}):
        cachekit.prefill(tiny("llama"), tokens(1, 500), max_cache_len=50_000, **options).save(tmp_path / "state")
        sizes.append((tmp_path / "state").stat().st_size)
    assert 500 * 1024 < sizes[0] < 520 * 1024 and sizes[1] < 0.4 * sizes[0]


def test_other_weights_configs_and_types_are_told_apart(saved):
    nudged = zoo.tiny_model("gemma2")
    nudged.model.layers[2].mlp.up_proj.weight[17, 33] += 1e-6
    swapped = zoo.tiny_model("gemma2")
    first, second = swapped.model.layers[:2]
    first.mlp, second.mlp = second.mlp, first.mlp
    for model, message in [
        (swapped, "other weights"),
        (nudged, "other weights"),
        (tiny("gemma2", 9), "sliding_window was 8 and is now 9"),
        (tiny("llama"), "model_type"),
        (zoo.tiny_model("gemma2").bfloat16(), "torch.float32"),
    ]:
        with pytest.raises(CacheError, match=message):
            cachekit.load(saved, model)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:100],
        lambda data: data[:-1],
        lambda data: data[:-900] + bytes([data[-900] ^ 1]) + data[-899:],
        lambda data: data.replace(b"false", b"true ", 1),
        lambda data: (2**60).to_bytes(8, "little") + data[8:],
    ],
)
def test_damage_is_found(saved, damage):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(CacheError, match="truncated or damaged"):
        cachekit.load(saved, tiny("gemma2"))


@pytest.mark.parametrize(
    ("metadata", "message"), [({"version": "99"}, "newer format version 99"), ({"format": "pt"}, "not a saved state")]
)
def test_other_formats_are_named(saved, metadata, message):
    rewrite(saved, lambda header, tensors: None, **metadata)
    with pytest.raises(CacheError, match=message):
        cachekit.load(saved, tiny("gemma2"))


def track(header, row=0):
    """That of the layers without a window."""
    return next(own for own in header["entries"][row]["tracks"] if not own["window"])


def run(header, kind):
    return track(header)["runs"][kind]


def more_sinks(header, tensors):
    header["options"]["cache_config"].update(sink_length=10**7)
    for row in range(2):
        track(header, row)["runs"]["sinks"]["size"] = 10**7


def narrower_second_row(header, tensors):
    own = track(header, 1)
    own["heads"] = [[1, *heads[1:]] for heads in own["heads"]]
    for part in (part for run in own["runs"].values() for part in run["pages"]):
        tensors.update({name: t[:, :1].clone() for name, t in tensors.items() if name.startswith(f"parts/{part}/")})


@pytest.mark.parametrize(
    "change",
    [
        lambda header, tensors: track(header).update(length=10**12),
        lambda header, tensors: header["options"]["cache_config"].update(sink_length=10**12),
        lambda header, tensors: header["options"]["cache_config"].update(key_bits=2),
        lambda header, tensors: tensors.pop(f"parts/{run(header, 'blocks')['pages'][0]}/key_ranges"),
        lambda header, tensors: header.pop("entries"),
        lambda header, tensors: header["entries"][0]["tracks"].pop(),
        lambda header, tensors: track(header)["heads"][0].__setitem__(0, 10**6),
        lambda header, tensors: track(header)["heads"][1].__setitem__(2, "torch.float64"),
        lambda header, tensors: track(header).update(window=8),
        lambda header, tensors: track(header)["layers"].append(0),
        lambda header, tensors: run(header, "exact")["pages"].pop(),
        lambda header, tensors: run(header, "exact").update(base=run(header, "exact")["base"] + 1),
        lambda header, tensors: run(header, "blocks")["pages"].__delitem__(slice(1, None)),
        lambda header, tensors: run(header, "blocks")["pages"].__setitem__(1, run(header, "blocks")["pages"][0]),
        more_sinks,
        narrower_second_row,
    ],
)
def test_a_header_that_contradicts_the_tensors_is_refused_before_a_page_is_allocated(saved, change, monkeypatch):
    rewrite(saved, change)
    monkeypatch.setattr(Layout, "new_page", lambda *args: pytest.fail("a page was allocated"))
    with pytest.raises(CacheError, match="damaged"):
        cachekit.load(saved, tiny("gemma2"))


@pytest.mark.parametrize(
    "change",
    [
        lambda header, tensors: header["entries"].pop(),
        lambda header, tensors: header["entries"].__setitem__(0, None),
        lambda header, tensors: tensors["mask"][0, :5].fill_(False),
    ],
)
def test_rows_that_do_not_fit_the_tokens_are_refused(saved, change):
    rewrite(saved, change)
    with pytest.raises(CacheError, match="damaged"):
        cachekit.load(saved, tiny("gemma2"))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("v1/packed", lambda header, tensors: header["lengths"].update({"1.tokens": 10**12})),
        ("v1/packed", lambda header, tensors: header["options"]["cache_config"].update(sink_length=10**12)),
        ("v1/packed", lambda header, tensors: header["options"]["cache_config"].update(key_bits=2)),
        ("v1/packed", lambda header, tensors: tensors.pop("cache/1.tokens/key_ranges")),
        ("v1/packed", lambda header, tensors: tensors["cache/1.tokens/origins"].fill_(-5)),
        ("v1/packed", lambda header, tensors: header.pop("lengths")),
        ("v3/compressed", lambda header, tensors: tensors["cache0/1.tokens/surviving_counts"].add_(40)),
    ],
)
def test_an_old_header_that_contradicts_the_tensors_is_refused(name, change, tmp_path):
    (path := tmp_path / "state").write_bytes((states.FOLDER / f"{name}.safetensors").read_bytes())
    rewrite(path, change)
    with pytest.raises(CacheError, match="damaged"):
        cachekit.load(path, states.model_for("plain"))


def test_what_rows_share_is_saved_once_and_shared_again(tmp_path):
    model, sizes = tiny("falcon_h1"), []
    for rows in (1, 8):
        (state := cachekit.prefill(model, tokens(1, 300)).fork(rows)).save(path := tmp_path / "state")
        sizes.append(path.stat().st_size)
    loaded = cachekit.load(path, model)
    assert sizes[1] < 1.25 * sizes[0] and loaded.cache.nbytes == state.cache.nbytes
    loaded.extend(tokens(8, 3))
    assert_right(model, loaded)


def test_layers_that_were_saved_together_load_onto_a_device_each(saved, monkeypatch):
    def tracks():
        return files.read(saved, tiny("gemma2")).contents.sequences[0].tracks

    together, other = tracks()[1, 3], torch.device("cpu", 0)  # torch tells it from "cpu"
    monkeypatch.setattr(files.Engine, "homes", lambda *args: {"3.tokens": other})
    apart = tracks()[3,]
    assert apart.layout.device == other and len(apart.pages) == len(together.pages)
    assert torch.equal(apart.blocks.pages[0].field("key_codes"), together.blocks.pages[0].field("key_codes")[1:])


def test_a_header_cannot_make_load_allocate(saved):
    rewrite(saved, lambda header, tensors: header["options"].update(max_cache_len=10**12))
    assert cachekit.load(saved, tiny("gemma2")).cache.nbytes < 2 * saved.stat().st_size


def test_a_failed_save_keeps_the_old_file_and_the_state(saved, monkeypatch):
    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    before, state = saved.read_bytes(), cachekit.prefill(tiny("llama"), tokens(1, 9))
    monkeypatch.setattr(tensorfile, "save_file", full_disk)
    with pytest.raises(CacheError, match="No space left"):
        state.save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
    assert_right(tiny("llama"), state)
    with pytest.raises(CacheError, match="No such file"):
        cachekit.load(saved.with_name("other"), tiny("llama"))


@pytest.mark.parametrize(("version", "name"), states.CASES)
def test_files_of_every_version_open_whole(version, name):
    folder = states.FOLDER / f"v{version}"
    state = cachekit.load(folder / f"{name}.safetensors", states.model_for(name))
    expected = load_file(folder / "expected.safetensors")[name]
    close(states.continued(state, name), expected)


def test_every_state_is_saved_in_the_newest_format(saved):
    with safe_open(saved, "pt") as file:
        assert int(file.metadata()["version"]) == files.VERSION == max(version for version, _ in states.CASES)


@pytest.mark.parametrize("name", released.STATES)
def test_padded_and_packed_files_of_the_first_release_open_whole_and_save_again(name, tmp_path):
    model, expected = released.model_for(name), load_file(released.FOLDER / "expected-padded.safetensors")[name]
    state = cachekit.load(released.FOLDER / f"{name}.safetensors", model)
    follow()
    state.fork().save(tmp_path / "state")
    for each in (state, cachekit.load(tmp_path / "state", model)):
        saved = each.logits
        # The rounding is the subject for the draft: `load` packs tokens that the release had left exact.
        close(released.continued(each), expected, 0.01 if name == "long-draft" else 1e-4)
        each.select([-1, 0])
        each.extend(tokens(2, 30), left_padded(30, 0, 7))
        assert_right(model, each)
        each.rewind(each.length - 31)
        close(each.logits, saved[[-1, 0]])
        each.step([4, 5])
        assert_right(model, each)


@pytest.mark.parametrize("name", unpaged.STATES)
def test_files_from_before_an_index_had_pages_open_whole_and_save_again(name, tmp_path):
    model, expected = unpaged.model_for(name), load_file(unpaged.FOLDER / "expected.safetensors")[name]
    state = cachekit.load(unpaged.FOLDER / f"{name}.safetensors", model)
    follow()
    state.save(tmp_path / "state")
    for each in (state, cachekit.load(tmp_path / "state", model)):
        close(unpaged.continued(each), expected, 1e-4)
        each.extend(tokens(len(each.tokens), 5))  # also the rows that had finished
        assert_right(model, each)


@pytest.mark.parametrize(
    "change",
    [
        lambda header, tensors: header["lengths"].update({"1.index": 10**12}),
        lambda header, tensors: tensors.pop("cache/1.index/compressed_states.indexer"),
        lambda header, tensors: tensors.pop("cache/1.index/compression_tails.indexer"),
    ],
)
def test_an_index_that_does_not_fit_its_tokens_is_refused(change, tmp_path):
    (path := tmp_path / "state").write_bytes((unpaged.FOLDER / "pooled-padded.safetensors").read_bytes())
    rewrite(path, change)
    with pytest.raises(CacheError, match="damaged"):
        cachekit.load(path, unpaged.model_for("pooled-padded"))


def test_saving_keeps_a_files_mode_and_follows_a_link(tmp_path):
    state, (target, link) = cachekit.prefill(tiny("llama"), tokens(1, 5)), (tmp_path / name for name in "ab")
    target.touch(0o600)
    link.symlink_to(target.name)
    state.save(link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert cachekit.load(target, tiny("llama")).length == 5
    with pytest.raises(CacheError, match="device"):
        state.save(os.devnull)


def test_names_need_not_be_utf8(tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    for path in (tmp_path / os.fsdecode(b"\xff"), folder / "state"):
        cachekit.prefill(tiny("llama"), tokens(1, 5)).save(path)
        assert cachekit.load(path, tiny("llama")).length == 5


def test_the_next_save_removes_what_a_killed_one_left_but_not_what_a_running_one_has(tmp_path, monkeypatch):
    state, context = cachekit.prefill(tiny("llama"), tokens(1, 5)), multiprocessing.get_context("fork")
    writing = context.Semaphore(0)
    with monkeypatch.context() as patches:
        patches.setattr(os, "fsync", lambda descriptor: (writing.release(), time.sleep(120)))
        (process := context.Process(target=state.save, args=[tmp_path / "first"])).start()
    writing.acquire(timeout=60)
    state.save(tmp_path / "second")
    assert len(os.listdir(tmp_path)) == 2
    process.kill(), process.join()
    state.save(tmp_path / "second")
    assert os.listdir(tmp_path) == ["second"]
