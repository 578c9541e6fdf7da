"""The child process of a background compile: a model without weights in, an AOTInductor package out."""

import os
import pickle
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from cachekit.errors import one_line


def main(name: str, parent: str) -> None:
    folder = Path(name)
    threading.Thread(target=_follow_parent, args=(folder, int(parent)), daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(19)
    try:
        _build(folder)
    except Exception as error:
        (folder / "error").write_text(one_line(error))
        raise
    os._exit(0)


def _follow_parent(folder: Path, pid: int) -> None:
    """End when the parent does, however that happens. On Windows, waiting on a pipe would hang NumPy's import."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    shutil.rmtree(folder, ignore_errors=True)
    if hasattr(os, "killpg"):
        os.killpg(0, 9)
    os._exit(1)


def _build(folder: Path) -> None:
    import torch  # after the watcher has started, as this takes seconds
    import torch._inductor

    from cachekit.graphs.background import weights_of
    from cachekit.graphs.compiled import inductor_options, speed_up_products
    from cachekit.hf.hooks import Lease

    tensors: dict[int, torch.Tensor] = {}

    class Reader(pickle.Unpickler):
        def persistent_load(self, saved: Any) -> Any:
            if isinstance(saved, bytes):
                return saved.decode()
            kind, *facts = saved
            if kind == "shape":
                index, is_parameter, shape, stride, dtype, device = facts
                # Never written, so on a CPU it takes no memory.
                tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
                return tensors.setdefault(index, torch.nn.Parameter(tensor, False) if is_parameter else tensor)
            if kind == "values":
                return torch.tensor(facts[0], dtype=facts[1], device=facts[2])
            return {"set": set(facts[0] or ()), "hook": lambda *args: None, "skipped": None}[kind]

    with (folder / "job").open("rb") as file:
        model, step, outlines, config, threads = Reader(file).load()
    torch.set_num_threads(threads)
    weights = weights_of(model)
    hints = {
        "tokens": 5,
        "embeds": 5,
        "positions": 5,
        "mask": min(448, getattr(model.config, "max_position_embeddings", 448)),
    }
    inputs = [
        torch.zeros([size or hints.get(name, 23) for size in shape], dtype=dtype, device=model.device)
        for name, (shape, dtype) in outlines.items()
    ]
    free = [
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(shape) if not size}
        for shape, _ in outlines.values()
    ]

    class Exported(torch.nn.Module):
        def forward(self, given: list[torch.Tensor]) -> torch.Tensor:
            def call(**arguments: Any) -> Any:
                return torch.func.functional_call(model, dict(zip(weights, given, strict=False)), (), arguments)

            return step(call, dict(zip(outlines, given[len(weights) :], strict=True)))

    lease = Lease()
    with torch.no_grad():
        example = [*(weight.detach() for weight in weights.values()), *inputs]
        program = torch.export.export(
            Exported(), (example,), dynamic_shapes=([*[{}] * len(weights), *free],), strict=False
        )
        speed_up_products(program.graph_module)
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(folder / "step.pt2"), inductor_configs=inductor_options(config)
        )
    del lease
