"""Turns a variant of a kernel into a callable, through a cache on disk."""

import ctypes
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch
import xxhash
from torch.utils._python_dispatch import _get_current_dispatch_mode

from cachekit.kernels.disk import cache_folder, instruction_set, keep_file
from cachekit.kernels.interface import (
    AttentionVariant,
    ChunkVariant,
    Failure,
    GroupedVariant,
    LinearVariant,
    LineVariant,
    LoopVariant,
    PackVariant,
    PlayerVariant,
    RecurrentVariant,
    TransferVariant,
    Variant,
)

Kernel = Callable[[Any], int]
_lock = threading.Lock()
_engines: list[Any] = []  # each owns the memory of its code


class Tie(Exception):
    """A kernel has met equal numbers, among which it may not choose."""


@cache
def thread_team() -> int:
    """The OpenMP entry that torch itself uses. Threads of our own would fight its idle ones for the cores."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


def threads_for(shares: int) -> int:
    """For work that is worth this many threads."""
    return min(torch.get_num_threads(), shares) if shares > 1 and thread_team() else 1


@cache
def processor() -> str:
    """LLVM's name for this processor, which says what is fast on it."""
    return llvm.get_host_cpu_name()


def switched_off() -> bool:
    return os.environ.get("CACHEKIT_KERNELS") == "0"


@lru_cache(maxsize=None, typed=True)  # variants are tuples, and two kinds may have equal fields
def kernel_for(variant: Variant) -> Kernel | None:
    """None, after a warning, where the kernel cannot run."""
    if switched_off():
        return None
    try:
        with _lock:
            return _load(variant)
    except (OSError, RuntimeError) as error:
        warnings.warn(f"cachekit's CPU kernels are not available ({error}). It uses torch's.", stacklevel=1)
        return None


def recorder() -> Any:
    """What is recording this thread's step, or None. Within one of torch's operators nothing is."""
    mode = _get_current_dispatch_mode()
    return mode if hasattr(mode, "note_launch") else None


def launch(kernel: Kernel, arguments: bytes, *tensors: torch.Tensor | None, outputs: int = 0) -> None:
    """`tensors` are all whose addresses are among the arguments. With `outputs`, only the first so many change."""
    if failure := kernel(arguments):
        if failure == Failure.TIE:
            raise Tie
        if failure == Failure.BAD_INDEX:
            raise IndexError("index out of range in self")
        raise MemoryError("No memory for a kernel's partial results.")
    if mode := recorder():
        mode.note_launch(kernel, arguments, tensors, outputs)


def _load(variant: Variant) -> Kernel:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.check_jit_execution()
    features = llvm.get_host_cpu_features().flatten()
    if "-f16c" in features:
        raise RuntimeError("this processor has no F16C instructions")
    machine = llvm.Target.from_default_triple().create_target_machine(processor(), features, opt=3, jit=True)
    name = xxhash.xxh3_128_hexdigest(repr((_sources(), variant, instruction_set(), llvm.llvm_version_info)).encode())
    if (code := _read(file := cache_folder() / "kernels" / name)) is None:
        code = _compile(machine, variant, wide="+avx512f" in features)
        keep_file(file, xxhash.xxh3_128_digest(code) + code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    kernel: Any = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(address := engine.get_function_address("run"))
    kernel.address, kernel.variant = address, variant
    return kernel


@cache
def _sources() -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


def _compile(machine: Any, variant: Variant, wide: bool) -> bytes:
    from cachekit.kernels import attention, chunk, grouped, linear, lines, loops, pack, player, recurrent, transfer

    builders: dict[type, Any] = {
        AttentionVariant: attention,
        ChunkVariant: chunk,
        GroupedVariant: grouped,
        LinearVariant: linear,
        LineVariant: lines,
        RecurrentVariant: recurrent,
        LoopVariant: loops,
        PlayerVariant: player,
        PackVariant: pack,
        TransferVariant: transfer,
    }
    module = llvm.parse_assembly(str(builders[type(variant)].build(variant, wide)))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)  # the code is vectorized already
    tuning.loop_unrolling = False  # or a kernel outgrows the processor's cache of decoded instructions
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _read(file: Path) -> bytes | None:
    with suppress(OSError):
        data = file.read_bytes()
        if data[:16] == xxhash.xxh3_128_digest(data[16:]):  # damaged code would crash the process
            return data[16:]
    return None
