"""The ways in which a random model grows. Each takes the draft and a value, and returns a new value.

A step need not check everything: one whose node the CPU provider refuses is dropped.
"""

import math

import numpy as np
from drafting import KEEPS_ITS_TYPE, require
from onnx import TensorProto

from support.examples import ort_release

STEPS = []


def step(weight):
    def register(function):
        STEPS.extend([function] * weight)
        return function

    return register


def is_fixed(size):
    return isinstance(size, int)


def least(size):
    return size if is_fixed(size) else min(size)


def any_axis(d, x):
    return d.between(-x.rank, x.rank - 1)


def some_axes(d, x):
    return d.random.permutation(x.rank)[: d.between(1, x.rank)].tolist()


def with_rank(d, x, rank):
    while x.rank < rank:
        x = d.Unsqueeze(x, [d.between(0, x.rank)])
    require(x.rank == rank)
    return x


def partner(d, x):
    """Something that broadcasts with x."""
    alike = [y for y in d.pool if y.rank <= x.rank and all(b in (1, a) for a, b in zip(x.shape[::-1], y.shape[::-1]))]
    if alike and d.chance(0.6):
        return d.choose(alike[-4:])
    shape = [size if d.chance(0.6) else 1 for size in x.shape][d.between(0, x.rank) * d.chance() :]
    if d.chance():
        return d.constant(d.normal([size if is_fixed(size) else 1 for size in shape]))
    if shape and d.chance(0.3):  # an axis that broadcasts in one run alone, or that x broadcasts along
        axis = d.between(-len(shape), -1)
        shape[axis] = d.size(8, dynamic=True) if x.shape[axis] == 1 else (x.arrays[0].shape[axis], 1)
    return d.input(shape)


# ---- Elementwise


@step(5)
def unary(d, x):
    name = d.choose(
        [
            "Relu",
            "Relu",
            "Neg",
            "Abs",
            "Tanh",
            "Sigmoid",
            "Erf",
            "Exp",
            "Sin",
            "Gelu",
            "HardSwish",
            "LeakyRelu",
            "Softplus",
            "Elu",
            "Identity",
        ]
    )
    return d.node(name, x)


@step(2)
def activation(d, x):
    forms = [
        lambda: d.Relu(x),
        lambda: d.Clip(x, 0.0, 6.0),
        lambda: d.Mul(x, d.Sigmoid(x)),
        lambda: d.Mul(d.Sigmoid(d.Mul(x, 1.702)), x),
        lambda: d.Mul(d.Mul(x, d.Add(d.Erf(d.Div(x, 2**0.5)), 1.0)), 0.5),
        lambda: d.Mul(d.Mul(x, 0.5), d.Add(1.0, d.Erf(d.Mul(x, d.choose([0.5**0.5, 0.6]))))),
        lambda: d.Gelu(x, approximate="tanh"),
        lambda: d.PRelu(x, d.normal([size if is_fixed(size) and d.chance() else 1 for size in x.shape])),
    ]
    return d.choose(forms)()


@step(7)
def binary(d, x):
    a, b = (x, partner(d, x))[:: d.choose([1, -1])]
    name = d.choose(["Add", "Add", "Add", "Sub", "Mul", "Mul", "Max", "Min", "Div"])
    return d.node(name, a, d.Add(d.Abs(b), 0.5) if name == "Div" else b)


@step(1)
def where(d, x):
    other = partner(d, x)
    condition = d.Greater(other, 0.25) if other.is_exact else d.input(other.shape, lambda shape: d.normal(shape) > 0)
    return d.Where(condition, x, partner(d, x))


@step(1)
def through_integers(d, x):
    require(x.is_exact)
    integers = d.Cast(d.Floor(x), to=d.choose([TensorProto.INT32, TensorProto.INT64]))
    return d.Cast(d.node(d.choose(["Add", "Mul"]), integers, integers), to=TensorProto.FLOAT)


# ---- Views


@step(4)
def transpose(d, x):
    require(x.rank >= 2)
    return d.Transpose(x, perm=d.random.permutation(x.rank).tolist())


