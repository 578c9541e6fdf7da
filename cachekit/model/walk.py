"""One walk of a model. It is kept with the model, and only the parts that have changed are described again."""

import ctypes
import sys
import weakref
from collections.abc import Callable, Hashable
from itertools import chain, compress
from operator import attrgetter, call, getitem
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from cachekit.model import foreign
from cachekit.model.digests import hashed
from cachekit.model.foreign import INPUT_STEPS, Foreign
from cachekit.model.parts import ClassPart, ConfigPart, FunctionsPart, ModulePart, Part, Place, Sentry, serial
from cachekit.model.storage import is_plain, why_freed

WEIGHTS = "weights"  # the name of all plain weights together
_GLIMPSE = 64  # bytes
_WRITES, _RAW = attrgetter("_version"), attrgetter("raw")


class Version(NamedTuple):
    """What can be told of a model without reading its weights. An unchanged model gives the very same object."""

    facts: dict[str, str]  # attributes, config keys, functions and adapters, by name
    marks: dict[str, int]  # for the names that have tensors: changes when those are replaced or written
    foreign: tuple[Foreign, ...]
    adapter: frozenset[str]  # the adapters that are in force, with their scales
    why_freed: str | None  # if a tensor has lost its memory, so that a forward would crash the process
    # A graph depends on these. Each is a hash.
    structure: int  # of the modules, their code and their adapters
    numbers: str  # of the facts, the same in every process
    objects: int  # of the other attributes
    addresses: int  # of the weights and buffers
    training: int  # of which modules are in training mode, or 0 if none is
    hooked: bool  # a hook or a replaced forward runs in each forward
    compiled: bool  # its owner has passed some module through torch.compile


