"""What random graphs once found, at its smallest."""

import numpy as np
import pytest
from onnx import TensorProto

from support.compare import check, random
from support.graphs import Graph
from support.sessions import kiln_session


@pytest.mark.parametrize("specialize", ["none", "eager"])
def test_a_product_whose_only_row_is_dropped(specialize):
    graph = Graph()
    rows = graph.Compress(graph.input("x", np.float32, [1, 1, 13]), graph.input("keep", np.bool_, [1]), axis=0)
    model = graph.model(graph.MatMul(rows, random((13, 12))))
    feeds = [{"x": random((1, 1, 13)), "keep": np.array([keep])} for keep in (True, False)]
    check(model, *feeds, kiln_specialize=specialize, kiln_fusion="0")


@pytest.mark.parametrize("op_type", ["Tanh", "Erf", "Gelu"])
def test_the_fast_tanh_assembles_for_every_target(op_type, target_sm):
    graph = Graph()
    model = graph.model(graph.node(op_type, graph.input("x", np.float16, [40])))
    check(model, {"x": random((40,), np.float16)}, nv_target_sm=target_sm)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_maximum_equals_one_of_its_elements(axis):
    graph = Graph()
    x = graph.input("x", np.float16, [16, 40])
    y = graph.Mul(x, graph.Sigmoid(x))
    peaks = graph.Cast(graph.Equal(y, graph.ReduceMax(y, [axis])), to=TensorProto.FLOAT16)
    (found,) = kiln_session(graph.model(peaks)).run(None, {"x": random((16, 40), np.float16)})
    assert found.any(axis).all()


@pytest.mark.parametrize("fusion", ["0", "1"])
def test_a_maximum_equals_an_element_that_was_computed_in_a_wider_type(fusion):
    graph = Graph()
    y = graph.Resize(graph.input("x", np.float16, [None, 2, 5, 9]), None, [1.0, 1.0, 2.0, 2.0], mode="linear")
    peaks = graph.Cast(graph.Equal(y, graph.ReduceMax(y, [2])), to=TensorProto.FLOAT16)
    session = kiln_session(graph.model(peaks), kiln_fusion=fusion)
    assert session.run(None, {"x": random((3, 2, 5, 9), np.float16)})[0].any(2).all()


def test_an_empty_batch_is_pooled_over_a_length_that_depends_on_data(capfd):
    graph = Graph()
    places = graph.Squeeze(graph.NonZero(graph.input("keep", np.bool_, [None])), [0])
    picked = graph.Gather(graph.input("x", np.float32, [None, 16, 8, None]), places, axis=3)
    model = graph.model(picked, graph.GlobalAveragePool(picked))
    session = kiln_session(model, kiln_specialize="eager", optimize=False)
    outputs = session.run(None, {"x": random((0, 16, 8, 5)), "keep": np.arange(5) < 3})
    assert [each.shape for each in outputs] == [(0, 16, 8, 3), (0, 16, 1, 1)]
    assert "could not be made" not in capfd.readouterr().err
