"""The compiled steps of each model, which all its states and calls share."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from cachekit.errors import one_line
from cachekit.memory.parts import Tensors
from cachekit.steps.background import Build
from cachekit.steps.compiled import compiled
from cachekit.steps.settings import Compiling
from cachekit.steps.traced import Step

Function = Callable[[Any, Tensors], torch.Tensor]
Shapes = dict[str, tuple[int, ...]]
_KEPT = 32  # programs for each model


@dataclass(eq=False)
class Program:
    function: Function | None = None  # None while a child process builds it, and after a failure
    build: Build | None = None
    checked: bool = False
    failure: str | None = None
    is_hopeless: bool = False
    free_axes: dict[str, int] = field(default_factory=dict)

    def prepare(self, model: Any, step: Step, inputs: Tensors, compiling: Compiling) -> None:
        """Set `function`, or start or poll the build that will."""
        with _lock:
            if self.function is None and compiling.mode is True:
                self.function = partial(compiled(_whole, compiling.config), step)
            elif self.function is None:
                self.build = self.build or Build(model, step, inputs, self.free_axes, compiling.config)
                if (function := self.build.result()) is not None:
                    self.function, self.build = function, None

    def fail(self, error: Exception) -> None:
        # Then the compiler is at fault, and another form of the step would fail too.
        never_ran = self.function is None
        self.is_hopeless = never_ran or isinstance(error, torch._dynamo.exc.BackendCompilerFailed)
        self.function, self.build, self.failure = None, None, one_line(error)[:300].rstrip(".")

    def __call__(self, model: Any, inputs: Tensors) -> torch.Tensor:
        assert self.function is not None
        for name, axis in self.free_axes.items():
            torch._dynamo.maybe_mark_dynamic(inputs[name], axis)
        return self.function(model, inputs)


def _whole(step: Step, model: Any, inputs: Tensors) -> torch.Tensor:
    return step(model, inputs)


_lock = threading.RLock()
_programs: "weakref.WeakKeyDictionary[Any, dict[Any, Program]]" = weakref.WeakKeyDictionary()


def program_for(model: Any, facts: Any, step: Step, shapes: Shapes, compiling: Compiling) -> Program:
    """`facts` holds whatever else a graph depends on."""
    free = {} if compiling.config.dynamic is False else _free_axes(shapes)
    sizes = tuple(
        (name, *[n for axis, n in enumerate(shape) if axis != free.get(name)]) for name, shape in shapes.items()
    )
    key = facts, step, sizes, compiling.mode, repr(compiling.config)
    with _lock:
        known = _programs.setdefault(model, {})
        known[key] = program = known.pop(key, None) or Program(free_axes=free)
        if len(known) > _KEPT:
            del known[next(iter(known))]
    return program


def _free_axes(shapes: Shapes) -> dict[str, int]:
    """The sizes that one graph takes any value of. Compilers treat a size of 1 apart."""
    axes = {
        "mask": 1,
        "tokens": 1,
        "embeds": 1,
        "positions": len(shapes["positions"]) - 1,
        "encoded": 1,
        "encoded_mask": 1,
    }
    axes |= {name: 2 for name in shapes if ".cross/" in name}
    return {name: axis for name, axis in axes.items() if name in shapes and shapes[name][axis] > 1}
