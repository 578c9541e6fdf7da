"""The prefill and the steps of one patched `generate` call."""

from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.modeling_outputs import CausalLMOutputWithPast

from cachekit.engine.engine import Engine, read_back
from cachekit.engine.lookahead import Lookahead, patch_lookahead
from cachekit.engine.prefill import Prefilled, check_shown, first_that_fits, lined_up, prefill_cache, usable_contents
from cachekit.engine.regime import in_lockstep
from cachekit.engine.rolling import check_can_roll, rolled, rolled_prompt
from cachekit.graphs.settings import compiling_of, give_up
from cachekit.graphs.stepper import run_prepared
from cachekit.hf.cache import Cache
from cachekit.hf.contents import Contents
from cachekit.hf.encoder_decoder import outer
from cachekit.hf.layers.base import repeated_rows
from cachekit.hf.mixing import mix_of
from cachekit.patching.outputs import StepOutputs
from cachekit.patching.request import GenerateRequest
from cachekit.prompts.prompt import Prompt, rows_of
from cachekit.store.conversations import Exchange, can_converse
from cachekit.store.scopes import Unclear


class ServedCall:
    """Making one runs the prefill, all but the last `held_back` tokens. The loop then calls `step` for each token.

    `prompts` are what the call may mean. There is more than one only where its images may be all or just the new ones.
    """

    def __init__(
        self, request: GenerateRequest, cache: Cache, prompts: list[Prompt], config: GenerationConfig, held_back: int
    ) -> None:
        self.request, self.profile, self.cache, self.held_back = request, request.profile, cache, held_back
        self.copies, self.beams = max(config.num_beams, config.num_return_sequences), config.num_beams > 1
        self.store = request.store
        if self.store and self.store.why_unusable(self.profile, prompts[0].rows * self.copies, request.scope):
            if isinstance(request.scope, Unclear):  # the other reasons are the model's, and `.calls` shows no reuse
                self.store.warn_if_unusable(self.profile, 1, request.scope)
            self.store = None
        # Whether the caller gets to see the cache or the logits, and whether anything will use the cache later.
        self.is_seen = bool(config.return_dict_in_generate) or (request.has_our_cache and request.origin is None)
        self.outlives = self.is_seen or request.has_our_cache or self.store is not None

        engine = Engine.of(
            self.profile, cache, chunk=config.prefill_chunk_size, resets_rotary=request.origin is not None
        )
        self.engine = engine = replace(engine, first_position=(request.origin or engine).first_position)
        config.compile_config = request.option("compile_config")  # not generate's copy of it
        compiling = compiling_of(request.compile, config, lenient=request.origin is None)
        decoding = replace(engine, lookahead=self._lookahead()).compiled(compiling)
        identity = self.profile.watch.identify() if self.outlives else None
        held = usable_contents(engine.model, cache, prompts[0], identity, is_live=request.origin is not None)
        reply = config.max_new_tokens or config.max_length - prompts[0].length
        check_can_roll(cache.plan.sizing, prompts[0], reply - 1, config)  # the last token is not fed
        self.key = self.store.key(self.profile, cache, identity, request.scope) if self.store else None
        prompts = self.store.readings(self.profile, prompts, self.key) if self.store and self.key else prompts
        self.exchange = None
        if self.copies == len(prompts) == 1 and can_converse(engine, prompts[0], reply, request.converses):
            self.exchange = Exchange(engine, request.runs_callers_code, identity)
        self.prefill_outputs: list[Any] = []  # of its one forward, if the call asks for more than logits
        if request.output_flags:
            self.engine = replace(engine, output_flags=request.output_flags, on_outputs=self.prefill_outputs.append)
        self.prefilled = cache.core.commit(lambda: self._prefill(prompts, held))
        self.step_outputs = StepOutputs(self.prefill_outputs[0], request.has_encoder) if request.output_flags else None
        self.engine = decoding
        self.tokens = sum(total - cache.plan.sizing.dropped(total) for total in self.prompt.totals)
        self.pads = [self.prompt.length - total for total in self.prompt.totals for _ in range(self.copies)]
        self.identity = self.prefilled.identity  # of all who have made keys in this call
        self.last_logits: torch.Tensor | None = None  # of a forward with the loop's own inputs
        self._before_overrun: Contents | None = None
        self.loop_stops_late = False  # whether the loop learns a step late that it should stop
        self.stopped = self.prompt.mask.new_zeros(len(self.pads))  # as far as the host knows

    def _lookahead(self) -> Lookahead:
        request = self.request
        if self.beams:  # they trade places at every step
            return Lookahead()
        if request.origin is not None:  # with counts of its own, so that a seeded call repeats
            return Lookahead(request.origin.lookahead.mode, request.origin.lookahead.scoped)
        return patch_lookahead(self.profile, self.cache.plan, request.lookahead, request.corpus)

    def _prefill(self, prompts: list[Prompt], held: Contents) -> Contents:
        """With each row once for each beam or sample."""
        contents, self.reused = first_that_fits(prompts, held, lambda prompt: self._prefill_one(held, prompt))
        if self.is_seen or self.held_back or self.profile.foreign:
            contents = lined_up(self.engine, contents)
        if self.outlives and self.cache.plan.forgets:
            contents = contents.checkpointed()
        if contents.prompt.rows == self.prompt.rows * self.copies:
            return contents
        return contents.select(repeated_rows(self.prompt.rows, self.copies))

    def _prefill_one(self, held: Contents, whole: Prompt) -> Prefilled:
        self.prompt, engine = whole, self.engine
        prompt = rolled_prompt(self.cache.plan.sizing, whole.cut(whole.length - self.held_back))
        if self.store is not None and self.key is not None:
            return self.store.prefill(engine, prompt, self.key)
        if self.exchange is not None:
            return self.exchange.prefill(held, prompt)
        if self.request.origin is not None and prompt.length == held.prompt.length:
            return Prefilled(held, sum(prompt.totals))
        if self.copies == 1 or not (self.profile.why_fed_as_given() or engine.output_flags):
            return prefill_cache(engine, held, prompt)
        copied = repeated_rows(whole.rows, self.copies)  # each copy may differ
        held = held.select(copied) if held.prompt.rows == whole.rows else held
        contents, reused = prefill_cache(engine, held, prompt.select(copied))
        return Prefilled(contents, reused // self.copies)

    def lay_out(self, model_kwargs: dict[str, Any], device: torch.device) -> None:
        """From here on transformers counts, and must count as the cache is laid out."""
        name, real = self.request.prefix + "attention_mask", self.prompt.left_padded()[1]
        if any(self.pads) and not self.profile.traits.mask_new_tokens_only:
            model_kwargs[name] = real.repeat_interleave(self.copies, 0).to(device, torch.long)
        elif name in model_kwargs:
            model_kwargs[name] = None
        for name in self.profile.encoder_inputs if self.request.has_encoder else ():
            model_kwargs.pop(name, None)
        if model_kwargs.get("position_ids") is not None:
            offsets = self.prompt.offsets if self.prompt.media else [self.engine.first_position]
            positions = (real.cumsum(1) - 1).clamp(min=0) + torch.tensor(offsets, device="cpu")[:, None]
            model_kwargs["position_ids"] = positions.repeat_interleave(self.copies, 0).to(device)

    def _go_on_eagerly(self, reason: str) -> None:
        if (stepper := self.engine.stepper) is not None and stepper.compiling.mode:
            give_up(stepper.compiling, reason)
        self.engine = replace(self.engine, stepper=None)

    def check_model(self) -> None:
        """Call before each step, as a processor or a streamer may have changed it."""
        if self.identity is not None:
            self.identity = self.identity.joined(self.profile.watch.identify(self.identity, can_wait=False))
        elif self.engine.stepper or self.exchange or self.engine.lookahead.mode:
            self.profile.watch.read()
        if self.exchange is not None:
            self.exchange.check_model()

    @property
    def needs_no_watch(self) -> bool:
        """Whether a change that another thread makes to the model may count from the next call on.

        It may if no keys outlast the call, but for a conversation's, which are checked at its end.
        A native replay looks after its own addresses.
        """
        stepper = self.engine.stepper
        return self.identity is None and bool(stepper and stepper.is_native and stepper.has_replayed)

    def step(self, contents: Contents, tokens: torch.Tensor, stopped: torch.Tensor | None, pads: bool) -> torch.Tensor:
        """Feed `[rows, 1]` and return the logits.

        If the loop `pads` the rows that have `stopped`, they are left out where nobody can tell.
        """
        arrival = read_back(tokens := tokens[:, 0], torch.zeros_like(tokens) if stopped is None else stopped)
        engine = self.engine
        skips = pads and not (self.is_seen or in_lockstep(engine, contents.prompt))

        def compute() -> Contents:
            prompt, real, ahead = contents.prompt, None, None
            if self.loop_stops_late and engine.can_run_ahead:
                real = ~self.stopped if skips else torch.ones_like(self.stopped)  # as of the step before
                going = [row for row, is_real in enumerate(real.tolist()) if is_real]
                ahead = engine.run_ahead(rows_of(prompt), contents.sequences, tokens, going, prompt)
            arrived, self.stopped = (both := arrival())[0], both[1].bool()
            if ahead is None:
                if self.stopped.all():  # the loop has yet to learn that, as on MPS
                    self._before_overrun = contents
                    return contents
                real = ~self.stopped if skips else None
            prompt = prompt.append(arrived[:, None], None if real is None else real[:, None])
            longer = contents.longer(prompt, contents.finished, contents.ends_with_prompt)
            return engine.complete(rolled(self.profile, self.cache.plan.sizing, longer), ahead=ahead)

        return self.cache.core.commit(compute).logits

    def forward(self, inputs: dict[str, Any], others: set[str] | None) -> Any:
        """A forward with the loop's own `inputs`, as for a draft or beside foreign code.

        A graph cannot take the `others` among them. That is None if an override of the model's has prepared them.
        """
        profile, cache, prefix = self.profile, self.cache, self.request.prefix
        given = [inputs.get(prefix + name) for name in ("input_ids", "inputs_embeds")]
        tokens = next((own for own in given if own is not None), torch.empty(0, 0, device="cpu"))
        outputs: list[Any] = []  # of an eager forward, with the attentions or hidden states that were asked for
        mix, hidden = mix_of(profile.adapters, self.request.adapters), self.step_outputs
        if others == {"output_hidden_states"} and hidden and hidden.form:
            others = set()
        else:
            hidden = None

        def eager() -> torch.Tensor:
            with self.engine.products(tokens.shape[:2].numel()), self.engine.mixing(mix):
                outputs[:] = [profile.model(**inputs)]
            return hidden.packed(outputs[0]) if hidden and self.engine.stepper else outputs[0].logits

        check_shown(cache)
        if others is not None:
            profile.check_positions(cache.get_seq_length() + tokens.shape[1] - min(self.pads))
        if others:
            self._go_on_eagerly(f"generate gives each step {min(others)}")
        # A model's own code between two steps may read more of a forward's outputs than a graph gives.
        if any(code.input_step == "_update_model_kwargs_for_generation" for code in profile.foreign):
            self._go_on_eagerly(str(profile.why_foreign()))
        with self.engine.own_forward():
            if (stepper := self.engine.stepper) is None or (others is None and mix):
                logits, stepper = eager(), None
            elif others is None:
                logits = run_prepared(stepper, cache, inputs, self.pads, eager)
            else:
                if (positions := inputs.get(prefix + "position_ids")) is None:
                    positions = torch.arange(tokens.shape[1], device="cpu").expand_as(tokens) + cache.get_seq_length()
                encoded = profile.encoded(inputs["encoder_outputs"], inputs.get("attention_mask")) if prefix else None
                layers = hidden.layers if hidden else ()
                logits = stepper.run(cache, tokens, positions, self.pads, encoded, eager, layers, mix)
                logits = logits[:, -(inputs.get("logits_to_keep") or 0) :]
        self.engine.tally.steps += 1
        if outputs and (stepper is None or others is None):
            result = outputs[0]
        elif hidden:
            result = hidden.unpacked(logits, outer(cache))
        else:
            result = CausalLMOutputWithPast(logits=logits, cache=outer(cache))
        self.last_logits = result.logits
        return result

    def record(self, generated: torch.Tensor) -> None:
        """Leave the cache with contents that the next call can match against."""
        if not (self.outlives or self.exchange):
            return
        core, contents = self.cache.core, self._before_overrun or self.cache.core.contents
        if self.beams:  # the cache's rows are the last live beams, not those returned, so only the prompt is of use
            core.commit(lambda: self.prefilled.select(list(range(0, len(self.pads), self.copies))))
            return
        if (contents := contents or self._fed_by_the_loop(generated)) is None:
            return
        # The caller's code may have written weights in any way.
        now = self.identity and self.profile.watch.identify(None if self.request.runs_callers_code else self.identity)
        if self.exchange is not None:
            self.exchange.keep(contents, now)
        if self.identity is None or now is None:
            return
        signed = replace(contents, identity=self.identity.joined(now))
        core.commit(lambda: signed)
        if self.store is not None and self.key is not None:
            self.store.keep(self.profile, signed, self.key)

    def _fed_by_the_loop(self, generated: torch.Tensor) -> Contents | None:
        core, prompt = self.cache.core, self.prompt.select(repeated_rows(self.prompt.rows, self.copies))
        if not 0 <= (count := core.length - prompt.length) <= generated.shape[1] or core.why_not_filled(core.length):
            return None  # someone has removed tokens
        prompt = prompt.append(generated[:, :count].cpu())
        long_rope, foreign = self.profile.is_long(max(prompt.totals)), bool(self.profile.foreign)
        last = self.last_logits  # it may follow a rejected draft, so it serves only as the sign of an overflow
        spoilt = None if last is None or last.max() < torch.inf else last[0, 0] * torch.nan
        sequences = [
            replace(own, logits=spoilt, foreign=own.foreign or foreign, regime=own.regime._replace(long_rope=long_rope))
            for own in filter(None, core.collect(list(self.prefilled.sequences), tuple(self.pads)))
        ]
        return Contents(prompt, tuple(sequences), self.identity)
