"""Has a child process compile a step, and loads the result. This process traces nothing."""

import io
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import xxhash
from transformers import CompileConfig, GenerationConfig

from cachekit.errors import CacheError
from cachekit.graphs.traced import Step
from cachekit.kernels.disk import cache_folder, file_name, keep_file
from cachekit.memory.parts import Tensors

_CHILD = "import sys; sys.path[:] = sys.argv[3:]; from cachekit.graphs.builder import main; main(*sys.argv[1:3])"
_children: "weakref.WeakSet[subprocess.Popen[bytes]]" = weakref.WeakSet()


def weights_of(model: Any) -> Tensors:
    return dict([*model.named_parameters(), *model.named_buffers()])


class _Describer(pickle.Pickler):
    """Pickles a model with shapes in place of its weights, to the same bytes in every process."""

    def __init__(self, file: io.BytesIO, outlined: list[torch.Tensor]) -> None:
        super().__init__(file)
        self.outlined = {id(tensor): index for index, tensor in enumerate(outlined)}
        self.modules: set[str] = set()

    def persistent_id(self, item: Any) -> Any:
        if type(item) is str:
            return item.encode()  # or pickle would note which equal strings happen to be one object
        if isinstance(item, torch.Tensor):
            if type(item) not in (torch.Tensor, torch.nn.Parameter):
                raise CacheError(f"its weights are of the special type {type(item).__name__}")
            if id(item) not in self.outlined:
                return "values", item.tolist(), item.dtype, item.device
            is_parameter = isinstance(item, torch.nn.Parameter)
            return "shape", self.outlined[id(item)], is_parameter, item.shape, item.stride(), item.dtype, item.device
        if isinstance(item, torch.nn.Module):
            self.modules.add(type(item).__module__)
        if isinstance(item, GenerationConfig):
            return "skipped", None
        if getattr(item, "__module__", None) == "transformers.utils.output_capturing" and hasattr(item, "__closure__"):
            return "hook", None  # idle unless hidden states are asked for, and not picklable
        return ("set", sorted(item, key=repr)) if type(item) is set else None


class Build:
    def __init__(
        self, model: Any, step: Step, inputs: Tensors, free_axes: dict[str, int], config: CompileConfig
    ) -> None:
        weights, job = weights_of(model), io.BytesIO()
        # A size that is free must not be in the description, or each prompt length would get its own.
        outlines = {
            name: ([0 if axis == free_axes.get(name) else size for axis, size in enumerate(t.shape)], t.dtype)
            for name, t in inputs.items()
        }
        describer = _Describer(job, list(weights.values()))
        describer.dump((model, step, outlines, config, torch.get_num_threads()))
        sources = [
            Path(file) for name in sorted(describer.modules) if (file := getattr(sys.modules[name], "__file__", None))
        ]
        digest = xxhash.xxh3_128_hexdigest(b"".join([job.getvalue(), *map(Path.read_bytes, sources)]))
        name = file_name(model.device, digest, torch.backends.cpu.get_cpu_capability())
        self.device, self.package = model.device, cache_folder() / "steps" / f"{name}.pt2"
        self.child: subprocess.Popen[bytes] | None = None
        self.job = None if self.package.exists() else job.getvalue()

    def _launch(self, job: bytes) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="cachekit-"))
        (self.folder / "job").write_bytes(job)
        with (self.folder / "log").open("wb") as log:
            self.child = subprocess.Popen(
                [sys.executable, "-c", _CHILD, str(self.folder), str(os.getpid()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "TORCHINDUCTOR_COMPILE_THREADS": "1"},
                start_new_session=True,
            )
        _children.add(self.child)
        weakref.finalize(self, _clean_up, self.child, self.folder, os.getpid())

    def result(self) -> Callable[[Any, Tensors], torch.Tensor] | None:
        """None while the child is at work, or waits for its turn."""
        if self.job is not None and self.child is None:
            # Each child takes a core and a gigabyte, so one runs at a time.
            if all(child.poll() is not None for child in _children):
                self._launch(self.job)
            return None
        if self.child is None:
            try:
                return _Loaded(self.package, self.device)
            except RuntimeError:
                self.package.unlink(missing_ok=True)  # damaged: the next process builds it again
                raise
        if self.child.poll() is None:
            return None
        if not (built := self.folder / "step.pt2").exists() or self.child.returncode:
            reason = self.folder / "error"
            raise CacheError(
                reason.read_text() if reason.exists() else f"the compiler ended with {self.child.returncode}"
            )
        keep_file(self.package, built.read_bytes())
        return _Loaded(built, self.device)


def _clean_up(child: "subprocess.Popen[bytes]", folder: Path, parent: int) -> None:
    if os.getpid() == parent:
        if child.poll() is None:
            _end_tree(child.pid)
        child.wait()
        shutil.rmtree(folder, ignore_errors=True)


def _end_tree(pid: int) -> None:
    """Kill a process that leads its own session, and the compilers that it started."""
    with suppress(OSError, psutil.Error):
        if hasattr(os, "killpg"):
            os.killpg(pid, 9)
        else:
            for process in [*psutil.Process(pid).children(recursive=True), psutil.Process(pid)]:
                process.kill()


class _Loaded:
    def __init__(self, package: Path, device: torch.device) -> None:
        # torch's public loader imports inductor and probes the compiler, which would pause decoding for seconds.
        index = -1 if device.index is None else device.index
        single_threaded = device.type == "cuda"  # or it records CUDA events, which a graph's capture does not allow
        self.runner = torch._C._aoti.AOTIModelPackageLoader(str(package), "model", single_threaded, 1, index)
        self.lock = threading.Lock()  # the runner waits for its turn while holding the GIL
        self.places: list[tuple[Any, str]] = []

    def __call__(self, model: Any, inputs: Tensors) -> torch.Tensor:
        if not self.places:
            for path in weights_of(model):
                home, _, name = path.rpartition(".")
                module = model.get_submodule(home)
                self.places.append((module._parameters if name in module._parameters else module._buffers, name))
        with self.lock:
            return self.runner.boxed_run([*(owner[name] for owner, name in self.places), *inputs.values()])[0]
