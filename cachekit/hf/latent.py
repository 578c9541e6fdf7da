"""Latent attention with no expansion of the history.

Such a layer caches one latent and one rotary key a token. transformers' `expand_kv` makes each head's keys and values
from all of those, in every step. Here it returns handles instead. A short step then folds the projection into its
query and its output, so that all heads read the latent's pages where they lie.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.modules import module as torch_module

from cachekit.attention.exact import Weighting, attend_exact
from cachekit.hf.deferred import Deferred
from cachekit.hf.layers.attention import Handle
from cachekit.kernels.verdicts import Verdict, is_capturing, noise_on, require_near, unobserved, warning
from cachekit.memory.span import Pair
from cachekit.model.foreign import foreign_method, foreign_name, shows_operators
from cachekit.model.storage import is_plain

Attend = Callable[[torch.Tensor, Weighting], torch.Tensor]


def attend_folded(module: Any, attend: Attend, query: torch.Tensor, weighting: Weighting) -> torch.Tensor:
    """query `[batch, heads, new, width]` -> `[batch, new, heads, value width]`. `attend` reads the latent."""
    (batch, heads, new, _), plain = query.shape, module.qk_nope_head_dim
    weight = module.kv_b_proj.weight.unflatten(0, (heads, -1))
    folded = torch.bmm(query[..., :plain].transpose(0, 1).flatten(1, 2), weight[:, :plain])
    weighting.latent = True
    mixed = attend(torch.cat([folded.unflatten(1, (batch, new)).transpose(0, 1), query[..., plain:]], 3), weighting)
    output = torch.bmm(mixed.flatten(0, 1).transpose(0, 1), weight[:, plain:].mT)
    return output.transpose(0, 1).unflatten(0, (batch, new)).contiguous()


class Expansion:
    """What `expand_kv` would have returned. It is computed only if something other than a short step asks for it."""

    def __init__(self, module: Any, expand: Callable[[], Pair] | None) -> None:
        self.module, self._expand = module, expand
        self.pair: Pair | None = None

    def made(self) -> Pair:
        assert self._expand is not None
        self.pair = self.pair or self._expand()
        return self.pair


class Expanded(Deferred):
    span: Any
    side: int
    expansion: Expansion

    def made(self) -> torch.Tensor:
        return self.expansion.made()[self.side]


def deferring_expansion(original: Any) -> Any:
    """Wraps a class's `expand_kv`."""
    verdicts, is_stock = cache(lambda device, *sizes: Verdict(device)), not foreign_name(original)

    def expand_kv(module: Any, *args: Any, **kwargs: Any) -> Any:
        if not (is_stock and len(args) == 2 and not kwargs and hasattr(args[0], "span") and hasattr(args[1], "span")):
            return original(module, *args, **kwargs)
        latent, rotary = args
        if torch.compiler.is_compiling():  # a step is direct only once it has been folded without a compiler
            if not latent.span.is_direct:
                return original(module, latent, rotary)
            pair = [torch.ops.cachekit.absent(latent, shape, latent.dtype) for shape in _shapes(module, *args)]
            expansion = Expansion(module, None)
        else:
            sizes = latent.dtype, module.qk_nope_head_dim, latent.shape[3], rotary.shape[3]
            if not (_can_fold(module, *args) and _is_right(original, module, rotary, verdicts(latent.device, *sizes))):
                return original(module, latent, rotary)
            make = partial(torch.Tensor._make_wrapper_subclass, Expanded, dtype=latent.dtype, device=latent.device)
            pair = list(map(make, _shapes(module, *args)))
            expansion = Expansion(module, lambda: original(module, latent.made(), rotary.made()))
        for side, tensor in enumerate(pair):
            tensor.span, tensor.side, tensor.expansion = latent.span, side, expansion
        return pair[0], pair[1]

    return expand_kv


def _shapes(module: Any, latent: torch.Tensor, rotary: torch.Tensor) -> list[list[int]]:
    plain, values = module.qk_nope_head_dim, module.v_head_dim
    lead = latent.shape[0], module.kv_b_proj.weight.shape[0] // (plain + values), latent.shape[2]
    return [[*lead, plain + rotary.shape[3]], [*lead, values]]


def _can_fold(module: Any, latent: Any, rotary: Any) -> bool:
    """Only if the projection is a bare matrix, and nobody expects to see it run."""
    if not (type(latent) is type(rotary) is Handle and latent.span is rotary.span and latent.side < rotary.side):
        return False
    if type(linear := module.kv_b_proj) is not torch.nn.Linear or linear.bias is not None:
        return False
    hooks = linear._forward_hooks, linear._forward_pre_hooks
    if any((*hooks, torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)):
        return False
    if vars(linear).keys() & {"forward", "_call_impl"} or foreign_method(torch.nn.Linear) or shows_operators():
        return False
    if F.linear is not torch._C._nn.linear or torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
        return False
    weight = linear.weight
    is_alike = weight.dtype is latent.dtype is rotary.dtype and weight.device == latent.device
    return is_plain(weight) and is_alike and latent.shape[1] == rotary.shape[1] == 1


def _is_right(original: Any, module: Any, rotary: torch.Tensor, verdict: Verdict) -> bool:
    """Compares the two ways on a few random tokens, once."""
    if verdict.passed or is_capturing(verdict.device) or verdict.skips():
        return verdict.passed
    weight, width, noise = module.kv_b_proj.weight, rotary.shape[3], noise_on(verdict.device)
    with verdict.guard(warning("cachekit expands this model's latent, as folding it failed: {}.")), unobserved():
        pair = noise(weight.dtype, 1, 1, 5, weight.shape[1]), noise(weight.dtype, 1, 1, 5, width)
        keys, values = original(module, *pair)
        query = noise(weight.dtype, 1, keys.shape[1], 2, keys.shape[3])
        scale = 1 / float(keys.float().norm(dim=3).mean())  # so that no one token takes all the weight
        expected = attend_exact(query.float(), keys.float(), values.float(), Weighting(scale))[0]
        if 0 < expected.norm() < torch.inf:  # or it would show nothing
            found = attend_folded(module, lambda own, how: attend_exact(own, *pair, how)[0], query, Weighting(scale))
            require_near(found, expected, 0.05)
            verdict.keep()
    return verdict.passed
