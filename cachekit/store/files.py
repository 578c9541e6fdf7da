"""Saved states. docs/file-format.md describes the layout."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch.utils._pytree import tree_leaves
from transformers import GenerationConfig

from cachekit.engine.runner import Runner, state_runner
from cachekit.errors import CacheError
from cachekit.hf.cache import Cache
from cachekit.hf.contents import EMPTY, Contents, Regime, Sequence
from cachekit.hf.factory import build_cache
from cachekit.memory.parts import Record, Tensors
from cachekit.model.content import check_file, file_identity
from cachekit.model.identity import Identity
from cachekit.plan.options import memory_of, merge_options, options_of
from cachekit.plan.planner import make_plan
from cachekit.prompts.prompt import Media, Prompt, Source
from cachekit.prompts.row import rows_of
from cachekit.steps.settings import compiling_of
from cachekit.store.atomic import write_durably
from cachekit.store.indexed import Records, from_file, holds_unpacked
from cachekit.store.pieces import compressed_from, compressed_length, compressed_records, held_from, pieces_of
from cachekit.store.plumbing import checksum, open_tensors

VERSION = 3


class Saved(NamedTuple):
    """All that a state is made of."""

    runner: Runner
    cache: Cache
    contents: Contents
    options: GenerationConfig
    messages: list[dict[str, str]] | None


def write(path: str | os.PathLike[str], saved: Saved) -> None:
    runner, cache, contents, options, messages = saved
    plan, prompt, identity = cache.plan, contents.prompt, runner.profile.watch.identify()
    assert contents.identity is not None
    contents.identity.check(identity)
    tensors = {"tokens": prompt.tokens, "mask": prompt.mask, "finished": contents.stopped, "logits": contents.logits}
    tensors |= {f"embeds/{row}": embeds for row, embeds in enumerate(prompt.embeds or ())}
    tensors |= {f"source/{name}": tensor for name, tensor in (prompt.source.tensors if prompt.source else {}).items()}
    pieces = []
    for row, (records, long_rope) in enumerate(found := pieces_of(cache.core, contents)):
        folder = "cache" if len(found) == 1 else f"cache{row}"
        tensors |= {f"{folder}/{part}/{name}": t for part, own in records.items() for name, t in own.tensors.items()}
        pieces.append({"lengths": {part: own.length for part, own in records.items()}, "long": long_rope})
        own = contents.sequences[row]
        if (old := own.compressed) and old.logits is not None and old.length < own.length:
            records, folder = compressed_records(cache.core, old.held), f"compressed{row}"
            tensors |= {f"{folder}/{part}/{n}": t for part, own in records.items() for n, t in own.tensors.items()}
            tensors[f"{folder}/logits"] = old.logits
            pieces[-1]["compressed"] = {part: own.length for part, own in records.items()}
    header: dict[str, Any] = {
        **file_identity(runner.profile, identity),
        "options": {**options_of(plan.sizing, plan.packing), "prefill_chunk_size": options.prefill_chunk_size},
        **(pieces[0] if len(pieces) == 1 else {"rows": pieces}),
        "messages": messages,
    }
    version = _describe_prompt(
        runner, prompt, header, tensors, 3 if plan.sizing.rolls or any(contents.compressed) else 1
    )
    # safetensors takes neither views nor tensors that share memory. The cache's are copies already.
    tensors = {name: (t if name.startswith("cache") else t.clone()).cpu().contiguous() for name, t in tensors.items()}
    text = json.dumps(header)
    metadata = {"format": "cachekit", "version": str(version), "state": text, "checksum": checksum(text, tensors)}
    write_durably(Path(path), tensors, metadata)


def _describe_prompt(runner: Runner, prompt: Prompt, header: dict[str, Any], tensors: Tensors, least: int) -> int:
    """Add the media, and return the oldest format version that can say all that there is to say."""
    described = []
    for index, media in enumerate(prompt.media):
        folder, plain = _media_folder(index), {}
        for name, value in media.inputs.items():
            if isinstance(value, torch.Tensor):
                tensors[f"{folder}inputs/{name}"] = value
            elif any(isinstance(item, torch.Tensor) for item in tree_leaves(value)):
                raise CacheError(f"Cannot save {name}, as it is a list of tensors. Pass it to prefill as one tensor.")
            else:
                plain[name] = value
        tensors |= {folder + name: getattr(media, name) for name in ("tokens", "mask", "positions")}
        described.append({"inputs": plain, **{n: getattr(media, n) for n in ("offsets", "rows", "start", "stop")}})
    header["media"] = described[0] if described else None
    shift = runner.first_position if runner.profile.traits.first_position else 0
    lengths = set(header.get("lengths", {}).values()) - {0}
    needs_more = least > 1 or prompt.two_way or shift or any(media.start for media in prompt.media)
    if lengths == {prompt.length} and not needs_more:
        return 1
    header |= {"more_media": described[1:], "two_way": prompt.two_way, "first_position": runner.first_position}
    return max(least, 2)


def _media_folder(index: int) -> str:
    return f"media{index or ''}/"


def read(path: str | os.PathLike[str], model: Any) -> Saved:
    runner = state_runner(model)
    text, tensors = _read_checked(Path(path))
    try:
        header = json.loads(text)
        check_file(path, header, runner.profile, identity := runner.profile.watch.identify())
        return _rebuild(header, tensors, runner, identity)
    except CacheError:
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise _damaged(path, f"its contents contradict each other: {error}") from error


def _damaged(path: object, reason: str) -> CacheError:
    return CacheError(f"{path} is truncated or damaged ({reason}). Prefill and save it again.")


def _read_checked(path: Path) -> tuple[str, Tensors]:
    try:
        with open_tensors(path) as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "cachekit":
                raise CacheError(f"{path} is a safetensors file but not a saved state. Pass a file from state.save.")
            if not (version := metadata.get("version", "")).isdecimal() or int(version) < 1:
                raise _damaged(path, "it names no format version")
            if int(version) > VERSION:
                raise CacheError(
                    f"{path} has the newer format version {version}; this cachekit reads {VERSION}. Upgrade cachekit."
                )
            tensors = file.read()
    except OSError as error:
        raise CacheError(f"Cannot read {path}: {error.strerror or error}.") from error
    except SafetensorError as error:
        raise _damaged(path, str(error)) from error
    if checksum(text := metadata.get("state", ""), tensors) != metadata.get("checksum"):
        raise _damaged(path, "its checksum does not match")
    return text, tensors


def _rebuild(header: dict[str, Any], tensors: Tensors, runner: Runner, identity: Identity) -> Saved:
    def folder(prefix: str) -> Tensors:
        return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}

    def own(name: str) -> torch.Tensor:
        return tensors[name].clone()  # or the file would stay mapped

    media = []
    for index, saved in enumerate([header["media"], *header.get("more_media", ())] if header["media"] else ()):
        home = _media_folder(index)
        inputs = {**saved["inputs"], **{name: t.clone() for name, t in folder(f"{home}inputs/").items()}}
        ids, mask, positions = (own(home + name) for name in ("tokens", "mask", "positions"))
        columns = saved.get("start", 0), saved.get("stop", ids.shape[1])
        media.append(Media(inputs, ids, mask, positions, tuple(saved["offsets"]), tuple(saved["rows"]), *columns))
    # Format 1 knows no prompt that attends both ways, and no first position other than the RoBERTa family's.
    two_way = header.get("two_way", tensors["tokens"].shape[1] if runner.profile.why_two_way and not media else 0)
    runner.first_position = header.get("first_position", runner.first_position - runner.profile.traits.first_position)
    embeds = tuple(own(f"embeds/{row}").to(runner.device) for row in range(len(folder("embeds/"))))
    source = {name: tensor.to(runner.device, copy=True) for name, tensor in folder("source/").items()}
    prompt = Prompt(
        own("tokens"),
        own("mask"),
        embeds or None,
        tuple(media),
        Source(source["hidden"], source.get("mask"), source.get("tokens")) if source else None,
        two_way,
    )
    options = merge_options(runner.model.generation_config, None, header["options"])
    runner.chunk = options.prefill_chunk_size
    plan, pieces = make_plan(runner.model, memory_of(options), prompt.rows), header.get("rows", [header])
    if holds_unpacked(plan, pieces[0]["lengths"]):  # it stays exact, as it was saved
        plan = replace(plan, packing=None)
        options = merge_options(runner.model.generation_config, None, header["options"] | options_of(plan.sizing, None))
    cache, homes = build_cache(runner.model, plan, check=False), runner.homes(plan, prompt.source)
    batched = [tensors["finished"], tensors["logits"], *source.values()]
    if prompt.mask.shape != prompt.tokens.shape or any(len(tensor) != prompt.rows for tensor in batched):
        raise ValueError("the tensors do not fit the tokens")

    def records_in(home: str, lengths: dict[str, int], totals: tuple[int, ...]) -> Records:
        records = {part: Record(length, folder(f"{home}/{part}/")) for part, length in lengths.items()}
        runner.add_layers(cache, 1 + max(int(part.partition(".")[0]) for part in records), prompt.source)
        return {
            part: Record(found.length, {n: t.to(homes.get(part, runner.device)) for n, t in found.tensors.items()})
            for part, found in from_file(cache.core, records, totals).items()
        }

    held, long_rope = [], []
    for index, piece in enumerate(pieces):
        by_row = "rows" in header
        home, totals = (f"cache{index}", prompt.totals[index : index + 1]) if by_row else ("cache", prompt.totals)
        records = records_in(home, piece["lengths"], totals)
        held += held_from(cache.core, records, totals, None if "more_media" in header else prompt.length)
        long_rope += [bool(piece["long"])] * len(totals)
    runner.compile_for(cache, compiling_of(None, options))
    rows = zip(rows_of(prompt), held, own("logits").to(runner.device), long_rope, strict=True)
    sequences = [
        Sequence(h, logits, Regime(long, row.two_way), bool(runner.profile.foreign)) if row.total else EMPTY
        for row, h, logits, long in rows
    ]
    for index, sequence in enumerate(sequences):
        if 0 < (length := compressed_length(sequence.held)) < sequence.length:
            records = records_in(home := f"compressed{index}", pieces[index]["compressed"], (length,))
            logits = own(f"{home}/logits").to(runner.device)
            then = replace(sequence, held=compressed_from(cache.core, records, sequence.held), logits=logits)
            sequences[index] = replace(sequence, compressed=then)
        elif length:
            sequences[index] = replace(sequence, compressed=sequence)
    why_no_padding = runner.profile.why_no_padding(prompt.length)
    contents = Contents(prompt, tuple(sequences), identity, why_no_padding, finished=own("finished"))
    return Saved(runner, cache, contents, options, header["messages"])
