"""One forward of a model over a cache: its rows as the left-padded batch that the model expects, and the call."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from cachekit.errors import CacheError
from cachekit.graphs.hidden import HiddenForm, Layers, packed, picked
from cachekit.graphs.settings import Compile, Compiling, compiling_of
from cachekit.graphs.stepper import Stepper, Tally, run_prepared, stepper_for
from cachekit.hf.cache import Cache
from cachekit.hf.encoder_decoder import outer
from cachekit.hf.masks import Padding, unpadded
from cachekit.hf.mixing import Mix, mix_of, mixing
from cachekit.hf.recurrences import standing_in
from cachekit.kernels.products import fast_products
from cachekit.memory.sequence import EMPTY, Hidden, Sequence
from cachekit.model.profile import Profile
from cachekit.model.storage import require_untransformed
from cachekit.model.wrappers import is_spread
from cachekit.plan.sizing import Sizing
from cachekit.prompts.prompt import EMBEDDED, Prompt, Row, Source, rows_of

_NEVER = 1 << 40  # a row that begins at this column stores nothing
# Any other input is part of a prompt, which `generate` passes in its first iteration only.
_STEP_INPUTS = frozenset(
    "attention_mask cache cache_position decoder_attention_mask decoder_position_ids encoder_outputs logits_to_keep "
    "position_ids use_cache".split()
)
LEAST_PRODUCT = 384 * 384  # tokens times the square of the width
_NOT_COMPILING = Compiling(False)


class Batch:
    """`rows` hold `sequences` in `start` columns, and each begins at its column in `pads`.

    A row whose sequence is None is a filler. It only keeps its place, and nothing is kept of it.
    """

    hidden: torch.Tensor | None = None  # of its last forward, `[rows, kept tokens, layers, width]`

    def __init__(self, rows: list[Row], sequences: list[Sequence | None], start: int, pads: list[int]) -> None:
        self.rows, self.sequences, self.start, self.pads = rows, sequences, start, pads
        self.stored_pads = tuple([pad if own else _NEVER for pad, own in zip(pads, sequences, strict=True)])

    def inputs(self, profile: Profile, stop: int) -> dict[str, Any]:
        """The ids of the columns up to `stop`, or their embeddings if the caller gave those."""
        tokens = self._tokens(profile, self.start, stop)
        if not (any(row.prompt.embeds for row in self.rows) and (tokens == EMBEDDED).any()):
            return {"input_ids": tokens}
        with torch.no_grad():
            embeds = profile.model.get_input_embeddings()(tokens.clamp(min=0).to(profile.device))
        for place, (row, pad) in enumerate(zip(self.rows, self.pads, strict=True)):
            if self.sequences[place] and row.prompt.embeds:
                columns = (tokens[place] == EMBEDDED).nonzero()[:, 0]
                embeds[place, columns] = row.embeds_at(columns + self.start - pad).to(embeds)
        return {"inputs_embeds": embeds}

    def history(self, profile: Profile, stop: int) -> torch.Tensor:
        """All ids up to `stop`. Embeddings have none."""
        tokens = self._tokens(profile, 0, stop)
        return tokens[:, ~(tokens == EMBEDDED).any(0)]

    def _tokens(self, profile: Profile, start: int, stop: int) -> torch.Tensor:
        """Fillers copy a real row. Padding is the caller's where that is a token, as foreign code may look at it."""
        real = [place for place, own in enumerate(self.sequences) if own]
        lines = np.zeros((len(self.rows), stop - start), np.int64)
        for place, (line, sequence) in enumerate(zip(lines, self.sequences, strict=True)):
            row, pad = self.rows[source := place if sequence else real[0]], self.pads[source]
            own = row.ids[max(start - pad, 0) : max(stop - pad, 0)]
            line[max(pad - start, 0) :][: len(own)] = own
            if start < pad:
                given = row.prompt.tokens[row.index][~row.prompt.mask[row.index]][start : min(pad, stop)].numpy()
                line[: len(given)] = given * ((given >= 0) & (given < profile.vocab))
        return torch.from_numpy(lines)

    def positions(self, first: int, stop: int) -> torch.Tensor:
        """For a model that numbers its tokens from `first`."""
        lines = []
        for row, pad, own in zip(self.rows, self.pads, self.sequences, strict=True):
            if own:
                count, offset = self.start - pad, row.offset(self.start - pad, first)
                lines.append([max(token, 0) + offset for token in range(count, stop - pad)])
            else:  # it stays at its last position, which keeps the batch in its rotary regime
                lines.append([max(row.total - 1, 0) + first] * (stop - self.start))
        return torch.from_numpy(np.array(lines, np.int64))


