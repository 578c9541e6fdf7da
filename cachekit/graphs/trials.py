"""Finds out, by running a step and taking it back, what kind of graph a model allows."""

import random
import sys
import threading
import weakref
from collections import deque
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from cachetools import LRUCache
from torch.utils._python_dispatch import TorchDispatchMode

from cachekit.errors import CacheError, Unrecordable
from cachekit.graphs.call import StepCall
from cachekit.graphs.limits import runs_other_code
from cachekit.graphs.recorder import by_name, draws_random_numbers, written_by
from cachekit.graphs.traced import Step, step_for
from cachekit.hf.flash import has_flash
from cachekit.kernels.compiler import switched_off
from cachekit.kernels.products import Products, linear
from cachekit.kernels.verdicts import Verdict, require_near
from cachekit.model.foreign import hub_kernels
from cachekit.model.storage import has_address
from cachekit.model.walk import WEIGHTS

_KEPT = 256  # verdicts for each model
_verdicts: "weakref.WeakKeyDictionary[Any, LRUCache[Any, Verdict]]" = weakref.WeakKeyDictionary()
_lock = threading.RLock()


def steps_for(call: StepCall) -> list[Step]:
    """The forms in which a graph can take this call, the best first."""
    if call.frozen and not _runs_without_hooks(call):
        return []
    if call.version.training and not _is_steady(call):
        return []
    specs = tuple(layer.spec for layer in call.core.own_layers)
    if call.is_padded:
        return [step_for(call.profile.convention, specs, None, True, *call.extras)]
    direct, masked = (
        step_for(call.profile.convention, specs, reach, False, *call.extras) for reach in (call.reach, None)
    )
    others = [] if has_flash(call.model.config) else [masked]  # flash attention reads its mask on the host
    return [direct, *others] if _runs_direct(call, direct) else others


def _runs_without_hooks(call: StepCall) -> bool:
    """A forward may need its hooks, or give them its cache."""
    verdict = shared_verdict(call, "without hooks", call.new > 1, call.tokens.ndim)
    if not (verdict.passed or verdict.skips()):
        with verdict.guard():
            call.eager_logits()
            verdict.keep()
    return verdict.passed


def _runs_other_code(call: StepCall) -> bool:
    return not call.frozen and runs_other_code(call.version)


def _runs_direct(call: StepCall, step: Step) -> bool:
    if _runs_other_code(call) or call.version.compiled or call.stores_padding:
        return False
    kinds = sorted(
        {type(weight).__name__ for weight in call.profile.watch.walk.tensors(WEIGHTS)}
    )  # for a latent's fold
    verdict = shared_verdict(call, "direct", call.layouts, call.new > 1, call.tokens.ndim, *kinds)
    if not (verdict.passed or verdict.skips()):
        products = _eager_products(call)
        with verdict.guard():
            check_form(call, step, verdict, products)
    return verdict.passed


def check_form(call: StepCall, step: Step, verdict: Verdict, products: "_Products | None" = None) -> None:
    """Raises unless `step` computes what an eager forward does. Changes nothing."""
    products = products or _eager_products(call)
    eager_cuts, call.cuts = call.cuts, []
    with call.taken_back(), products:
        logits = call.run(step, step, as_captured=True)
    if call.cuts != eager_cuts:
        raise Unrecordable("its hooks would be given other shapes")
    products.require_near(logits[:, -products.logits.shape[1] :], products.logits)
    verdict.keep()


def _eager_products(call: StepCall) -> "_Products":
    call.cuts = []
    with _Products(len(call.tokens) * call.new, call.model.dtype) as products:
        products.logits = call.eager_logits()
    products.is_noting = False
    return products


class _Products(Products):
    """Notes an eager forward's linear layers, and then holds another forward to them.

    That one's inputs are compared, and it goes on from the eager results. So no rounding adds up over the layers, and
    the check can be tight.
    """

    logits: torch.Tensor

    def __init__(self, tokens: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.tokens, self.is_noting, self.is_coarse = tokens, True, dtype.itemsize < 4
        self.noted: deque[tuple[torch.Tensor, torch.Tensor]] = deque()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        input = args[func is torch.addmm] if func in (F.linear, torch.addmm) and len(args) > 1 else None
        if input is None or input.shape[:-1].numel() != self.tokens:  # or it is of earlier tokens too
            return func(*args, **kwargs or {})
        if self.is_noting:
            is_plain = func is F.linear and not torch._C._is_any_autocast_enabled()
            output = (linear if is_plain else func)(*args, **kwargs or {})
            self.noted.append((input.clone(), output.clone()))
            self.is_coarse |= output.itemsize < 4
            return output
        if not self.noted or self.noted[0][0].shape != input.shape:
            return func(*args, **kwargs or {})
        expected, output = self.noted.popleft()
        self.require_near(input, expected)
        return output.clone()  # it was made in inference mode

    def require_near(self, found: torch.Tensor, expected: torch.Tensor) -> None:
        found, expected = (own.float().where(expected.isfinite(), 0) for own in (found, expected))
        require_near(found, expected, 0.02 if self.is_coarse else 0.001)


def _is_steady(call: StepCall) -> bool:
    """For training mode: the step must draw no random number and leave the model as it is."""
    if _runs_other_code(call):
        return False
    verdict = shared_verdict(call, "steady")
    if not (verdict.passed or verdict.skips()):
        tensors = filter(has_address, (*call.model.parameters(), *call.model.buffers()))
        weights, state = {own.data_ptr() for own in tensors}, random.getstate()
        with verdict.guard(), call.taken_back():
            with _Steady(weights):
                call.eager()
            if random.getstate() != state:
                raise CacheError("it draws random numbers")
            verdict.keep()
    return verdict.passed


class _Steady(TorchDispatchMode):
    """Raises before the operator runs, so that a seed gives the same tokens as without the trial."""

    def __init__(self, weights: set[int]) -> None:
        super().__init__()
        self.weights = weights

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = by_name(operator, args, kwargs or {})
        if draws_random_numbers(operator, args, kwargs or {}):
            raise CacheError("it draws random numbers")
        written = written_by(operator, args, kwargs or {}) + [given.get("running_mean")] * bool(given.get("training"))
        if any(isinstance(tensor, torch.Tensor) and tensor.data_ptr() in self.weights for tensor in written):
            raise CacheError("it changes the model")
        return operator(*args, **kwargs or {})


def shared_verdict(call: StepCall, *facts: Any, on_disk: bool = True) -> Verdict:
    """The one verdict that all states and calls have for these `facts`, while the model's code stays as it is."""
    key = call.version.skeleton, call.version.objects, call.facts, facts
    with _lock:
        known = _verdicts.setdefault(call.model, LRUCache(_KEPT))
        if key not in known:
            known[key] = new_verdict(call, *facts) if on_disk else Verdict(call.model.device)
        return known[key]


def new_verdict(call: StepCall, *facts: Any) -> Verdict:
    """For a check on the model's step. On disk, its weights' values play no part and all of its code does."""
    model, walk = call.model, call.profile.watch.walk
    if call.version.foreign and not call.frozen:  # what that does cannot be told from its name
        return Verdict(model.device)
    homes = [sys.modules.get(cls.__module__) for cls in walk.classes] + [part.origin for part in walk.functions]
    files = [Path(name) for name in sorted({getattr(home, "__file__", None) or "" for home in homes})]
    written = [file.stat().st_mtime_ns for file in files if file.is_file()]
    return Verdict(model.device, model.dtype, call.facts, written, sorted(hub_kernels()), switched_off(), facts)
