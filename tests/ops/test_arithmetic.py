"""Elementwise operators, reductions, norms and products, in each type."""

import ml_dtypes
import numpy as np
import pytest
from operator_checks import check_node, check_node_by_onnx, floats, ints, run_node

import onnxruntime_ep_kiln as kiln
from support import Graph, check, is_simulated, kiln_session, random, single_node

INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_is_exact_over_the_whole_range(dtype):
    limits = np.iinfo(dtype)
    a = random([301], dtype, low=limits.min, high=limits.max)
    b = random([301], dtype, low=limits.min, high=limits.max, seed=1) >> random([301], dtype, low=0, high=limits.bits)
    b[b == 0] = 3
    g = Graph()
    x, y = g.input("a", dtype, [None]), g.input("b", dtype, [None])
    binary = [g.node(op, x, y) for op in ("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Less", "BitwiseXor")]

    def reference(a, b):
        quotient = (a - np.fmod(a, b)) // b
        results = [a + b, a - b, a * b, quotient, a % b, np.minimum(a, b), np.maximum(a, b), a < b, a ^ b]
        return [*results, np.fmod(a, b), np.sign(a), np.abs(a)]

    check(g.model(*binary, g.Mod(x, y, fmod=1), g.Sign(x), g.Abs(x)), {"a": a, "b": b}, reference=reference)


