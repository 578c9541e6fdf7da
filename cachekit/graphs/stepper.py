"""Takes a decode step through the best graph at hand: a replay, a compiled step, or none."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import takewhile
from operator import is_not
from typing import Any
from weakref import WeakValueDictionary

import torch

from cachekit.errors import CacheError
from cachekit.graphs.autocast import autocast_dtype, autocast_within
from cachekit.graphs.bindings import Bindings
from cachekit.graphs.call import Forward, StepCall
from cachekit.graphs.capture import CAPTURERS
from cachekit.graphs.hidden import Layers
from cachekit.graphs.limits import (
    can_replay,
    graph_loses,
    obstacle,
    padded_count,
    padded_rows,
    runs_other_code,
    width_for,
)
from cachekit.graphs.native.graph import serves_this_thread
from cachekit.graphs.programs import Program, program_for
from cachekit.graphs.replay import Replay, replay_for
from cachekit.graphs.settings import Compiling, give_up
from cachekit.graphs.traced import Step
from cachekit.graphs.trials import steps_for
from cachekit.hf.cache import Cache
from cachekit.hf.masks import unpadded
from cachekit.hf.mixing import Mix
from cachekit.kernels.products import FEW_ROWS, MAX_ROWS
from cachekit.model.frozen import Frozen
from cachekit.model.profile import Encoded, Profile
from cachekit.model.storage import require_storage
from cachekit.model.walk import Version
from cachekit.plan.packing import SHORT_STEP

_SETS_OF_CONSTANTS = 4  # in one state or call
_FILLERS = 64  # steps of one row
_LASTING = 8  # steps
_DIVERGENCES = 2  # steps that a hook has made the model take again
_UNDERSTOOD = frozenset(
    "input_ids inputs_embeds position_ids attention_mask cache use_cache return_dict logits_to_keep".split()
)


@dataclass
class Tally:
    steps: int = 0
    replayed: int = 0  # those that a graph took


def stepper_for(profile: Profile, cache: Cache, compiling: Compiling, tally: Tally) -> "Stepper | None":
    """None where every step will be eager."""
    on_device = profile.model.device.type in CAPTURERS
    if compiling.mode is False:
        return None
    # Only a driver can capture a compiled step.
    replays = (on_device or not compiling.mode) and can_replay(profile.model, cache.plan)
    if not (compiling.mode or replays):
        return None
    if reason := obstacle(profile.model, cache.plan, replays and not on_device):
        if compiling.mode:
            give_up(compiling, reason)
        return None
    return Stepper(profile, compiling, replays, tally)


class Stepper:
    """Serves one state or call. Its caller reads the profile's watch before each step that is to see a change."""

    def __init__(self, profile: Profile, compiling: Compiling, replays: bool, tally: Tally) -> None:
        self.profile, self.model, self.compiling, self.can_replay = profile, profile.model, compiling, replays
        self.kind, self.watch, self.tally = profile.model.device.type, profile.watch, tally
        self.on_device = replays and self.kind in CAPTURERS  # then padding is free, and a replay runs beside the host
        self.is_native = replays and not self.on_device
        self.has_replayed = False  # whether the last step was a replay that needed no check
        # Whether no module's Python has run since the model was read. A replay runs none, and reads it after its hooks.
        self.is_watch_fresh = False
        self.is_invariant = False  # as that replay is
        self._bindings: Bindings | None = None  # and its functions
        self._rows = self._fillers = 0  # of the last step, and how many rows have only kept their place at that size
        self._like_steps = 0, 0  # the tokens of the last step, and how many in a row have had as many
        self._has_warned = False
        self._frozen: Frozen | None = None  # the model, if its graphs are cut at its hooks
        self._divergences = 0
        self._constants: set[tuple[str, int]] = set()
        self._loses = lru_cache(None)(partial(graph_loses, self.model))  # by the tokens in a step
        self._followed: Version | None = None  # the model, as `_follow` last saw it

    def run(
        self,
        cache: Cache,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        pads: list[int],
        encoded: Encoded | None,
        eager: Forward,
        hidden_layers: Layers = (),
        mix: Mix | None = None,
    ) -> torch.Tensor:
        """Feed `[batch, new]` real tokens, or their embeddings. Returns their logits, `packed` with any hidden states.

        `eager` does the same without a graph.
        """
        self.has_replayed, self._bindings = False, None
        if (call := self._call_for(cache, tokens, positions, pads, encoded, eager)) is None:
            return eager()
        call.hidden_layers, call.mix = hidden_layers, mix
        if not self._takes_extras(call):
            return eager()
        with torch.inference_mode(False), torch.no_grad(), self._autocast():
            graph = self._ready.get(key := self._key(call))
            if graph is not None and (logits := self._take(graph, call)) is not None:
                self.is_watch_fresh = self.has_replayed
                return logits
            self._ready.pop(key, None)
            if self.watch.read() is not call.version:  # another thread's change must not get into a graph
                return eager()
            return self._run_and_prepare(call)

    def _take(self, graph: Replay | Program, call: StepCall) -> torch.Tensor | None:
        if (logits := graph(call)) is not None:
            self._note(graph, call, isinstance(graph, Replay))
        return logits

    def _note(self, graph: Replay | Program, call: StepCall, has_replayed: bool) -> None:
        if call.has_diverged:
            self._divergences += 1
            return
        self.has_replayed = has_replayed
        self.tally.replayed += 1
        if isinstance(graph, Replay):
            self.is_invariant, self._bindings = graph.is_invariant, graph.bindings

    @property
    def is_outdated(self) -> bool:
        """Whether a function that the last step stood for has been replaced since."""
        return bool(self._bindings and not self._bindings.hold)

    def rows_for(self, going: int, rows: int | None) -> int:
        """The size of a step's batch, of which a graph serves one. `rows` is None if rows come and go."""
        if not self.is_native:
            return rows or padded_rows(going, bool(self.compiling.mode))
        # Here rows that have finished cost time. They stay until that comes to about what another recording costs.
        if self.has_replayed and going < self._rows <= min(rows or 0, FEW_ROWS) and self._fillers < _FILLERS:
            self._fillers += self._rows - going
        else:
            self._rows, self._fillers = going, 0
        return self._rows

    def do_without(self, reason: str) -> None:
        """For a step that no graph can take. Raises or warns once if compiling was asked for."""
        if self.compiling.mode and not self._has_warned:
            give_up(self.compiling, reason)
            self._has_warned = True

    # Which steps a graph can take.

    def _call_for(
        self,
        cache: Cache,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        pads: list[int],
        encoded: Encoded | None,
        eager: Forward,
    ) -> StepCall | None:
        core, length, new = cache.core, cache.get_seq_length(), tokens.shape[1]
        # Only a native graph leaves more than the last recurrent state: that after each token of a step with a draft.
        depth = new - 1 if self.is_native or new == 1 else None
        keeps_others = any(getattr(part, "depth", 0) != depth for part in core.parts().values())
        if max(pads) >= length or new > SHORT_STEP or keeps_others:
            return None
        if (version := self.watch.latest) is not self._followed:
            self._follow(version)
        if not self._allows_graphs:
            return None
        # A hook could find the cache in the middle of a replay, or be there to bring the weights.
        if self._frozen and (core.is_lent or version.why_freed or self._divergences >= _DIVERGENCES):
            return None
        core.admit(0, length, new, None)
        core.pager.flush()
        replays = self._allows_replays and self._fits_a_replay(cache, len(pads), length, new)
        if not (replays or self.compiling.mode):
            return None
        if version.why_freed:
            raise CacheError(version.why_freed)
        require_storage(tokens, positions)
        count = padded_count(new) if replays and self.on_device else new
        is_fixed = self.compiling.config.dynamic is False
        width = width_for(self.profile.context, cache.plan.sizing, length + count, replays, self.on_device, is_fixed)
        given = tokens, positions, pads, length, encoded, eager
        is_padded = self.is_native and cache.plan.traits.replays_padded
        return StepCall(self.profile, core, *given, width, replays, count, is_padded, self._frozen)

    def _takes_extras(self, call: StepCall) -> bool:
        if call.mix and self.compiling.mode:
            self.do_without("its rows have adapters of their own")
            return False
        if call.hidden_layers and any("idle" in kinds[1:-1] for _, *both in call.version.cuts for kinds in both):
            return False  # transformers collects a state between two hooks of one cut
        return bool(call.mix or not self.profile.adapters.by_row)

    def _follow(self, version: Version) -> None:
        """Work out all that depends only on the model, which has changed."""
        self._allows_graphs = not (self.profile.why_random() or self._keeps_changing(version))
        cuts = self.can_replay and self._allows_graphs and version.can_be_cut and not self.compiling.mode
        frozen = Frozen(self.watch, with_weights=True) if cuts else None
        self._frozen = frozen if frozen and frozen.has_twins else None
        self._allows_replays = self.can_replay and bool(self._frozen or not runs_other_code(version))
        if self.is_native:  # where nobody expects a graph, all Python that may be someone's own goes on running
            self._allows_replays &= not (version.compiled or version.wrapped)
        # A graph calls the model and not its wrappers, so it takes on their autocast.
        wrappers = takewhile(partial(is_not, self.model), self.profile.given.modules())
        self._autocast: Callable[[], Any] = autocast_within([*wrappers, self.model], self.kind) or nullcontext
        self._allows_replays &= self.on_device or self._autocast is nullcontext
        # Checked graphs, by `_key`. The model owns them, and may drop one at any time.
        self._ready: WeakValueDictionary[Any, Replay | Program] = WeakValueDictionary()
        self._followed = version

    def _keeps_changing(self, version: Version) -> bool:
        """Each set of constants takes a graph of its own, which a few steps do not pay for."""
        if len(self._constants) <= _SETS_OF_CONSTANTS:
            self._constants.add((version.numbers, version.objects))
        if len(self._constants) > _SETS_OF_CONSTANTS:
            self.do_without("an attribute of one of its modules keeps changing")
        return len(self._constants) > _SETS_OF_CONSTANTS

    def _fits_a_replay(self, cache: Cache, rows: int, length: int, new: int) -> bool:
        if any(track.length and track.fills_sinks for track in cache.core.pager.tracks):
            return False
        if cache.plan.traits.replays_padded and length + new > (self.profile.context or length + new):
            return False  # the padding would grow its table of positions
        if self.is_native:
            return serves_this_thread() and self._is_worth_recording(rows * new)
        count, limits = padded_count(new), (cache.plan.sizing.limit, self.profile.context)
        if count > new and any(limit and length + count > limit for limit in limits):
            return False  # there is no room for its padding
        return not self._loses(rows * count)

    def _is_worth_recording(self, tokens: int) -> bool:
        """A large step gains less, so its size must have lasted. This depends on the call alone, as its bits should."""
        self._like_steps = tokens, self._like_steps[1] * (self._like_steps[0] == tokens) + 1
        return tokens <= FEW_ROWS or (tokens <= MAX_ROWS and self._like_steps[1] > _LASTING)

    def _key(self, call: StepCall) -> tuple[Any, ...]:
        """Equal for steps that take the same graph, as long as the model is unchanged."""
        sizes = call.shapes, call.width, call.reach, len(call.core.layers), call.extras
        return sizes, call.replays, call.stores_padding, autocast_dtype(self.kind), torch.get_num_threads()

    # The steps before a graph is ready. Each gets it one stage further: compiled, checked, captured, checked.

    def _run_and_prepare(self, call: StepCall) -> torch.Tensor:
        if not (steps := steps_for(call)):
            return call.eager()
        for step in steps if self.compiling.mode else ():
            program = program_for(call, step, self.compiling)
            if program.verdict.passed:
                return self._capture_or_run(call, step, program)
            if (logits := program.run_first(call, self.compiling)) is not None:
                self.tally.replayed += 1
                return logits
            if not program.gives_way:
                break
        return self._capture_or_run(call, steps[0], None)

    def _capture_or_run(self, call: StepCall, step: Step, program: Program | None) -> torch.Tensor:
        graph = replay_for(call, step, program) if call.replays else program
        logits = None
        if isinstance(graph, Replay) and not graph.verdict.passed:
            if self.on_device and call.length == graph.captured_at:
                return call.eager()
            if (logits := graph.run_first(call)) is not None:
                self._note(graph, call, self.is_native)
        elif graph is not None:
            if program is not None or not self.compiling.mode:  # else a compiled step may yet take over
                self._ready[self._key(call)] = graph
            logits = self._take(graph, call)
        if logits is not None:
            return logits
        return call.eager() if program is None else self._take(program, call)  # type: ignore[return-value]


