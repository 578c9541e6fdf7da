"""Each row of the table against torch, and random programs of many."""

import math
from functools import partial
from random import Random

import pytest
import torch
import torch.nn.functional as F

from cachekit.graphs.native import operators
from cachekit.graphs.native.graph import FastRecorder, NativeGraph
from cachekit.graphs.recorder import StepInputs
from cachekit.kernels.verdicts import Verdict

POOL = 250_000
aten = torch.ops.aten
FLOATS, WHOLE = [torch.float32, torch.bfloat16, torch.float16], [torch.int64, torch.int32, torch.uint8, torch.int8]


class Draw:
    """Makes the tensors of a case from a seed. Their values come from `pool`, which is the step's input."""

    def __init__(self, seed, pool):
        self.random, self.pool = Random(seed), pool
        self.dtype, self.whole = FLOATS[seed % 3], WHOLE[seed % 4]
        self.shape = (*self.random.choices([1, 2, 3], k=seed % 4), self.random.choice([1, 5, 16, 37, 64]))

    def take(self, name, shape):
        start = self.random.randrange(POOL - math.prod(shape))
        return self.pool[name][start : start + math.prod(shape)].view(shape)

    def strided(self, values):
        """The same values, with gaps between them and perhaps with their axes in another order in memory."""
        order = (
            self.random.sample(range(values.ndim), values.ndim) if self.random.random() < 0.3 else range(values.ndim)
        )
        step = self.random.choice([1, 1, 1, 2])
        room = values.new_zeros([step * values.shape[axis] + 1 for axis in order])
        room = room[(slice(1, None, step),) * values.ndim].permute([list(order).index(a) for a in range(values.ndim)])
        return room.copy_(values)

    def noise(self, *shape):
        return self.take("floats", shape).to(self.dtype)

    def floats(self):
        return self.strided(3 * self.noise(*self.shape))

    def other(self):
        """One that broadcasts, or a number."""
        shape = [self.random.choice([size, size, 1]) for size in self.shape[self.random.randrange(2) :]]
        return self.random.choice([*[self.strided(self.noise(*shape))] * 2, 0.3, 2])

    def numbers(self, dtype=None):
        return self.strided(self.take("numbers", self.shape).to(dtype or self.whole))

    def flags(self):
        return self.strided(self.noise(*self.shape) > 0)

    def either(self):
        return self.floats() if self.random.random() < 0.6 else self.numbers()

    def axis(self):
        return self.random.randrange(-len(self.shape), len(self.shape))


def alike(function):
    def case(draw):
        first = draw.either()
        return function(first, draw.strided(first.clamp(max=3)) if draw.random.random() < 0.7 else 2)

    return case


def product(draw, with_bias):
    rows, inputs = draw.random.choice([1, 2, 5, 16]), draw.random.choice([4, 24, 96])
    if draw.random.random() < 0.4:
        weight = draw.noise(inputs, draw.random.choice([16, 48, 1120]))
    else:
        weight = draw.noise(draw.random.choice([1, 7, 33, 200]), inputs).T
    x = draw.strided(draw.noise(rows, inputs))
    return torch.addmm(draw.noise(weight.shape[1]), x, weight) if with_bias else x @ weight


def attention(draw):
    rows, new, count = (draw.random.choice(own) for own in ([1, 3], [1, 5], [1, 7, 600]))
    query, keys, values = draw.noise(rows, new, 4, 16).transpose(1, 2), *draw.noise(2, rows, 4, count, 16)
    mask = draw.random.choice([None, draw.noise(rows, 1, 1, count), draw.noise(1, 4, new, count)])
    return F.scaled_dot_product_attention(query, keys, values, mask, scale=draw.random.choice([None, 0.5]))


def layer_norm(draw):
    x, (weight, bias) = draw.floats(), draw.noise(2, draw.shape[-1])
    return F.layer_norm(x, x.shape[-1:], *draw.random.choice([(), (weight,), (weight, bias)]), eps=0.01)


