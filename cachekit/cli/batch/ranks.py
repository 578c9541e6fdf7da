"""Under `torchrun`, the first rank reads the file, deals out its lines and writes all results."""

import queue
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain
from typing import Any

import torch.distributed as dist

from cachekit.errors import CacheError, one_line

_PATIENCE = timedelta(days=30)  # a reply may take long. torchrun ends all ranks if one dies
_LAST = None  # a rank sends this when it has no more news


class Ranks:
    """Without `torchrun` there is one."""

    def __init__(self, rank: int = 0, count: int = 1) -> None:
        self.is_first, self.count = rank == 0, count
        self._news: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._working = count - 1

    def share(self, lines: list[Any], settings: str) -> list[Any]:
        """This rank's part of the first one's `lines`."""
        if self.count == 1:
            return lines
        own: list[Any] = [None]
        dist.scatter_object_list(own, [(lines[rank :: self.count], settings) for rank in range(self.count)])
        if own[0][1] != settings:
            raise CacheError("This rank has another model or other options than the first. Give all the same command.")
        for rank in range(1, self.count) if self.is_first else ():
            threading.Thread(target=self._listen, args=(rank,), daemon=True).start()
        return own[0][0]

    def _listen(self, rank: int) -> None:
        box: list[Any] = [()]
        try:
            while box[0] is not _LAST:
                dist.recv_object_list(box, rank)
                self._news.put(box[0])
        except RuntimeError as error:
            self._news.put(CacheError(f"Rank {rank} has ended ({one_line(error)}). Run the command again to go on."))

    def report(self, news: Iterable[list[Any]]) -> None:
        """Send each list to the first rank."""
        for own in chain(news, [_LAST]):
            dist.send_object_list([own], 0)

    @property
    def are_working(self) -> bool:
        return self._working > 0

    def heard(self, waits: bool = False) -> list[Any]:
        """The items that the others have reported since the last call."""
        items: list[Any] = []
        for _ in range(max(self._news.qsize(), waits)):
            if isinstance(news := self._news.get(), CacheError):
                raise news
            self._working -= news is _LAST
            items += news or ()
        return items


@contextmanager
def joined_ranks() -> Iterator[Ranks]:
    if not (dist.is_available() and dist.is_torchelastic_launched()):
        yield Ranks()
        return
    dist.init_process_group("gloo", timeout=_PATIENCE)
    yield Ranks(dist.get_rank(), dist.get_world_size())
    dist.barrier()  # the others stay until all is written
    dist.destroy_process_group()
