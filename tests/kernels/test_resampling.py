"""Resize, GridSample and casts of coordinates, as a GeForce needs them: in vectors, and with no 64-bit conversion."""

import re

import numpy as np
import pytest
from onnx import TensorProto

from support import Graph, random
from support.plans import check_plan, explain, kernels

WIDE_CONVERSION = re.compile(r"cvt\.\w+\.(f32\.[su]64|[su]64\.f32)|\.f64")


def assert_no_wide_conversions(folder):
    kernels = list(folder.glob("*.ptx"))
    assert kernels and not [path.name for path in kernels if WIDE_CONVERSION.search(path.read_text())]


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize(
    "resample",
    [
        lambda g, x: g.Resize(x, None, np.float32([1, 1, 1.5, 2]), mode="linear"),
        lambda g, x: g.Resize(x, None, np.float32([1, 1, 1.5, 2]), mode="cubic", exclude_outside=1),
        lambda g, x: g.Resize(x, None, np.float32([1, 1, 0.5, 0.5]), mode="linear", antialias=1),
        lambda g, x: g.Resize(x, None, np.float32([1, 1, 1.5, 1.5]), mode="nearest"),
        lambda g, x: g.GridSample(x, random([1, 5, 6, 2], scale=0.7)),
        lambda g, x: g.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4),
    ],
)
def test_coordinates_have_32_bits(tmp_path, resample, specialize):
    g = Graph()
    model = g.model(resample(g, g.input("x", np.float32, [1, 3, None, None])))
    check_plan(tmp_path, model, {"x": random([1, 3, 10, 12])}, specialize=specialize)
    assert_no_wide_conversions(tmp_path)


@pytest.mark.parametrize(("dtype", "code"), [(np.int64, TensorProto.INT64), (np.uint64, TensorProto.UINT64)])
def test_casts_of_64_bit_integers_are_exact(tmp_path, dtype, code):
    limits = np.iinfo(dtype)
    # Halfway between two floats, and beside that.
    near_ties = [((2**24 + odd) << shift) + step for shift in range(40) for odd in (1, 3) for step in (-1, 0, 1)]
    numbers = [sign * n for n in [0, 1, *near_ties] for sign in (1, -1)] + [limits.min, limits.max]
    integers = np.array([n for n in numbers if limits.min <= n <= limits.max], dtype)
    floats = np.float32([*(n + 0.75 for n in numbers), 2.0**63, 2.0**64, -1e30, np.inf, -np.inf, np.nan])
    truncated = [0 if np.isnan(x) else min(max(int(np.clip(x, -1e30, 1e30)), limits.min), limits.max) for x in floats]
    g = Graph()
    to_float = g.Cast(g.input("integers", dtype, [None]), to=TensorProto.FLOAT)
    model = g.model(to_float, g.Cast(g.input("floats", np.float32, [None]), to=code))
    expected = [integers.astype(np.float32), np.array(truncated, dtype)]
    check_plan(tmp_path, model, {"integers": integers, "floats": floats}, reference=lambda **_: expected, tolerance=0)
    assert_no_wide_conversions(tmp_path)


def test_resized_features_keep_their_channels_last():
    g, weights = Graph(), random([64, 64, 3, 3], np.float16)
    x = g.Conv(g.input("x", np.float16, [1, 64, 32, 32]), weights, pads=[1] * 4)
    parts = [g.Resize(part, None, np.float32([1, 1, 4, 4]), mode="linear") for part in (x, g.Sigmoid(x))]
    model = g.model(g.Conv(g.Concat(*parts, axis=1), random([64, 128, 3, 3], np.float16)))
    assert not [step for step in explain(model, kiln_card="rtx5070") if "lanes=1 " in step["tactic"]]


def test_pixels_of_four_channels_are_loaded_whole(tmp_path):
    g = Graph()
    x = g.Transpose(g.input("x", np.float16, [1, 10, 12, 4]), perm=[0, 3, 1, 2])
    model = g.model(g.Transpose(g.Resize(x, None, np.float32([1, 1, 2, 2]), mode="linear"), perm=[0, 2, 3, 1]))
    check_plan(tmp_path, model, {"x": random([1, 10, 12, 4], np.float16)})
    (kernel,) = [path.read_text() for path in tmp_path.glob("plan*.ptx")]
    assert len(re.findall(r"ld\.global", kernel)) == len(re.findall(r"ld\.global\S*\.v2\.", kernel)) == 6


def warped(g, x, flow):
    """Two images, each moved by its own flow, and joined with more channels, as in frame interpolation."""
    moved = [
        g.GridSample(image, g.Mul(flow, sign), padding_mode="border") for image, sign in ((x, 1.0), (g.Neg(x), -1.0))
    ]
    return g.Concat(*moved, g.Transpose(flow, perm=[0, 3, 1, 2]), axis=1)


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize(
    ("channels", "vectors", "resample"),
    [
        (3, 3, lambda g, x, flow: g.GridSample(x, flow)),
        (24, 4, lambda g, x, flow: g.GridSample(x, flow, mode="cubic", padding_mode="reflection")),
        (5, 5, lambda g, x, flow: g.Resize(x, None, np.float32([1, 1, 2, 1.5]), mode="linear")),
        (3, 3, warped),
        (8, 2, lambda g, x, flow: g.Transpose(g.GridSample(x, flow), perm=[0, 2, 3, 1])),
    ],
)
def test_channels_share_their_coordinates(tmp_path, channels, vectors, resample, specialize):
    g = Graph()
    x, flow = g.input("x", np.float32, [None, channels, None, None]), g.input("flow", np.float32, [None, 9, 16, 2])
    feeds = {"x": random([2, channels, 9, 16]), "flow": random([2, 9, 16, 2], scale=0.6)}
    check_plan(
        tmp_path,
        g.model(resample(g, x, flow)),
        feeds,
        tactic=f"vectors={vectors}",
        specialize=specialize,
        tolerance=1e-4,
    )


