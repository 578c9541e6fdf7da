"""One walk of a model. It is kept with the model, and only the parts that have changed are described again."""

import ctypes
import re
import sys
import weakref
from collections.abc import Callable, Hashable
from functools import cache, partial
from itertools import chain, compress, starmap
from operator import attrgetter, call, getitem
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module
from transformers import PreTrainedConfig

from cachekit.model import foreign
from cachekit.model.adapters import adapters_of
from cachekit.model.digests import hashed
from cachekit.model.foreign import INPUT_STEPS, Foreign
from cachekit.model.parts import ClassPart, ConfigPart, FunctionsPart, ModulePart, Part, Place, Sentry, serial
from cachekit.model.storage import has_address, is_plain, why_freed
from cachekit.model.vocabulary import is_mentioned

WEIGHTS = "weights"  # the name of all plain weights together
_GLIMPSE = 64  # bytes
_RANDOM, _RATE = re.compile(r"drop|noise|jitter|prob|momentum|\.p$"), re.compile(r"0\.0*[1-9].*|1\.0|.*e-\d+")
_PLACE: tuple[Any, ...] = torch.Tensor.data_ptr, torch.Tensor.size, torch.Tensor.stride
_WRITES, _RAW = attrgetter("_version"), attrgetter("raw")


class Version(NamedTuple):
    """What can be told of a model without reading its weights. An unchanged model gives the very same object."""

    facts: dict[str, str]  # attributes, config keys, functions and adapters, by name
    marks: dict[str, int]  # for the names that have tensors: changes when those are replaced or written
    foreign: tuple[Foreign, ...]
    adapter: frozenset[Any]  # the adapters that are in force, with their scales and the marks of their weights
    why_freed: str | None  # if a tensor has lost its memory, so that a forward would crash the process
    # A graph depends on these. Each is a hash.
    structure: int  # of the modules, their code and their adapters
    numbers: str  # of the facts, the same in every process
    objects: int  # of the other attributes
    addresses: int  # of the weights and buffers, with their shapes and strides
    training: int  # of which modules are in training mode, or 0 if none is
    hooked: bool  # a hook or a replaced forward runs in each forward
    compiled: bool  # its owner has passed some module through torch.compile
    wrapped: bool  # a module's call, or a function that all models share, has been replaced
    skeleton: int = 0  # `structure`, less the hooks
    cuts: tuple[Any, ...] = ()  # where the hooks stand and of which kinds they are, the same in every process
    can_be_cut: bool = False  # it has hooks, and a graph that is cut at those would hold no foreign code
    scales: int = 0  # of the adapters, active or not, and which of them are merged


