import ml_dtypes
import numpy as np
import pytest

from support.compare import check, random
from support.graphs import single_node
from support.sessions import kiln_session


def top_k(axis=-1, largest=1):
    def reference(x0, x1):
        ranks = np.unique(x0, return_inverse=True)[1].reshape(x0.shape)
        positions = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(x1[0]), axis)
        return np.take_along_axis(x0, positions, axis), positions

    return reference


def check_top_k(cases, plan, **attributes):
    feeds = [{"x0": x, "x1": np.array([k])} for x, k in cases]
    model, _ = single_node("TopK", *feeds[0].values(), outputs=2, opset=24, **attributes)
    check(model, *feeds, reference=top_k(**attributes), tolerance=0, **plan)


def test_short_rows(plan):
    sizes = [
        (300, 1, 1),
        (70, 2, 2),
        (40, 7, 3),
        (33, 9, 9),
        (9, 255, 5),
        (9, 256, 256),
        (3, 257, 257),
        (0, 4, 2),
        (2, 4, 0),
    ]
    check_top_k([(random((rows, length), np.int32), k) for rows, length, k in sizes], plan)


@pytest.mark.parametrize("largest", [0, 1])
def test_long_rows_around_every_tile_edge(plan, largest):
    sizes = [(1024, 1024), (1025, 1025), (2047, 1), (2048, 2048), (2049, 2049), (4097, 50), (8192, 3000), (8193, 8193)]
    check_top_k([(random((2, length)), k) for length, k in sizes], plan, largest=largest)


def test_several_merge_passes_keep_ties_in_order(plan):
    x = random((1, 33000), np.int32, low=-20, high=20)
    check_top_k([(x, 7), (x, 1025), (x, 33000)], plan)


@pytest.mark.parametrize("k", [50, pytest.param(1024, marks=pytest.mark.full)])
def test_a_block_streams_many_tiles(k):
    """Rising values are the worst case: every element displaces one that was kept."""
    x = random((3, 300001))
    x[0, :20000] = np.arange(20000)
    check_top_k([(x, k)], {})


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64])
def test_integer_extremes(dtype):
    limits = np.iinfo(dtype)
    x = np.resize(np.array([limits.max, limits.min, 0, 1, limits.max - 1], dtype), (1, 2500))
    for largest in (0, 1):
        check_top_k([(x[:, :11], 11), (x, 2500)], {}, largest=largest)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_nan_is_largest_and_zeros_are_equal(dtype):
    x = np.resize(np.array([0.0, np.nan, -0.0, np.inf, -1.5, -np.inf, -np.nan, 2.5]), (1, 2100)).astype(dtype)
    for largest in (0, 1):
        check_top_k([(x[:, :19], 19), (x, 2100)], {}, largest=largest)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_axes(axis):
    check(*single_node("TopK", random((5, 6, 7)), [3], axis=axis, outputs=2))


def test_k_as_an_attribute():
    check(*single_node("TopK", random((5, 6)), k=2, outputs=2, opset=9))


@pytest.mark.parametrize("k, message", [(7, "k is 7, but the axis has only 6"), (-1, "k would be -1")])
def test_an_impossible_k_is_an_error(k, message):
    model, feeds = single_node("TopK", random((5, 6)), np.array([k]), outputs=2)
    with pytest.raises(Exception, match=message):
        kiln_session(model).run(None, feeds)


def unique(axis, is_sorted):
    def reference(x0):
        values, firsts, inverse, counts = np.unique(x0, True, True, True, axis)
        order = np.arange(len(firsts)) if is_sorted else np.argsort(firsts)
        return values.take(order, axis or 0), firsts[order], np.argsort(order)[inverse.ravel()], counts[order]

    return reference


@pytest.mark.parametrize("is_sorted", [0, 1])
def test_unique_elements(plan, is_sorted):
    arrays = [
        random(shape, np.int64, high=high).astype(np.float32) for shape, high in [((3, 5), -95), ((50, 90), 3000)]
    ]
    arrays += [np.zeros((0, 3), np.float32), np.array([[np.nan, 1, np.nan, 1]], np.float32)]
    model, _ = single_node("Unique", arrays[0], sorted=is_sorted, outputs=4)
    check(model, *({"x0": x} for x in arrays), reference=unique(None, is_sorted), tolerance=0, **plan)


@pytest.mark.parametrize("axis, is_sorted", [(0, 1), (1, 0), (-1, 1)])
def test_unique_slices(axis, is_sorted):
    arrays = [
        np.moveaxis(random(shape, np.int8, low=-1, high=1), 0, axis).copy()
        for shape in [(90, 1, 1), (90, 1, 5), (70, 3, 2)]
    ]
    model, _ = single_node("Unique", arrays[0], axis=axis, sorted=is_sorted, outputs=4)
    check(model, *({"x0": x} for x in arrays), reference=unique(axis, is_sorted))
