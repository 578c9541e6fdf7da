"""Stands in for transformers' reference functions of gated delta nets and Mamba 2, in the engine's forwards on a CPU.

These are the functions that it swaps for a GPU's kernels. Each stand-in takes the same arguments, and returns None for
a call that it leaves to the reference.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from cachekit.kernels import compiler
from cachekit.kernels.interface import DTYPES, RECURRENT_ARGUMENTS, RecurrentVariant
from cachekit.kernels.verdicts import Verdict, require_near, unobserved, warning
from cachekit.model.foreign import shows_operators
from cachekit.model.storage import is_plain, require_storage

Scanned = tuple[torch.Tensor, torch.Tensor]
_NUMBERS_A_THREAD = 1 << 14  # of state, times the tokens
_is_on = ContextVar("cachekit_recurrences", default=False)


@contextmanager
def standing_in() -> Iterator[None]:
    """In this thread, for a model none of whose functions has been replaced."""
    token = _is_on.set(True)
    try:
        yield
    finally:
        _is_on.reset(token)


def _scanned(
    state: torch.Tensor, queries: Any, keys: Any, values: Any, decays: Any, rates: Any = None
) -> Scanned | None:
    """The outputs and the last state. `kernels/recurrent.py` has the two rules, and only the delta rule has `rates`."""
    (batch, tokens, heads, value_width), (key_heads, key_width) = values.shape, keys.shape[2:]
    is_delta, lead = rates is not None, values.shape[:3]
    widths = (key_width, value_width) if is_delta else (value_width, key_width)
    if not (  # the kernel reads raw memory
        (state.shape, state.dtype) == ((batch, heads, *widths), torch.float32)
        and queries.shape == keys.shape == (batch, tokens, key_heads, key_width)
        and decays.shape in (lead, (*lead, key_width) if is_delta else lead)
        and (not is_delta or rates.shape == lead)
        and heads % key_heads == 0
        and (
            kernel := compiler.kernel_for(RecurrentVariant(is_delta, key_width, value_width, decays.shape[3:].numel()))
        )
    ):
        return None
    output = state.new_empty(values.shape)
    if not tokens:
        return output, state.clone()
    given = state, queries, keys, values, decays, rates if is_delta else decays
    tensors = output, state.new_empty(state.shape), *[own.float().contiguous() for own in given]
    threads = compiler.threads_for(min(state.numel() * tokens // _NUMBERS_A_THREAD, batch * heads))
    sizes = compiler.thread_team(), threads, batch, tokens, heads, key_heads
    with torch._C.DisableTorchFunction():  # a recording takes a look at an address for a read of the data
        arguments = RECURRENT_ARGUMENTS.pack(0, *sizes, *[own.data_ptr() for own in tensors])
    compiler.launch(kernel, arguments, *tensors, outputs=2)
    return output, tensors[1]


def _zeros(like: torch.Tensor, *widths: int) -> torch.Tensor:
    return like.new_zeros(like.shape[0], like.shape[2], *widths, dtype=torch.float32)


def _delta_rule(query: Any, key: Any, value: Any, g: Any, beta: Any, *others: Any, **options: Any) -> Any:
    if others:
        return None
    queries, keys = query.float(), key.float()
    if options.get("use_qk_l2norm_in_kernel"):
        queries, keys = (own * ((own * own).sum(-1, keepdim=True) + 1e-6).rsqrt() for own in (queries, keys))
    if (state := options.get("initial_state")) is None:
        state = _zeros(value, key.shape[3], value.shape[3])
    found = _scanned(state, queries * key.shape[3] ** -0.5, keys, value, g.float().exp(), beta)
    return found and (found[0].to(query.dtype), found[1] if options.get("output_final_state") else None)


def _time_steps(dt: torch.Tensor, bias: torch.Tensor | None, options: dict[str, Any]) -> torch.Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return F.softplus(dt) if options.get("dt_softplus") else dt


def _mamba(state: torch.Tensor, x: Any, dt: Any, a: Any, b: Any, c: Any, d: Any) -> Scanned | None:
    """`x` is `[batch, tokens, heads, width]`, and `dt` lacks the last axis. `a` and `d` have a number for each head."""
    x, dt = x.float(), dt.float()
    found = _scanned(state, c, b, x * dt[..., None], (dt * a.float()).exp())
    return found and (found[0] if d is None else found[0] + x * d[:, None].float(), found[1])


def _mamba_scan(x: Any, dt: Any, a: Any, b: Any, c: Any, *others: Any, **options: Any) -> Any:
    if (
        others
        or options.get("z") is not None
        or any(own is not None and own.ndim != 1 for own in (a, options.get("D")))
    ):
        return None
    if (state := options.get("initial_states")) is None:
        state = _zeros(x, x.shape[3], b.shape[3])
    dt = _time_steps(dt, options.get("dt_bias"), options).clamp(*options.get("dt_limit", (0.0, None)))
    found = _mamba(state, x, dt, a, b, c, options.get("D"))
    return found and (found if options.get("return_final_states") else found[0])


def _mamba_step(state: Any, x: Any, dt: Any, a: Any, b: Any, c: Any, d: Any, *others: Any, **options: Any) -> Any:
    """It writes to `state`. What belongs to a head comes expanded over its channels."""
    bias = options.get("dt_bias")
    if others or options.get("z") is not None or d is None or bias is None:
        return None
    if (dt.stride()[2:], a.stride()[1:], d.stride()[1:], bias.stride()[1:]) != ((0,), (0, 0), (0,), (0,)):
        return None
    dt = _time_steps(dt[:, None, :, 0], bias[:, 0], options)
    if (found := _mamba(state, x[:, None], dt, a[:, 0, 0], b[:, None], c[:, None], d[:, 0])) is None:
        return None
    state.copy_(found[1])
    return found[0][:, 0].to(x.dtype)


# By the reference's name in a modeling module.
STAND_INS: dict[str, Callable[..., Any]] = {
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba_scan,
    "mamba2_selective_state_update": _mamba_step,
    "recurrent_kimi_delta_attention": _delta_rule,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_rule,
}


def with_stand_in(name: str, reference: Any) -> Any:
    """Each form of call is compared with the reference when it first comes."""
    stand_in, verdicts = STAND_INS[name], cache(lambda *form: Verdict(torch.device("cpu")))

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and _is_on.get() and _may_serve(args, kwargs):
            verdict = verdicts(*map(_form, args), *[(key, _form(own)) for key, own in kwargs.items()])
            if not (verdict.passed or verdict.skips()):
                with verdict.guard(warning(f"cachekit leaves {name} to transformers, as its own failed: {{}}.")):
                    _check(stand_in, reference, args, kwargs, verdict)
            is_empty = not args[0].numel()  # before a draft, whose tokens all go one by one
            if (verdict.passed or is_empty) and (found := stand_in(*args, **kwargs)) is not None:
                return found
        return reference(*args, **kwargs)

    return call


def _form(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.ndim
    return value if isinstance(value, bool | None) else type(value)


def _may_serve(args: Any, kwargs: dict[str, Any]) -> bool:
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or shows_operators() or not args:
        return False
    if kwargs.get("cu_seqlens") is not None or kwargs.get("seq_idx") is not None:  # several texts in a row
        return False
    tensors = [own for own in (*args, *kwargs.values()) if isinstance(own, torch.Tensor) and own.is_floating_point()]
    require_storage(*tensors)
    return all(is_plain(own) and own.is_cpu and own.dtype in DTYPES for own in tensors)


def _check(stand_in: Any, reference: Any, args: Any, kwargs: dict[str, Any], verdict: Verdict) -> None:
    def results(function: Any) -> list[Any]:
        first = args[0].clone()  # a state, which it may write to
        return [function(first, *args[1:], **kwargs), first]

    with unobserved():
        if not args[0].numel() or (found := results(stand_in))[0] is None:
            return
        expected, is_coarse = results(reference), any(own.itemsize < 4 for own in args if torch.is_tensor(own))
        if tree_map_only(torch.Tensor, _outline, found) != tree_map_only(torch.Tensor, _outline, expected):
            raise ArithmeticError("its results have another form")
        pairs = [pair for pair in zip(tree_leaves(found), tree_leaves(expected), strict=True) if pair[0] is not None]
        if all(0 < own.float().norm() < torch.inf for _, own in pairs):  # or it would show nothing
            for ours, theirs in pairs:
                require_near(ours, theirs.float(), 0.03 if is_coarse else 0.001)
            verdict.keep()


def _outline(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype
