import ml_dtypes
import numpy as np
import pytest
from references import conv

from support import Graph, cpu_session, kiln_session, random, single_node
from support.plans import check_plan, kernels

CASES = {
    "3x3": ([2, 64, 13, 11], [72, 64, 3, 3], {"pads": [1, 1, 1, 1]}),
    "strided": ([2, 64, 15, 14], [32, 64, 3, 3], {"pads": [1, 1, 1, 1], "strides": [2, 2]}),
    "strided 1x1": ([3, 64, 9, 10], [64, 64, 1, 1], {"strides": [2, 2]}),
    "1x1": ([2, 24, 9, 7], [40, 24, 1, 1], {}),
    "dilated, uneven pads": ([1, 16, 14, 17], [9, 16, 3, 2], {"pads": [0, 3, 2, 1], "dilations": [2, 3]}),
    "stem": ([2, 3, 31, 33], [16, 3, 7, 7], {"pads": [3, 3, 3, 3], "strides": [2, 2]}),
    "odd channels": ([1, 5, 10, 10], [3, 5, 3, 3], {"pads": [1, 1, 1, 1]}),
    "patches": ([2, 3, 17, 24], [24, 3, 4, 4], {"strides": [4, 4]}),
    "groups": ([2, 32, 8, 8], [24, 8, 3, 3], {"pads": [1, 1, 1, 1], "group": 4}),
    "narrow groups": ([1, 12, 8, 8], [6, 4, 3, 3], {"group": 3}),
    "depthwise": ([2, 24, 11, 11], [24, 1, 5, 5], {"pads": [2, 2, 2, 2], "strides": [2, 2], "group": 24}),
    "depthwise multiplier": ([1, 4, 9, 9], [12, 1, 3, 3], {"group": 4}),
    "1-D": ([2, 80, 101], [64, 80, 3], {"pads": [1, 1], "strides": [2]}),
    "3-D": ([1, 8, 5, 6, 7], [16, 8, 2, 3, 3], {"pads": [1, 0, 1, 0, 1, 1], "strides": [1, 2, 1]}),
}


def check_conv(folder, input_shape, weight_shape, attributes, dtype=np.float16, dynamic=False, **options):
    w = random(weight_shape, dtype, scale=np.prod(weight_shape[1:]) ** -0.5)
    bias = random(weight_shape[:1], dtype)
    declared = [None if dynamic and axis != 1 else size for axis, size in enumerate(input_shape)]
    g = Graph(22)
    model = g.model(g.Relu(g.Conv(g.input("x", dtype, declared), w, bias, **attributes)))

    def reference(x):
        return np.maximum(conv(x, w, **attributes) + bias.astype(np.float64).reshape(-1, *[1] * (x.ndim - 2)), 0)

    feeds = {"x": random(input_shape, dtype, seed=1)}
    check_plan(folder, model, feeds, reference=reference, specialize=not dynamic, **options)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_forms(tmp_path, case, dynamic):
    check_conv(tmp_path, *CASES[case], dynamic=dynamic)


@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [
        (np.float16, "tf32", None),
        (ml_dtypes.bfloat16, "tf32", None),
        (np.float32, "tf32", "tf32"),
        (np.float32, "strict", None),
    ],
)
@pytest.mark.parametrize("case", ["strided", "stem"])
def test_types_on_each_generation(tmp_path, target_sm, case, dtype, precision, tolerance):
    check_conv(tmp_path, *CASES[case], dtype, nv_target_sm=target_sm, kiln_precision=precision, tolerance=tolerance)


@pytest.mark.parametrize("tactic", ["tile=256x128", "tile=128x128", "tile=256x64", "tile=32x32 split=2", "tile=16x16"])
def test_tilings(tmp_path, tactic):
    check_conv(tmp_path, *CASES["3x3"], tactic=f"mma {tactic}")


def test_layers_stay_channels_last_and_take_their_neighbours_in(tmp_path):
    first, second = random([16, 8, 3, 3], scale=0.1), random([12, 16, 3, 3], scale=0.1)
    g = Graph()
    hidden = g.Relu(g.Conv(g.input("x", np.float32, [1, 8, 9, 10]), first, pads=[1, 1, 1, 1]))
    model = g.model(g.DepthToSpace(g.Conv(hidden, second, pads=[1, 1, 1, 1]), blocksize=2, mode="CRD"))
    check_plan(tmp_path, model, {"x": random([1, 8, 9, 10])})
    assert kernels(tmp_path) == ["pointwise", "conv", "conv"]


