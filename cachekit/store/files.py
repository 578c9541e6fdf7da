"""Saved states. docs/file-format.md describes the layout."""

import json
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch.utils._pytree import tree_leaves
from transformers import GenerationConfig

from cachekit.engine.engine import Engine
from cachekit.engine.lookahead import Lookahead
from cachekit.errors import CacheError
from cachekit.graphs.settings import compiling_of
from cachekit.hf.contents import Contents
from cachekit.hf.factory import build_cache
from cachekit.memory.parts import Tensors
from cachekit.memory.sequence import EMPTY
from cachekit.model.content import check_file, file_identity
from cachekit.model.identity import Identity
from cachekit.model.profile import Profile
from cachekit.plan.options import memory_of, merge_options, options_of
from cachekit.plan.plan import make_plan
from cachekit.prompts.prompt import Media, Prompt, Source
from cachekit.store import old_files, rows
from cachekit.store.entry import copies
from cachekit.store.tensorfile import checksum, open_tensors, under, write_durably

VERSION = 4


class Saved(NamedTuple):
    """All that a state is made of."""

    engine: Engine
    contents: Contents
    options: GenerationConfig
    messages: list[dict[str, str]] | None


def write(path: str | os.PathLike[str], saved: Saved) -> None:
    engine, contents, options, messages = saved
    plan, prompt, identity = engine.cache.plan, contents.prompt, engine.profile.watch.identify()
    assert contents.identity is not None
    contents.identity.check(identity)
    tensors = {"tokens": prompt.tokens, "mask": prompt.mask, "finished": contents.stopped}
    tensors |= {f"embeds/{row}": embeds for row, embeds in enumerate(prompt.embeds or ())}
    tensors |= {f"source/{name}": tensor for name, tensor in (prompt.source.tensors if prompt.source else {}).items()}
    media = [_written_media(own, _media_folder(index), tensors) for index, own in enumerate(prompt.media)]
    entries, parts = rows.written(contents.sequences, plan.packing)
    header = {
        **file_identity(engine.profile, identity),
        "options": {**options_of(plan.sizing, plan.packing), "prefill_chunk_size": options.prefill_chunk_size},
        "kinds": [spec.kind for spec in plan.specs],
        "entries": entries,
        "media": media[0] if media else None,
        "more_media": media[1:],
        "two_way": prompt.two_way,
        "first_position": engine.first_position,
        "messages": messages,
    }
    text, tensors = json.dumps(header), copies(tensors) | parts
    metadata = {"format": "cachekit", "version": str(VERSION), "state": text, "checksum": checksum(text, tensors)}
    write_durably(Path(path), tensors, metadata)


def _written_media(media: Media, folder: str, tensors: Tensors) -> dict[str, Any]:
    """Adds its tensors to `tensors`, and returns the rest."""
    plain = {}
    for name, value in media.inputs.items():
        if isinstance(value, torch.Tensor):
            tensors[f"{folder}inputs/{name}"] = value
        elif any(isinstance(item, torch.Tensor) for item in tree_leaves(value)):
            raise CacheError(f"Cannot save {name}, as it is a list of tensors. Pass it to prefill as one tensor.")
        else:
            plain[name] = value
    tensors |= {folder + name: getattr(media, name) for name in ("tokens", "mask", "positions")}
    return {"inputs": plain, **{name: getattr(media, name) for name in ("offsets", "rows", "start", "stop")}}


def _media_folder(index: int) -> str:
    return f"media{index or ''}/"


def read(path: str | os.PathLike[str], model: Any) -> Saved:
    profile = Profile.for_state(model)
    version, text, tensors = _read_checked(Path(path))
    try:
        header = json.loads(text)
        check_file(path, header, profile, identity := profile.watch.identify())
        return _rebuild(version, header, tensors, profile, identity)
    except CacheError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise _damaged(path, f"its contents contradict each other: {error}") from error


def _damaged(path: object, reason: str) -> CacheError:
    return CacheError(f"{path} is truncated or damaged ({reason}). Prefill and save it again.")