def matrices(draw, count):
    """`[count, inputs, outputs]`, in either order in memory, and with gaps between them."""
    inputs = draw.random.choice([8, 96])
    if draw.random.random() < 0.4:
        return draw.noise(count, 2, inputs, draw.random.choice([16, 48]))[:, 1]
    return draw.noise(count, 2, draw.random.choice([8, 40]), inputs)[:, 1].mT


def experts(draw):
    """Some have no rows, and some have several turns' worth."""
    weights = matrices(draw, 5)
    ends = (draw.take("numbers", (5,)) // 3 * 2).cumsum(0, dtype=torch.int32)
    ends[-1] = 23
    return torch._grouped_mm(draw.noise(23, weights.shape[1]), weights, ends)


def bmm(draw, function):
    weights = matrices(draw, 3)[:, :, : draw.random.choice([1, None, None])]
    return function(draw.strided(draw.noise(3, draw.random.choice([1, 2, 7]), weights.shape[1])), weights)


def convolution(draw):
    (channels, taps), bias = draw.random.choice([(5, 2), (32, 4)]), draw.random.random() < 0.5
    x, weight = draw.strided(draw.noise(2, channels, 9)), draw.noise(channels, 1, taps)
    settings = {"padding": draw.random.choice([0, taps - 1]), "dilation": draw.random.choice([1, 2])}
    return F.conv1d(x, weight, draw.noise(channels) if bias else None, groups=channels, **settings)


def choosing(function):
    """Of equal numbers any may be chosen, so the places count by what they point at."""

    def case(draw):
        x, axis = draw.either(), draw.axis()
        values, places = function(x, axis, draw.random)
        return torch.cat([values, x.gather(axis, places)])

    return case


def places(draw):
    """A permutation along the last axis."""
    return draw.take("floats", draw.shape).sort()[1]


def unary(*names):
    return {name: lambda draw, name=name: getattr(aten, name)(draw.floats()) for name in names}


CASES = {
    **unary("cos", "exp", "reciprocal", "sigmoid", "silu", "sin", "tanh", "softplus", "zeros_like", "ones_like"),
    **{name: lambda draw, name=name: getattr(aten, name)(draw.either()) for name in ("abs", "neg", "relu", "clone")},
    **{name: lambda draw, name=name: getattr(aten, name)(draw.floats().abs()) for name in ("log1p", "rsqrt", "sqrt")},
    **{name: alike(getattr(torch, name)) for name in ("eq", "ne", "ge", "gt", "le", "lt", "clamp_max", "clamp_min")},
    **{
        name: lambda draw, name=name: (
            getattr(torch, name)(draw.either(), draw.other())
            if draw.dtype is torch.float32
            else getattr(torch, name)(draw.floats(), draw.other())
        )
        for name in ("add", "sub", "mul", "div", "rsub")
    },
    **{
        name: lambda draw, name=name: getattr(torch, name)(draw.numbers(), draw.numbers())
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or")
    },
    **{
        name: lambda draw, name=name: getattr(torch, name)(draw.floats(), draw.either())
        for name in ("maximum", "minimum")
    },
    **{
        name: lambda draw, name=name: getattr(torch, name)(draw.floats(), draw.axis(), draw.random.random() < 0.5)
        for name in ("amax", "mean", "sum")
    },
    **{name: lambda draw, name=name: getattr(torch, name)(draw.shape, dtype=draw.whole) for name in ("zeros", "ones")},
    **{name: lambda draw, name=name: getattr(draw.floats(), name)(3, 17) for name in ("new_zeros", "new_ones")},
    "_grouped_mm": experts,
    "baddbmm": lambda draw: bmm(draw, partial(draw.noise(3, 1, 1).baddbmm, beta=0.5, alpha=0.3)),
    "bmm": partial(bmm, function=torch.bmm),
    "convolution": convolution,
    "cumsum": lambda draw: draw.random.choice([draw.numbers, lambda: draw.floats().float()])().cumsum(draw.axis()),
    "floor_divide": lambda draw: (draw.numbers(torch.int64) - 4) // 3,
    "gather": lambda draw: draw.either().gather(-1, places(draw)[..., :3]),
    "histc": lambda draw: (draw.numbers().flatten().float() - 1).histc(6, 0, 5),
    "index_put": lambda draw: (
        draw.noise(9).clone().index_put_([draw.take("floats", (9,)).sort()[1] - 4], draw.noise(9))
    ),
    "max": choosing(lambda x, axis, random: x.max(axis, keepdim=True)),
    "scatter": lambda draw: draw.floats().scatter_(-1, places(draw)[..., :3], draw.random.choice([draw.floats(), 1])),
    "sort": choosing(lambda x, axis, random: x.sort(axis, descending=random.random() < 0.5)),
    "topk": choosing(lambda x, axis, random: x.topk(min(x.shape[axis], 3), axis, random.random() < 0.7)),
    "_softmax": lambda draw: draw.floats().softmax(draw.axis()),
    "_to_copy": lambda draw: draw.either().to(draw.random.choice([*FLOATS, torch.bool]), copy=True),
    "addmm": lambda draw: product(draw, with_bias=True),
    "bitwise_not": lambda draw: ~draw.random.choice([draw.flags(), draw.numbers()]),
    "cat": lambda draw: torch.cat([draw.floats(), draw.floats().float(), draw.floats()], draw.axis()),
    "clamp": lambda draw: draw.floats().clamp(*draw.random.choice([(-1, 0.7), (None, 2), (0.1, None)])),
    "copy": lambda draw: draw.floats().copy_(draw.either()),
    "embedding": lambda draw: F.embedding(draw.numbers(torch.int32), draw.strided(draw.noise(9, 20))),
    "empty": lambda draw: torch.empty(draw.shape).copy_(draw.floats()),
    "empty_like": lambda draw: torch.empty_like(draw.floats()).copy_(draw.floats()),
    "empty_strided": lambda draw: torch.empty_strided((2, 3), (1, 2)).copy_(draw.noise(2, 3)),
    "fill": lambda draw: draw.floats().fill_(0.1),
    "full": lambda draw: torch.full(draw.shape, -math.inf, dtype=draw.dtype),
    "full_like": lambda draw: torch.full_like(draw.either(), 7),
    "gelu": lambda draw: F.gelu(draw.floats(), approximate=draw.random.choice(["none", "tanh"])),
    "index": lambda draw: draw.noise(9, 9, 3)[draw.numbers(torch.int64) - 4, draw.numbers(torch.int32)],
    "logical_not": lambda draw: draw.either().logical_not(),
    "masked_fill": lambda draw: draw.floats().masked_fill_(draw.flags(), torch.finfo(draw.dtype).min),
    "mm": lambda draw: product(draw, with_bias=False),
    "native_layer_norm": layer_norm,
    "new_empty": lambda draw: draw.floats().new_empty(draw.shape).copy_(draw.floats()),
    "new_full": lambda draw: draw.floats().new_full((2, 3), 0.1),
    "pow": lambda draw: draw.floats().abs() ** draw.random.choice([2, 3.0, 0.5, -0.5]),
    "scalar_tensor": lambda draw: torch.scalar_tensor(0.1, dtype=draw.dtype),
    "where": lambda draw: torch.where(draw.flags(), draw.floats(), draw.other()),
    "zero": lambda draw: draw.either().zero_(),
    operators.ATTENTION: attention,
}


def pool(seed):
    generator = torch.Generator().manual_seed(seed)
    return {"floats": torch.randn(POOL, generator=generator), "numbers": torch.randint(9, (POOL,), generator=generator)}


POOLS = pool(0), pool(1)


def native(step, given):
    """Checked as a model's step is."""
    return NativeGraph(FastRecorder(step, StepInputs(given, {}, {}, [])), lambda kernels: Verdict(torch.device("cpu")))


def run(graph, given):
    return graph(StepInputs(given, {}, {}, []))[0]


def assert_near(found, expected, roundings=2):
    assert (found.shape, found.dtype, found.stride()) == (expected.shape, expected.dtype, expected.stride())
    if not found.is_floating_point():
        return torch.testing.assert_close(found, expected)
    share = roundings * max(torch.finfo(found.dtype).eps, 2e-6)
    size = float(expected.nan_to_num(0, 0, 0).abs().max().clamp(1e-3, 30))
    return torch.testing.assert_close(found, expected, rtol=share, atol=share * size, equal_nan=True)


def test_each_row_has_a_case():
    assert CASES.keys() == operators.OPERATORS.keys() - {"gelu_tanh"}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_gives_what_torch_does(name, monkeypatch, request):
    monkeypatch.setattr(operators, "_row_for", spying(operators._row_for, name, uses := []))
    first = sorted(CASES).index(name)
    for seed in range(first, first + request.config.option.examples):
        graph = native(step := lambda given, seed=seed: CASES[name](Draw(seed, given)), POOLS[0])
        assert graph.in_torch == []
        assert_near(run(graph, POOLS[1]), step(POOLS[1]))
    assert uses


def spying(row_for, name, uses):
    def spy(operator, *args):
        uses.extend([operator] * (operator.overloadpacket.__name__.removesuffix("_") == name))
        return row_for(operator, *args)

    return spy


@pytest.mark.parametrize("name", "abs cos exp gelu log1p neg reciprocal relu rsqrt sigmoid silu softplus tanh".split())
def test_a_formula_is_right_for_extreme_numbers(name):
    sizes = torch.tensor([0, 1e-30, 1e-8, 1e-3, 0.12, 0.13, 1, 9, 21, 80, 100, 1e30, math.nan])
    given, function = {"x": torch.cat([sizes, -sizes])}, getattr(aten, name)
    found = run(native(lambda own: function(own["x"]), given), given)
    torch.testing.assert_close(
        found, function(given["x"]), rtol=3e-6, atol=1e-6 if name == "gelu" else 1e-30, equal_nan=True
    )


def random_program(draw):
    """Its tensors are views of one another, and some are written in place."""
    draw.dtype, choose = torch.float32, draw.random.choice
    weights, tensors = [draw.noise(32, 32) / 6 for _ in range(2)], [draw.noise(4, 32) * 1 for _ in range(2)]
    moves = [
        lambda x, y: x * y.sigmoid(),
        lambda x, y: (x - y).tanh(),
        lambda x, y: x.add_(y.cos()),
        lambda x, y: x[:, 16:].copy_(y[:, :16].sin()).repeat(1, 2),
        lambda x, y: x[1:3].mul_(0.5).sum(0) * y.tanh(),
        lambda x, y: x - y.mean(-1, keepdim=True),
        lambda x, y: x.view(8, 16).softmax(0).view(4, 32),
        lambda x, y: torch.cat([-y[:, 16:], x[:, :16]], 1),
        lambda x, y: F.linear(x, choose(weights)),
        lambda x, y: F.linear(tensors[0], choose(weights), y[0]),
        lambda x, y: x.cumsum(0) / 2,
        lambda x, y: x.T.contiguous().relu_().T.contiguous(),
        lambda x, y: x.index_fill_(0, torch.tensor([1]), 0.5),
    ]
    for _ in range(25):
        tensors.append(choose(moves)(choose(tensors[-4:]), choose(tensors)))
    return torch.stack([tensors[0], *tensors[-3:]])


def test_random_programs_give_what_torch_does(request):
    for seed in range(2 * request.config.option.examples):
        graph = native(step := lambda given, seed=seed: random_program(Draw(seed, given)), POOLS[0])
        assert_near(run(graph, POOLS[1]), step(POOLS[1]), roundings=20)


def test_random_programs_keep_their_state_apart_from_the_given_one(request):
    """Copies of whole tensors are dropped, which must never make two that differ into one."""

    def step(given, seed):
        random, tensors = Random(seed), [given["first"], given["second"]]
        moves = [
            lambda x, y: x.clone(),
            lambda x, y: x.copy_(y),
            lambda x, y: x.copy_(x * y.sigmoid()),
            lambda x, y: x.add_(y.cos()),
            lambda x, y: x[:2].copy_(y[2:].sin()).repeat(2, 1),
            lambda x, y: x.copy_(y.flip(0)),
        ]
        for _ in range(12):
            tensors.append(random.choice(moves)(random.choice(tensors), random.choice(tensors)))
        return torch.stack(tensors[-3:])

    state = {name: own["floats"][:128].view(4, 32) for name, own in zip(("first", "second"), POOLS, strict=True)}
    for seed in range(4 * request.config.option.examples):
        given, expected = ({name: own.clone() for name, own in state.items()} for _ in range(2))
        recorder = FastRecorder(partial(step, seed=seed), inputs := StepInputs({}, given, {}, []))
        logits, after = NativeGraph(recorder, lambda kernels: Verdict(torch.device("cpu")))(inputs)
        torch.testing.assert_close((logits, after, given), (step(expected, seed), expected, state))


def test_complex_numbers_are_multiplied_natively():
    def step(given):
        x = torch.view_as_complex(given["floats"][:240].view(3, 5, 8, 2))
        turns = torch.polar(given["floats"][240:280].view(5, 8), given["floats"][300:340].view(5, 8)) * 0.7
        return torch.view_as_real(x * turns)

    graph = native(step, POOLS[0])
    assert graph.in_torch == []
    assert_near(run(graph, POOLS[1]), step(POOLS[1]))


@pytest.mark.parametrize(
    "choose",
    [
        lambda x: x.topk(4)[1],
        lambda x: x.topk(9, sorted=False)[1].sort()[0],
        lambda x: x.sort()[1],
        lambda x: x.max(1)[1],
    ],
    ids=["topk", "unsorted", "sort", "max"],
)
def test_ties_and_nan_are_settled_as_in_torch(choose):
    def scores(pool):
        x = pool["numbers"][:300].view(3, 100).bfloat16()
        x[0], x[1, 7] = 0, math.nan
        return {"x": x}

    graph = native(lambda own: choose(own["x"]), scores(POOLS[0]))
    assert graph.in_torch == [] and torch.equal(run(graph, scores(POOLS[1])), choose(scores(POOLS[1])["x"]))


def test_threads_change_no_bit(monkeypatch):
    def step(given):
        x, weight = given["floats"][:65536].view(16, 4096), given["floats"][:204800].view(50, 4096)
        return F.linear(F.layer_norm(F.silu(x), [4096]), weight)

    found = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=threads: count)
        found.append(run(native(step, POOLS[0]), POOLS[1]))
    assert torch.equal(*found)
    assert_near(found[0], step(POOLS[1]), roundings=20)


@pytest.mark.parametrize("index", [9, -10, 2**40])
def test_an_index_out_of_range_is_an_error(index):
    table = torch.ones(9, 4)
    graph = native(lambda given: table[given["index"]], {"index": torch.tensor([3])})
    with pytest.raises(IndexError):
        run(graph, {"index": torch.tensor([index])})


def test_dead_buffers_are_reused():
    def step(given):
        x = given["floats"][:1024].view(1, -1)
        for _ in range(50):
            x = x - x.mean(-1, keepdim=True)
        return x

    assert native(step, POOLS[0]).program.arena_bytes < 3 * 4096


def test_putting_along_a_later_axis_stays_with_torch():
    def step(given):
        scores = given["x"].clone()
        scores[:, given["at"]] = -1
        return scores

    given = {"x": torch.arange(6.0).view(2, 3), "at": torch.tensor([2, 0])}
    assert_near(run(native(step, given), given), step(given))
