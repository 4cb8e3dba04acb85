"""Norms whose statistics come from the product or stencil before them, and which the next convolution applies."""

import numpy as np
import onnxruntime as ort
import pytest
from layers import check_block, exact, feeds_for, image, model_of
from onnx import TensorProto

from support import assert_outputs_close, check, kiln_session
from support.plans import explain, kernels, steps


def group_norm(g, x, channels, groups):
    """As PyTorch exports it."""
    ones, zeros = np.ones(groups, g.dtype), np.zeros(groups, g.dtype)
    normal = g.Reshape(g.InstanceNormalization(g.Reshape(x, [0, groups, -1]), ones, zeros), g.Shape(x))
    return g.Add(g.Mul(normal, g.weights(channels, 1, 1, low=0.5, high=1.5)), g.weights(channels, 1, 1, scale=0.2))


def normed_convolution(shape, filters, size=3):
    def block(g):
        y = g.conv(image(g, *shape), shape[-1], filters, size)
        return g.InstanceNormalization(y, g.weights(filters, low=0.5, high=1.5), g.weights(filters))

    return block


def pooled(shape, filters, pool="ReduceMean", size=3):
    def block(g):
        y = g.Relu(g.conv(image(g, *shape), shape[-1], filters, size))
        return g.Transpose(y, perm=[0, 2, 3, 1]), g.node(pool, y, [2, 3])

    return block


def residual_block(shape, groups=8):
    def block(g):
        x, channels = image(g, *shape), shape[-1]
        y = g.conv(x, channels, channels, 3)
        return g.Add(x, g.conv(g.silu(group_norm(g, y, channels, groups)), channels, channels, 3))

    return block


def has_totals(used):
    return any(later and set(later) <= {"reduce_columns", "reduce_rows"} for _, *later in map(str.split, used))


@pytest.mark.parametrize(
    "tactic",
    [
        "mma split=1",
        pytest.param("mma warps=2x2x2", marks=pytest.mark.needs_sm(80)),
        pytest.param("mma split=2", marks=pytest.mark.needs_sm(80)),
        pytest.param("lines warps=2x2", marks=pytest.mark.needs_sm(80)),
        pytest.param("wgmma", marks=pytest.mark.needs_sm(90)),
        pytest.param("halo", marks=pytest.mark.needs_sm(90)),
    ],
)
@pytest.mark.parametrize("shape", [(1, 19, 27, 64), (2, 16, 32, 64)])
@pytest.mark.parametrize("pool", ["ReduceMean", "ReduceMax"])
def test_a_convolution_pools_its_channels(tmp_path, tactic, shape, pool):
    used = check_block(tmp_path, pooled(shape, 42, pool), tactic=f"{tactic} totals")
    assert len(used) == 1
    assert has_totals(used)


@pytest.mark.needs_sm(80)
@pytest.mark.parametrize("tile", ["96x64", "48x32"])
@pytest.mark.parametrize(
    ("shape", "is_offered"), [((2, 16, 32, 64), False), ((2, 24, 32, 64), True), ((1, 16, 32, 64), True)]
)
def test_no_tile_with_totals_spans_two_images(tmp_path, tile, shape, is_offered):
    block = pooled(shape, 42, "ReduceMean")
    model = model_of(block)
    options = {"kiln_specialize": "eager", "kiln_tuning": 0, "kiln_tactic_filter": f"tile={tile} totals"}
    check(model, feeds_for(model), reference=exact(block), **options)
    assert is_offered == any(
        {f"tile={tile}", "totals"} <= set(step["tactic"].split()) for step in explain(model, **options)
    )


@pytest.mark.parametrize("size", [(28, 28), (1, 9), (16, 1)])
@pytest.mark.parametrize("tactic", ["", "totals"])
def test_a_stencil_whose_only_reader_is_a_pool(tmp_path, tactic, size):
    def block(g):
        return g.GlobalAveragePool(
            g.Relu(g.Conv(image(g, 1, *size, 96), g.weights(96, 1, 3, 3), pads=[1] * 4, group=96))
        )

    used = check_block(tmp_path, block, tactic=tactic)
    assert has_totals(used) or not tactic


@pytest.mark.parametrize("outlier", [None, (0, 0), (255, 263)])
def test_a_large_norm_takes_its_statistics_from_the_producer(tmp_path, outlier):
    block = normed_convolution((1, 256, 264, 8), 32, size=1)
    feeds = feeds_for(model_of(block))
    feeds["x"] += np.float16(1)
    if outlier:
        feeds["x"][0][outlier] = 3e3
    used = check_block(tmp_path, block, feeds, kiln_card="rtx2060", kiln_precision="tf32")
    assert has_totals(used[:1]) and len(used[0].split()) == 3


@pytest.mark.parametrize("pool", ["ReduceMean", "ReduceMax"])
@pytest.mark.parametrize("shape", [(1, 259, 263, 8), (2, 192, 208, 8)])
def test_many_parts_of_few_columns_are_totalled_in_two_stages(tmp_path, shape, pool):
    used = check_block(tmp_path, pooled(shape, 32, pool, size=1), kiln_card="rtx2060")
    assert has_totals(used[:1]) and len(used[0].split()) == 3


def test_a_search_finds_the_maximum_that_the_producer_took(tmp_path):
    def block(g):
        heat = g.conv(image(g, 1, 256, 264, 8), 8, 32)
        return g.Transpose(heat, perm=[0, 2, 3, 1]), g.ArgMax(g.Reshape(heat, [32, -1]), axis=1, keepdims=0)

    model = model_of(block)
    session = kiln_session(model, kiln_card="rtx2060", kiln_dump_dir=str(tmp_path), kiln_tuning=0)
    heat, peaks = session.run(None, feeds_for(model))
    assert has_totals(kernels(tmp_path))
    np.testing.assert_array_equal(peaks, heat.reshape(-1, 32).argmax(0))


def test_a_flat_image_has_no_deviations(tmp_path):
    def block(g):
        y = g.conv(image(g, 1, 256, 264, 8), 8, 32)
        return g.InstanceNormalization(y, np.ones(32, g.dtype), np.zeros(32, g.dtype))

    session = kiln_session(model_of(block), kiln_card="rtx2060", kiln_dump_dir=str(tmp_path), kiln_tuning=0)
    (normal,) = session.run(None, {"x": np.full((1, 256, 264, 8), 3, np.float16)})
    assert has_totals(kernels(tmp_path))
    np.testing.assert_allclose(normal, 0, atol=2e-3)


def test_fp32_statistics_stay_exact_beside_an_fp16_result(tmp_path):
    def block(g):
        y = g.Tanh(g.conv(image(g, 1, 3, 5, 16), 16, 24))
        return g.Cast(g.Transpose(y, perm=[0, 2, 3, 1]), to=TensorProto.FLOAT16), g.ReduceMax(y, [2, 3])

    assert has_totals(check_block(tmp_path, block, dtype=np.float32, tactic="totals"))


def test_narrowed_totals_are_checked_for_overflow(tmp_path):
    def block(g):
        y = g.Relu(g.conv(image(g, 2, 16, 16, 32), 32, 64, 3))
        return g.conv(g.Mul(g.GlobalAveragePool(y), g.tensor("factor")), 64, 64, 3)

    model = model_of(block, np.float32)
    feeds = feeds_for(model, np.float32)
    options = {"kiln_precision": "fp16", "kiln_tactic_filter": "totals", "kiln_dump_dir": str(tmp_path)}
    session = kiln_session(model, kiln_tuning=0, **options)
    assert_outputs_close(session.run(None, feeds), exact(block, np.float32)(**feeds), "float16")
    assert has_totals(kernels(tmp_path))
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument, match="fp16"):
        session.run(None, feeds | {"factor": np.array(1e6, np.float32)})


@pytest.mark.needs_sm(86)
def test_a_prologue_reads_no_image_that_its_source_lacks():
    def block(g):
        return g.conv(g.Sigmoid(g.Pad(image(g, 2, 9, 17, 32), [0, 0, 0, 0, 2, 0, 0, 0])), 32, 16, 3)

    model = model_of(block)
    check(
        model,
        feeds_for(model),
        reference=exact(block),
        kiln_card="rtx3060",
        kiln_tactic_filter="prologue",
        kiln_tuning=0,
    )


@pytest.mark.needs_sm(86)
@pytest.mark.parametrize("tactic", ["patches=1 depth=32", "patches=2 depth=64", "promoted"])
def test_a_convolution_applies_the_norm_before_it(tmp_path, tactic):
    block = residual_block((2, 43, 51, 64))
    options = {"kiln_card": "rtx3060", "kiln_precision": "auto" if tactic == "promoted" else "tf32"}
    assert "pointwise" not in check_block(tmp_path, block, tactic=f"prologue {tactic}", tolerance=4e-3, **options)


@pytest.mark.needs_sm(86)
def test_a_tile_that_is_done_again_applies_its_prologue_again(tmp_path):
    def block(g):
        loud = g.Mul(g.Sigmoid(image(g, 1, 9, 17, 32)), np.array(6e4, g.dtype))
        return g.Mul(g.Conv(loud, g.weights(16, 32, 3, 3, high=1), pads=[1] * 4), g.tensor("factor"))

    feeds = feeds_for(model_of(block)) | {"factor": np.array(1e-4, np.float16)}
    check_block(tmp_path, block, feeds, tactic="prologue promoted", kiln_card="rtx3060", kiln_precision="auto")
    assert len(steps(tmp_path)) == 1


@pytest.mark.parametrize("card", ["rtx3060", "rtx5070"])
def test_a_decoders_group_norm_costs_no_pass_over_the_image(card):
    planned = explain(model_of(residual_block((1, 512, 512, 128), groups=32)), kiln_card=card)
    large = [step for step in planned if any(np.prod(x["shape"]) >= 512 * 512 for x in step["operands"])]
    assert [step["kernels"][0] for step in large] == ["conv", "conv"]


def depthwise(g, shape, size=3, **attributes):
    return g.silu(g.conv(image(g, *shape), shape[-1], shape[-1], size, group=shape[-1], **attributes))


@pytest.mark.parametrize("tactic", ["stencil", "threads_per_row=1"])
@pytest.mark.parametrize("shape", [(1, 12, 19, 32), (1, 8, 9, 144), (1, 20, 7, 10), (3, 16, 16, 32), (1, 4, 5, 256)])
@pytest.mark.parametrize("pool", ["ReduceMean", "ReduceMax"])
def test_a_stencil_pools_its_channels(tmp_path, tactic, shape, pool):
    def block(g):
        y = depthwise(g, shape)
        return g.Transpose(y, perm=[0, 2, 3, 1]), g.node(pool, y, [2, 3])

    used = check_block(tmp_path, block, tactic=f"{tactic} totals", kiln_disabled_tactics="patches")
    assert len(used) == 1
    assert has_totals(used)


@pytest.mark.parametrize(
    ("shape", "tactic", "launches"),
    [
        ((3, 12, 12, 320), "strip=6 height=12 channels=32", 1),
        ((2, 7, 7, 1152), "strip=7 height=7", 1),
        ((1, 14, 14, 480), "strip=7 height=14 channels=32", 1),
        ((2, 16, 32, 320), "strip=8 height=8 channels=64", 2),
        ((1, 12, 64, 288), "strip=8 lines=2 height=6 channels=32", 2),
    ],
)
@pytest.mark.parametrize("pool", ["ReduceMean", "ReduceMax"])
def test_a_wide_stencil_pools_patches_of_its_channels(tmp_path, shape, tactic, launches, pool):
    def block(g):
        y = depthwise(g, shape)
        return g.Transpose(y, perm=[0, 2, 3, 1]), g.node(pool, y, [2, 3])

    (used,) = check_block(tmp_path, block, tactic=f"patches {tactic} totals")
    assert len(used.split()) == launches


def test_a_stencil_that_has_whole_images_finishes_their_variances(tmp_path):
    def block(g):
        y = g.Add(depthwise(g, (2, 12, 12, 64)), g.weights(64, 1, 1, low=20, high=30))
        mean = g.ReduceMean(y, [2, 3])
        deviation = g.Sub(y, mean)
        return g.Transpose(y, perm=[0, 2, 3, 1]), mean, g.ReduceMean(g.Mul(deviation, deviation), [2, 3])

    assert check_block(tmp_path, block, tactic="height=12 totals") == ["reduce_columns"]


@pytest.mark.parametrize("outlier", [None, (0, 0), (299, 301)])
def test_a_large_norm_takes_its_statistics_from_a_stencil(tmp_path, outlier):
    def block(g):
        y = depthwise(g, (1, 300, 302, 24))
        return g.InstanceNormalization(y, g.weights(24, low=0.5, high=1.5), g.weights(24))

    feeds = feeds_for(model_of(block))
    feeds["x"] += np.float16(1)
    if outlier:
        feeds["x"][0][outlier] = 3e3
    assert has_totals(check_block(tmp_path, block, feeds, kiln_card="rtx2060")[:1])


def test_a_stencil_with_free_sizes_pools_its_channels():
    def block(g):
        y = depthwise(g, (1, "height", "width", 24), strides=[2, 2])
        return g.Transpose(y, perm=[0, 2, 3, 1]), g.GlobalMaxPool(y), g.GlobalAveragePool(y)

    model = model_of(block)
    session = kiln_session(model, kiln_tactic_filter="totals", kiln_specialize="none")
    for size in (1, 7, 37):
        feeds = feeds_for(model, free=size)
        assert_outputs_close(session.run(None, feeds), exact(block)(**feeds))


@pytest.mark.parametrize("shape", [(1, 8, 128, 32), (2, 8, 256, 16)], ids=str)
def test_a_stencil_pools_each_line_by_itself(tmp_path, shape):
    def block(g):
        y = g.Conv(image(g, *shape), g.weights(shape[-1], 1, 5, 3), pads=[2, 1, 2, 1], group=shape[-1])
        return g.Transpose(y, perm=[0, 2, 3, 1]), g.ReduceMean(y, [3])

    assert has_totals(check_block(tmp_path, block, tactic="stencil totals"))


def test_a_pool_that_a_stencil_cannot_also_take_is_split():
    def block(g):
        y = depthwise(g, (1, 1024, 1024, 32))
        return g.ReduceMean(y, [3]), g.ReduceMax(y, [2, 3])

    plan = explain(model_of(block), kiln_card="rtx3060")
    assert has_totals([" ".join(plan[0]["kernels"])])
    assert all(step["blocks"] >= 28 for step in plan if np.prod(step["operands"][0]["shape"]) >= 1 << 24)


@pytest.mark.parametrize(("size", "channels", "takes_them"), [(256, 256, True), (257, 32, True), (257, 256, False)])
def test_a_wide_stencil_needs_strips_to_take_statistics(size, channels, takes_them):
    def block(g):
        y = depthwise(g, (1, size, size, channels))
        return g.InstanceNormalization(y, g.weights(channels, low=0.5, high=1.5), g.weights(channels))

    assert ("totals" in explain(model_of(block), kiln_card="rtx3060")[0]["tactic"]) == takes_them
