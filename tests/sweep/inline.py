"""Models whose images or audio stand among the prompt's tokens. A row is a list of id lists and items."""

from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F

import cachekit
from tests import media_zoo
from tests.media_zoo import prompt, text
from tests.media_zoo.recipe import Inline
from tests.sweep.verdicts import LOGITS, agree, generated, last_step, packed, patched, verdict, worst

build = media_zoo.tiny_model
ROWS = [[text(3), 0, text(6, 1)], [text(3, 2), 1, text(6, 3)]]
UNEQUAL = [ROWS[0], [text(2, 2), 1, text(3, 3)]]
REPLY = torch.tensor([text(10, 4), text(10, 5)])
TURN = [text(2, 6), 2, text(5, 7)]


def names():
    return media_zoo.names(Inline)


def oracle(name, model, rows, replies=None):
    """Each row alone, with no cache."""
    found = []
    for row, reply in zip(rows, torch.empty(len(rows), 0) if replies is None else replies, strict=True):
        inputs = prompt(name, model, [*row, reply.tolist()])
        if name == "paligemma":  # its processor takes all tokens for the prefix, and generate marks the reply
            inputs["token_type_ids"] = F.pad(inputs["token_type_ids"][:, len(reply) :], (0, len(reply)), value=1)
        found.append(model(**inputs, use_cache=False).logits[0, -1])
    return torch.stack(found)


def decoded(name, model, rows, **options):
    state = cachekit.prefill(model, **prompt(name, model, *rows), **options)
    for token in REPLY.T:
        state.step(token)
    return state


def stock(name, model, notes):
    result = model.generate(**prompt(name, model, *ROWS), max_new_tokens=10, **LOGITS)
    return verdict(result.logits[-1], oracle(name, model, ROWS, result.sequences[:, -10:-1])).lower()


def quantized(name, model, notes):
    model = build(name, window=56).to(model.device)
    inputs = prompt(name, model, *([*row, text(60)] for row in ROWS))
    return packed(lambda **options: cachekit.prefill(model, **inputs, **options), REPLY)


def saved(name, model, notes):
    """Through a file, other rows and a rewind, which may read the images again."""
    with TemporaryDirectory() as folder:
        decoded(name, model, ROWS).save(f"{folder}/state")
        state = cachekit.load(f"{folder}/state", model)
    state.select([1, 1, 0])
    state.rewind(state.length - 10)
    state.step(REPLY[[1, 1, 0], 0])
    return verdict(state.logits, oracle(name, model, ROWS, REPLY[:, :1])[[1, 1, 0]])


def store(name, model, notes):
    prefixes, verdicts = cachekit.PrefixCache(10**8), []
    for row, hits in [(ROWS[0], 0), ([text(3), 1, text(6, 1)], 0), (ROWS[0], 1), ([*ROWS[0], text(4)], None)]:
        state = prefixes.prefill(model, **prompt(name, model, row))
        verdicts.append(
            verdict(state.logits, oracle(name, model, [row])) if hits in (None, prefixes.hits) else "MISSES"
        )
    return worst(verdicts)


def stored_turns(name, model, notes):
    """Each turn of a chat brings all its images, to a store that has only the folder."""
    verdicts, reused = [], []
    with TemporaryDirectory() as folder:
        for row in (ROWS[0], [*ROWS[0], *TURN], [*ROWS[0], *TURN, 1, text(2)]):
            store = cachekit.PrefixCache(0, directory=folder)
            (state := store.prefill(model, **prompt(name, model, row))).step(REPLY[:1, 0])
            verdicts.append(verdict(state.logits, oracle(name, model, [row], REPLY[:1, :1])))
            reused.append(store.tokens_reused)
            store.flush()
    found = worst(verdicts)
    return "read again" if found == "right" and not 0 < reused[1] < reused[2] else found


def batcher(name, model, notes):
    """Two requests have the same ids and other images, and two the same image and other ids."""
    rows = [ROWS[0], [text(3), 1, text(6, 1)], UNEQUAL[1], [*ROWS[0], text(4)], [text(7)]]
    batcher = cachekit.Batcher(model, eos_token_id=None, do_sample=False, max_new_tokens=4, max_rows=4)
    requests = [batcher.add(prompt(name, model, row), logprobs=5) for row in rows]
    batcher.run()
    return worst(
        last_step(own, oracle(name, model, [row], torch.tensor([own.tokens[:-1]], dtype=torch.long))[0])
        for own, row in zip(requests, rows, strict=True)
    )


def patch(name, model, notes):
    def call(rows, **options):
        def run():
            return generated(model, **prompt(name, model, *rows), max_new_tokens=8, **options)

        def alone(found):
            if "num_beams" in options:  # stock copies some models' pixels for the beams in the wrong order
                return not agree(run()[0], found[0]) and agree(found[0, ::2], oracle(name, model, rows))
            suppressed = torch.tensor(model.generation_config.suppress_tokens, device=model.device)
            replies = found[:-1].index_fill(2, suppressed, -torch.inf)
            return agree(found[-1], oracle(name, model, rows, replies.argmax(-1).T))

        return run, alone

    calls = {"greedy": call(ROWS), "padded": call(UNEQUAL), "beams": call(ROWS, num_beams=2)}
    return patched(calls | {"text alone": call([[text(12)], [text(7, 1)]])}, notes)


def second_turn(name, model, notes):
    """The conversation goes on with no new image, and the first is not passed again."""
    first = prompt(name, model, ROWS[0])
    ids = torch.cat([first["input_ids"], REPLY[:1].to(model.device)], 1)
    verdicts = []
    for options in ({}, {"output_hidden_states": True}):  # the second goes to stock
        cache = cachekit.prefill(model, **first).cache
        cachekit.prefill(model, **prompt(name, model, [text(9)]))  # some models keep their latest prompt's offsets
        with cachekit.patch():
            found = generated(model, input_ids=ids, cache=cache, max_new_tokens=1, **options)[0]
        verdicts.append(verdict(found, oracle(name, model, ROWS[:1], REPLY[:1])))
    return worst(verdicts)


def second_item(name, model, notes):
    """A new image or clip on a warm cache, in each way that it can be passed."""
    row = [*ROWS[0], *TURN]
    state, new, whole = (prompt(name, model, parts) for parts in (ROWS[0], TURN, row))
    state, expected = cachekit.prefill(model, **state), oracle(name, model, [row], REPLY[:1, :1])
    (extended := state.fork()).extend(**new)
    extended.step(REPLY[:1, 0])
    verdicts = [verdict(extended.logits, expected)]
    per_token = prompt(name, model, [whole["input_ids"][0].tolist()])
    for inputs in ({**new, "attention_mask": whole["attention_mask"]}, {**new, **per_token}, whole):
        with cachekit.patch(strict=True):
            result = model.generate(**inputs, cache=state.fork().cache, max_new_tokens=2, **LOGITS)
        verdicts.append(verdict(result.logits[1], oracle(name, model, [row], result.sequences[:, -2:-1])))
    return worst(verdicts)


CHECKS = {
    "stock": stock,
    "state": lambda name, model, notes: verdict(decoded(name, model, ROWS).logits, oracle(name, model, ROWS, REPLY)),
    "quantized": quantized,
    "padding": lambda name, model, notes: verdict(
        decoded(name, model, UNEQUAL).logits, oracle(name, model, UNEQUAL, REPLY)
    ),
    "save": saved,
    "store": store,
    "stored turns": stored_turns,
    "batcher": batcher,
    "patch": patch,
    "second turn": second_turn,
    "second item": second_item,
}
