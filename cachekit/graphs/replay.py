"""Captures a step and replays it: as native code on a CPU, and as a graph of the driver's on an accelerator."""

import threading
import warnings
import weakref
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from cachetools import LRUCache

from cachekit.errors import CacheError, Unrecordable
from cachekit.graphs import ops
from cachekit.graphs.autocast import no_kept_casts
from cachekit.graphs.bindings import Bindings
from cachekit.graphs.call import Function, StepCall
from cachekit.graphs.capture import CAPTURERS, no_collection
from cachekit.graphs.device import DeviceGraph
from cachekit.graphs.hooked import Diverged, HookCalls
from cachekit.graphs.native.graph import FastRecorder, NativeGraph
from cachekit.graphs.native.program import Outdated
from cachekit.graphs.programs import Program
from cachekit.graphs.recorder import Recordable, StepInputs
from cachekit.graphs.traced import Step
from cachekit.graphs.trials import check_form, new_verdict, shared_verdict
from cachekit.kernels.verdicts import Verdict
from cachekit.memory.allocation import to_device
from cachekit.memory.parts import Tensors

_KEPT = 64  # replays for each model, which all its states and calls share
_replays: "weakref.WeakKeyDictionary[Any, LRUCache[Any, Replay]]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


class Replay:
    """A step that reads its pages from tables, so it serves any cache."""

    def __init__(self, call: StepCall, step: Step, program: Program | None) -> None:
        """Captures `call`, and changes nothing: what the capture writes is dropped."""
        self.step, self.program, self.key, self.captured_at = step, program, _key(call, step, program), call.length
        self.graph: DeviceGraph | NativeGraph
        self.bindings: Bindings | None = None
        self.is_invariant = False  # whether it serves every length, and a token's bits depend on no other in the step
        form = call.layouts, call.count > 1, bool(step.reach)
        if (device := call.model.device).type in CAPTURERS:
            self.graph = DeviceGraph(*_recordable(call, step, program.forward if program else step), device)
            # What a compiler builds is checked in every process.
            self.verdict = Verdict(device) if program else new_verdict(call, "replay", self.key[-1])
            # Two recordings take three times as long as the capture, and what they show holds for every batch size.
            self._repeats = shared_verdict(call, "repeats", *form, program is None)
            self._digest = None if self.verdict.passed or self._repeats.passed else self._digest_of(call)
        else:
            recorder = _recording(call, step)
            self.bindings = Bindings(recorder.ran)
            self.graph = NativeGraph(recorder, partial(new_verdict, call, "native"))
            self.is_invariant = bool(step.reach) and not (self.graph.in_torch or call.state or call.constants)
            self.verdict = self._repeats = new_verdict(call, "replay", *form)
            self._digest = None if self.verdict.passed else recorder.digest()
        # Only an eager forward shows how long the model holds the tensors at each cut.
        self.cuts = call.eager_cuts() if self.graph.cuts else []
        if self.cuts != self.graph.cuts:
            raise Unrecordable("its hooks are given other tensors than in an eager step")

    def __call__(self, call: StepCall) -> torch.Tensor | None:
        """Takes the step. None, with nothing changed, if the replay has turned out to be of no more use."""
        if self.bindings and not self.bindings.hold:
            return self._drop(call)
        hooks = HookCalls(call.profile.watch, self.cuts) if self.cuts and not call.is_trial else None
        try:
            with call.taken_back(only_on_error=True) if self.graph.may_fail else nullcontext():
                writes = call.writes(call.count)
                return call.finish(writes, *self.graph(call.replay_inputs(writes), hooks), call.count)
        except Diverged:
            pass
        except Unrecordable as error:
            if not self.graph.may_fail:
                raise
            _kind(call, self.step, None).failure = str(error)
            self._drop(call)
        except Outdated:
            self._drop(call)
        call.has_diverged = bool(hooks and hooks.done)
        return hooks.finish(call.eager, call.frozen) if hooks and hooks.done and call.frozen else None

    def run_first(self, call: StepCall) -> torch.Tensor | None:
        """Takes the step before the check has passed. None, with nothing changed, if the replay is wrong."""
        if call.length == self.captured_at:  # a count that was frozen in Python shows only at another position
            return self(call)
        if not call.frozen:
            return self._checked(call)
        with call.taken_back():  # hooks must not see a step that may be wrong
            is_right = self._checked(call) is not None
        return self(call) if is_right else None

    def _checked(self, call: StepCall) -> torch.Tensor | None:
        kind = _kind(call, self.step, self.program)
        expected = None if isinstance(self.graph, NativeGraph) else call.eager_logits()
        with _guard(call, kind), call.taken_back(only_on_error=True):
            if not self._repeats.passed:
                self._require_same_operators(call)
            if (logits := self(call)) is not None:
                if expected is not None:
                    call.require_near(logits, expected)
                for verdict in {kind, self._repeats, self.verdict}:
                    verdict.keep()
            return logits
        return self._drop(call)

    def _require_same_operators(self, call: StepCall) -> None:
        with call.taken_back():
            digest = self._digest_of(call)
        if digest != self._digest:
            fault = Unrecordable if self.graph.may_fail else ArithmeticError  # its shapes may follow the data
            raise fault("its operators or their numbers differ from one step to the next")

    def _digest_of(self, call: StepCall) -> str | None:
        """None for what only a driver can capture."""
        try:
            return None if self.program else _recording(call, self.step).digest()
        except Unrecordable:
            return None

    def _drop(self, call: StepCall) -> Any:
        with _lock:
            replays_of(call.model).pop(self.key, None)


