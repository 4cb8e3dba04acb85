"""Sizes and arguments that make no sense are errors that name the node, and the session survives them."""

import numpy as np
import pytest
from operator_checks import floats, ints

from support import Graph, check, cpu_session, random, single_node

X = random([2, 3])
IMAGE = random([1, 2, 5, 5])
# An operator, good operands, the operands that replace them by position, and what the error must say.
CASES = [
    ("ConstantOfShape", [ints(2, 3)], {0: ints(2, -1)}, "would be -1"),
    ("ConstantOfShape", [ints(2, 3)], {0: ints(2**62, 4)}, f"would be {2**62}"),
    ("Expand", [X, ints(2, 3)], {1: ints(2, 4)}, "do not broadcast"),
    ("Tile", [X, ints(2, 3)], {1: ints(2, -3)}, "would be -3"),
    ("Tile", [X, ints(2, 3)], {1: ints(2)}, "1 repeats for rank 2"),
    ("Reshape", [X, ints(3, 2)], {1: ints(2**33, 2**31)}, "cannot reshape"),
    ("Reshape", [X, ints(3, 2)], {1: ints(2**63 - 1, 2**63 - 6)}, "size"),
    ("Range", [np.array(0), np.array(5), np.array(1)], {2: np.array(0)}, "step is zero"),
    ("Range", [np.array(0), np.array(5), np.array(1)], {1: np.array(2**62)}, "would be"),
    ("Pad", [X, ints(0, 1, 0, 1)], {1: ints(0, -2, 0, -2)}, "would be -1"),
    ("Slice", [X, ints(0), ints(2), ints(1), ints(1)], {4: ints(0)}, "step on axis 1 is zero"),
    ("Slice", [X, ints(0), ints(2), ints(1), ints(1)], {3: ints(2)}, "axis 2 is out of range"),
    ("Squeeze", [X[:1], ints(0)], {0: X}, "size 2, not 1"),
    ("MatMul", [X, X.T.copy()], {1: X}, "inner sizes differ: 3 and 2"),
    ("Conv", [IMAGE, random([3, 2, 3, 3])], {0: random([1, 4, 5, 5])}, "4 channels, and the weights need 2"),
    ("Conv", [IMAGE, random([3, 2, 3, 3])], {0: random([1, 2, 5, 1])}, "1 is too small for a window of 3"),
    ("Resize", [IMAGE, None, floats(1, 1, 2, 2)], {2: floats(1, 1, 0, 2)}, "axis 2 is not positive"),
    ("Resize", [IMAGE, None, floats(1, 1, 2, 2)], {2: floats(1, 1, np.nan, 2)}, "axis 2 is not positive"),
    ("Resize", [IMAGE, None, floats(1, 1, 2, 2)], {2: floats(1, 1, np.inf, 2)}, "would be"),
    ("Resize", [IMAGE, None, None, [1, 2, 3, 3]], {0: IMAGE[:, :, :0]}, "empty axis"),
    ("LayerNormalization", [X, random([3])], {1: random([4])}, "does not broadcast"),
    ("ArgMax", [X], {0: X[:0]}, "empty"),
    ("OneHot", [ints(1), ints(3), floats(0, 1)], {1: ints()}, "0 elements"),
]


@pytest.mark.parametrize(("op_type", "operands", "changes", "message"), CASES, ids=[case[0] for case in CASES])
def test_bad_operands(op_type, operands, changes, message):
    model, feeds = single_node(op_type, *operands, name="culprit")
    session = check(model, feeds)
    with pytest.raises(Exception, match=f"INVALID_ARGUMENT.*'culprit'.*{message}"):
        session.run(None, {**feeds, **{f"x{position}": x for position, x in changes.items()}})
    np.testing.assert_allclose(session.run(None, feeds)[0], cpu_session(model).run(None, feeds)[0], atol=1e-5)


@pytest.mark.parametrize("sizes", [(2**32, 2**32), (2**40, 2**24), (2**31, 2**31)])
def test_a_tensor_whose_size_overflows(sizes):
    g = Graph()
    large = g.Expand(g.input("x", np.float32, []), g.input("sizes", np.int64, [2]))
    feeds = {"x": np.array(1, np.float32), "sizes": ints(2, 3)}
    session = check(g.model(g.Slice(g.CumSum(large, 0), [0, 0], [2, 2])), feeds)
    with pytest.raises(Exception, match="Expand.*too large"):
        session.run(None, {**feeds, "sizes": ints(*sizes)})
    np.testing.assert_array_equal(session.run(None, feeds)[0], [[1, 1], [2, 2]])


@pytest.mark.parametrize("side", [2**14, 2**16], ids=["too many", "wraps to zero"])
def test_sizes_of_inputs_whose_product_overflows(side):
    g = Graph()
    x = g.input("x", np.uint8, [None])
    spread = [g.Cast(g.Reshape(x, [-1] + [1] * rank), to=1) for rank in range(4)]
    session = check(g.model(g.ReduceSum(g.Sum(*spread, name="culprit"))), {"x": np.ones(3, np.uint8)})
    with pytest.raises(Exception, match=f"INVALID_ARGUMENT.*'culprit'.*{side}.*too large"):
        session.run(None, {"x": np.ones(side, np.uint8)})
    assert session.run(None, {"x": np.ones(2, np.uint8)})[0] == 64


def test_a_rank_beyond_the_limit():
    model, feeds = single_node("Reshape", X, ints(3, 2), name="culprit")
    session = check(model, feeds, {**feeds, "x1": ints(6, *[1] * 23)})
    with pytest.raises(Exception, match="'culprit'.*rank 25, and the limit is 24"):
        session.run(None, {**feeds, "x1": ints(6, *[1] * 24)})