def run_prepared(
    stepper: Stepper, cache: Cache, inputs: dict[str, Any], pads: list[int], eager: Forward
) -> torch.Tensor:
    """For `inputs` from the model's own `prepare_inputs_for_generation`: a graph, if that would compute the same."""
    given = {name: value for name, value in inputs.items() if value is not None and value is not False}
    if reason := _why_not(given, cache, pads):
        stepper.do_without(f"its own prepare_inputs_for_generation gives {reason}")
        return eager()
    stepper.watch.read()  # it may also have changed the model
    tokens = given["input_ids" if "input_ids" in given else "inputs_embeds"]
    logits = stepper.run(cache, tokens, given["position_ids"], pads, None, eager)
    return logits[:, -given.get("logits_to_keep", 0) :]


def _why_not(given: dict[str, Any], cache: Cache, pads: list[int]) -> str | None:
    if others := given.keys() - _UNDERSTOOD:
        return f"each step {min(others)}"
    if given.get("cache") is not cache or not given.get("use_cache"):
        return "another cache"
    if ("input_ids" in given) == ("inputs_embeds" in given) or not isinstance(given.get("logits_to_keep", 0), int):
        return "inputs that a graph does not take"
    rows, new = given["input_ids" if "input_ids" in given else "inputs_embeds"].shape[:2]
    positions, mask = given.get("position_ids"), given.get("attention_mask")
    if positions is None or (positions.shape, positions.dtype) != ((len(pads), new), torch.long) or rows != len(pads):
        return "other positions than a whole number for each token"
    real = unpadded(pads, cache.get_seq_length() + new)
    is_ours = not any(pads) if mask is None else mask.shape == real.shape and bool((mask.cpu() == real).all())
    return None if is_ours else "a mask that hides more than padding"