def _read_checked(path: Path) -> tuple[int, str, Tensors]:
    try:
        with open_tensors(path) as file:
            metadata = file.metadata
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
    return int(version), text, tensors


def _rebuild(version: int, header: dict[str, Any], tensors: Tensors, profile: Profile, identity: Identity) -> Saved:
    model, is_old = profile.model, version < 4
    prompt = _read_prompt(header, tensors, profile)
    # Version 1 knows no first position other than the RoBERTa family's.
    first_position = header.get("first_position", profile.first_position - profile.traits.first_position)
    options = merge_options(model.generation_config, None, header["options"])
    plan = make_plan(model, memory_of(options), prompt.rows)
    if is_old and old_files.holds_unpacked(header, plan):  # it stays exact, as it was saved
        plan = replace(plan, packing=None)
        options = merge_options(model.generation_config, None, header["options"] | options_of(plan.sizing, None))
    engine = Engine(profile, build_cache(model, plan, check=False), profile.call, first_position)
    if is_old:
        target = _target(engine, old_files.layer_count(header), prompt.source)
        sequences = old_files.read(header, tensors, target, prompt, bool(profile.foreign))
    elif header["kinds"] == [spec.kind for spec in plan.specs]:
        target = _target(engine, max(own["layers"] for own in header["entries"] if own), prompt.source)
        sequences = rows.read(header["entries"], tensors, target, plan.packing)
        logits = {own.logits.shape for own in sequences if own.logits is not None}
        if tuple(own.length for own in sequences) != prompt.totals or list(map(len, logits)) != [1]:
            raise ValueError("the rows do not fit the tokens")
    else:
        warnings.warn(
            "This state was saved with a release of transformers or cachekit that keeps this model's layers otherwise, "
            "so its tokens are computed again. Save it anew to spare the next load that.",
            stacklevel=1,
        )
        sequences = [EMPTY] * prompt.rows
    engine = replace(engine, chunk=options.prefill_chunk_size, lookahead=Lookahead(None))
    engine = engine.compiled(compiling_of(None, options))
    why_no_padding = profile.why_no_padding(prompt.length)
    contents = Contents(prompt, tuple(sequences), identity, why_no_padding, finished=tensors["finished"])
    return Saved(engine, contents, options, header["messages"])


def _read_prompt(header: dict[str, Any], tensors: Tensors, profile: Profile) -> Prompt:
    media, tokens = [], tensors["tokens"]
    for index, saved in enumerate([header["media"], *header.get("more_media", ())] if header["media"] else ()):
        own = under(_media_folder(index), tensors)
        given = saved["inputs"] | under("inputs/", own), own["tokens"], own["mask"], own["positions"]
        columns = saved.get("start", 0), saved.get("stop", own["tokens"].shape[1])
        media.append(Media(*given, tuple(saved["offsets"]), tuple(saved["rows"]), *columns))
    embeds = tuple(tensors[f"embeds/{row}"].to(profile.device) for row in range(len(under("embeds/", tensors))))
    encoded = {name: own.to(profile.device) for name, own in under("source/", tensors).items()}
    if tensors["mask"].shape != tokens.shape or {len(t) for t in (tensors["finished"], *encoded.values())} != {
        len(tokens)
    }:
        raise ValueError("the tensors do not fit the tokens")
    source = Source(encoded["hidden"], encoded.get("mask"), encoded.get("tokens")) if encoded else None
    # Version 1 knows no prompt that attends both ways.
    two_way = header.get("two_way", tokens.shape[1] if profile.why_two_way and not media else 0)
    return Prompt(tokens, tensors["mask"], embeds or None, tuple(media), source, two_way)


def _target(engine: Engine, layers: int, source: Source | None) -> rows.Target:
    engine.add_layers(layers, source)
    core, homes = engine.cache.core, engine.homes(source)
    paged = {layer.index: layer.spec for layer in core.own_layers if layer.is_paged}
    kinds = {number: core.pager.kinds[number] for number in core.pager.with_streams(paged)}
    return rows.Target(len(core.layers), paged, kinds, core.parts(), core.parts(cross=True), homes, engine.device)
