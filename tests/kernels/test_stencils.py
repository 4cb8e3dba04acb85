"""Depthwise convolutions and pools whose threads take strips of neighbouring windows."""

import numpy as np
import pytest
from references import conv

from support import Graph, random
from support.plans import check_plan, explain


def channels_last(g, shape, dtype):
    return g.Transpose(g.input("x", dtype, shape), perm=[0, len(shape) - 1, *range(1, len(shape) - 1)])


def depthwise(shape, window, dtype=np.float16, **attributes):
    g, channels, rank = Graph(), shape[-1], len(window)
    weights, bias = random([channels, 1, *window], dtype, scale=0.3), random([channels], dtype)
    attributes |= {"group": channels, "pads": [size // 2 for size in window] * 2}
    y = g.Relu(g.Conv(channels_last(g, shape, dtype), weights, bias, **attributes))

    def reference(x):
        return np.maximum(np.moveaxis(conv(np.moveaxis(x, -1, 1), weights, **attributes), 1, -1) + bias, 0)

    return g.model(g.Transpose(y, perm=[0, *range(2, rank + 2), 1])), reference


@pytest.mark.parametrize(
    ("shape", "window", "attributes", "tactic"),
    [
        ([2, 5, 14, 24], [3, 3], {}, "strip=7 spacing=24"),
        ([2, 12, 5, 24], [3, 3], {}, "strip=4 spacing=120"),
        ([1, 9, 8, 16], [7, 7], {}, "strip=8"),
        ([1, 6, 16, 6], [5, 5], {"strides": [2, 2]}, "strip=4"),
        ([1, 5, 16, 8], [3, 3], {"dilations": [2, 2]}, "strip=7"),
        ([3, 40, 16], [31], {}, "strip=8"),
        ([1, 4, 3, 6, 8], [3, 3, 3], {}, "strip=6"),
        ([2, 6, 8, 16], [5, 5], {}, "strip=8 lines=2"),
        ([1, 8, 14, 8], [3, 3], {"strides": [2, 1]}, "strip=7 lines=2"),
        ([2, 8, 14, 96], [7, 7], {}, "strip=7 lines=4 patches height=2 channels=32"),
        ([2, 6, 16, 24], [5, 5], {}, "strip=8 lines=3"),
        ([3, 20, 12, 128], [3, 3], {"strides": [2, 2]}, "strip=6 patches height=5 channels=64"),
        ([2, 3, 4, 6, 96], [3, 3, 3], {}, "strip=6 patches"),
    ],
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_depthwise_convolutions(tmp_path, shape, window, attributes, tactic, dtype):
    model, reference = depthwise(shape, window, dtype, **attributes)
    x = random(shape, dtype)
    x.flat[77] = np.nan
    check_plan(tmp_path, model, {"x": x}, reference=reference, tactic=f"stencil {tactic}")


@pytest.mark.parametrize(
    "pool",
    [
        lambda g, x: g.MaxPool(x, kernel_shape=[5, 5], pads=[2] * 4),
        lambda g, x: g.AveragePool(x, kernel_shape=[3, 3], pads=[1] * 4),
        lambda g, x: g.Conv(x, random([16, 1, 3, 3]), group=8, pads=[1] * 4),
    ],
)
@pytest.mark.parametrize("is_planar", [False, True])
def test_pools_and_multipliers_in_either_layout(tmp_path, pool, is_planar):
    g, shape = Graph(), [2, 8, 12, 8]
    x = g.input("x", np.float32, shape) if is_planar else channels_last(g, shape, np.float32)
    check_plan(tmp_path, g.model(pool(g, x)), {"x": random(shape)}, tactic="stencil")


def test_a_large_window_gets_strips_and_one_without_overlap_does_not():
    (step,) = explain(depthwise([8, 56, 56, 96], [7, 7])[0], kiln_card="rtx5070")
    assert "stencil" in step["tactic"]
    g = Graph()
    apart = g.MaxPool(channels_last(g, [8, 56, 56, 96], np.float16), kernel_shape=[2, 2], strides=[2, 2])
    assert all("stencil" not in step["tactic"] for step in explain(g.model(apart), kiln_tactic_filter="stencil"))


@pytest.mark.parametrize("size", [(8, 8), (2, 8), (1, 8)])
def test_a_small_image_whose_strips_start_in_the_padding(tmp_path, size):
    g, shape = Graph(), [1, *size, 64]
    model = g.model(g.MaxPool(channels_last(g, shape, np.float16), kernel_shape=[3, 3], pads=[1] * 4))
    check_plan(tmp_path, model, {"x": random(shape, np.float16)})


def test_the_lines_of_a_strip_load_each_element_once(tmp_path):
    model, reference = depthwise([2, 8, 16, 96], [7, 7])
    check_plan(
        tmp_path, model, {"x": random([2, 8, 16, 96], np.float16)}, reference=reference, tactic="strip=8 lines=4"
    )
    (kernel,) = [path.read_text() for path in tmp_path.glob("plan*.ptx")]
    elements, weights, biases = (8 + 6) * (4 + 6), 7 * 7, 1
    assert kernel.count("ld.global") == elements + weights + biases