class Walk:
    """`root` is what the caller gave, with `model` in it. It holds no module, and calls `on_death` when one goes."""

    def __init__(self, root: Any, model: Any, earlier: "Walk | None", notes: set[str], on_death: Any) -> None:
        self._known: dict[Hashable, Any] = {}
        self._earlier = earlier._known if earlier else {}
        self.new: list[Part] = []  # those that the earlier walk did not have
        modules = dict(root.named_modules())
        self._refs = [weakref.ref(module, on_death) for module in modules.values()]
        self._types = list(map(type, modules.values()))
        self.classes = {cls: self._part(ClassPart, cls, cls) for cls in dict.fromkeys(self._types)}
        self.functions = [self._part(FunctionsPart, own, own) for own in _namespaces(list(self.classes))]
        homes = {base.__module__ for cls in self.classes for base in cls.__mro__[:-1]} | {*foreign.SHARED_MODULES}
        if earlier and earlier._homes_of_code != homes:  # new code may read what were strays
            self._earlier = {}
        self.modules = self._module_parts(modules, model, frozenset(filter(foreign.is_safe, homes)), notes)
        self._homes_of_code: set[str] = homes
        self.strays = set().union(*(part.strays for part in self.modules))
        self.adapted = [part.attributes for part in self.modules if part.switches]
        self.adapters = adapters_of(self.modules)
        configs = self._config_parts(model)
        self._parts: list[Part] = [*self.modules, *configs, *self.classes.values(), *self.functions]
        self._earlier = {}

        global_hooks = torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks
        self._sentry = Sentry()
        self._sentry.follow(*global_hooks)
        for registry in foreign.REGISTRIES:
            self._sentry.follow(registry._global_mapping, registry._local_mapping)
        self._sentry.include(part.sentry for part in self._parts)
        self.may_change_itself = any(map(_may_change_itself, self.classes))
        self._outline = self._without_tensors(model, [hook for hooks in global_hooks for hook in hooks.values()])
        self._shared, self._tests = [*configs, *self.classes.values(), *self.functions], dict[Any, Any]()
        self._list_tensors()
        self._seen = _Seen([], [], [], [], [], True, self._outline)

    def _part(self, kind: Any, origin: Any, *arguments: Any) -> Any:
        key = kind, id(arguments[0])
        if (part := self._earlier.get(key)) is None or part.origin != origin or not part.sentry.is_quiet:
            part = kind(*arguments)
            part.origin = origin
            self.new.append(part)
        self._known[key] = part
        return part

    def _module_parts(
        self, modules: dict[str, Any], model: Any, homes: frozenset[str], notes: set[str]
    ) -> list[ModulePart]:
        """Their names begin at `model`, so that a wrapper such as PEFT's makes no difference to them."""
        home = next(f"{path}." if path else "" for path, module in modules.items() if module is model)
        parts, known = [], cache(partial(is_mentioned, homes))
        for path, module in modules.items():
            name = path[len(home) :] if f"{path}.".startswith(home) else None
            origin = weakref.ref(module), type(module), path, name
            parts.append(self._part(ModulePart, origin, module, path, name, known, notes))
        return parts

    def _config_parts(self, model: Any) -> list[ConfigPart]:
        names = {id(model.config): ("config", model.config)}
        for part in self.modules:
            if isinstance(config := part.attributes.get("config"), PreTrainedConfig) and part.name:
                names.setdefault(id(config), (f"{part.name}.config", config))
        return [self._part(ConfigPart, (id(config), name), config, name) for name, config in names.values()]

    def _without_tensors(self, model: Any, global_hooks: list[Any]) -> Version:
        facts = dict(chain.from_iterable(part.facts.items() for part in self._parts))
        switches = [part.switches for part in self.modules if part.switches]
        facts["adapter"] = hashed(switches + ["by row"] * bool(self.adapters.by_row))
        found = [*foreign.around(model), *chain.from_iterable(part.foreign for part in self._parts)]
        for cls, part in self.classes.items():
            if part.foreign_method:
                first, like = self.modules[self._types.index(cls)], [own for own in self.living if type(own) is cls]
                found.append(foreign.in_class(part.foreign_method, like, first.path or "the model"))
        if not found:
            facts = _that_count(facts, self.strays)
        steps = [vars(model).get(step) for step in INPUT_STEPS] if any(code.input_step for code in found) else []
        code = [(place, *part.code) for place, part in enumerate(self._parts) if part.code]
        own = [part.attributes for part in self.modules]
        training = tuple(attributes["training"] for attributes in own)
        hooked = bool(global_hooks) or any(part.is_hooked for part in self.modules)
        skeleton = hash((*code, *self._types, *map(serial, global_hooks + steps), facts["adapter"]))
        compiled = any(map(_is_compiled, own))
        wrapped = any(part.replaced for part in self.functions) or any("_call_impl" in each for each in own)
        cuts = tuple((part.path, *part.hook_kinds) for part in self.modules if part.is_hooked)
        # Hooks on every module would see the cache.
        is_whole = global_hooks or compiled or wrapped or any(each["_forward_hooks_always_called"] for each in own)
        return Version(
            facts=facts,
            marks={},
            foreign=tuple(sorted(found, key=lambda code: code.can_be_vouched_for)),  # the most disruptive first
            adapter=frozenset(chain.from_iterable(part.adapter for part in self.modules)),
            structure=hash(
                (skeleton, *[(place, *part.hooks) for place, part in enumerate(self.modules) if part.hooks])
            ),
            numbers=hashed(facts),
            objects=hash(repr([part.constants for part in self._parts])),
            addresses=0,
            why_freed=None,
            training=any(training) and hash(training),
            hooked=hooked or (bool(found) and any("forward" in attributes for attributes in own)),
            compiled=compiled,
            wrapped=wrapped,
            skeleton=skeleton,
            cuts=cuts,
            scales=hash(repr([(each.get("scaling"), each.get("merged_adapters")) for each in self.adapted])),
            can_be_cut=bool(cuts) and not is_whole and all(code.is_hook for code in found),
        )

    def _list_tensors(self) -> None:
        own = [part.attributes for part in self.modules]
        weights, buffers = (
            [(home, key) for home in homes if home for key, tensor in home.items() if _is_there(tensor)]
            for homes in ([attributes[name] for attributes in own] for name in ("_parameters", "_buffers"))
        )
        inner = {id(part.attributes["_parameters"]) for part in self.modules if part.name is not None}
        self._named: dict[str, list[Place]] = {WEIGHTS: [place for place in weights if id(place[0]) in inner]}
        named = dict(chain.from_iterable(part.tensors.items() for part in self._parts))
        self._named.update({name: own for name, own in named.items() if name in self._outline.facts})
        names = {name for name, _ in self._outline.adapter}
        adapters = {id(p.attributes["_parameters"]) for p in self.modules if names.intersection(p.path.split("."))}
        self._of_adapter = [(home, key) for home, key in weights if id(home) in adapters or key in names]
        places = {(id(home), key): (home, key) for home, key in chain(weights, buffers, *self._named.values())}
        self._homes, self._keys = [home for home, _ in places.values()], [key for _, key in places.values()]

    @property
    def is_current(self) -> bool:
        return self._sentry.is_quiet and list(map(type, map(call, self._refs))) == self._types

    @property
    def only_foreign(self) -> set[str]:
        """The attributes that no code reads but foreign code."""
        parts = (part for part, cls in zip(self.modules, self._types, strict=True) if self.classes[cls].foreign_method)
        return self.strays.union(*(part.facts.keys() - part.stored for part in parts))

    @property
    def living(self) -> list[Any]:
        """The modules themselves."""
        return list(map(call, self._refs))

    def module_at(self, place: int) -> Any:
        return self._refs[place]()

    def guards(self, owner: object, groups: list[set[int]]) -> list[Callable[[], bool]]:
        """For each group of modules, by their places: a quick test that nothing which they run on has changed."""
        version = self._seen.version
        if (known := self._tests.get(id(owner))) is None or known[0] is not owner or known[1] is not version:
            called = set().union(*groups)
            places = {part.path: place for place, part in enumerate(self.modules)}
            readers: dict[int, int] = {}  # a module that is never called is read by the nearest above it that is
            for place, part in enumerate(self.modules):
                parent = places.get(part.path.rpartition(".")[0], 0)
                readers[place] = place if place in called or not place else readers[parent]
            guards = [self._guard([place for place, reader in readers.items() if reader in own]) for own in groups]
            known = self._tests[id(owner)] = owner, version, guards
        return known[2]

    def _guard(self, places: list[int]) -> Callable[[], bool]:
        parts, sentry = [self.modules[place] for place in places], Sentry()
        sentry.follow(torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)
        sentry.include(part.sentry for part in (*parts, *self._shared))
        homes = [part.attributes[name] for part in parts for name in ("_parameters", "_buffers")]
        tensors = [(home, key) for home in homes for key, own in home.items() if _is_there(own)]
        refs = [self._refs[place] for place in places]

        def seen() -> list[Any]:
            found = list(starmap(getitem, tensors))
            with torch._C.DisableTorchFunction():
                return [*map(type, map(call, refs)), *chain(*[map(part, found) for part in _PLACE])]

        before = seen()
        return lambda: sentry.is_quiet and seen() == before

    def writes_from_now(self) -> Callable[[set[int]], bool]:
        """Gives a test of whether the modules at some places have had a tensor written to since the last version."""
        seen = self._seen

        def has_written(places: set[int]) -> bool:
            own = [self.modules[place].attributes for place in places]
            homes, writes = {id(each[name]) for each in own for name in ("_parameters", "_buffers")}, iter(seen.writes)
            for index, (home, key) in enumerate(zip(self._homes, self._keys, strict=True)):
                count = next(writes) if seen.counts_writes[index] else None
                if id(home) not in homes or not _is_there(home.get(key)):
                    continue
                is_same = (tensor := home[key]).data_ptr() == seen.addresses[index][0]
                is_counted = is_same and count is not None and count != tensor._version
                if is_counted or (is_same and _glimpse(tensor).raw != seen.starts[index]):
                    return True
            return False

        return has_written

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
            # A view that is assigned to `.data` keeps the address.
            addresses = list(zip(*(map(part, tensors) for part in _PLACE), strict=True))
            if (
                addresses != seen.addresses
                or list(map(_WRITES, compress(tensors, seen.counts_writes))) != seen.writes
                or list(map(_RAW, seen.glimpses)) != seen.starts  # only now is their memory known to be there
            ):
                seen = self._seen = self._look_at(tensors, addresses)
        return seen.version

    def _look_at(self, tensors: list[torch.Tensor], addresses: list[Any]) -> "_Seen":
        counts_writes, glimpses = [not t.is_inference() for t in tensors], list(map(_glimpse, tensors))
        writes = [t._version if counts else 0 for t, counts in zip(tensors, counts_writes, strict=True)]
        starts = list(map(_RAW, glimpses))
        mark = dict(zip(map(id, tensors), zip(map(id, tensors), addresses, writes, starts, strict=True), strict=True))
        marks = {name: hash(tuple(mark[id(t)] for t in self.tensors(name))) for name in self._named}
        # A quantized weight may repack itself, so among all weights it counts only by which object it is.
        weights = self.tensors(WEIGHTS)
        marks[WEIGHTS] = hash(tuple(mark[id(w)] if type(w) is torch.nn.Parameter else id(w) for w in weights))
        # A compiler takes the values of a tensor that is no buffer for constants.
        loose = [marks[name] for part in self.modules for name in (part.tensors.keys() & marks) - part.stored]
        adapter = [home[key] for home, key in self._of_adapter]
        version = self._outline._replace(
            marks=marks,
            why_freed=why_freed(*tensors),
            addresses=hash((*map(id, tensors), *addresses)),
            objects=hash((self._outline.objects, *sorted(loose))),
            adapter=self._outline.adapter | {mark[id(w)] for w in adapter if not w.is_meta},
        )
        writes, is_on_host = list(compress(writes, counts_writes)), all(weight.is_cpu for weight in weights)
        return _Seen(addresses, counts_writes, writes, glimpses, starts, is_on_host, version)


class _Seen(NamedTuple):
    """The tensors as they last were. Threads share a walk, so this is replaced as a whole."""

    addresses: list[Any]  # each with a shape and strides
    counts_writes: list[bool]  # inference tensors do not
    writes: list[int]
    glimpses: list[Any]
    starts: list[bytes]
    is_on_host: bool
    version: Version


def _that_count(facts: dict[str, str], strays: set[str]) -> dict[str, str]:
    """Without foreign code nothing reads a stray, and training mode matters only where something is random."""
    training = {name for name in facts if name.rpartition(".")[2] == "training"}
    if training and any(_RANDOM.search(name) and _RATE.fullmatch(fact.strip("'")) for name, fact in facts.items()):
        training = set()
    return {name: fact for name, fact in facts.items() if name not in strays and name not in training}


def _is_there(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and has_address(tensor)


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
