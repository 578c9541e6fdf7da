"""16-bit products in float32."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import cachekit
from cachekit.kernels import products, widening
from tests.helpers import assert_as_near_as, oracle, tokens
from tests.shallow import shallow

CPU = torch.device("cpu")
OFFSETS = torch.tensor([12, 12, 15, 40], dtype=torch.int32)
aten = torch.ops.aten


class Products(TorchDispatchMode):
    """The dtype, the rows and the size of the right side of each product that reaches torch."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (aten.mm, aten.addmm, aten.bmm, aten._grouped_mm):
            left, right = args[1:3] if func.overloadpacket is aten.addmm else args[:2]
            self.seen.append((right.dtype, left.shape[-2], right.numel()))
        return func(*args, **(kwargs or {}))

    def all_long_ones_are_widened(self):
        return {dtype for dtype, rows, _ in self.seen if rows > 8} == {torch.float32}


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
    monkeypatch.setattr(widening, "is_emulated", lambda dtype: dtype.itemsize == 2)
    monkeypatch.setattr(widening, "_PIECE", 500)
    monkeypatch.setattr(products, "_ROWS_A_MATRIX", 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(3, 5, 22), (70, 22)]),
        (F.linear, [(20, 24), (70, 24), (70,)]),
        (lambda x, w, b: F.linear(x, w, bias=b), [(20, 24), (7, 24), (7,)]),
        (torch.addmm, [(70,), (20, 24), (24, 70)]),
        (torch.bmm, [(2, 9, 4), (2, 4, 5)]),
        (lambda q, k: q @ k.mT, [(2, 3, 20, 8), (2, 3, 90, 8)]),
        (torch.matmul, [(2, 20, 24), (24, 70)]),
        (lambda x, w: F.grouped_mm(x, w.mT, offs=OFFSETS), [(40, 16), (4, 40, 16)]),
    ],
)
def test_a_product_is_rounded_once_and_widens_a_piece_at_a_time(function, shapes, dtype):
    given = [torch.randn(shape).to(dtype) for shape in shapes]
    with Products() as torch_saw, products.fast_products(CPU, dtype, 20):
        found = function(*given)
    torch.testing.assert_close(found, function(*(tensor.float() for tensor in given)).to(dtype))
    assert torch_saw.all_long_ones_are_widened() and found.is_contiguous()
    assert max(size for dtype, _, size in torch_saw.seen if dtype is torch.float32) <= 500


def test_other_calls_stay_as_they_are():
    x, w, b, out = (torch.randn(shape).bfloat16() for shape in [(20, 24), (24, 7), (20, 7), (20, 7)])
    calls = [
        lambda: torch.addmm(b, x, w),
        lambda: torch.addmm(b[0], x, w, alpha=2),
        lambda: x @ w[:, 0],
        lambda: x[None] @ w.expand(3, -1, -1),
        lambda: torch.matmul(x, w, out=out),
        lambda: x.double() @ w.double(),
    ]
    with products.fast_products(CPU, torch.bfloat16, 20):
        found = [call().clone() for call in calls]
        for bad in (lambda: x @ w.half(), lambda: x @ w.T, lambda: torch.bmm(x, w)):
            with pytest.raises(RuntimeError):
                bad()
        with torch.autocast("cpu", torch.float16):
            assert (x @ w).dtype is torch.float16
        with torch.enable_grad(), Products() as torch_saw:
            assert (x @ w.clone().requires_grad_()).requires_grad and not torch_saw.all_long_ones_are_widened()
    assert all(torch.equal(own, call()) for own, call in zip(found, calls, strict=True))


@pytest.mark.parametrize("name", ["qwen2", "gpt2", "mixtral"])
def test_a_prefill_widens_every_product(name):
    model, ids = copy.deepcopy(shallow(name)).bfloat16(), tokens(4, 40)  # too many for the kernel
    with Products() as torch_saw:
        state = cachekit.prefill(model, ids)
    assert torch_saw.all_long_ones_are_widened()
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert_as_near_as(state.logits, oracle(model, ids), oracle(model.float(), ids))
