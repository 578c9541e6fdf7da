"""How many facts that were planted in a text the model still finds, once its cache has been made smaller."""

import copy
import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from cachekit.api.prefill import prefill
from cachekit.api.state import DecodeState
from cachekit.cli.bench.meters import cache_bytes, seconds_each
from cachekit.cli.bench.report import Cell, Report, failure, results_table, size
from cachekit.engine.reread import Heard, Rereading
from cachekit.errors import CacheError
from cachekit.hf.cache import Cache
from cachekit.kernels.products import fast_products
from cachekit.model.kinds import context_of

_TOKENS_A_FACT = 60
_ROOM = 96  # positions that the text leaves for a question, the timed steps, or being repeated
_STEPS = 24
_DISTINCT = """The lighthouse at Kelmar stands on plot
Ingrid's violin bears the serial
The Torvik glacier was surveyed from station
Our falcon Pip wears ring
The brass lantern was sold as lot
Old Mabry's orchard lies along route
The submarine Narwhal docks at berth
The volcano Umbra is watched by sensor
Theo's bicycle opens with the combination
The Halden telescope has found comet
The red windmill is insured under policy
The dragon Ashwing sleeps in cave
The mule trail into Dry Canyon starts at marker
The piano tuner can be reached on extension
Farmer Quill's tractor has the plate
The pyramid of Sef was drawn on sheet
The dolphin Juno carries tag
The ghost of Brack Castle haunts room
The rocket to Ceres leaves as flight
Rosa's bakery gets its mail at box""".splitlines()
_DOORS = "red blue green yellow black white silver golden purple orange brown grey".split()
# What is asked, and the tokens of the text. Small models mix up facts of one pattern, even with a whole cache.
KINDS = {"distinct": (_DISTINCT, 4000), "alike": ([f"The code for the {own} door is" for own in _DOORS], 2000)}

Filler = Callable[[torch.Tensor], Any]  # from a text's ids to the cache that holds them


def forward(model: Any, ids: torch.Tensor, cache: Any, keep: int = 0) -> torch.Tensor:
    """One row's logits, or its last `keep`. Every cache gets cachekit's linear layers, which only saves waiting."""
    with fast_products(model.device, model.dtype, ids.shape[1]):
        return model(ids, cache=cache, use_cache=True, logits_to_keep=keep).logits[0]


class _Once(Rereading):
    """Scores depend on the text alone, so all shares can use the same."""

    known: Heard | None = None

    def run(self, *args: Any) -> Heard:
        self.known = self.known or super().run(*args)
        return self.known


def contenders(model: Any, tokenizer: Any, caches: dict[str, Callable[[], Any]]) -> dict[str, Filler]:
    """For one text. `caches` make empty ones."""
    rereading, whole = _Once(tokenizer), dict[int | None, DecodeState]()

    def filled(make: Callable[[], Any], ids: torch.Tensor) -> Any:
        forward(model, ids, cache := make(), keep=1)
        return cache

    def state(ids: torch.Tensor, keep: float | None = None, bits: int | None = None) -> Any:
        if bits not in whole:
            packed: Any = {"cache_implementation": "quantized", "cache_config": {"nbits": bits}}
            whole[bits] = prefill(model, ids, torch.ones_like(ids), **packed if bits else {})
        found = whole[bits].fork()
        if keep:
            found.inner.compress(keep, rereading)
        return found.cache

    found: dict[str, Filler] = {"exact": state, **{f"cachekit-{n}bit": partial(state, bits=n) for n in (4, 2)}}
    found |= {f"cachekit-keep{share}": partial(state, keep=share / 100) for share in (50, 30, 20, 10)}
    found["cachekit-keep30-4bit"] = partial(state, keep=0.3, bits=4)
    return found | {name: partial(filled, make) for name, make in caches.items() if name.startswith("stock")}


def measure(model: Any, tokenizer: Any, text: str, kind: str, length: int | None, fillers: dict[str, Filler]) -> Report:
    """The caches know nothing of the questions, and each question gets a copy of its own."""
    asks, usual = KINDS[kind]
    length = min(length or usual, (context_of(model.config) or usual + _ROOM) - _ROOM)
    ids, facts = _planted(tokenizer, text, asks, max(length, _TOKENS_A_FACT))
    results, caches = dict[str, Any](), {}
    for name, fill in fillers.items():
        try:
            cache = fill(torch.tensor([ids], device=model.device))
            hits = [place for place, fact in enumerate(facts) if _recalls(model, cache, *fact)]
            results[name] = {"recalled": len(hits), "facts": hits}
            results[name]["cache_bytes"], caches[name] = cache_bytes(cache), cache
        except Exception as error:
            results[name] = failure(error)
    token, seconds = torch.tensor([ids[-1:]], device=model.device), {name: list[float]() for name in caches}
    for _ in range(_STEPS):
        for name, cache in caches.items():
            seconds[name].append(seconds_each(partial(forward, model, token, cache), model.device, 1))
    for name, own in seconds.items():
        results[name]["step_ms"] = 1000 * statistics.median(own)
    return {"kind": kind, "tokens": len(ids), "facts": len(facts), "contenders": results}


def _planted(
    tokenizer: Any, text: str, asks: list[str], length: int
) -> tuple[list[int], list[tuple[list[int], list[int]]]]:
    """`length` tokens with facts at even distances, and for each fact the ids of its question and its answer."""

    def encode(piece: str) -> list[int]:
        return tokenizer.encode(piece, add_special_tokens=False)

    ids, numbers = (
        tokenizer(text, verbose=False)["input_ids"][:length],
        random.Random(text[:1000]).sample(range(1000, 10000), len(asks)),
    )
    if not (count := min(len(ids) // _TOKENS_A_FACT, len(asks))):
        raise CacheError(f"The text has {len(ids)} tokens, too few to plant a fact in. Give a longer one.")
    asks = [f"\n{ask}" for ask in asks[:count]]
    lines = [encode(f"{ask} {number}.\n") for ask, number in zip(asks, numbers, strict=False)]
    ids = ids[: length - sum(map(len, lines))]
    for place, line in reversed(list(enumerate(lines, 1))):
        at = place * (len(ids) - sum(map(len, lines[place:]))) // (count + 1)
        ids[at:at] = line
    return ids, [(encode(f"\n{ask}"), encode(f" {number}")) for ask, number in zip(asks, numbers, strict=False)]


def _recalls(model: Any, cache: Any, question: list[int], answer: list[int]) -> bool:
    """Whether greedy decoding would give the answer."""
    ids = torch.tensor([question + answer[:-1]], device=model.device)
    return forward(model, ids, _fork(cache))[-len(answer) :].argmax(1).tolist() == answer


def _fork(cache: Any) -> Any:
    """quanto's tensors refuse a deep copy, and transformers' layers never write to theirs."""
    twin = copy.copy(cache)
    if not isinstance(cache, Cache):
        twin.layers = list(map(copy.copy, cache.layers))
    return twin


def render(report: Report) -> str:
    columns: dict[str, Cell] = {"recalled": "{recalled}", "cache": size("cache_bytes"), "ms a step": "{step_ms:.1f}"}
    return "{tokens} tokens with {facts} {kind} facts planted\n".format(**report) + results_table(
        report["contenders"], columns
    )