@pytest.mark.parametrize("divisor", [3, 6, 7, 18, 19, 641, 1000, 65535, 65537, 2**31 - 1, 2**31 + 1, 2**32 - 1])
def test_division_by_a_constant_is_exact_beside_its_multiples(divisor):
    quotients = np.unique(np.linspace(0, (2**32 - 1) // divisor, 200).astype(np.int64))
    a = np.clip([*(quotients[:, None] * divisor + [-1, 0, 1]).ravel(), 2**32], 0, 2**32 - 1).astype(np.uint32)
    g = Graph()
    x, y = g.input("a", np.uint32, [None]), np.array(divisor, np.uint32)
    check(g.model(g.Div(x, y), g.Mod(x, y)), {"a": a}, reference=lambda a: [a // y, a % y])


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS = {
    "Elu": lambda x: np.where(x < 0, np.expm1(np.minimum(x, 0)), x),
    "HardSigmoid": lambda x: np.clip(float(np.float32(0.2)) * x + 0.5, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "LeakyRelu": lambda x: np.where(x < 0, float(np.float32(0.01)) * x, x),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": sigmoid,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Softsign": lambda x: x / (1 + np.abs(x)),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_activations_keep_nan_and_do_not_overflow(dtype):
    x = np.concatenate([random([200], scale=3), [np.nan, 0, -100, 100, -60000, 60000]]).astype(dtype)
    g = Graph(opset=22)
    g.input("x", dtype, [None])
    model = g.model(*(g.node(op_type, "x") for op_type in ACTIVATIONS))
    check(model, {"x": x}, reference=lambda x: [formula(x) for formula in ACTIVATIONS.values()], optimize=False)


def test_pow_of_mixed_types():
    check_node("Pow", random([9], low=0.1, high=4), random([9], np.int64, low=-3, high=4))
    check_node("Pow", random([9]), 3.0)
    np.testing.assert_array_equal(run_node("Pow", ints(3, -7, 2), ints(39, 21, 0)), [3**39, (-7) ** 21, 1])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_bit_cast_of_every_16_bit_float(dtype):
    bits = np.arange(2**16, dtype=np.uint16)
    bits = bits[~np.isnan(bits.view(dtype).astype(np.float32))]
    to = 10 if dtype == np.float16 else 16
    check(*single_node("BitCast", bits, to=to, opset=26), reference=lambda x0: x0.view(dtype), tolerance=0)
    check(*single_node("BitCast", bits.view(dtype), to=4, opset=26), reference=lambda x0: bits)


@pytest.mark.parametrize("kind", ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare"])
def test_reductions_over_any_axes(kind):
    g = Graph()
    x = g.input("x", np.float32, [None] * 3)
    outputs = [g.node(f"Reduce{kind}", x, axes, keepdims=len(axes) % 2) for axes in ([-1], [0, 2], [1], [0, 1, 2])]
    check(g.model(*outputs), *({"x": random(shape, low=0.8, high=1.2)} for shape in [(3, 5, 7), (1, 1, 33)]))


def test_half_precision_sums_do_not_overflow():
    x = random([2, 3000], np.float16, low=200, high=300)
    check(*single_node("ReduceMean", x, [1]), reference=lambda x0: x0.mean(1, keepdims=True))
    check(*single_node("ReduceL2", x, [1]), reference=lambda x0: np.sqrt((x0 * x0).sum(1, keepdims=True)))


def test_log_sum_exp_of_infinities():
    x = floats(-np.inf, -np.inf, np.inf, 1, 1000, 1000).reshape(3, 2)
    np.testing.assert_allclose(run_node("ReduceLogSumExp", x, [1]).ravel(), [-np.inf, np.inf, 1000 + np.log(2)])


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
def test_arg_extremes_break_ties(op_type, last):
    for axis in (0, -1):
        check_node(op_type, random([37, 70], np.int32, low=0, high=5), axis=axis, select_last_index=last)


def test_norms():
    x, gain, bias = random([2, 6, 5, 7]) + 3, random([6], seed=1), random([6], seed=2)
    check_node("InstanceNormalization", x, gain, bias)
    check_node("GroupNormalization", x, gain, bias, num_groups=2, tolerance=1e-4)  # the CPU's variance cancels
    check_node("BatchNormalization", x, gain, bias, random([6]), random([6], high=2))
    check_node("BatchNormalization", x, *(random([6, 5, 7], seed=n, high=2) for n in range(4)), spatial=0, opset=7)
    check_node("LayerNormalization", x, random([5, 7]), random([7]), axis=2, outputs=3)
    check_node("RMSNormalization", x, random([7]), opset=23)
    check_node("LpNormalization", x, axis=1, p=1)
    check_node("LRN", x, size=3, alpha=0.5)


def test_layer_norm_with_a_mean_far_from_zero():
    x = random([3, 500]) + np.float32(1000)
    model, feeds = single_node("LayerNormalization", x, [1.0] * 500)
    # One rounding of the mean is 6e-5. The sum of squares less the squared sum would be off by a tenth.
    check(model, feeds, reference=lambda x0: (x0 - x0.mean(1)[:, None]) / x0.std(1)[:, None], tolerance=3e-4)


@pytest.mark.parametrize(
    "shapes", [([5], [5]), ([5], [2, 5, 3]), ([2, 3, 5], [5]), ([2, 1, 3, 5], [4, 5, 7]), ([3, 0], [0, 2])], ids=str
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_matmul_of_any_ranks(shapes, dtype):
    check(
        *single_node("MatMul", random(shapes[0], dtype), random(shapes[1], dtype, seed=1)),
        reference=lambda x0, x1: x0 @ x1,
    )


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhwc,hkc->bhwk", [[2, 3, 4, 5], [3, 6, 5]]),
        ("...ij, ...jk", [[2, 1, 3, 4], [1, 5, 4, 2]]),
        ("ij,jk,kl->li", [[3, 4], [4, 5], [5, 2]]),
        ("abc,cbd->d", [[2, 3, 4], [4, 3, 5]]),
        ("iij,j->i", [[3, 3, 4], [4]]),
        ("i,j", [[3], [4]]),
        ("Ba", [[3, 4]]),
        ("ii", [[4, 4]]),
    ],
)
def test_einsum(equation, shapes):
    model, feeds = single_node("Einsum", *(random(s, seed=n) for n, s in enumerate(shapes)), equation=equation)
    check(model, feeds, reference=lambda **inputs: np.einsum(equation, *inputs.values()))


def test_det_pivots():
    x = random([6, 4, 4], np.float64)
    x[0, 0, 0], x[1, :, 1] = 0, 0
    check(*single_node("Det", x), reference=lambda x0: np.linalg.det(x0))


@pytest.mark.parametrize("length", [1, 7, 64, 400, 2 * 11 * 13])
@pytest.mark.parametrize("dynamic", [False, True])
def test_dft(length, dynamic):
    def transform(function, x, **options):
        y = function(x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0], axis=1, **options)
        return np.stack([y.real, y.imag], -1) if np.iscomplexobj(y) else y[..., None]

    for parts, function, attributes in [(2, np.fft.ifft, {"inverse": 1}), (1, np.fft.rfft, {"onesided": 1})]:
        model, feeds = single_node("DFT", random([2, length, 3, parts]), None, 1, dynamic=dynamic, **attributes)
        check(model, feeds, reference=lambda x0, function=function: transform(function, x0))
    model, feeds = single_node("DFT", random([2, 9, 2]), length, 1, inverse=1, onesided=1, dynamic=dynamic)
    check(model, feeds, reference=lambda x0: transform(np.fft.irfft, x0, n=length))


def spectrum(x0):
    y = np.fft.fft(x0[..., 0] + 1j * x0[..., 1], axis=1)
    return np.stack([y.real, y.imag], -1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dft_of_any_length_compiles_once(dtype):
    model, _ = single_node("DFT", random([1, 4, 2], dtype), None, 1)
    lengths = [1, 2, 3, 8, 9, 41, 313, 2003 if is_simulated() else 1_000_003]
    session = check(
        model, *({"x0": random([2, n, 2], dtype)} for n in lengths), reference=spectrum, kiln_specialize="none"
    )
    assert kiln.statistics(session)[0]["plans_compiled"] == 1


@pytest.mark.parametrize("specialize", ["none", "eager"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_dft_of_a_large_prime_length(dynamic, specialize):
    model, feeds = single_node("DFT", random([1, 521, 2]), None, 1, dynamic=dynamic)
    check(model, feeds, reference=spectrum, kiln_specialize=specialize, kiln_tuning=0)


@pytest.mark.parametrize("length", [12, 20, 25])
def test_an_exported_phase_is_pi_where_a_real_bin_is_negative(length):
    """PyTorch's atan2 is exported as a test of whether the imaginary part is above zero."""
    model, feeds = single_node("STFT", random([2, 131, 1]), 5, None, length, dynamic=False)
    (y,) = kiln_session(model).run(None, feeds)
    real, imaginary = np.moveaxis(y[:, :, [0] if length % 2 else [0, length // 2]], -1, 0)
    assert np.array_equal(imaginary > 0, real < 0) and (real < 0).any() and np.abs(imaginary).max() < 1e-17


def test_a_steady_frame_has_a_phase_in_every_bin_and_silence_stays_zero():
    x = np.float32([0.25, -0.5, 0]).reshape(3, 1, 1).repeat(20, 1)
    model, feeds = single_node("STFT", x, 5, None, 20, dynamic=False)
    (y,) = kiln_session(model).run(None, feeds)
    assert np.abs(y[:2]).max(-1).all() and not y[2].any()
    np.testing.assert_allclose(y[..., 0] + 1j * y[..., 1], np.fft.rfft(x.transpose(0, 2, 1)), atol=1e-6)


def test_stft():
    check_node_by_onnx("STFT", random([2, 131, 1]), 5, random([20], high=1), 20, constants=[2])
