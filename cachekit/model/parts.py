"""Describes the parts of a model one by one: its modules, its configs, and the code that they run.

Each part also lists the dicts and lists that its description came from. While those stand still, so does it.
"""

from collections.abc import Callable, Iterable
from itertools import chain, count, groupby
from operator import attrgetter, is_
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch._C._dynamo.guards import dict_version
from torch.utils.weak import WeakIdKeyDictionary

from cachekit.model import foreign
from cachekit.model.description import Describer, Nameless, attributes_of, config_facts
from cachekit.model.digests import ADAPTER_SWITCHES, hashed
from cachekit.model.foreign import INPUT_STEPS, Foreign
from cachekit.model.storage import PLAIN, has_address

HOOKS = ("_forward_hooks", "_forward_pre_hooks")
FORWARDS = {"forward", "_old_forward"}  # the second is accelerate's
# No step reads these. transformers and PEFT set some of them in each call.
_NOT_IN_A_STEP = {"forward", "use_cache", "generate", "generation_config", "rope_deltas", "name_or_path", *INPUT_STEPS}
_MOST_OBJECTS = 10_000  # in one attribute
_serials, _next_serial = WeakIdKeyDictionary(), count()
_before_wrapping: dict[int, int] = {}  # for a dict's version that `set_wrapper` made, the last that others made

Place = tuple[Any, Any]  # a tensor's dict and key. Holding the tensor would keep it alive once it has been replaced.


def serial(value: Any) -> Any:
    """Unlike an `id`, it is never given to another object."""
    if hasattr(value, "__func__") and hasattr(value, "__self__"):  # a method is bound anew at each lookup
        return serial(value.__func__), serial(value.__self__)
    try:
        return _serials.setdefault(value, next(_next_serial))
    except TypeError:  # it takes no weak reference
        return id(value)


def set_wrapper(owner: Any, name: str, value: Any) -> None:
    """Put one of cachekit's own wrappers on a class or a Python module, or take it off. That changes no model."""
    home = foreign.dict_of(owner)
    before = dict_version(home)
    setattr(owner, name, value)
    _before_wrapping[dict_version(home)] = _before_wrapping.pop(before, before)


class Sentry:
    """Tells whether any of some dicts, lists, sets and closures has changed. Its loops run in C."""

    def __init__(self) -> None:
        self.dicts: list[dict[Any, Any]] = []
        self.versions: list[int] = []  # Python counts each dict's changes
        self.unwrapped: list[int] = []  # the same, less cachekit's own changes
        self.lists: list[Any] = []
        self.items: list[Any] = []
        self.cells: list[Any] = []
        self.contents: list[Any] = []

    def follow(self, *values: Any) -> None:
        for value in values:
            if isinstance(value, dict):
                self.dicts.append(value)
                self.versions.append(version := dict_version(value))
                self.unwrapped.append(_before_wrapping.get(version, version))
            elif isinstance(value, list | set):
                self.lists.append(value)
                self.items += value
            elif isinstance(value, FunctionType):
                self.contents += map(_CONTENTS, value.__closure__ or ())
                self.cells += value.__closure__ or ()

    def include(self, others: Iterable["Sentry"]) -> None:
        for other in others:
            for name, own in vars(self).items():
                own += getattr(other, name)

    @property
    def is_quiet(self) -> bool:
        if (versions := list(map(dict_version, self.dicts))) != self.versions:
            if list(map(_before_wrapping.get, versions, versions)) != self.unwrapped:
                return False
            self.versions = versions
        return (
            sum(map(len, self.lists)) == len(self.items)
            and all(map(is_, chain.from_iterable(self.lists), self.items))
            and all(map(is_, map(_CONTENTS, self.cells), self.contents))
        )


_CONTENTS = attrgetter("cell_contents")


