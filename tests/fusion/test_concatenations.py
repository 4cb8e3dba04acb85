"""A concatenation shares its buffer with its parts, and a tensor with its slices."""

import numpy as np
import pytest
from layers import channels_last, check_block, image, model_of

from support.plans import explain, steps


def dense_block(width, growth, batch=2, last_size=3):
    def block(g):
        features = [g.conv(g.Transpose(g.tensor("x", batch, 9, 18, 8), perm=[0, 3, 1, 2]), 8, width, 3)]
        for layer in range(3):
            joined = g.Concat(*features, axis=1) if layer else features[0]
            features.append(g.LeakyRelu(g.conv(joined, width + layer * growth, growth, 3 if layer < 2 else last_size)))
        return g.Add(features[0], g.conv(g.Concat(*features, axis=1), width + 3 * growth, width, 3))

    return block


def split_block(width, size=3, height=9):
    """Half of the channels go through two bottlenecks, and all that is made on the way is joined."""

    def block(g):
        parts = list(g.halves(g.silu(g.conv(image(g, 1, height, 18, 8), 8, 2 * width, 3)), 1))
        for _ in range(2):
            parts.append(g.Add(parts[-1], g.conv(g.silu(g.conv(parts[-1], width, width, size)), width, width, 3)))
        return channels_last(g, g.conv(g.Concat(*parts, axis=1), 4 * width, 16, 3))

    return block


each_tactic = pytest.mark.parametrize(
    "tactic",
    [
        "mma",
        pytest.param("lines", marks=pytest.mark.needs_sm(80)),
        pytest.param("wgmma", marks=pytest.mark.needs_sm(90)),
        pytest.param("halo", marks=pytest.mark.needs_sm(90)),
    ],
)


@each_tactic
@pytest.mark.parametrize("size", [1, 3])
def test_each_kernel_reads_the_middle_of_a_wider_tensor(tmp_path, tactic, size):
    assert "pointwise" not in check_block(tmp_path, split_block(64, size), tactic=tactic, tolerance=4e-3)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("width", [4, 8, 24, 48])
def test_narrow_slices(tmp_path, dtype, width):
    check_block(tmp_path, split_block(width), dtype=dtype, tolerance=4e-3)


def test_a_wavefront_waits_for_the_part_that_it_reads(tmp_path):
    def block(g):
        x = g.silu(g.conv(image(g, 1, 96, 32, 16), 16, 32, 3))
        return channels_last(g, g.conv(g.Slice(x, [48], [96], [2]), 32, 16, 3)), channels_last(g, g.conv(x, 32, 16, 3))

    assert check_block(tmp_path, block, tactic="wavefront", tolerance=4e-3) == ["conv"] * 3
    assert all("wavefront" in tactic for _, tactic in steps(tmp_path))


@pytest.mark.parametrize("axis", [0, 1, 2, 3])
@pytest.mark.parametrize(("first", "end"), [(0, 16), (16, 32), (8, 24), (1, 31)])
def test_a_crop_is_read_as_if_nothing_lay_around_it(tmp_path, axis, first, end):
    def block(g):
        shape = [32 if each == axis else size for each, size in enumerate([2, 32, 5, 6])]
        x = g.conv(image(g, shape[0], *shape[2:], 8), 8, 32, 3)
        crop = g.Slice(x, [first], [end], [axis])
        y = g.conv(crop, end - first if axis == 1 else 32, 16, 3)
        return g.ReduceMax(x, [1]), y, g.MaxPool(crop, kernel_shape=[3, 3], pads=[1] * 4)

    check_block(tmp_path, block, tolerance=4e-3)


@each_tactic
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 1, 3, 2]])
def test_every_other_pixel_is_read_in_place(tmp_path, tactic, order):
    def block(g):
        x = g.silu(g.conv(image(g, 2, 20, 36, 8), 8, 64, 3))
        sparse = g.Transpose(g.Slice(x, [1, 0], [20, 36], [2, 3], [2, 2]), perm=order)
        return tuple(channels_last(g, g.conv(each, 64, 64, 3)) for each in (x, sparse))

    assert "pointwise" not in check_block(tmp_path, block, tactic=tactic, tolerance=4e-3)


def test_heads_are_sampled_where_their_projection_lies(tmp_path):
    def block(g):
        values = g.linear(g.tensor("x", 8 * 8 + 4 * 4, 32), 32, 4 * 16)
        grid, samples = g.tensor("grid", 4, 5, 3, 2), []
        for first, size in ((0, 8), (64, 4)):
            heads = g.Reshape(g.Slice(g.Relu(values), [first], [first + size * size]), [size, size, 4, 16])
            samples.append(g.GridSample(g.Transpose(heads, perm=[2, 3, 0, 1]), grid))
        return g.Add(*samples)

    assert check_block(tmp_path, block) == ["matmul", "pointwise"]


def test_a_bottleneck_is_stored_once():
    planned = explain(model_of(split_block(64)), kiln_card="rtx3060", kiln_disabled_tactics="overlapped")
    assert [len(step["results"]) for step in planned[1:]] == [1] * 5


@each_tactic
@pytest.mark.parametrize("last_size", [1, 3])
def test_each_kernel_reads_the_beginning_of_a_wider_tensor(tmp_path, tactic, last_size):
    check_block(tmp_path, dense_block(64, 32, last_size=last_size), tactic=tactic)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("width", "growth"), [(16, 16), (8, 24)])
def test_free_sizes_and_narrow_parts(tmp_path, dtype, width, growth):
    check_block(tmp_path, dense_block(width, growth, "batch"), dtype=dtype, specialize=False)


@pytest.mark.parametrize("last_size", [1, 3])
def test_each_feature_is_stored_once(last_size):
    planned = explain(model_of(dense_block(64, 32, last_size=last_size)), kiln_card="rtx3060")
    assert [len(step["results"]) for step in planned] == [1] * 5


def test_a_pooled_part_does_not_overwrite_another_concatenation(tmp_path):
    def block(g):
        shared, other = g.linear(g.tensor("v", 4, 16), 16, 32), g.linear(g.tensor("u", 4, 24), 24, 64)
        long = g.Concat(shared, other, axis=1)
        x = g.Add(g.tensor("x", 4, 16, 16, 16), g.Reshape(g.linear(long, 96, 16), [4, 1, 1, 16]))
        pooled = g.ReduceMax(g.conv(g.Transpose(x, perm=[0, 3, 1, 2]), 16, 32, 3), [2, 3], keepdims=0)
        return g.Add(long, g.linear(g.Concat(shared, pooled, axis=1), 64, 96))

    check_block(tmp_path, block, tactic="totals")
