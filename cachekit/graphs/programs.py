"""The compiled steps of each model, which all its states and calls share."""

import threading
import weakref
from functools import partial
from typing import Any

import torch
from cachetools import LRUCache

from cachekit.errors import CacheError
from cachekit.graphs.autocast import autocast_dtype
from cachekit.graphs.background import Build
from cachekit.graphs.call import Function, StepCall
from cachekit.graphs.compiled import compiled
from cachekit.graphs.settings import Compiling, give_up
from cachekit.graphs.traced import Step
from cachekit.kernels.verdicts import Verdict
from cachekit.memory.parts import Tensors

_KEPT = 32  # programs for each model
_programs: "weakref.WeakKeyDictionary[Any, LRUCache[Any, Program]]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


class Program:
    def __init__(self, step: Step, free_axes: dict[str, int], device: torch.device) -> None:
        self.step, self.free_axes, self.verdict = step, free_axes, Verdict(device)
        self.function: Function | None = None  # None while a child process builds it, and after a failure
        self.build: Build | None = None
        self.gives_way = False  # whether it has failed where a masked step may still compile

    def __call__(self, call: StepCall) -> torch.Tensor:
        """Takes the step."""
        return call.run(self.step, self.forward)

    def forward(self, model: Any, inputs: Tensors) -> torch.Tensor:
        assert self.function is not None
        for name, axis in self.free_axes.items():
            torch._dynamo.maybe_mark_dynamic(inputs[name], axis)
        return self.function(model, inputs)

    def run_first(self, call: StepCall, compiling: Compiling) -> torch.Tensor | None:
        """Builds it, takes the step and checks that. None, with nothing changed, if it is not ready or has failed."""
        verdict = self.verdict
        if verdict.failure and compiling.insists and not self.gives_way:
            give_up(compiling, verdict.failure)
        if verdict.failure or (not compiling.insists and verdict.skips()):
            return None
        guard = partial(verdict.guard, partial(self._report, compiling), waits_for_memory=not compiling.insists)
        with guard(), _lock:
            self.function = self.function or self._built(call, compiling)
        if self.function is None:
            return None
        expected = call.eager_logits()
        with guard(), call.taken_back(only_on_error=True):
            call.require_near(logits := self(call), expected)
            verdict.keep()
            return logits
        return None

    def _built(self, call: StepCall, compiling: Compiling) -> Function | None:
        if compiling.mode is True:
            return partial(compiled(_run_step, compiling.config), self.step)
        if call.version.hooked or autocast_dtype(call.model.device.type):
            raise CacheError("hooks and autocast do not reach into another process")
        if reason := call.core.plan.why_not_exported:
            raise CacheError(reason)
        if self.build is None:
            inputs = call.inputs(self.step, call.new)
            self.build = Build(call.model, self.step, inputs, self.free_axes, compiling.config)
        if (function := self.build.result()) is not None:
            self.build = None
        return function

    def _report(self, compiling: Compiling, reason: str, error: Exception) -> None:
        if self.verdict.failure is None:
            return  # it only lacked memory
        blames_compiler = self.function is None or isinstance(error, torch._dynamo.exc.BackendCompilerFailed)
        self.function, self.build, self.gives_way = None, None, bool(self.step.reach) and not blames_compiler
        if not self.gives_way:
            give_up(compiling, reason, error)


def _run_step(step: Step, model: Any, inputs: Tensors) -> torch.Tensor:
    return step(model, inputs)


def program_for(call: StepCall, step: Step, compiling: Compiling) -> Program:
    model, version = call.model, call.version
    shapes = {name: tuple(t.shape) for name, t in (call.given(call.new) | call.state | call.constants).items()}
    if not step.reach:
        shapes["mask"] = len(call.pads), call.width
    free = {} if compiling.config.dynamic is False else _free_axes(shapes)
    sizes = [(name, *[n for axis, n in enumerate(shape) if axis != free.get(name)]) for name, shape in shapes.items()]
    facts = call.facts, version.structure, version.objects, model.dtype, model.device, torch.get_num_threads()
    key = facts, step, tuple(sizes), compiling.mode, repr(compiling.config)
    with _lock:
        return _programs.setdefault(model, LRUCache(_KEPT)).setdefault(key, Program(step, free, model.device))


def _free_axes(shapes: dict[str, tuple[int, ...]]) -> dict[str, int]:
    """The sizes that one graph takes any value of. Compilers treat a size of 1 apart."""
    axes = dict.fromkeys(("mask", "tokens", "embeds", "encoded", "encoded_mask"), 1)
    axes["positions"] = len(shapes["positions"]) - 1
    axes |= {name: 2 for name in shapes if ".cross/" in name}
    return {name: axis for name, axis in axes.items() if name in shapes and shapes[name][axis] > 1}