class Part:
    """`facts` and `tensors` shape a model's keys, and are listed by name. A graph also holds its other `constants`."""

    def __init__(self) -> None:
        self.origin: Any = None  # what it describes, as the walk that made it tells parts apart
        self.sentry = Sentry()
        self.facts: dict[str, str] = {}
        self.tensors: dict[str, list[Place]] = {}
        self.constants: list[Any] = []
        self.code: list[Any] = []  # serials of the forwards
        self.foreign: list[Foreign] = []

    def note(self, name: str, value: Any, home: dict[Any, Any] | None = None) -> None:
        """Add a fact. `home` is the dict that holds the value."""
        follower = _Follower(home or {})
        try:
            self.facts[name] = repr(follower.describe(value))
        except (Nameless, ValueError):  # the second is an empty closure's
            self.facts[name] = f"object {serial(value)}"
            return
        self.sentry.include([follower.sentry])
        if follower.places:
            self.tensors[name] = follower.places

    def outline(self, value: Any) -> Any:
        """For a value that is no fact. Objects count by which they are, not by what they hold."""
        if isinstance(value, dict | list | set):
            if any(value is own for own in (*self.sentry.dicts, *self.sentry.lists)):
                return None
            self.sentry.follow(value)
        if isinstance(value, dict):
            return [(key, self.outline(own)) for key, own in value.items() if _is_public(key)]
        if isinstance(value, list | tuple | set):
            return list(map(self.outline, sorted(value, key=str) if isinstance(value, set) else value))
        is_literal = isinstance(value, bool | int | float | str | torch.dtype | torch.device | None)
        return value if is_literal else id(value) if isinstance(value, torch.Tensor) else serial(value)


def _is_public(name: Any) -> bool:
    return not str(name).startswith("_") and name not in _NOT_IN_A_STEP


class _Follower(Describer):
    """Leaves the tensors' data for later, and notes all else that could change."""

    def __init__(self, home: dict[Any, Any]) -> None:
        self.sentry, self.places, self._homes, self._met = Sentry(), list[Place](), [home], 0

    def meet(self, value: Any) -> None:
        self.sentry.follow(value)
        self._homes += [value] if isinstance(value, dict) else []
        self._met += 1
        if self._met > _MOST_OBJECTS:
            raise Nameless

    def data(self, tensor: torch.Tensor) -> None:
        found = ((home, key) for home in reversed(self._homes) for key, own in home.items() if own is tensor)
        self.places.append(next(found, ([tensor], 0)))


class ModulePart(Part):
    """`path` is the module's from what the caller gave, and `name` that from the transformers model, if it is in it.

    An attribute that is not `known` is a stray: only foreign code can read it. Those that are `notes` are left out.
    """

    def __init__(self, module: Any, path: str, name: str | None, known: Callable[[str], bool], notes: set[str]) -> None:
        super().__init__()
        own = self.attributes = vars(module)
        self.path, self.name = path, name
        self.sentry.follow(own, *(own[key] for key in ("_parameters", "_buffers", "_modules", *HOOKS)))
        self.sentry.follow(own.get("lora_variant"), getattr(own.get("_hf_hook"), "hooks", None))
        self.foreign = list(foreign.in_module(module, path or "the model"))
        self.code = [serial(own[key]) for key in sorted(own.keys() & FORWARDS)]
        hooks = (hook for key in HOOKS for hook in own[key].values() if foreign.adapter_names_in(hook) is None)
        self.hooks = [serial(hook) for hook in hooks if not foreign.is_idle(hook)]
        self.is_hooked = bool(self.hooks)
        self.hook_kinds = tuple(_kinds_of(own[key], own[f"{key}_with_kwargs"]) for key in HOOKS) if self.hooks else ()
        self.code += [serial(own[key]) for key in foreign.replaced_methods(module)]
        self.strays: set[str] = set()
        self.stored: set[str] = set()  # the names of those `tensors` that are weights or buffers
        self.switches, self.adapter = None, tuple[tuple[str, Any], ...]()
        if "_disable_adapters" in own:
            self.sentry.follow(*map(own.get, ADAPTER_SWITCHES))
            self.switches = repr([own.get(key) for key in ADAPTER_SWITCHES])
            self.adapter = _adapter_in_force(module)
        noted = {} if name is None else self._note_attributes(module, f"{name}." if name else "", known, notes)
        self.constants = [(key, self.outline(own[key])) for key in own if _is_public(key) and key not in noted]

    def _note_attributes(self, module: Any, prefix: str, known: Callable[[str], bool], notes: set[str]) -> Any:
        own, noted = self.attributes, {key: value for key, value in attributes_of(module).items() if _is_public(key)}
        noted |= {key: value for key, value in own["_buffers"].items() if key.startswith("_") and value is not None}
        self.facts[f"{prefix}__class__"] = f"{type(module).__module__}.{type(module).__qualname__}"
        # Another library's class, forward or hook may read any attribute.
        is_stock = type(module).__module__.startswith(("torch.", "transformers.")) and "forward" not in own
        is_stock &= bool(self.foreign) or not self.is_hooked
        for key, value in noted.items():
            if key in own and is_stock and not known(key):
                self.strays.add(prefix + key)
            if prefix + key in notes or value is (key != "training" and getattr(type(module), key, None)):  # a default
                continue
            if key == "state" and type(module).__name__ == "Linear8bitLt":  # the rest of it follows the last input
                value = value.threshold
            if type(value) in (bool, int, float):  # most are, so they take the short way
                self.facts[prefix + key] = repr(value)
            elif not isinstance(value, torch.Tensor):
                self.note(prefix + key, value, own)
            else:
                self._note_tensor(prefix + key, own if key in own else own["_buffers"], key)
        for key, weight in own["_parameters"].items():
            if weight is not None and type(weight) is not torch.nn.Parameter:  # quantized, as a rule
                self._note_tensor(prefix + key, own["_parameters"], key)
        return noted

    def _note_tensor(self, name: str, home: dict[str, Any], key: str) -> None:
        if not has_address(home[key]):
            return
        self.facts[name], self.tensors[name] = f"{home[key].dtype} {list(home[key].shape)}", _places(home, key)
        if home is not self.attributes:
            self.stored.add(name)