class NotFilled(CacheError):
    """A forward left the cache with other tokens than it was given."""

    size: tuple[int, int]  # the rows, and the columns that they should have
    outputs: Any
    restore: Callable[[], None]  # has the layers hold what that forward left


@dataclass(frozen=True, eq=False)
class Runner:
    """Calls the model, eagerly or through the graph that its `stepper` has. For other settings, `replace` it."""

    profile: Profile
    cache: Cache
    call: Any  # the model, or what wraps it
    first_position: int
    chunk: int | None = None
    compiling: Compiling = _NOT_COMPILING
    stepper: Stepper | None = None
    tally: Tally = field(default_factory=Tally)  # since it was `compiled`
    resets_rotary: bool = True  # or a model with dynamic frequencies keeps those of its longest input, as in `generate`
    hidden_layers: Layers = ()  # whose hidden states each new sequence gets
    hidden_forms: dict[Layers, HiddenForm] = field(default_factory=dict)  # as eager forwards have shown them
    # These three are for a prefill.
    on_outputs: Callable[[Any], None] | None = None  # is given all that the model returns
    output_flags: dict[str, Any] = field(default_factory=dict)  # output_hidden_states and output_attentions
    progress: Callable[[int], None] | None = None  # is told how many columns have been fed

    @classmethod
    def of(cls, profile: Profile, cache: Cache, **settings: Any) -> Self:
        return cls(profile, cache, profile.call, profile.first_position, **settings)

    def compiled(self, compiling: Compiling) -> Self:
        """It may refuse, so call it before any forward."""
        stepper = stepper_for(self.profile, self.cache, compiling, tally := Tally())
        return replace(self, stepper=stepper, compiling=compiling, tally=tally)

    @property
    def model(self) -> Any:
        return self.profile.model

    @property
    def device(self) -> torch.device:
        return self.profile.device

    def places(self, going: list[int], rows: int | None) -> list[int | None]:
        """The rows of a step. `rows` are a prompt's, if they are of one. For a graph there may be more than are going.

        Then all rows of the prompt keep their places, or else fillers, here None, follow.
        """
        count = self.stepper.rows_for(len(going), rows) if self.stepper else len(going)
        return [*range(count)] if count == rows else [*going, *[None] * (count - len(going))]

    def products(self, tokens: int) -> AbstractContextManager[Any]:
        """For an eager forward. Small or empty products cannot win back the cost of watching every torch call."""
        are_mostly_empty = tokens <= 2 and self.profile.traits.calls_idle_experts
        if are_mostly_empty or tokens * (self.cache.plan.hidden_size or LEAST_PRODUCT) ** 2 < LEAST_PRODUCT:
            return nullcontext()
        return fast_products(self.profile.device, self.profile.dtype, tokens)

    @contextmanager
    def own_forward(self) -> Iterator[None]:
        """Around each forward, eager or not."""
        require_untransformed()
        watch, stepper = self.profile.watch, self.stepper
        with (
            watch.own_forward(lambda: bool(stepper and stepper.is_watch_fresh)),
            nullcontext() if watch.latest.wrapped else standing_in(),
        ):
            if stepper:
                stepper.is_watch_fresh = False
            yield

    def mixing(self, mix: Mix | None) -> AbstractContextManager[None]:
        """For an eager forward."""
        return mixing(mix.adapters, torch.tensor(mix.places, device=self.device)) if mix else nullcontext()

    def hidden_of(self, batch: Batch, token: int = -1) -> Iterable[Hidden]:
        """For each row's sequence, after one of the tokens that the last forward kept logits for."""
        return () if batch.hidden is None else [Hidden(self.hidden_layers, own) for own in batch.hidden[:, token]]

    def show(self, batch: Batch) -> Batch:
        """Have the cache hold its rows. Those that it has just computed are there already."""
        core, sources = self.cache.core, [(row.prompt.source, row.index) for row in batch.rows if row.prompt.source]
        if len(core.layers) < (layers := next(filter(None, batch.sequences)).layers):
            self.add_layers(layers, sources[0][0] if sources else None)
        core.show(batch.sequences, batch.start, batch.stored_pads)
        if sources and (core.source is None or not batch.start):
            core.source = Source.joined(sources)
        return batch

    def forward(
        self,
        batch: Batch,
        stop: int,
        keep: int = 1,
        inputs: dict[str, Any] | None = None,
        positions: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Feed the columns up to `stop` of a batch that is shown. By default their inputs are the rows' own tokens.

        Returns the logits after the last `keep` of them, `[rows, keep, vocab]`.
        """
        profile, cache, device, start, pads = self.profile, self.cache, self.device, batch.start, batch.pads
        given = inputs or batch.inputs(profile, stop)
        places = batch.positions(self.first_position, stop) if positions is None else positions
        encoded = (source.hidden, source.mask) if (source := cache.core.source) else None

        shown = outer(cache) if cache.core.cross else cache
        # Other code than the model's own may keep a mask or the logits, or trace them.
        version = profile.watch.latest
        is_unwatched = not (version.hooked or version.foreign or version.compiled or self.output_flags)
        layers, latest = self.hidden_layers, list[Any]()
        flags = self.output_flags | {"output_hidden_states": True} if layers else self.output_flags
        mix = mix_of(profile.adapters, [row.adapter for row in batch.rows]) if profile.watch.walk.adapted else None

        def arguments() -> dict[str, Any]:
            moved = {name: _moved(value, device) for name, value in given.items()}
            mask = unpadded(pads, stop).to(device, torch.long) if any(pads) else None
            cache.cachekit_padding = Padding(mask, pads) if is_unwatched else None
            return profile.convention.arguments(moved, shown, start, mask, _moved(places, device), encoded, keep)

        def eager(prepared: dict[str, Any] | None = None) -> torch.Tensor:
            prepared = prepared or arguments()
            # Inference mode saves a few percent, but what is made in it can never be changed outside. A first
            # forward, transformers' own layers and changing rotary frequencies all make tensors that are kept.
            keeps_tensors = stop - start > 1 or not start or profile.rope_threshold or cache.plan.has_stock_layers
            keeps_tensors = keeps_tensors or profile.watch.walk.may_change_itself  # quanto's 4 bits fail in it
            with (
                torch.no_grad() if keeps_tensors or not is_unwatched else torch._C._InferenceMode(True),
                self.products(len(pads) * (stop - start)),
                self.mixing(mix),
            ):
                latest[:] = [outputs := self.call(**prepared, **flags)]
            if not layers:
                return outputs.logits
            self.hidden_forms[layers] = HiddenForm.of(states := picked(outputs, layers))
            return packed(outputs.logits[:, -keep:], states)

        profile.check_positions(stop - min(pads))
        if (reason := version.why_freed) and not version.foreign:  # a hook may gather them
            raise CacheError(reason)
        cache.core.before_forward()
        cache.core.pager.shows_padding = not (is_unwatched or start) and any(pads)
        if self.resets_rotary:
            profile.reset_rotary()
        try:
            with self.own_forward():
                stepper = self.stepper if stop - start == keep and (not layers or layers in self.hidden_forms) else None
                if self.call is profile.call and profile.prepares_inputs:
                    with torch.no_grad():
                        prepared = self._prepared(arguments(), batch.history(profile, stop).to(device), start, stop)
                    call = partial(eager, prepared)
                    is_plain = start and not (layers or mix)
                    logits = run_prepared(stepper, cache, prepared, pads, call) if stepper and is_plain else call()
                elif stepper and list(given) in (["input_ids"], ["inputs_embeds"]):
                    logits = stepper.run(cache, next(iter(given.values())), places, pads, encoded, eager, layers, mix)
                else:
                    logits = eager()
        finally:
            cache.cachekit_padding, cache.core.pager.shows_padding = None, False
        if reason := cache.core.why_not_filled(stop):
            cause = profile.why_foreign() or "gradient checkpointing may be on, which model.eval() turns off"
            error = NotFilled(f"{type(self.model).__name__} {reason}: {cause}. Use model.generate for this model.")
            error.size, error.restore = (len(pads), stop), cache.core.layers_undo_point()
            error.outputs = latest.pop() if latest else None
            raise error
        batch.start = stop
        self.tally.steps += 0 < start == stop - keep
        if layers:
            logits, batch.hidden = self.hidden_forms[layers].unpacked(logits)
        if self.on_outputs is not None:
            self.on_outputs(latest[0])
        if self.progress is not None:
            self.progress(stop)
        if (
            logits.shape[1] == keep
            and logits.itemsize >= 4
            and is_unwatched
            and (not self.stepper or self.stepper.is_native)
        ):
            return logits  # nobody else has them
        return logits[:, -keep:].to(torch.promote_types(logits.dtype, torch.float32), copy=True)

    def _prepared(self, given: dict[str, Any], history: torch.Tensor, start: int, stop: int) -> dict[str, Any]:
        """As the model's own `prepare_inputs_for_generation` has them, after the ids in `history`."""
        prefix = self.profile.convention.prefix
        names = given.keys() - {prefix + "input_ids", "return_dict"}
        prepared = self.model.prepare_inputs_for_generation(
            history,
            next_sequence_length=stop - start,
            is_first_iteration=not start or not names <= _STEP_INPUTS,
            **{"attention_mask": None, **{name: given[name] for name in names}},
        )
        if not start and prepared.get("cache") is None:
            prepared["cache"] = given["cache"]  # it wants to start anew, which an empty cache does too
        return {**prepared, "return_dict": True}

    def add_layers(self, count: int, source: Source | None) -> None:
        """A model that loops over its layers adds cache layers in its first forward. Have it add them now."""
        if len(self.cache.layers) < count:
            self._probe(source)

    def homes(self, source: Source | None) -> dict[str, torch.device]:
        """The device of each part of a cache, where that may not be the model's."""
        plan = self.cache.plan
        if not (plan.sizing.offloaded or is_spread(self.model)):
            return {}
        cache = Cache(replace(plan, sizing=Sizing(offloaded=plan.sizing.offloaded)))
        replace(self, cache=cache)._probe(source)
        parts = {**cache.core.parts(), **cache.core.parts(cross=True)}
        homes = {name: t.device for name, part in parts.items() for t in part.record().tensors.values() if t.ndim > 1}
        return homes | {f"{layer}.tokens": group.layout.device for layer, group in cache.core.pager.groups.items()}

    def _probe(self, source: Source | None) -> None:
        token = torch.zeros(1, 1, dtype=torch.long, device="cpu")
        rows = rows_of(Prompt(token, token == 0, source=source))
        self.forward(self.show(Batch(rows, [EMPTY], 0, [0])), 1, positions=token)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):  # as a rule, and a tree is slow to walk
        return value if value.device == device else value.to(device)
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def compiling_for(profile: Profile, compile: Compile, options: Any) -> Compiling:
    """Whoever compiled the model wants a compiled step, and only ours is one graph over this cache."""
    implied = compile is None and profile.call is not profile.given
    return compiling_of(implied or compile, options, lenient=implied)
