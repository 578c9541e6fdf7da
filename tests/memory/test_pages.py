import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cachekit.kernels.interface import Direction
from cachekit.memory import transfer
from cachekit.memory.group import Group
from cachekit.memory.pager import Kind
from cachekit.memory.pages import Page
from cachekit.memory.sequence import Sequence
from cachekit.memory.span import Span
from cachekit.plan.packing import Packing
from cachekit.store import rows
from tests.memory.stored import Stored

moves = st.lists(
    st.tuples(st.integers(0, 3), st.sampled_from([-20, -3, -1, 0, 1, 1, 2, 7, 16, 17, 70, 600])), max_size=14
)


def noise(count, seed, rows=2):
    return torch.randn(2, rows, 2, count, 8, generator=torch.Generator().manual_seed(seed))


def saved_and_loaded(track):
    paging, sequence = track.layout.paging, Sequence(track.length, {(0, 1): track}, layers=2)
    kinds = dict.fromkeys((0, 1), Kind(paging.window, paging.packing))
    target = rows.Target(2, {}, kinds, {}, {}, {}, track.layout.device)
    (loaded,) = rows.read(*rows.written((sequence,), paging.packing), target, paging.packing)
    return loaded.tracks[0, 1]


@settings(max_examples=120)
@given(window=st.sampled_from([None, 2, 9, 40, 300]), recent=st.none() | st.integers(0, 9), moves=moves)
def test_forks_that_grow_and_are_cut_never_see_each_other(window, recent, moves):
    """Each move picks one of the forks so far, and makes another from it."""
    packing, tolerance = (None, 0) if recent is None else (Packing("native", 8, 8, 8, recent, 2), 0.08)
    (first := Stored(window, packing, pads=(0, 3))).add(*(data := noise(5, 0)))
    data[:, 1, :, :3] = 0
    forks = [(first, data)]
    for seed, (pick, move) in enumerate(moves, 1):
        parent, data = forks[pick % len(forks) - 1]
        fork, length = Stored(window, packing, group=parent.group), parent.group.length + move
        if move >= 0:
            data = torch.cat([data, noise(move, seed)], 3)
            found = torch.stack(fork.add(*data[..., length - move :, :]).ordered())
            torch.testing.assert_close(found, data[..., parent.group.needed_from :, :], atol=tolerance, rtol=0)
        elif length > 3 and fork.group.can_cut(length):
            fork.group, data = fork.group.cut(length), data[..., :length, :]
        forks.append((fork, data))
    for fork, data in forks:
        torch.testing.assert_close(fork.read(), data[..., fork.group.needed_from :, :], atol=tolerance, rtol=0)
        for track in fork.group.tracks:
            most = track.layout.paging.page_counts(max(own.group.length for own, _ in forks))
            assert all(len(track.runs[kind].pages) <= count for kind, count in most.items())
            if track.length:
                pair = track, saved_and_loaded(track)
                groups = (Group((0, 1), track.length, (own,), (0,)) for own in pair)
                assert all(map(torch.equal, *(Span(group.columns(), 1).ordered() for group in groups)))


def test_only_the_first_fork_writes_in_place_and_forks_pack_a_page_once():
    (parent := Stored(packing=Packing(block=8, recent=4))).add(*noise(11, 0, rows=1))
    tracks = []
    for seed in range(2):
        (fork := Stored(packing=parent.packing, group=parent.group)).add(*noise(1, seed, rows=1))
        tracks += fork.group.tracks
    tail = parent.group.tracks[0].exact.pages[-1]
    assert [track.exact.pages[-1] is tail for track in tracks] == [True, False]
    assert len(tracks[0].blocks.pages) == 1 and tracks[0].blocks.pages == tracks[1].blocks.pages


def test_blocks_that_share_only_their_last_page_are_packed_apart():
    """The folder shares pages by content, and a first layer's keys do not depend on earlier tokens."""
    texts = [torch.cat([noise(16, seed, rows=1), noise(20, 9, rows=1)], 3) for seed in range(2)]
    first, second = (Stored(packing=Packing("native", 8, 8, 32, 4, 0)) for _ in texts)
    for stored, data in zip((first, second), texts, strict=True):
        stored.add(*data[..., :35, :])
    (theirs,), (own,) = first.group.tracks, second.group.tracks
    pages = (own.exact.pages[0], *theirs.exact.pages[1:-1], own.exact.pages[-1])
    assert len(pages) == 3
    second.group = replace(second.group, tracks=(replace(own, exact=own.exact.spliced(0, 0, pages).until(35)),))
    for stored, data in zip((first, second), texts, strict=True):
        stored.add(*data[..., 35:, :])
        assert len(stored.group.tracks[0].blocks.pages) == 1
        torch.testing.assert_close(stored.read(), data, atol=0.08, rtol=0)


def test_a_pickle_has_no_address_and_no_stray_memory():
    (stored := Stored()).add(*(data := noise(70, 0)))
    stored.group.tracks[0].exact.pages[1].field("keys")[:, :, 6:] = 7
    twin = Stored(group=pickle.loads(pickle.dumps(stored.group)))
    assert not twin.group.tracks[0].exact.pages[1].field("keys")[:, :, 6:].any()
    for track in stored.group.tracks:
        for page in track.pages:
            page.data.zero_()
    assert torch.equal(twin.read(), data)


@pytest.mark.parametrize("way", ["llvm", "torch", "triton"])
@pytest.mark.parametrize("packing", [None, Packing("native", 8, 8, 8, 2, 2)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_each_way_of_copying_gives_the_same(monkeypatch, way, packing, dtype):
    if way == "triton":
        pytest.importorskip("triton")
        monkeypatch.setattr(transfer, "TRITON_DEVICES", {"cpu", "cuda"})
    if way == "torch":
        monkeypatch.setattr(transfer.compiler, "kernel_for", lambda variant: None)
    ran, own = [], getattr(transfer, f"_with_{way}")
    monkeypatch.setattr(transfer, f"_with_{way}", lambda *args: ran.append(1) or own(*args))
    device = "cuda" if way == "triton" and torch.cuda.is_available() else "cpu"
    data, stored = noise(75, 0).to(device, dtype), Stored(packing=packing, pads=(0, 9))
    for piece in data.transpose(2, 3).contiguous().transpose(2, 3).split([70, 5], 3):
        stored.add(*piece)
    data[:, 1, :, :9] = 0
    torch.testing.assert_close(stored.read(), data, atol=0.08 if packing else 0, rtol=0)
    assert len(ran) >= 6


def test_a_copy_that_fails_its_check_is_never_used(monkeypatch):
    monkeypatch.setattr(transfer, "TRITON_DEVICES", {"cpu"})
    monkeypatch.setattr("cachekit.kernels.verdicts.triton_verdicts", {})
    monkeypatch.setattr(transfer, "_with_triton", lambda *args: None)
    with pytest.warns(UserWarning, match="CUDA copy is not available") as caught:
        (stored := Stored()).add(*(data := noise(9, 0)))
    assert len(caught) == 1 and torch.equal(stored.read(), data)


def test_the_address_check_catches_a_page_that_has_moved():
    (stored := Stored()).add(*noise(9, 0))
    page: Page = stored.group.tracks[0].exact.pages[0]
    old, page.data = page.data, page.data.clone()
    with pytest.raises(KeyError, match=str(old.data_ptr())):
        transfer.transfer(torch.empty(2, 2, 9, 8), stored.group.columns().exact, "keys", 1, Direction.READ)
