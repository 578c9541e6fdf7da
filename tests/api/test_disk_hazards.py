"""A folder that is large, that holds an overflow, or whose files change while they are read."""

import json
import os
import subprocess
import sys
from math import inf, nan

import numpy as np
import pytest
import torch

import cachekit
from cachekit import PrefixCache
from cachekit.store.disk import shelf
from cachekit.store.disk.folder import Folder
from cachekit.store.disk.shelf import part_names
from cachekit.store.tensorfile import checksum
from tests.api.test_disk import IDS, computed, files, stored
from tests.helpers import KINDS, MEMORY, close, set_up, tiny, tokens

pytestmark = pytest.mark.filterwarnings("error:The prefix store")


def as_released(directory, edit=lambda place, tensors: None):
    """Rewrite the entries as release 0.2.0 had them, after `edit` has had its way with each part."""
    folder, old = Folder(directory, 1 << 30), files(directory, "parts")
    parts = {path.stem: folder.read(path) for path in old}
    for path in old:
        edit(json.loads((part := parts[path.stem])[0]), part[1])
        path.unlink()
        folder.write(path.with_stem(checksum(*part)), *part)
    for path in files(directory, "entries"):
        text, keys = folder.read(path)
        for name in part_names(json.loads(text)):
            text = text.replace(name, checksum(*parts[name]))
        folder.write(path, text.replace('"finite": true, ', ""), keys)


def spoiling(value, ending, start=None):
    def edit(place, tensors):
        for name, tensor in tensors.items():
            if name.endswith(ending) and start in (None, place.get("start")):
                tensor.view(-1)[-1] = value

    return edit


@pytest.mark.parametrize(
    ("name", "memory", "edit", "length"),
    [
        ("llama", "growing", spoiling(nan, "keys", 0), 150),
        ("llama", "growing", spoiling(nan, "values", 64), 20),
        ("llama", "growing", spoiling(-inf, "keys", 64), 20),
        ("llama", "growing", spoiling(inf, "logits"), 20),
        ("llama", "packed", spoiling(nan, "key_ranges"), 20),
        ("mamba2", "growing", spoiling(nan, ""), 150),
    ],
)
def test_an_entry_that_is_not_finite_is_a_quiet_miss_and_is_removed(tmp_path, name, memory, edit, length):
    model, options = tiny(name), MEMORY[memory]
    stored(tmp_path, model, IDS, **options)
    as_released(tmp_path, edit)
    store = PrefixCache(0, directory=tmp_path)
    state = store.prefill(model, IDS[:, :length], **options)
    store.flush()
    assert not store.hits
    close(state.logits, cachekit.prefill(model, IDS[:, :length], **options).logits)
    found = [own for path in files(tmp_path) for own in Folder(tmp_path, 0).read(path)[1].values()]
    assert all(own.isfinite().all() for own in found)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind[1] in ("growing", "packed")], ids="-".join)
def test_finite_entries_of_the_last_release_hit(tmp_path, kind):
    model, memory, _ = set_up(kind)
    stored(tmp_path, model, IDS[:, :30], **memory)
    as_released(tmp_path, spoiling(-inf, "logits"))  # as from a model that masks some of its vocabulary
    (store := PrefixCache(0, directory=tmp_path)).prefill(model, IDS[:, :30], **memory)
    store.flush()
    assert store.tokens_reused == 30


def fill_up(directory, count):
    """With copies of an entry, under other tokens."""
    folder, first = Folder(directory, 1 << 30), files(directory, "entries")[0]
    for number in range(count):
        keys = np.array([1000 + number])
        folder.write(first.with_name(shelf.name_of(keys)), folder.read(first)[0], {"keys": torch.from_numpy(keys)})


def test_a_large_folder_is_not_listed_for_each_request_and_shows_what_others_write(tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "_NAMES_A_LOOKUP", 1)
    stored(tmp_path, model := tiny("llama"), IDS[:, :9])
    fill_up(tmp_path, 50)
    stores, listed, listdir = [PrefixCache(0, directory=tmp_path) for _ in range(2)], [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    for seed in range(1, 7):
        for store in stores:
            store.prefill(model, tokens(1, 12, seed))
            store.flush()
    assert len(listed) == 2 and stores[1].tokens_reused == 6 * 12
    for path in files(tmp_path, "entries"):
        path.unlink()
    stores[1].prefill(model, tokens(1, 12, 1))
    stores[1].flush()
    assert stores[1].misses == 1 and computed(tmp_path, model, tokens(1, 12, 1)) == 0


def test_a_journal_that_begins_anew_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "_JOURNAL_BYTES", 150)
    writer, reader = shelf.Journal(tmp_path / "journal"), shelf.Journal(tmp_path / "journal")
    names = [shelf.name_of(np.array([number])) for number in range(7)]
    for added, expected in [([], set()), (names[:2], set(names[:2])), ([], set()), (names[2:], None)]:
        for name in added:
            writer.add(name)
        assert reader.news() == expected


REWRITING = """
import os, sys, time, pathlib, torch
from safetensors import SafetensorError
from safetensors.torch import save
from cachekit.store.tensorfile import checksum, open_tensors

path, data = pathlib.Path(sys.argv[1]), save({f"t{n}": torch.zeros(2000) for n in range(200)})
path.write_bytes(data)
if not (writer := os.fork()):
    descriptor, end = os.open(path, os.O_WRONLY), time.monotonic() + 2
    while time.monotonic() < end:
        os.ftruncate(descriptor, 8)
        os.pwrite(descriptor, data, 0)
        time.sleep(0.002)
    os._exit(0)
while not os.waitpid(writer, os.WNOHANG)[0]:
    try:
        with open_tensors(path) as file:
            checksum("", file.read())
    except SafetensorError:
        pass
"""


@pytest.mark.slow
def test_a_file_that_is_rewritten_while_it_is_read_never_kills_the_process(tmp_path):
    assert subprocess.run([sys.executable, "-c", REWRITING, tmp_path / "file"], timeout=200).returncode == 0


def test_a_saved_state_that_is_cut_short_while_it_is_read_is_an_error(tmp_path, monkeypatch):
    cachekit.prefill(tiny("llama"), IDS).save(path := tmp_path / "state")
    loads = json.loads
    monkeypatch.setattr(json, "loads", lambda text: os.truncate(path, 5000) or loads(text))
    with pytest.raises(cachekit.CacheError, match="truncated"):
        cachekit.load(path, tiny("llama"))
