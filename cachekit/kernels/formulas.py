"""torch's elementwise operators, by their names there. They take vectors of float32 or of 64-bit integers."""

from collections.abc import Callable
from functools import partial, reduce

from cachekit.kernels.emit import Value


def _from_libm(name: str, *values: Value) -> Value:
    """Lane by lane, so it is for what a step needs seldom."""
    return values[0].code.call(f"llvm.{name}.v{values[0].width}f32", values[0].raw.type, *values)


def _constant(like: Value, number: float) -> Value:
    return like.aligned(number)[1]


def _series(x: Value, *coefficients: float) -> Value:
    """The highest power comes first."""
    return reduce(lambda total, own: total * x + own, coefficients[1:], _constant(x, coefficients[0]))


def _abs(x: Value) -> Value:
    return _from_libm("fabs", x) if x.is_float else (x < 0).pick(x * -1, x)


def _exp(x: Value) -> Value:
    return x.at_most(89.0).exp()  # from there on the power's bits are those of infinity


def _log1p(x: Value) -> Value:
    """Makes up for what rounding `1 + x` loses."""
    whole = x + 1
    exact = _from_libm("log", whole)
    return whole.equals(1).pick(x, (x > 1).pick(exact, exact * (x / (whole - 1))))


def _sigmoid(x: Value) -> Value:
    return _constant(x, 1) / (_exp(x * -1) + 1)


def _tanh(x: Value) -> Value:
    """Near 0 the difference of two exponentials keeps too few digits."""
    return (_abs(x) < 0.125).pick(x * _series(x * x, -17 / 315, 2 / 15, -1 / 3, 1), x.tanh())


def _gelu(x: Value) -> Value:
    """With formula 7.1.26 of Abramowitz and Stegun for the tail of the normal distribution."""
    t = _constant(x, 1) / (_abs(x) * (0.3275911 * 0.5**0.5) + 1)
    series = _series(t, 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0)
    tail = series * (x * x * -0.5).exp() * 0.5
    return x * (x < 0).pick(tail, _constant(x, 1) - tail)


def _softplus(x: Value, beta: Value, threshold: Value) -> Value:
    return (x * beta > threshold).pick(x, _log1p(_exp(x * beta)) / beta)


def _maximum(x: Value, y: Value) -> Value:
    """NaN wins, as in torch."""
    return y.equals(y).pick(x.at_least(y), y)


def _minimum(x: Value, y: Value) -> Value:
    return y.equals(y).pick(x.at_most(y), y)


def is_true(x: Value) -> Value:
    return x.equals(0).equals(0)


# Their operands are first converted to the result's dtype. `log` stays with torch, as models round it to whole
# numbers, where its last bit counts.
ARITHMETIC: dict[str, Callable[..., Value]] = {
    "abs": _abs,
    "add": lambda x, y: x + y,
    "bitwise_and": lambda x, y: x & y,
    "bitwise_or": lambda x, y: x | y,
    "bitwise_xor": lambda x, y: x ^ y,
    "clamp_max": _minimum,
    "clamp_min": _maximum,
    "copy": lambda x: x,
    "cos": partial(_from_libm, "cos"),
    "div": lambda x, y: x / y,
    "exp": _exp,
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * _sigmoid((x + x * x * x * 0.044715) * 1.5957691216057308),
    "log1p": _log1p,
    "maximum": _maximum,
    "minimum": _minimum,
    "mul": lambda x, y: x * y,
    "neg": lambda x: x * -1,
    "reciprocal": lambda x: _constant(x, 1) / x,
    "relu": lambda x: x.at_least(0),
    "rsqrt": lambda x: _constant(x, 1) / x.sqrt(),
    "rsub": lambda x, y: y - x,
    "sigmoid": _sigmoid,
    "silu": lambda x: x / (_exp(x * -1) + 1),
    "sin": partial(_from_libm, "sin"),
    "softplus": _softplus,
    "sqrt": Value.sqrt,
    "sub": lambda x, y: x - y,
    "tanh": _tanh,
    "where": lambda condition, x, y: is_true(condition).pick(x, y),
}
# Their operands are first converted to a dtype that holds both.
COMPARISONS: dict[str, Callable[..., Value]] = {
    "eq": Value.equals,
    "ge": lambda x, y: x >= y,
    "gt": lambda x, y: x > y,
    "le": lambda x, y: y >= x,
    "logical_and": lambda x, y: is_true(x) & is_true(y),
    "logical_not": lambda x: x.equals(0),
    "logical_or": lambda x, y: is_true(x) | is_true(y),
    "lt": lambda x, y: x < y,
    "ne": lambda x, y: x.equals(y).equals(0),
}
# For whole numbers, and a divisor above 0.
DIVISIONS: dict[str, Callable[..., Value]] = {"floor_divide": lambda x, y: (x % y < 0).pick(x // y - 1, x // y)}
FORMULAS = ARITHMETIC | COMPARISONS | DIVISIONS
# These take the inner axis. Each has the value that it starts from, and how it takes on another.
REDUCTIONS: dict[str, tuple[float, Callable[..., Value]]] = {
    "amax": (float("-inf"), _maximum),
    "sum": (0.0, ARITHMETIC["add"]),
}
