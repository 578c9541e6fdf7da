"""Calls one kernel after another, with no Python in between.

A call is its kernel's address, its count of arguments, and a pair for each argument: a number, and the place among the
`bases` of an address to add to it. So the same calls serve tensors that lie anywhere, and several threads at once.
"""

from llvmlite import ir

from cachekit.kernels.emit import I64, Code, Variable
from cachekit.kernels.interface import MOST_WORDS, PLAYER_FIELDS, PlayerVariant


def build(variant: PlayerVariant, wide: bool) -> ir.Module:
    module = ir.Module()
    code = Code(module, "run", I64)
    args, words = code.fields(PLAYER_FIELDS), code.scratch(2 * MOST_WORDS)
    place = Variable(args.start)
    with code.repeat(place, args.stop) as call:
        kernel, count = code.load(call, I64), code.load(call + 8, I64)
        with code.loop(0, count) as index:
            number, base = (code.load(call + index * 16 + offset, I64) for offset in (16, 24))
            code.store(words + index * 8, number + code.load(args.bases + base * 8, I64))
        place.add(count * 16 + 16)
        failure = kernel.wrap(code.ir.call(code.pointer(kernel, code.function.ftype), [words.raw]))
        with code.ir.if_then((failure > 0).raw):
            code.ir.ret(failure.raw)
    code.ir.ret(I64(0))
    return module