def reshaped(d, x, first, end, sizes):
    """Replaces the axes from `first` to `end`, taking the others from the shape at run time or as constants."""
    others = x.shape[:first] + x.shape[end:]
    if all(map(is_fixed, others)):
        return d.Reshape(x, x.shape[:first] + sizes + x.shape[end:])
    return d.Reshape(
        x, d.Concat(leading_sizes(d, x, first), sizes, *([d.Shape(x, start=end)] if end < x.rank else []), axis=0)
    )


def leading_sizes(d, x, count):
    return d.Shape(x, end=count) if count else np.zeros(0, np.int64)


@step(4)
def reshape(d, x):
    first = d.between(0, x.rank - 1)
    end = d.between(first + 1, min(x.rank, first + 3))
    count = math.gcd(*(math.prod(array.shape[first:end]) for array in x.arrays))
    require(x.arrays[1].size)  # a zero would mean "copy this size"
    factor = d.choose([n for n in range(1, min(count, 64) + 1) if count % n == 0])
    require(x.rank - (end - first) < 4)
    return reshaped(d, x, first, end, d.choose([[-1], [factor, -1], [-1, factor]]))


@step(1)
def change_rank(d, x):
    if 1 in x.shape:
        return d.Squeeze(x, [x.shape.index(1)])
    require(x.rank < 5)
    return d.Unsqueeze(x, [d.between(0, x.rank)]) if d.chance() else d.Flatten(x, axis=d.between(0, x.rank))