def _kinds_of(hooks: dict[int, Any], with_kwargs: dict[int, bool]) -> tuple[str, ...]:
    """In order. Like neighbours count once."""
    found = ((key, hook) for key, hook in hooks.items() if foreign.adapter_names_in(hook) is None)
    kinds = ("idle" if foreign.is_idle(hook) else "kwargs" if key in with_kwargs else "args" for key, hook in found)
    return tuple(kind for kind, _ in groupby(kinds))


def _places(home: Any, key: str) -> list[Place]:
    """A quantized weight may keep its numbers in other tensors."""
    if type(tensor := home[key]) in PLAIN or not hasattr(tensor, "__tensor_flatten__"):
        return [(home, key)]
    inside, names = _Inside(home, key), tensor.__tensor_flatten__()[0]
    return [place for name in names if torch.is_tensor(inside[name]) for place in _places(inside, name)]


class _Inside:
    """The attributes of a tensor, looked up without holding it."""

    def __init__(self, home: Any, key: str) -> None:
        self.home, self.key = home, key

    def __getitem__(self, name: str) -> Any:
        return getattr(self.home[self.key], name)


def _adapter_in_force(layer: Any) -> tuple[tuple[str, Any], ...]:
    """Names and scales. Unlike its switches, these do not change when another adapter is loaded, or this one merged."""
    own = vars(layer)
    active, scaling = own.get("merged_adapters") or own.get("_active_adapter") or [], own.get("scaling")
    names = [] if layer._disable_adapters else [active] if isinstance(active, str) else active
    scales = scaling if isinstance(scaling, dict) else dict.fromkeys(names)
    return tuple((name, scales[name]) for name in names if name in scales)


class ConfigPart(Part):
    def __init__(self, config: Any, name: str) -> None:
        super().__init__()
        self._config = config  # so that no other config gets its id
        self.constants = self.outline(vars(config))
        self.sentry.follow(*(vars(own) for own in vars(config).values() if hasattr(own, "to_json_string")))
        self.facts = {f"{name}.{key}": repr(own) for key, own in config_facts(config).items() if own is not None}
        self.facts[f"{name}._attn_implementation"] = repr(config._attn_implementation)


class ClassPart(Part):
    def __init__(self, cls: type) -> None:
        super().__init__()
        self.sentry.follow(*map(foreign.dict_of, cls.__mro__[:-1]))
        self.code = [serial(cls), serial(cls.forward), serial(foreign.unwrapped(cls._call_impl))]  # type: ignore[attr-defined]
        self.foreign_method = foreign.foreign_method(cls)


class FunctionsPart(Part):
    """The functions of a Python module, which a program may replace."""

    def __init__(self, namespace: ModuleType) -> None:
        super().__init__()
        self.sentry.follow(vars(namespace))
        self.foreign = list(foreign.in_namespace(namespace))
        functions = foreign.functions_in(namespace)
        self.code = [serial(function) for function in functions.values()]
        names = {name: foreign.names_of(function) for name, function in functions.items()}
        self.facts[f"function in {namespace.__name__}"] = hashed(names)
        # In a modeling module these are foreign code. Elsewhere they stand in for torch's own operators.
        self.replaced = foreign.replaced_in(namespace)
        for name in self.replaced if not self.foreign else ():
            self.note(f"function {namespace.__name__}.{name}", functions[name])
