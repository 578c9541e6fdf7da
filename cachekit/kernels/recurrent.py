"""Takes a recurrent state through some tokens. A task is one head, whose state stays in the processor's cache.

So it is read from memory once and written once, and its bits do not depend on how the tokens are cut into forwards.
"""

from math import gcd
from types import SimpleNamespace
from typing import Any

from llvmlite import ir

from cachekit.kernels.emit import F32, Code, Variable, add_entry
from cachekit.kernels.interface import RECURRENT_ARGUMENTS, RECURRENT_FIELDS, RecurrentVariant

_AHEAD = 2048  # bytes of state to prefetch


def build(variant: RecurrentVariant, wide: bool) -> ir.Module:
    module = ir.Module()
    code = Code(module, "worker")
    args, nbytes = code.fields(RECURRENT_FIELDS), 4 * variant.key_width * variant.value_width
    task = Variable(code.take_next(code.argument))
    with code.repeat(task, args.batch * args.heads) as index:
        state, head, source = args.after + index * nbytes, index % args.heads, Variable(args.before + index * nbytes)
        with code.loop(index // args.heads * args.tokens, (index // args.heads + 1) * args.tokens) as token:
            own, shared = token * args.heads + head, token * args.key_heads + head // (args.heads // args.key_heads)
            at = SimpleNamespace(
                source=source.get(),
                state=state,
                query=args.queries + shared * (4 * variant.key_width),
                key=args.keys + shared * (4 * variant.key_width),
                value=args.values + own * (4 * variant.value_width),
                output=args.output + own * (4 * variant.value_width),
                decay=args.decays + own * (4 * variant.decays),
                rate=args.rates + own * 4,
            )
            (_delta if variant.is_delta else _mamba)(code, variant, at, 64 if wide else 32)
            source.set(state)
        task.set(code.take_next(code.argument))
    code.ir.ret_void()
    add_entry(module, code, RECURRENT_FIELDS, RECURRENT_ARGUMENTS.size)
    return module


def _delta(code: Code, variant: RecurrentVariant, at: Any, widest: int) -> None:
    """The state is `[key, value]`. It decays, and what it holds for the key moves towards the value at some rate."""
    width, lanes, decay_step = variant.value_width, gcd(variant.value_width, widest), 4 * (variant.decays > 1)
    with code.loop(0, 4 * width, 4 * lanes) as column:
        held, output = Variable(code.zeros(lanes)), Variable(code.zeros(lanes))
        with code.loop(0, variant.key_width) as row:
            factor = code.load(at.key + row * 4, F32) * code.load(at.decay + row * decay_step, F32)
            code.prefetch(at.source + row * (4 * width) + column + 4 * lanes, 4 * lanes)
            held.add(code.load(at.source + row * (4 * width) + column, F32, lanes) * factor)
        change = (code.load(at.value + column, F32, lanes) - held.get()) * code.load(at.rate, F32)
        with code.loop(0, variant.key_width) as row:
            line = code.load(at.source + (place := row * (4 * width) + column), F32, lanes)
            line = line * code.load(at.decay + row * decay_step, F32) + change * code.load(at.key + row * 4, F32)
            output.add(line * code.load(at.query + row * 4, F32))
            code.store(at.state + place, line)
        code.store(at.output + column, output.get())


def _mamba(code: Code, variant: RecurrentVariant, at: Any, widest: int) -> None:
    """The state is `[value, key]`. It decays, and gains their product."""
    width, lanes, decay = variant.key_width, gcd(variant.key_width, widest), code.load(at.decay, F32)
    with code.loop(0, variant.value_width) as row:
        value, output = code.load(at.value + row * 4, F32), Variable(code.zeros(lanes))
        with code.loop(0, 4 * width, 4 * lanes) as column:
            line = code.load(at.source + (place := row * (4 * width) + column), F32, lanes)
            code.prefetch(at.source + place + _AHEAD, 4 * lanes)
            line = line * decay + code.load(at.key + column, F32, lanes) * value
            output.add(line * code.load(at.query + column, F32, lanes))
            code.store(at.state + place, line)
        code.store(at.output + row * 4, output.get().total())