@step(3)
def take_slice(d, x):
    axis = any_axis(d, x)
    size, stride = least(x.shape[axis]), d.choose([1, 1, 1, 2, 3, -1, -2])
    ends = [d.between(0, size // 2), d.choose([10**9, size, -1, size // 2 + 1])] if stride > 0 else [-1, -(10**9)]
    return d.Slice(x, ends[:1], ends[1:], [axis], [stride])


@step(3)
def concatenate(d, x):
    axis = any_axis(d, x) % x.rank
    parts = [x]
    for _ in range(d.between(1, 3)):
        alike = [
            y
            for y in d.pool
            if y.rank == x.rank and all(n == axis or a == b for n, (a, b) in enumerate(zip(x.shape, y.shape)))
        ]
        shape = [d.size(33, dynamic=True) if n == axis else size for n, size in enumerate(x.shape)]
        parts.insert(d.between(0, len(parts)), d.choose(alike) if alike and d.chance(0.7) else d.input(shape))
    return d.Concat(*parts, axis=axis)


@step(1)
def split(d, x):
    axis = any_axis(d, x)
    require(least(x.shape[axis]) >= 2)
    a, b = d.Split(x, axis=axis, num_outputs=2, outputs=2)
    return d.Mul(a, activation(d, b)) if a.shape == b.shape else d.choose([a, b])


@step(2)
def pad(d, x):
    axes = some_axes(d, x)[:2]
    mode = d.choose(["constant", "constant", "edge", "reflect"])
    pads = [d.between(0, min(2, least(x.shape[axis]) - 1) if mode == "reflect" else 3) for axis in axes * 2]
    return d.Pad(x, pads, d.choose([0.0, 0.0, 1.5]), axes, mode=mode)


@step(2)
def gather(d, x):
    axis = any_axis(d, x)
    size = least(x.shape[axis])
    require(size)

    def indices(shape):
        return d.random.integers(-size, size, shape)

    shape = [d.size(9) for _ in range(d.between(0, min(2, 6 - x.rank)))]
    return d.Gather(x, d.input(shape, indices) if d.chance() else indices(shape), axis=axis)


@step(1)
def repeat(d, x):
    require(x.rank > 0)
    if d.chance():
        return d.Tile(x, [d.choose([1, 1, 2, 3]) for _ in x.shape])
    return d.Expand(x, [d.size(9) if size == 1 else 1 for size in x.shape])


@step(1)
def rescale(d, x):
    x = with_rank(d, x, 4)
    if is_fixed(x.shape[1]) and x.shape[1] % 4 == 0 and d.chance():
        return d.DepthToSpace(x, blocksize=2, mode=d.choose(["DCR", "CRD"]))
    return d.Resize(x, None, d.constant([1.0, 1.0, 2.0, 2.0], KEEPS_ITS_TYPE), mode=d.choose(["nearest", "linear"]))


@step(2)
def select(d, x):
    """Gives a size that depends on data."""
    axis = any_axis(d, x)
    mask = d.input([x.shape[axis]], lambda shape: d.random.random(shape) < 0.7)
    return d.Compress(x, mask, axis=axis) if d.chance() else d.Gather(x, d.Squeeze(d.NonZero(mask), [0]), axis=axis)


@step(1)
def scatter(d, x):
    require(x.rank > 0)
    rows = d.random.integers(0, least(x.shape[0]) or 1, (d.size(9), 1))
    return d.ScatterND(x, rows, d.Neg(d.Gather(x, rows[::-1, 0])), reduction=d.choose(["add", "max"]))


@step(1)
def add_positions(d, x):
    require(x.rank > 0)
    positions = d.Cast(d.Range(0, d.Gather(d.Shape(x), -1), 1), to=TensorProto.FLOAT)
    return d.Add(x, d.Mul(positions, 1 / 64))


@step(1)
def rotate(d, x):
    require(x.rank > 0 and is_fixed(x.shape[-1]))
    half = x.shape[-1] // 2
    rotated = d.Concat(d.Neg(d.Slice(x, [half], [10**9], [-1])), d.Slice(x, [0], [half], [-1]), axis=-1)
    return d.Add(d.Mul(x, d.input(x.shape[-2:])), d.Mul(rotated, d.input(x.shape[-2:])))


# ---- Reductions and norms


def reduced_axes(x, axes):
    """The CPU provider of 1.30 gives the wrong shape for a negative axis of an empty tensor."""
    return axes if ort_release() >= (1, 32) else [axis % x.rank for axis in axes]


@step(4)
def reduce(d, x):
    name = d.choose(["ReduceSum", "ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"])
    keeps = d.chance(0.7)
    y = d.node(name, x, reduced_axes(x, some_axes(d, x)[: d.choose([1, 1, 2, 5])]), keepdims=int(keeps))
    return d.node(d.choose(["Sub", "Mul"]), x, y) if keeps and d.chance() else y


@step(2)
def softmax(d, x):
    return d.node(d.choose(["Softmax", "Softmax", "LogSoftmax"]), x, axis=d.choose([-1, any_axis(d, x)]))


@step(3)
def normalise(d, x):
    first = d.between(max(-2, -x.rank), -1) if d.chance(0.2) else -1
    require(x.rank > 0 and least(x.shape[-1]) > 2)
    shape, axes = x.shape[first:], list(range(first, 0))
    scale, bias = (d.weight(shape) if all(map(is_fixed, shape)) else d.input(shape) for _ in range(2))
    if d.chance(0.4):
        return d.LayerNormalization(x, scale, *([bias] if d.chance() else []), axis=first)
    if d.chance():
        x = d.Sub(x, d.ReduceMean(x, axes))
    root = d.Sqrt(d.Add(d.ReduceMean(d.Pow(x, 2.0) if d.chance() else d.Mul(x, x), axes), 1e-3))
    y = d.Mul(d.Div(x, root) if d.chance() else d.Mul(x, d.Reciprocal(root)), scale)
    return d.Add(y, bias) if d.chance() else y


def batch_norm(d, x):
    require(x.rank >= 2 and is_fixed(x.shape[1]))
    channels = x.shape[1:2]
    return d.BatchNormalization(
        x, d.weight(channels), d.weight(channels), d.weight(channels, 0.3), np.abs(d.normal(channels)) + 0.5
    )


@step(2)
def normalise_channels(d, x):
    require(x.rank >= 3 and is_fixed(x.shape[1]))
    if d.chance(0.3):
        return batch_norm(d, x)
    groups = d.choose([n for n in (1, 2, 3, 4, 8, x.shape[1]) if x.shape[1] % n == 0])
    if groups == x.shape[1]:
        return d.InstanceNormalization(x, d.weight([groups]), d.weight([groups]))
    y = d.InstanceNormalization(d.Reshape(x, [0, groups, -1]), np.ones(groups), np.zeros(groups))
    return d.Mul(d.Reshape(y, d.Shape(x)), d.weight([x.shape[1]] + [1] * (x.rank - 2)))


@step(2)
def order(d, x):
    axis = any_axis(d, x)
    if not x.is_exact or d.chance(0.3):
        return d.CumSum(x, axis, reverse=d.between(0, 1))
    if d.chance():
        return d.Cast(
            d.node(d.choose(["ArgMax", "ArgMin"]), x, axis=axis, keepdims=d.between(0, 1)), to=TensorProto.FLOAT
        )
    values, positions = d.TopK(x, [d.between(1, least(x.shape[axis]))], axis=axis, outputs=2)
    return values if d.chance() else d.GatherElements(d.input(x.shape), positions, axis=axis)


@step(3)
def find_peaks(d, x):
    """Where the peak is may be in doubt, but every reader of x must see the same x."""
    (axis,) = reduced_axes(x, [any_axis(d, x)])
    if d.chance(0.3):
        return d.GatherElements(x, d.ArgMax(x, axis=axis), axis=axis)
    is_peak = d.Equal(x, d.ReduceMax(x, [axis]))
    return d.ReduceMax(d.Where(is_peak, x, -1000.0), [axis])  # too large a filler to be compared itself


# ---- Products


def projection(d, x, columns):
    require(x.rank > 0 and is_fixed(x.shape[-1]))
    y = d.MatMul(x, d.weight([x.shape[-1], columns], x.shape[-1] ** -0.5))
    return d.Add(y, d.weight([columns])) if d.chance() else y


def with_epilogue(d, x, y):
    if d.chance():
        y = activation(d, y)
    return d.Add(y, x) if y.shape == x.shape and d.chance() else y


@step(6)
def linear(d, x):
    require(x.rank > 0 and is_fixed(x.shape[-1]))
    columns = d.choose([d.size(), d.size(), x.shape[-1]])
    if x.rank == 2 and d.chance(0.4):
        weight = d.weight([columns, x.shape[1]], x.shape[1] ** -0.5)
        return with_epilogue(
            d,
            x,
            d.Gemm(x, weight, d.weight([columns]), transB=1, alpha=d.choose([1.0, 0.5]), beta=d.choose([1.0, 2.0])),
        )
    y = with_epilogue(d, x, projection(d, x, columns))
    return d.Mul(y, projection(d, x, columns)) if d.chance(0.25) else y


@step(3)
def product(d, x):
    require(x.rank >= 2)
    batch = [size if d.chance(0.7) else 1 for size in x.shape[:-2]][d.between(0, x.rank - 2) :]
    swap = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    forms = [
        lambda: d.MatMul(x, d.input([*batch, x.shape[-1], d.size(dynamic=True)])),
        lambda: d.MatMul(d.input([*batch, d.size(dynamic=True), x.shape[-2]]), x),
        lambda: d.MatMul(x, d.Transpose(x, perm=swap)),
        lambda: d.MatMul(d.Transpose(x, perm=swap), x),
        lambda: d.MatMul(x, d.input(x.shape[-1:])),
    ]
    return d.Mul(d.choose(forms)(), 0.125)


@step(2)
def einsum(d, x):
    require(1 <= x.rank <= 4)
    sizes = dict(zip("abcd", x.shape))
    own = "".join(sizes)
    sizes["z"] = d.size(40, dynamic=True)
    other = d.random.permutation([letter for letter in sizes if letter == "z" or d.chance(0.6)])
    result = d.random.permutation([letter for letter in sizes if d.chance(0.7)])
    return d.Einsum(
        x, d.input([sizes[letter] for letter in other]), equation=f"{own},{''.join(other)}->{''.join(result)}"
    )


@step(3)
def attention(d, x):
    x = with_rank(d, x, 3)
    memory = x if d.chance(0.6) else d.input([x.shape[0], d.size(dynamic=True), d.size(24)])
    heads, size = d.between(1, 3), d.choose([4, 8, 16, 20, 32, 40, 64])
    scale = d.choose([size**-0.5 / 2, 0.0625])

    def split_heads(source, order, count=heads):
        return d.Transpose(d.Reshape(projection(d, source, count * size), [0, 0, count, size]), perm=order)

    shared_heads = d.choose([heads, heads, 1])
    query, keys = split_heads(x, [0, 2, 1, 3]), split_heads(memory, [0, 2, 3, 1], shared_heads)
    values = split_heads(memory, [0, 2, 1, 3], shared_heads)
    if d.chance(0.25):
        query, past = rotate(d, query), d.size(dynamic=True)
        keys = d.Concat(d.input([*keys.shape[:3], past]), keys, axis=3)
        values = d.Concat(d.input([*values.shape[:2], past, size]), values, axis=2)
    forms = [
        lambda: d.Mul(d.MatMul(query, keys), scale),
        lambda: d.Div(d.MatMul(query, keys), 1 / scale),
        lambda: d.MatMul(d.Mul(query, scale), keys),
        lambda: d.MatMul(d.Mul(query, scale**0.5), d.Mul(keys, scale**0.5)),
    ]
    scores = masked(d, d.choose(forms)())
    mixed = d.MatMul(d.Softmax(scores, axis=-1), values)
    return d.Reshape(d.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1]) if d.chance(0.8) else mixed


def masked(d, scores):
    shape = [size if d.chance() else 1 for size in scores.shape[:-1]] + scores.shape[-1:]

    def visible(sizes):
        return (d.random.random(sizes) < 0.7) | (np.arange(sizes[-1]) == sizes[-1] - 1)

    hidden = d.choose([-np.inf, -1e4])
    forms = [
        lambda: scores,
        lambda: d.Add(scores, d.input(shape)),
        lambda: d.Add(scores, d.input(shape, lambda sizes: np.where(visible(sizes), 0, hidden).astype(np.float32))),
        lambda: d.Where(d.input(shape, visible), scores, hidden),
        lambda: d.Add(scores, d.Trilu(d.Expand(hidden, d.Shape(scores, start=2)), 1)),
    ]
    return d.choose(forms)()


def window(d, x, most):
    """For windows that fit the smallest input."""
    sizes = [d.between(1, min(most, least(size))) for size in x.shape[2:]]
    pads = [d.choose([0, size // 2, size // 2, size - 1]) for size in sizes * 2]
    return {"kernel_shape": sizes, "pads": pads, "strides": [d.choose([1, 1, 1, 2, 3]) for _ in sizes]}


@step(7)
def convolve(d, x):
    x = with_rank(d, x, max(x.rank, d.choose([3, 4, 4, 4])))
    channels = x.shape[1]
    require(is_fixed(channels))
    groups = d.choose([1, 1, 1, channels, math.gcd(channels, 4)])
    filters = groups * d.choose([d.size(72 // groups + 1), channels // groups])
    attributes = window(d, x, d.choose([1, 3, 3, 5]))
    if d.chance(0.4):
        attributes = {"kernel_shape": [3] * (x.rank - 2), "pads": [1] * (2 * x.rank - 4)}
    elif d.chance(0.2) and all(2 * n <= least(size) for n, size in zip(attributes["kernel_shape"], x.shape[2:])):
        attributes["dilations"] = [2] * (x.rank - 2)
    name = d.choose(["Conv"] * 5 + ["ConvTranspose"])
    shape = [filters, channels // groups] if name == "Conv" else [channels, filters // groups]
    weight = d.weight(
        shape + attributes["kernel_shape"], (channels // groups * math.prod(attributes["kernel_shape"])) ** -0.5
    )
    y = d.node(name, x, weight, *([d.weight([filters])] if d.chance() else []), group=groups, **attributes)
    return with_epilogue(d, x, batch_norm(d, y) if d.chance(0.3) else y)


@step(3)
def pool(d, x):
    require(x.rank >= 3)
    forms = [
        lambda: d.MaxPool(x, **window(d, x, 3)),
        lambda: d.AveragePool(x, count_include_pad=d.between(0, 1), **window(d, x, 3)),
        lambda: d.GlobalAveragePool(x),
        lambda: d.Mul(x, d.Sigmoid(d.GlobalAveragePool(x))),
    ]
    return d.choose(forms)()
