"""Turns a variant of a kernel into a callable, through a cache on disk."""

import ctypes
import os
import secrets
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import torch
import xxhash

from cachekit.kernels.interface import (
    AttentionVariant,
    LinearRowsVariant,
    LinearVariant,
    PackVariant,
    TransferVariant,
    Variant,
)

Kernel = Callable[[Any], int]
_lock = threading.Lock()
_engines: list[Any] = []  # each owns the memory of its code


def cache_folder() -> Path:
    if folder := os.environ.get("CACHEKIT_CACHE"):
        return Path(folder)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cachekit")
    except RuntimeError:  # no home, as for a container's nameless user
        # A folder that cannot exist, so nothing is kept. In a shared one, others could plant code.
        return Path(os.devnull, "cachekit")


@cache
def thread_team() -> int:
    """The OpenMP entry that torch itself uses. Threads of our own would fight its idle ones for the cores."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


@cache
def processor() -> str:
    """LLVM's name for this processor, which says what is fast on it."""
    return llvm.get_host_cpu_name()


def instruction_set() -> tuple[str, str, str]:
    """What native code on disk is filed under. In a virtual machine, a processor may lack some of its features."""
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on every system
        features = ""
    return llvm.get_process_triple(), processor(), features


def switched_off() -> bool:
    return os.environ.get("CACHEKIT_KERNELS") == "0"


@cache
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


def launch(kernel: Kernel, arguments: bytes) -> None:
    if kernel(arguments):
        raise MemoryError("No memory for a kernel's partial results.")


def _load(variant: Variant) -> Kernel:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.check_jit_execution()
    features = llvm.get_host_cpu_features().flatten()
    if "-f16c" in features:
        raise RuntimeError("this processor has no F16C instructions")
    machine = llvm.Target.from_default_triple().create_target_machine(processor(), features, opt=3, jit=True)
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    name = xxhash.xxh3_128_hexdigest(sources + repr((variant, instruction_set(), llvm.llvm_version_info)).encode())
    if (code := _read(name)) is None:
        _write(name, code := _compile(machine, variant, wide="+avx512f" in features))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(engine.get_function_address("run"))


def _compile(machine: Any, variant: Variant, wide: bool) -> bytes:
    from cachekit.kernels import attention, linear, linear_rows, pack, transfer

    builders: dict[type, Any] = {
        AttentionVariant: attention,
        LinearVariant: linear,
        LinearRowsVariant: linear_rows,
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


def _read(name: str) -> bytes | None:
    with suppress(OSError):
        data = (cache_folder() / "kernels" / name).read_bytes()
        if data[:16] == xxhash.xxh3_128_digest(data[16:]):  # damaged code would crash the process
            return data[16:]
    return None


def _write(name: str, code: bytes) -> None:
    with suppress(OSError):  # without a writable folder, the next process compiles again
        folder = cache_folder() / "kernels"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = folder / f"{secrets.token_hex(8)}.tmp"
        draft.write_bytes(xxhash.xxh3_128_digest(code) + code)
        draft.replace(folder / name)
