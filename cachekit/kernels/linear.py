"""A few rows times a weight matrix, at the speed at which the weights can be read."""

from llvmlite import ir

from cachekit.kernels.emit import I64, Code, Variable
from cachekit.kernels.interface import ITEM_SIZES, LINEAR_ARGUMENTS, LINEAR_FIELDS, LINEAR_STEP, LinearVariant

_TASK = 64  # outputs


def build(variant: LinearVariant, wide: bool) -> ir.Module:
    """`wide` is for AVX-512. Processors without it read fastest from one stream at a time."""
    module, dtype, size = ir.Module(), variant.dtype, ITEM_SIZES[variant.dtype]
    together = (4 if variant.rows <= 4 else 2) if wide else 1  # outputs that share each load of the input
    step = LINEAR_STEP // 2 if wide or variant.rows > 3 else LINEAR_STEP  # so that the sums fit in the registers
    code = Code(module, "worker")
    args = code.fields(LINEAR_FIELDS)
    task, line_bytes = Variable(code.take_next(code.argument)), args.inputs * size
    with code.repeat(task, (args.outputs + (_TASK - 1)) // _TASK) as index:
        with code.loop(index * _TASK, (index * _TASK + _TASK).at_most(args.outputs), together) as first:
            outputs = [(first + offset).at_most(args.outputs - 1) for offset in range(together)]
            sums = [[Variable(code.zeros(step)) for _ in range(variant.rows)] for _ in outputs]
            with code.loop(0, line_bytes, step * size) as at:
                rows = [code.read(args.input + line_bytes * row + at, dtype, step) for row in range(variant.rows)]
                for output, own in zip(outputs, sums, strict=True):
                    address = args.weight + output * line_bytes + at
                    if wide or size < 4 or variant.rows > 1:  # else the processor's own prefetch does better
                        code.prefetch(address + (line_bytes * 8 if wide else 1024), step * size)
                    weights = code.read(address, dtype, step)
                    for total, row in zip(own, rows, strict=True):
                        total.add(weights * row)
            for output, own in zip(outputs, sums, strict=True):
                bias = code.read(args.bias + output * size, dtype, 0) if variant.bias else 0.0
                for number, total in enumerate(own):
                    code.write(args.output + (args.outputs * number + output) * size, dtype, total.get().total() + bias)
        task.set(code.take_next(code.argument))
    code.ir.ret_void()

    entry = Code(module, "run", I64)
    entry.copy_arguments(LINEAR_ARGUMENTS.size)
    args = entry.fields(LINEAR_FIELDS)
    entry.run_team(code.function, args.team, args.threads)
    entry.ir.ret(I64(0))
    return module
