"""A model's identity as another process can tell it: in the store's folder, and in a saved state."""

import dis
import inspect
import operator
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
import xxhash

from cachekit.errors import CacheError, OtherWeights
from cachekit.model.description import Describer, attributes_of, config_facts
from cachekit.model.digests import (
    adapter_switches,
    checkpoint_digest,
    checkpoint_entries,
    digest,
    hashed,
    offloaded_weights,
    repacks,
)
from cachekit.model.identity import Identity
from cachekit.model.parts import HOOKS
from cachekit.model.profile import Profile
from cachekit.model.walk import WEIGHTS
from cachekit.model.wrappers import is_sharded
from cachekit.versions import installed_versions

# These say where and how a model runs, and not what it computes.
_OF_THE_RUN = re.compile(
    r"(^|\.)(training|gradient_checkpointing|loss_type|_attn_implementation|device|compute_type_is_set|"
    r"support_avx512bf16_for_cpu|is_loaded_in_\w+|is_quantized|quantization_method|quantization_config\..*)$"
    r"|(^|\.)vocab_size$|(?<!positions\.)(?<!embeddings\.)padding_idx$"  # these stay as they were built
    r"|rotary_emb\.layer_types$"  # one model lists these in a set's order
)
_LITERAL = re.compile(r"True|False|[-\w.+]+|'[^']*'|\"'[^']*'\"")  # a flag, a number or a name, as a fact has it
_WORDING = 1  # raise it when facts are named or described otherwise, so that older files count as another platform's
_SAMPLED = 512  # values of a buffer


def devices_of(model: Any, first: torch.device) -> tuple[torch.device, ...]:
    """In an order that is the same for a worker that has other GPUs of its own."""
    found = [torch.device("cpu"), first, *(weight.device for weight in model.parameters() if not weight.is_meta)]
    return tuple(dict.fromkeys(found))


def folder_name(profile: Profile, identity: Identity, devices: tuple[torch.device, ...]) -> str:
    """For the model as it is now. Folders that exist were written under this name, so a fact may only be appended."""
    model, describe = profile.model, Describer().describe
    places = {device: (place, device.type) for place, device in enumerate(devices)}
    weights = [
        (name, own.shape, own.dtype, places.get(own.device), type(own) is not torch.nn.Parameter and describe(own))
        for name, own in model.named_parameters()
    ]
    offloaded = list(map(digest, offloaded_weights(model.modules())))
    switches = model.training, list(identity.autocast), adapter_switches(model), offloaded
    facts = [
        transformers.__version__,  # a release may lay out a model's keys otherwise
        xxhash.xxh3_128_hexdigest(identity.data[WEIGHTS][0] + repr(switches).encode()),
        weights,
        any(own[-1] for own in weights) and checkpoint_digest(model),
        sorted(config_facts(model.config).items()),
        model.config._attn_implementation,
        [describe(own) for module in model.modules() for own in (type(module), attributes_of(module))],
    ]
    for part in profile.watch.walk.functions:
        facts += [(name, describe(vars(part.origin)[name])) for name in part.replaced if not part.foreign]
    return xxhash.xxh3_128_hexdigest(repr(facts).encode())


def file_identity(profile: Profile, identity: Identity) -> dict[str, Any]:
    """For a saved state's header. docs/file-format.md describes it."""
    model, entries = profile.model, checkpoint_entries(profile.model)
    return {
        "config": config_facts(model.config),
        "dtype": str(model.dtype),
        "rank": _rank_of(model),
        "weights": checkpoint_digest(model, entries),
        "identity": _settings(profile, identity, entries),
    }


def check_file(path: object, header: dict[str, Any], profile: Profile, identity: Identity) -> None:
    """Refuse a saved state that another model made. Files of release 0.2.0 and before have no `identity`."""
    model, saved = profile.model, header.get("identity")
    # Only keys that both have: transformers adds and drops config keys between releases.
    theirs, ours = header["config"], config_facts(model.config)
    for key in sorted(theirs.keys() & ours.keys(), key=lambda key: (key != "model_type", key)):
        if theirs[key] != ours[key]:
            raise _other_model(path, f"another config: {key} was {theirs[key]!r} and is now {ours[key]!r}")
    if header["rank"] != (rank := _rank_of(model)):
        raise CacheError(
            f"{path} was saved by rank {header['rank'][0]} of {header['rank'][1]}, and this is rank {rank[0]} of "
            f"{rank[1]}. Each rank holds its own heads, so give each its own file."
        )
    if header["dtype"] != str(model.dtype):
        raise CacheError(
            f"{path} was saved with weights in {header['dtype']}, not {model.dtype}. Load the model with that dtype."
        )
    for after_a_forward in (False, True) if any(map(repacks, model.modules())) else (False,):
        entries = checkpoint_entries(model, after_a_forward)
        if header["weights"] == checkpoint_digest(model, entries):
            break
    else:
        raise OtherWeights(f"{path} was saved with other weights. Load it with the checkpoint that saved it.")
    if saved is not None and (what := _difference(saved, _settings(profile, identity, entries))):
        raise _other_model(path, what)


