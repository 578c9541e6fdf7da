"""The linear kernel on quantized weights, against the same weights decoded to float64."""

from types import SimpleNamespace

import pytest
import torch

from cachekit.kernels import compiler, products
from cachekit.kernels.emit import has_instructions, multiplies_pairs
from cachekit.kernels.interface import CODES_STEP, LINEAR_ARGUMENTS, LinearVariant

INPUTS, OUTPUTS = 256, 160  # which end within a task


def assert_multiplies(weights, codes, scales, rows, **form):
    """Each row also has the bits that it has alone, which lookahead relies on."""

    def times(x):
        output, variant = x.new_empty(len(x), OUTPUTS), LinearVariant("bfloat16", len(x), CODES_STEP, **form)
        matrix = codes.data_ptr(), 0, output.data_ptr(), OUTPUTS, scales.data_ptr()
        arguments = LINEAR_ARGUMENTS.pack(*products.linear_arguments(x.data_ptr(), len(x), INPUTS, [matrix]))
        compiler.launch(compiler.kernel_for(variant), arguments, x, codes, scales, output)
        return output

    found = times(x := torch.randn(rows, INPUTS).bfloat16())
    torch.testing.assert_close(found, (x.double() @ weights.T).bfloat16(), atol=2e-3, rtol=2**-7)
    assert torch.equal(found, torch.cat([times(row[None]) for row in x]))


@pytest.mark.skipif(not has_instructions("avx2"), reason="the kernel needs AVX2")
@pytest.mark.usefixtures("registers")
def test_eight_bits():
    codes, scales = torch.randint(-128, 128, (OUTPUTS, INPUTS)).char(), (torch.rand(OUTPUTS, 1) / 128).bfloat16()
    assert_multiplies(codes.double() * scales, codes, scales, 13, bits=8)


@pytest.mark.skipif(not multiplies_pairs(), reason="the kernel needs bfloat16 instructions")
@pytest.mark.parametrize(("rows", "block"), [(2, 64), (5, 128), (12, 64), (15, 64)])
def test_four_bits_as_bitsandbytes_repacks_them(rows, block):
    repack = pytest.importorskip("bitsandbytes").functional._convert_weight_packed_for_cpu
    places, levels = torch.randint(16, (OUTPUTS, INPUTS)), (torch.rand(16) * 2 - 1).bfloat16()
    scales = torch.rand(OUTPUTS, INPUTS // block).bfloat16()
    state = SimpleNamespace(shape=places.shape, dtype=None, nested=False, absmax=scales, blocksize=block)
    codes, state = repack((places[:, ::2] * 16 + places[:, 1::2]).byte(), state)
    weights = levels.double()[places] * scales.repeat_interleave(block, 1)
    form = {"bits": 4, "levels": tuple(levels.tolist()), "block": block, "repacked": True}
    assert_multiplies(weights, codes, state.absmax, rows, **form)