def test_one_kernel_writes_all_the_few_channels_of_a_large_image():
    g = Graph()
    x, flow = g.input("x", np.float32, [1, 3, 1080, 1920]), g.input("flow", np.float32, [1, 1080, 1920, 2])
    steps = explain(g.model(g.Conv(warped(g, x, flow), random([16, 8, 3, 3]))), kiln_card="rtx3060")
    assert sum(result["shape"] == [1, 8, 1080, 1920] for step in steps for result in step["results"]) == 1


@pytest.mark.parametrize(("channels", "vectors"), [(48, 2), (128, 4)])
def test_many_channels_last_share_their_coordinates(tmp_path, channels, vectors):
    g, shape = Graph(), [2, 5, 7, channels]
    planar = g.Transpose(g.input("x", np.float16, shape), perm=[0, 3, 1, 2])
    y = g.Transpose(g.Resize(planar, None, np.float32([1, 1, 2, 1.75]), mode="linear"), perm=[0, 2, 3, 1])
    check_plan(tmp_path, g.model(y), {"x": random(shape, np.float16)}, tactic=f"vectors={vectors}", tolerance=4e-3)


@pytest.mark.parametrize("specialize", [False, True])
def test_a_widened_slice_is_sampled_in_place(tmp_path, specialize):
    g = Graph()
    x, flow = g.input("x", np.float16, [1, 6, None, None]), g.input("flow", np.float32, [1, 9, 16, 2])
    image = g.Cast(g.Slice(x, [2, 1, 3], [5, 99, -2], [1, 2, 3]), to=TensorProto.FLOAT)
    feeds = {"x": random([1, 6, 10, 21], np.float16), "flow": random([1, 9, 16, 2], scale=0.8)}
    check_plan(tmp_path, g.model(g.GridSample(image, flow)), feeds, specialize=specialize, tolerance=1e-4)
    assert kernels(tmp_path) == ["pointwise"]


def enlarged(x, factors):
    """ONNX's definition, in which the pixels at an edge go on beyond it."""
    for axis, factor in enumerate(factors):
        if factor == 1:
            continue
        place = (np.arange(x.shape[axis] * factor) + 0.5) / factor - 0.5
        share = (place % 1).reshape(-1, *[1] * (x.ndim - axis - 1))
        below, above = (x.take(np.floor(place).astype(int) + step, axis, mode="clip") for step in (0, 1))
        x = below * (1 - share) + above * share
    return x


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize(
    ("shape", "factors"),
    [
        ([2, 5, 7, 12], [1, 1, 2, 2]),
        ([1, 3, 1, 5], [1, 1, 4, 8]),
        ([1, 2, 3], [1, 1, 16]),
        ([1, 5, 6, 16], [1, 2, 4, 1]),
        ([1, 2, 3, 4, 5], [1, 1, 2, 2, 2]),
    ],
)
def test_enlarging_by_powers_of_two(tmp_path, shape, factors, specialize):
    g = Graph()
    sizes = [size if factor == 1 else None for size, factor in zip(shape, factors)]
    model = g.model(g.Resize(g.input("x", np.float32, sizes), None, np.float32(factors), mode="linear"))
    x = random(shape)
    x.flat[1], x.flat[-1] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        check_plan(tmp_path, model, {"x": x}, reference=lambda x: enlarged(x, factors), specialize=specialize)
    assert_no_wide_conversions(tmp_path)


def test_neighbouring_pixels_share_the_taps_of_a_doubled_image(tmp_path):
    g = Graph()
    model = g.model(g.Resize(g.input("x", np.float16, [1, 3, 8, 16]), None, np.float32([1, 1, 2, 2]), mode="linear"))
    check_plan(tmp_path, model, {"x": random([1, 3, 8, 16], np.float16)}, tactic="lanes=8 vectors=3")
    (kernel,) = [path.read_text() for path in tmp_path.glob("plan*.ptx")]
    assert len(re.findall(r"ld\.global", kernel)) == 3 * 2 * 6


@pytest.mark.parametrize(("height", "width", "tactic"), [(24, 96, "lanes=2 lines=8"), (6, 64, "lanes=1 lines=2")])
def test_warps_take_lines_of_a_grid_below_each_other(tmp_path, height, width, tactic):
    g = Graph()
    x, grid = g.input("x", np.float32, [2, 3, 9, 11]), g.input("grid", np.float32, [2, height, width, 2])
    feeds = {"x": random([2, 3, 9, 11]), "grid": random([2, height, width, 2], scale=0.7)}
    check_plan(tmp_path, g.model(g.GridSample(x, grid)), feeds, tactic=tactic)