def _recordable(call: StepCall, step: Step, function: Function) -> tuple[Recordable, StepInputs]:
    model, width, writes = call.model, call.width, call.fixed_writes(step, call.count)
    inputs = call.replay_inputs(writes)
    # Tokens may come from the host in one step and lie on the device in the next. A recording must not show which.
    given = {name: to_device(tensor, model.device) for name, tensor in inputs.given.items()}

    def run(tensors: Tensors) -> torch.Tensor:
        held = {name: tensor for name, tensor in tensors.items() if name not in given}
        with ops.bound(writes), no_kept_casts(model.device.type):
            return function(model, step.inputs({name: tensors[name] for name in given}, width) | held)

    return run, inputs._replace(given=given)


def _recording(call: StepCall, step: Step) -> FastRecorder:
    def in_float32(model: Any, inputs: Tensors) -> torch.Tensor:
        return (logits := step(model, inputs)).to(torch.promote_types(logits.dtype, torch.float32))

    return FastRecorder(*_recordable(call, step, in_float32))


def replay_for(call: StepCall, step: Step, program: Program | None) -> Replay | None:
    """The model's replay for this call, which is captured now if there is none. None if that fails."""
    key, known = _key(call, step, program), replays_of(call.model)
    with _lock:
        if key in known:
            return known[key]
    if (kind := _kind(call, step, program)).skips():
        return None
    if call.frozen and not step.reach and call.length + call.new == call.width:
        return None  # the check could not tell that a hook is given a tensor as wide as the mask
    with _lock:  # free old graphs' memory before the next is captured. Native ones hold none, and may serve again
        for other, own in list(known.items()):
            if other[0] != key[0] and isinstance(own.graph, DeviceGraph):
                del known[other]
        if len(known) == _KEPT:
            known.popitem()
    with _guard(call, kind), no_collection():
        if not (program or step.reach or (form := shared_verdict(call, "masked", call.layouts, call.new > 1)).passed):
            check_form(call, step, form)
        with call.taken_back():
            replay = Replay(call, step, program)
        with _lock:
            known[key] = replay
        if replay.verdict.passed:
            kind.keep()
        return replay
    return None


def replays_of(model: Any) -> "LRUCache[Any, Replay]":
    return _replays.setdefault(model, LRUCache(_KEPT))


def _key(call: StepCall, step: Step, program: Program | None) -> tuple[Any, ...]:
    """Its first part changes when a module, a tensor or another object of the model is replaced."""
    model = call.version.skeleton, call.version.addresses, call.version.objects
    form = bool(step.reach), step.reach or call.width
    return model, program, (call.facts, *form, call.shapes, torch.get_num_threads())


def _kind(call: StepCall, step: Step, program: Program | None) -> Verdict:
    """What fails for one batch size or length would fail for the next, and each failed capture leaks memory."""
    facts = "replay", program, call.model.dtype, call.layouts, call.count, bool(step.reach)
    return shared_verdict(call, *facts, on_disk=False)


def _guard(call: StepCall, kind: Verdict) -> AbstractContextManager[None]:
    def report(reason: str, error: Exception) -> None:
        then = "It goes on without" if kind.failure else "It will try again later"
        is_expected = call.frozen or kind.device.type not in CAPTURERS
        if not (is_expected and isinstance(error, Unrecordable | CacheError)):  # these are no faults
            warnings.warn(f"cachekit cannot replay this model's step ({reason}). {then}.", stacklevel=1)

    return kind.guard(report, waits_for_memory=True)
