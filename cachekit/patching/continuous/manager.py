"""transformers' manager, with a batcher on its thread. Its queues, results, stop and pause are as they were."""

import queue
import threading
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.continuous_api import (
    BackgroundThreadStatus,
    ContinuousBatchingManager,
    OutputRouter,
)

from cachekit.batching.batcher import Batcher
from cachekit.errors import check_rows
from cachekit.patching.continuous.options import SAMPLING, batcher_for
from cachekit.patching.continuous.session import Arrival, Session
from cachekit.patching.settings import ActivePatches

_IDLE = 0.1  # seconds, as a stop does not wake the thread


class _Arrivals(queue.Queue[Any]):
    """Notes each request's seeds, scope and model as it is added, so they do not depend on when the thread takes it."""

    def __init__(self, size: int, seed: int | None, batcher: Batcher) -> None:
        super().__init__(size)
        self._watch, self._store = batcher.intake.profile.watch, batcher.scheduler.reuse.store
        self._seeds = None if seed is None else torch.Generator().manual_seed(seed)

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        check_rows(1 + item.num_children)
        seeds = torch.randint(2**62, (1 + item.num_children,), generator=self._seeds, device="cpu").tolist()
        scope = self._store and self._store.scopes.name
        super().put(Arrival(item, seeds, scope, self._watch.read()), block, timeout)


class Manager(ContinuousBatchingManager):
    """Each run of the thread has a batcher of its own, and is reported to `patches` at its end."""

    batch_processor: Any

    def __init__(
        self, model: Any, config: GenerationConfig, batching: ContinuousBatchingConfig, patches: ActivePatches
    ) -> None:
        # transformers' own constructor refuses many models, and switches the attention of the others.
        self.model, self._patches = model, patches
        self.generation_config, self.continuous_batching_config = config, batching
        self.num_return_sequences, self._use_prefix_sharing = config.num_return_sequences or 1, False
        self.background_thread_status, self.output_router = BackgroundThreadStatus(), OutputRouter()
        self._request_counter, self._request_lock, self._wake_up_loop = 0, threading.Lock(), threading.Event()
        self._generation_thread = self._original_attn_impl = None
        self.is_tp_driver, self.warmed_up = True, False
        self.distributed_helper: Any = SimpleNamespace(global_rank=0, destroy_cpu_comm_group=lambda: None)
        self.logit_processor: Any = SimpleNamespace(supported_keys=dict(SAMPLING))
        self._unused: Session | None = self._new_session()
        self.batch_processor = self._unused
        self.input_queue = _Arrivals(batching.max_queue_size, batching.seed, self._unused.batcher)
        self.cancel_queue = queue.Queue[str]()
        model.eval()

    def _new_session(self) -> Session:
        batching = self.continuous_batching_config
        batcher = batcher_for(self.model, self.generation_config, batching, self._patches)
        return Session(batcher, self.output_router, batching.return_logprobs)

    def switch_to_cb_friendly_attn(self, *args: Any, **kwargs: Any) -> None:
        """A batcher takes the model's attention as it is."""

    def warmup(self) -> None:
        """Graphs are captured as batch sizes come up, and stay with the model."""
        self.warmed_up = True

    def _run_generation_loop(self, use_inference_mode: bool = False) -> None:
        status, session = self.background_thread_status, None
        error: Exception = RuntimeError("The manager was stopped before this request had finished.")
        fatal = None
        try:
            if self.model.device.type == "cuda":
                torch.cuda.set_device(self.model.device)
            self.batch_processor = session = self._unused or self._new_session()
            self._unused = None
            self._serve(session)
        except Exception as raised:
            error = fatal = raised
        finally:
            status.request_stop(status.HARD_STOP, 0)
            for arrival in _drained(self.input_queue):
                for state in arrival.states:
                    self.output_router.fail_and_deliver(state, error)
            if session is not None:
                session.close(error)
                self._patches.report(session.report)
            if fatal is not None:
                status.record_fatal_error(fatal)
            status.mark_as_stopped()

    def _serve(self, session: Session) -> None:
        status = self.background_thread_status
        while (stop := status.local_status) < status.HARD_STOP:
            if status.is_pause_requested():
                status.pause_and_wait()
            self._wake_up_loop.clear()
            cancelled = list(_drained(self.cancel_queue))  # first, so that none is of a request yet to be taken
            for arrival in _drained(self.input_queue):
                session.add(arrival)
            for name in cancelled:
                session.cancel(name)
            if not session.step():
                if stop == status.FLUSH_AND_STOP:
                    return
                self._wake_up_loop.wait(_IDLE)


def _drained(items: queue.Queue[Any]) -> Iterator[Any]:
    """Only those that are there now, or a busy caller could keep the batch from ever stepping."""
    with suppress(queue.Empty):
        for _ in range(items.qsize()):
            yield items.get_nowait()
