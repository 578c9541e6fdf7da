"""Which of a store's scopes a call is in.

A context variable alone would do for threads and tasks. But a generator that yields inside a scope leaves that variable
set for whoever runs next, and may be resumed in another context. So such a scope goes with the generator's frame.
"""

import asyncio
import inspect
import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE


class Unclear:
    """Stands for the name where a call may be in either of two scopes. It equals no other name."""

    reason = "a generator has yielded inside PrefixCache.scope, so this call's scope is unclear. Give it one of its own"


@dataclass(eq=False)
class _Block:
    name: Hashable
    outer: "_Block | None"  # the one that it was entered in
    runner: Hashable  # the thread and task that entered it
    generator: FrameType | None  # the one that it was entered in, until it is left
    is_lost: bool = False  # it was left in another context, so the one that it was entered in still lists it

    def is_within(self, other: "_Block | None") -> bool:
        return self.outer is other or (self.outer is not None and self.outer.is_within(other))


class Scopes:
    def __init__(self) -> None:
        self._entered: ContextVar[tuple[_Block, ...]] = ContextVar("cachekit_scopes", default=())
        self._of_generators: dict[FrameType, _Block] = {}  # the innermost of each

    @contextmanager
    def entered(self, name: Hashable) -> Iterator[None]:
        generator = next(_running_generators(), None)
        block = _Block(name, self._find()[0], _runner(), generator)
        before = self._of_generators.get(generator) if generator else None
        self._entered.set((*(own for own in self._entered.get() if not own.is_lost), block))
        if generator:
            self._of_generators[generator] = block
        try:
            yield
        finally:
            if generator and before:
                self._of_generators[generator] = before
            elif generator:
                del self._of_generators[generator]
            block.generator, block.is_lost = None, bool(generator) and block.runner != _runner()
            self._entered.set(tuple(own for own in self._entered.get() if own is not block))

    @property
    def name(self) -> Hashable:
        """None outside of any scope."""
        block, is_clear = self._find()
        return (block and block.name) if is_clear else Unclear()

    def _find(self) -> tuple[_Block | None, bool]:
        entered = [own for own in self._entered.get() if not own.is_lost]
        running = filter(None, map(self._of_generators.get, _running_generators() if self._of_generators else ()))
        block = next(running, None) or next((own for own in reversed(entered) if not own.generator), None)
        later = entered[entered.index(block) + 1 :] if block in entered else entered
        # A generator that waits inside a scope may be another tenant's stream, or may have set it up for this call.
        waiting = [own for own in later if own.generator and own.is_within(block)]
        if not waiting:
            return block, True
        # A thread or task that such a generator has started is in its scope, if there is but one that it could be.
        last = waiting[-1]
        return (last, True) if last.runner != _runner() and all(map(last.is_within, waiting[:-1])) else (block, False)


def _runner() -> Hashable:
    with suppress(RuntimeError):  # no event loop is running
        return threading.get_ident(), id(asyncio.current_task())
    return threading.get_ident(), None


def _running_generators() -> Iterator[FrameType]:
    """Innermost first, down to the task's own start. Those that `contextmanager` drives are part of a `with`."""
    frame: FrameType | None = sys._getframe(1).f_back
    while frame is not None:
        caller = frame.f_back
        is_generator = frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
        if is_generator and not (caller and caller.f_globals.get("__name__") == "contextlib"):
            yield frame
        if frame.f_code.co_flags & _ASYNC and not (caller and caller.f_code.co_flags & _ASYNC):
            return  # what runs the event loop is beneath all its tasks
        frame = caller
