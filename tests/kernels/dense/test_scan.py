import ml_dtypes
import numpy as np
import pytest

from support.compare import check, random
from support.graphs import single_node


def running(accumulate, identity, axis, exclusive=0, reverse=0):
    def reference(x0):
        x = np.moveaxis(x0, axis, 0)[:: -1 if reverse else 1]
        y = accumulate(x, axis=0, dtype=x.dtype)
        if exclusive and len(y):
            y = np.concatenate([np.full_like(y[:1], identity), y[:-1]])
        return np.moveaxis(y[:: -1 if reverse else 1], 0, axis)

    return reference


def check_sums(shapes, axis, dtype, plan, **attributes):
    feeds = [{"x0": random(shape, dtype)} for shape in shapes]
    model, _ = single_node("CumSum", feeds[0]["x0"], axis, **attributes)
    check(model, *feeds, reference=running(np.cumsum, 0, axis, **attributes), **plan)


@pytest.mark.parametrize("exclusive, reverse", [(0, 0), (1, 0), (0, 1), (1, 1)])
def test_rows_around_every_tile_edge(plan, exclusive, reverse):
    lengths = [0, 1, 3, 4, 5, 127, 128, 129, 1023, 1024, 1028, 2048, 4097, 8200, 20001]
    shapes = [(3, n) for n in lengths] + [(0, 5), (300, 7), (1, 70000)]
    check_sums(shapes, 1, np.int32, plan, exclusive=exclusive, reverse=reverse)


@pytest.mark.parametrize("exclusive, reverse", [(0, 0), (1, 1)])
def test_columns_around_every_tile_edge(plan, exclusive, reverse):
    shapes = [(2, 1, 2), (2, 9, 3), (1, 63, 32), (3, 64, 33), (1, 65, 300), (1, 257, 31), (2, 9001, 2), (2, 3, 0)]
    check_sums(shapes, -2, np.int64, plan, exclusive=exclusive, reverse=reverse)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.uint32, np.uint64])
def test_types(dtype):
    check_sums([(2, 40), (1, 9000)], 1, dtype, {})


def test_the_axis_may_be_an_input():
    x = random((3, 4, 5))
    model, _ = single_node("CumSum", x, np.array(0))
    check(model, *({"x0": x, "x1": np.array(axis)} for axis in (0, -1, 1)))


@pytest.mark.parametrize("exclusive", [0, 1])
def test_products(exclusive):
    model, feeds = single_node("CumProd", 2 * random((2, 6000), np.int64) + 1, 1, exclusive=exclusive, opset=26)
    check(model, feeds, reference=running(np.cumprod, 1, 1, exclusive))


def test_infinity_and_nan_affect_only_what_follows():
    x = random((2, 9000))
    x[0, 5000], x[0, 7000], x[1, 3] = np.inf, -np.inf, np.nan
    check(*single_node("CumSum", x, 1, exclusive=1))