class Walk:
    """`root` is what the caller gave, with `model` in it. It holds no module, and calls `on_death` when one goes."""

    def __init__(self, root: Any, model: Any, earlier: "Walk | None", on_death: Callable[[Any], None]) -> None:
        self._known: dict[Hashable, Any] = {}
        self._earlier = earlier._known if earlier else {}
        self.new: list[Part] = []  # those that the earlier walk did not have
        modules = dict(root.named_modules())
        self.modules = self._module_parts(modules, model)
        self._refs = [weakref.ref(module, on_death) for module in modules.values()]
        self._types = list(map(type, modules.values()))
        self.classes = {cls: self._part(ClassPart, cls, cls) for cls in dict.fromkeys(self._types)}
        self.functions = [self._part(FunctionsPart, own, own) for own in _namespaces(list(self.classes))]
        configs = self._config_parts(model)
        self._parts: list[Part] = [*self.modules, *configs, *self.classes.values(), *self.functions]
        self._earlier = {}

        global_hooks = torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks
        self._sentry = Sentry()
        self._sentry.follow(*global_hooks)
        self._sentry.follow(ALL_ATTENTION_FUNCTIONS._global_mapping, ALL_ATTENTION_FUNCTIONS._local_mapping)
        self._sentry.include(part.sentry for part in self._parts)
        self.may_change_itself = any(map(_may_change_itself, self.classes))
        self._list_tensors()
        self._version = self._without_tensors(model, [hook for hooks in global_hooks for hook in hooks.values()])
        self._seen = _Seen([], [], [], [], [], True, self._version)

    def _part(self, kind: Any, origin: Any, *arguments: Any) -> Any:
        key = kind, id(arguments[0])
        if (part := self._earlier.get(key)) is None or part.origin != origin or not part.sentry.is_quiet:
            part = kind(*arguments)
            self.new.append(part)
        self._known[key] = part
        return part

    def _module_parts(self, modules: dict[str, Any], model: Any) -> list[ModulePart]:
        """Their names begin at `model`, so that a wrapper such as PEFT's makes no difference to them."""
        home = next(f"{path}." if path else "" for path, module in modules.items() if module is model)
        parts = []
        for path, module in modules.items():
            name = path[len(home) :] if f"{path}.".startswith(home) else None
            parts.append(self._part(ModulePart, (weakref.ref(module), type(module), path, name), module, path, name))
        return parts

    def _config_parts(self, model: Any) -> list[ConfigPart]:
        names = {id(model.config): ("config", model.config)}
        for part in self.modules:
            if isinstance(config := part.attributes.get("config"), PreTrainedConfig) and part.name:
                names.setdefault(id(config), (f"{part.name}.config", config))
        return [self._part(ConfigPart, (id(config), name), config, name) for name, config in names.values()]

    def _without_tensors(self, model: Any, global_hooks: list[Any]) -> Version:
        facts = dict(chain.from_iterable(part.facts.items() for part in self._parts))
        facts["adapter"] = hashed([part.switches for part in self.modules if part.switches])
        found = [*foreign.around(model), *chain.from_iterable(part.foreign for part in self._parts)]
        for cls, part in self.classes.items():
            if part.foreign_method:
                first = self.modules[self._types.index(cls)]
                found.append(foreign.in_class(part.foreign_method, first.attributes, first.path or "the model"))
        steps = [vars(model).get(step) for step in INPUT_STEPS] if any(code.input_step for code in found) else []
        code = [(place, *part.code) for place, part in enumerate(self._parts) if part.code]
        own = [part.attributes for part in self.modules]
        training = tuple(attributes["training"] for attributes in own)
        hooked = bool(global_hooks) or any(part.is_hooked for part in self.modules)
        return Version(
            facts=facts,
            marks={},
            foreign=tuple(sorted(found, key=lambda code: code.can_be_vouched_for)),  # the most disruptive first
            adapter=frozenset(part.adapter for part in self.modules if part.adapter),
            structure=hash((*code, *self._types, *map(serial, global_hooks + steps), facts["adapter"])),
            numbers=hashed(facts),
            objects=hash(repr([part.constants for part in self._parts])),
            addresses=0,
            why_freed=None,
            training=any(training) and hash(training),
            hooked=hooked or (bool(found) and any("forward" in attributes for attributes in own)),
            compiled=any(map(_is_compiled, own)),
        )

    def _list_tensors(self) -> None:
        own = [part.attributes for part in self.modules]
        weights, buffers = (
            [(home, key) for home in homes if home for key, tensor in home.items() if tensor is not None]
            for homes in ([attributes[name] for attributes in own] for name in ("_parameters", "_buffers"))
        )
        inner = {id(part.attributes["_parameters"]) for part in self.modules if part.name is not None}
        self._named: dict[str, list[Place]] = {WEIGHTS: [place for place in weights if id(place[0]) in inner]}
        self._named.update(chain.from_iterable(part.tensors.items() for part in self._parts))
        places = {(id(home), key): (home, key) for home, key in chain(weights, buffers, *self._named.values())}
        self._homes, self._keys = [home for home, _ in places.values()], [key for _, key in places.values()]

    @property
    def is_current(self) -> bool:
        return self._sentry.is_quiet and list(map(type, map(call, self._refs))) == self._types

    @property
    def living(self) -> list[Any]:
        """The modules themselves."""
        return list(map(call, self._refs))

    def tensors(self, name: str) -> list[torch.Tensor]:
        """Each once. accelerate makes new stand-ins on the meta device in each forward, and those are left out."""
        tensors = (home[key] for home, key in self._named[name])
        return list({id(tensor): tensor for tensor in tensors if not tensor.is_meta}.values())

    @property
    def is_on_host(self) -> bool:
        return self._seen.is_on_host

    def version(self) -> Version:
        """Call it only on a walk that is current."""
        tensors: list[Any] = list(map(getitem, self._homes, self._keys))
        seen = self._seen
        with torch._C.DisableTorchFunction():
            addresses = list(map(torch.Tensor.data_ptr, tensors))
            if (
                addresses != seen.addresses
                or list(map(_WRITES, compress(tensors, seen.counts_writes))) != seen.writes
                or list(map(_RAW, seen.glimpses)) != seen.starts  # only now is their memory known to be there
            ):
                seen = self._seen = self._look_at(tensors, addresses)
        return seen.version

    def _look_at(self, tensors: list[torch.Tensor], addresses: list[int]) -> "_Seen":
        counts_writes, glimpses = [not t.is_inference() for t in tensors], list(map(_glimpse, tensors))
        writes = [t._version if counts else 0 for t, counts in zip(tensors, counts_writes, strict=True)]
        starts = list(map(_RAW, glimpses))
        mark = dict(zip(map(id, tensors), zip(map(id, tensors), addresses, writes, starts, strict=True), strict=True))
        marks = {name: hash(tuple(mark[id(t)] for t in self.tensors(name))) for name in self._named}
        # A quantized weight may repack itself, so among all weights it counts only by which object it is.
        weights = self.tensors(WEIGHTS)
        marks[WEIGHTS] = hash(tuple(mark[id(w)] if type(w) is torch.nn.Parameter else id(w) for w in weights))
        # A compiler takes the values of a tensor that is no buffer for constants.
        loose = [marks[name] for part in self.modules for name in part.tensors if name not in part.stored]
        version = self._version._replace(
            marks=marks,
            why_freed=why_freed(*tensors),
            addresses=hash((*map(id, tensors), *addresses)),
            objects=hash((self._version.objects, *loose)),
        )
        writes, is_on_host = list(compress(writes, counts_writes)), all(weight.is_cpu for weight in weights)
        return _Seen(addresses, counts_writes, writes, glimpses, starts, is_on_host, version)


class _Seen(NamedTuple):
    """The tensors as they last were. Threads share a walk, so this is replaced as a whole."""

    addresses: list[int]
    counts_writes: list[bool]  # inference tensors do not
    writes: list[int]
    glimpses: list[Any]
    starts: list[bytes]
    is_on_host: bool
    version: Version


def _glimpse(tensor: torch.Tensor) -> Any:
    """A view of its first bytes, which keeps nothing alive. Most writes through `.data` change them."""
    if is_plain(tensor) and tensor.is_cpu and tensor.numel() and not why_freed(tensor):
        size = min(_GLIMPSE, tensor.untyped_storage().nbytes() - int(tensor.storage_offset()) * tensor.itemsize)
        return (ctypes.c_char * size).from_address(tensor.data_ptr())
    return (ctypes.c_char * 0)()


def _may_change_itself(cls: type) -> bool:
    """In a forward. Quantizers repack their weights, and BigBird swaps its attention for a short input."""
    return not cls.__module__.startswith(("torch.", "transformers.", "peft.")) or hasattr(cls, "set_attention_type")


def _is_compiled(attributes: dict[str, Any]) -> bool:
    return bool(attributes.get("_compiled_call_impl")) or hasattr(
        attributes.get("forward"), "_torchdynamo_orig_callable"
    )


def _namespaces(classes: list[type]) -> list[Any]:
    """The Python modules whose functions a forward calls."""
    homes = {base.__module__ for cls in classes for base in cls.__mro__ if foreign.is_modeling(base.__module__)}
    return [sys.modules[name] for name in sorted({*homes, *foreign.SHARED_MODULES}) if name in sys.modules]
