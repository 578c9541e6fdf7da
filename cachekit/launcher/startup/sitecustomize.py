"""Python imports this as it starts, because `cachekit run` has put this folder first on PYTHONPATH.

It runs in any Python that the command starts, so it imports nothing that is not loaded already.
"""

# mypy: disable-error-code="arg-type, comparison-overlap"

import os
import sys

_WATCHED = ("transformers", "cachekit")


class _Watcher:
    """Patches once `generate` exists, and no module that the patch needs is half imported."""

    def __init__(self) -> None:
        self.running = 0

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name.partition(".")[0] not in _WATCHED:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                self._watch(spec.loader)
                return spec
        return None

    def _watch(self, loader: object) -> None:
        original = getattr(loader, "exec_module", None)
        if original is None or "exec_module" in vars(loader):  # an archive has one loader for all its modules
            return

        def exec_module(module: object) -> None:
            self.running += 1
            try:
                original(module)
            finally:
                self.running -= 1
            if not self.running and "transformers.generation.utils" in sys.modules and self in sys.meta_path:
                sys.meta_path.remove(self)
                _patch()

        vars(loader)["exec_module"] = exec_module


def _patch() -> None:
    try:
        from cachekit.launcher.child import patch_from_environment

        patch_from_environment()
    except Exception as error:  # this Python may be of another environment
        if '"strict": true' in os.environ["CACHEKIT_RUN"]:
            raise
        sys.stderr.write(f"cachekit: warning: {sys.executable} runs without the patch: {error}\n")


def _import_the_next() -> None:
    """The user's own module of this name, which this one hides."""
    here, ours = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if "CACHEKIT_RUN" in os.environ:
    sys.meta_path.insert(0, _Watcher())
_import_the_next()