def _other_model(path: object, what: str) -> CacheError:
    return CacheError(f"{path} was saved with {what}. Load it with the model as it was then, or prefill again.")


def _rank_of(model: Any) -> list[int]:
    """This process's rank and their number, for a model that is split across ranks."""
    return [torch.distributed.get_rank(), torch.distributed.get_world_size()] if is_sharded(model) else [0, 1]


def _settings(profile: Profile, identity: Identity, entries: dict[str, bytes]) -> dict[str, Any]:
    """Like layers' facts go together, under a name with * for their numbers."""
    values: dict[str, list[Any]] = defaultdict(list)
    objects: dict[str, list[Any]] = defaultdict(list)
    walk, buffers = profile.watch.walk, {}
    passing = {_general(name) for name in identity.passing}
    for name, fact in identity.version.facts.items():
        if _OF_THE_RUN.search(name) or (general := _general(name)) in passing or name in entries:
            continue
        is_literal = name.startswith("config.") or (_LITERAL.fullmatch(fact) and not name.endswith("__class__"))
        (values if is_literal and not name.startswith("function ") else objects)[general].append((name, fact))
        for place, tensor in enumerate(walk.tensors(name) if name in identity.data else ()):
            # Each device computes a table such as the rotary frequencies with its own rounding.
            if is_sampled := type(tensor) is torch.Tensor and tensor.is_floating_point():
                sample = tensor.flatten()[:: tensor.numel() // _SAMPLED + 1].float().nan_to_num()
                buffers[f"{name}.{place}" if place else name] = [torch.finfo(tensor.dtype).eps, *sample.tolist()]
            if not is_sampled or tensor.numel() >= _SAMPLED:
                objects[general].append((name, digest(tensor)))
    for part in walk.modules if identity.version.foreign else ():
        for name, value in _captured(part.attributes):
            objects[f"a hook's {name}"].append((part.name, Describer().describe(value)))
    return {
        "weights": {name: own[:6].hex() for name, own in entries.items()},
        "platform": _platform(profile),
        "foreign": [code.what for code in identity.version.foreign],
        "modes": {
            "autocast": [str(dtype) for _, dtype in identity.autocast],
            "dropout": bool(profile.why_random()),
            "is_causal": not profile.why_two_way,
        },
        "passing": sorted(passing),
        "values": {name: hashed(sorted(own))[:12] for name, own in values.items()},
        "objects": {name: hashed(sorted(map(repr, own)))[:12] for name, own in objects.items()},
        "buffers": buffers,
    }


def _captured(attributes: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The numbers and tensors that a module's hooks have taken from their makers and only read, such as a strength."""
    for hook in (hook for key in HOOKS for hook in attributes[key].values()):
        found = [*enumerate(hook.args), *hook.keywords.items()] if isinstance(hook, partial) else []
        if inspect.isfunction(hook):
            written = {step.argval for step in dis.get_instructions(hook) if step.opname == "STORE_DEREF"}
            found += [own for own in inspect.getclosurevars(hook).nonlocals.items() if own[0] not in written]
            found += enumerate(hook.__defaults__ or ())
        yield from ((str(name), own) for name, own in found if isinstance(own, int | float | torch.Tensor))


def _general(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)


def _platform(profile: Profile) -> str:
    """All that may change how an equal model looks from inside."""
    packages = {cls.__module__.partition(".")[0] for cls in profile.watch.walk.classes} | {"kernels"}
    versions = [(name, installed_versions(name)) for name in sorted(packages)]
    hardware = profile.device.type, torch.backends.cpu.get_cpu_capability()
    return hashed(_WORDING, sys.version_info[:2], transformers.__version__, versions, hardware)


def _difference(saved: dict[str, Any], now: dict[str, Any]) -> str | None:
    """On another platform, only the literal facts that both sides have can be compared."""
    if saved["foreign"] != now["foreign"]:
        then, here = ("; ".join(own["foreign"]) or "no hooks or other foreign code" for own in (saved, now))
        return f"{then}, and this model has {here}"
    is_same, passing = saved["platform"] == now["platform"], {*saved["passing"], *now["passing"]}
    for kind in ("weights", "modes", "values", "buffers", *["objects"] * is_same):
        theirs, ours = saved[kind], now[kind]
        for name in sorted(theirs.keys() | ours.keys() if is_same else theirs.keys() & ours.keys()):
            agree = _are_near if kind == "buffers" else operator.eq
            if (kind == "weights" or _general(name) not in passing) and not agree(theirs.get(name), ours.get(name)):
                return f"other weights in {name}" if kind == "weights" else f"another setting of {name}"
    return None


def _are_near(first: list[float] | None, second: list[float] | None) -> bool:
    """Each begins with its dtype's rounding."""
    if first is None or second is None or (len(first), first[0]) != (len(second), second[0]):
        return False
    theirs, ours = (torch.tensor(own[1:], device="cpu") for own in (first, second))
    share = max(first[0], 1e-5)
    # A table of sines is as exact as its largest angle, and a table of frequencies to each of its values.
    slack = 100 * share * float(theirs.abs().max()) if bool((theirs < 0).any()) else 0.0
    return torch.allclose(theirs, ours, rtol=share, atol=min(slack, 0.02))