WIDE_CASES = {
    **{name: CASES[name] for name in ("3x3", "strided", "strided 1x1")},
    "1-D": ([2, 128, 101], [64, 128, 3], {"pads": [1, 1], "strides": [2]}),
    "3-D": ([1, 64, 5, 6, 7], [16, 64, 2, 3, 3], {"pads": [1, 0, 1, 0, 1, 1], "strides": [1, 2, 1]}),
    "dilated groups": ([1, 128, 14, 17], [48, 64, 3, 2], {"pads": [0, 3, 2, 1], "dilations": [2, 3], "group": 2}),
}


@pytest.mark.needs_sm(90)
@pytest.mark.parametrize("case", WIDE_CASES)
def test_windows_gathered_by_tensor_copies(tmp_path, case):
    check_conv(tmp_path, *WIDE_CASES[case], tactic="wgmma")


@pytest.mark.needs_sm(90)
@pytest.mark.parametrize(
    ("tactic", "input_shape", "weight_shape", "attributes"),
    [
        ("patch=16x16 filters=64 turns held", [2, 64, 37, 21], [64, 64, 3, 3], {"pads": [1, 1, 1, 1]}),
        ("patch=8x8 filters=8 turns held", [3, 128, 90, 83], [3, 128, 3, 3], {"pads": [1, 1, 1, 1]}),
        ("patch=16x16 filters=128 shared", [1, 192, 18, 33], [160, 192, 3, 3], {"pads": [1, 1, 1, 1]}),
        ("patch=8x16 filters=16 turns", [2, 128, 40, 60], [64, 128, 2, 3], {"pads": [0, 3, 2, 1], "dilations": [2, 3]}),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_patches_with_a_halo(tmp_path, tactic, input_shape, weight_shape, attributes, dynamic):
    check_conv(tmp_path, input_shape, weight_shape, attributes, dynamic=dynamic, tactic=f"halo {tactic}")


@pytest.mark.parametrize("spatial", [[40], [9, 11]], ids=["1-D", "2-D"])
@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_transposed_and_one_dimensional_ones_use_tensor_cores(tmp_path, op_type, spatial):
    g = Graph()
    x = random([1, 32, *spatial], np.float16)
    weights = random([32, 32] + [4] * len(spatial), np.float16, scale=0.05)
    model = g.model(g.node(op_type, g.input("x", x.dtype, x.shape), weights, strides=[2] * len(spatial)))
    check_plan(tmp_path, model, {"x": x}, tactic="mma")
    assert any("mma.sync" in path.read_text() for path in tmp_path.glob("*conv*.ptx"))


@pytest.mark.parametrize(("op_type", "weights"), [("Conv", [8, 3, 7, 7]), ("ConvTranspose", [3, 8, 3, 3])])
def test_a_nan_reaches_only_the_windows_that_hold_it(op_type, weights):
    x = random([1, 3, 21, 21], np.float16)
    x[0, 1, 10, 11] = np.nan
    model, feeds = single_node(op_type, x, random(weights, np.float16), strides=[2, 2], constants=[1])
    actual, defined = (np.isnan(make(model).run(None, feeds)[0]) for make in (kiln_session, cpu_session))
    np.testing.assert_array_equal(actual, defined)


@pytest.mark.needs_sm(80)
@pytest.mark.parametrize(
    ("tactic", "input_shape", "weight_shape", "attributes"),
    [
        ("patch=16x16 filters=64 depth=64 patches=1", [2, 64, 37, 21], [64, 64, 3, 3], {"pads": [1, 1, 1, 1]}),
        ("patch=8x16 filters=128 depth=32 patches=2", [1, 48, 18, 33], [160, 48, 3, 3], {"pads": [1, 1, 1, 1]}),
        ("patch=16x16 filters=128 patches=1", [1, 96, 16, 32], [128, 96, 2, 2], {"pads": [1, 0, 0, 1]}),
        ("patch=16x16 filters=48 depth=96", [2, 48, 18, 33], [48, 48, 3, 3], {"pads": [1, 1, 1, 1]}),
        ("filters=8 depth=96 patches=2", [1, 144, 9, 20], [5, 144, 2, 3], {"dilations": [1, 2]}),
        ("filters=8 depth=128", [3, 128, 20, 19], [3, 128, 3, 3], {}),
        ("filters=16 patches=2", [2, 64, 20, 40], [12, 64, 2, 3], {"pads": [0, 3, 2, 1], "dilations": [2, 3]}),
        ("filters=32", [1, 16, 9, 30], [40, 16, 5, 1], {"pads": [2, 0, 2, 0]}),
        ("warps=2x2 filters=64", [1, 32, 9, 30], [70, 32, 1, 7], {"pads": [0, 3, 0, 3]}),
        ("filters=24 depth=64", [2, 24, 17, 18], [24, 24, 3, 3], {"pads": [1, 1, 1, 1]}),
        ("depth=32 patches=2", [1, 40, 9, 20], [16, 40, 3, 5], {"pads": [1, 2, 1, 2]}),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_patches_by_lines(tmp_path, tactic, input_shape, weight_shape, attributes, dynamic):
    check_conv(tmp_path, input_shape, weight_shape, attributes, dynamic=dynamic, tactic=f"lines {tactic}")


@pytest.mark.needs_sm(80)
@pytest.mark.parametrize(("dtype", "tolerance"), [(ml_dtypes.bfloat16, None), (np.float32, "tf32")])
def test_patches_by_lines_in_other_types(tmp_path, dtype, tolerance):
    check_conv(tmp_path, *CASES["3x3"], dtype, tactic="lines", kiln_precision="tf32", tolerance=tolerance)


@pytest.mark.needs_sm(80)
def test_padded_channels_take_nothing_from_the_next_pixel_or_tap(tmp_path):
    g, w, x = Graph(), random([8, 24, 3, 3], np.float16, scale=0.1), random([1, 24, 12, 20], np.float16)
    x[0, 0, 5, 9], w[3, 0, 1, 2] = np.nan, np.inf
    model = g.model(g.Conv(g.input("x", np.float16, x.shape), w))
    check_plan(tmp_path, model, {"x": x}, reference=lambda x: conv(x, w), tactic="lines")


def doubled_and_convolved(declared, w, pads):
    g = Graph()
    x = g.Resize(g.input("x", w.dtype, declared), None, np.float32([1, 1, 2, 2]), mode="nearest")
    return g.model(g.Conv(g.Relu(g.Conv(x, w, random(w.shape[:1], w.dtype), pads=pads)), w[:8, :1].repeat(len(w), 1)))


@pytest.mark.parametrize(("window", "pads"), [([3, 3], [1] * 4), ([5, 2], [2, 0, 2, 1]), ([1, 4], [0, 3, 0, 0])])
@pytest.mark.parametrize(("dtype", "precision"), [(np.float16, "tf32"), (np.float32, "strict")])
def test_a_doubled_image_is_convolved_in_phases_and_never_stored(tmp_path, window, pads, dtype, precision):
    model = doubled_and_convolved([None, 96, None, None], random([128, 96, *window], dtype, scale=0.03), pads)
    feed_sets = [{"x": random(shape, dtype)} for shape in ([2, 96, 5, 7], [1, 96, 3, 2])]
    check_plan(tmp_path, model, *feed_sets, specialize=False, kiln_precision=precision)
    phases = 2 if window[0] == 1 else 4  # With one row of taps, odd and even rows are the same.
    assert [kernel for kernel in kernels(tmp_path) if kernel != "pointwise"] == ["conv"] * (phases + 1)
    # One puts the input's channels last, and another repeats rows that are the same.
    assert kernels(tmp_path).count("pointwise") == 4 // phases


def test_a_small_doubled_image_is_not_worth_four_launches(tmp_path):
    model = doubled_and_convolved([1, 16, 5, 7], random([16, 16, 3, 3], np.float16, scale=0.1), [1] * 4)
    check_plan(tmp_path, model, {"x": random([1, 16, 5, 7], np.float16)})
    assert kernels(tmp_path).count("conv") == 2


@pytest.mark.needs_sm(86)
@pytest.mark.parametrize(
    ("taps", "dilation", "channels"), [(3, 1, 64), (7, 3, 32), (11, 5, 16), (2, 64, 48), (5, 100, 24)]
)
@pytest.mark.parametrize("form", ["line", "row", "column"])
@pytest.mark.parametrize("precision", ["tf32", "auto"])
def test_one_dimension_goes_in_strips(tmp_path, taps, dilation, channels, form, precision):
    def along(size, other=1):
        return {"line": [size], "row": [other, size], "column": [size, other]}[form]

    g = Graph()
    weights = random([24, channels, *along(taps)], np.float16, scale=0.1)
    pads = along(taps // 2 * dilation, 0) + along(1, 0)
    y = g.Conv(g.input("x", np.float16, [2, channels, *along("length")]), weights, pads=pads, dilations=along(dilation))
    feeds = {"x": random([2, channels, *along(max(301, 11 * dilation))], np.float16)}
    tactic = "lines promoted" if precision == "auto" else "lines"
    check_plan(tmp_path, g.model(y), feeds, tactic=tactic, kiln_card="rtx3060", kiln_precision=precision)


@pytest.mark.needs_sm(86)
def test_a_narrowed_strip_with_few_filters_has_room_to_be_done_again(tmp_path):
    g = Graph()
    y = g.Conv(g.input("x", np.float32, [1, 32, 300]), random([8, 32, 5], scale=0.1))
    feeds = {"x": random([1, 32, 300])}
    feeds["x"][..., 100:150] *= 1e-9
    options = {"kiln_card": "rtx3060", "kiln_precision": "auto", "tolerance": "tf32"}
    check_plan(tmp_path, g.model(y), feeds, tactic="lines promoted filters=8 depth=64", **options)
