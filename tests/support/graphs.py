"""Builds small ONNX models tersely."""

import itertools

import numpy as np
from onnx import helper, numpy_helper

_serial = itertools.count()  # shared, so that names in a body never clash with those around it


class Graph:
    """Each operator is a method that takes values and attributes, and returns its output's name.

    An operand may be a name, None for an omitted one, or an array, list or number, which becomes an initializer
    (Python floats as float32, integers as int64). `outputs=3` returns a list of names; `domain` and `name` are the
    node's. The attribute of a control-flow node is another Graph's `body(...)`.
    """

    def __init__(self, opset=21):
        self.opsets = {"": opset}
        self.inputs, self.initializers, self.nodes = [], [], []

    def input(self, name, dtype, shape):
        """A size may be a number, a name or None; a shape of None leaves the rank free."""
        self.inputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), shape))
        return name

    def constant(self, value, name=None):
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        name = name or f"constant{next(_serial)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def node(self, op_type, *operands, outputs=1, domain="", name=None, **attributes):
        inputs = ["" if x is None else x if isinstance(x, str) else self.constant(x) for x in operands]
        name = name or f"{op_type}{next(_serial)}"
        results = [f"{name}_{i}" for i in range(outputs)] if isinstance(outputs, int) else list(outputs)
        attributes = {k: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for k, v in attributes.items()}
        self.nodes.append(helper.make_node(op_type, inputs, results, name, domain=domain, **attributes))
        self.opsets.setdefault(domain, 1)
        return results[0] if len(results) == 1 else results

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *operands, **attributes: self.node(op_type, *operands, **attributes)

    def body(self, *outputs):
        """An output is a name, whose type ONNX Runtime infers, or (name, dtype, shape)."""
        declared = [
            helper.make_empty_tensor_value_info(output)
            if isinstance(output, str)
            else helper.make_tensor_value_info(output[0], onnx_type(output[1]), output[2])
            for output in outputs
        ]
        return helper.make_graph(self.nodes, f"graph{next(_serial)}", self.inputs, declared, self.initializers)

    def model(self, *outputs):
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]
        return helper.make_model(self.body(*outputs), opset_imports=opsets, ir_version=10)


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def field(number, content):
    """Of a protocol buffer, for what no library would write."""
    length, prefix = len(content), bytes([number << 3 | 2])
    while length > 127:
        prefix, length = prefix + bytes([length & 127 | 128]), length >> 7
    return prefix + bytes([length]) + content


def single_node(op_type, *operands, opset=21, constants=(), dynamic=True, **attributes):
    """A model of one node, and its feeds. Arrays become inputs, unless their position is in `constants`."""
    graph, feeds, names = Graph(opset), {}, []
    for position, operand in enumerate(operands):
        if isinstance(operand, np.ndarray) and position not in constants:
            feeds[f"x{position}"] = operand
            shape = [None] * operand.ndim if dynamic else operand.shape
            names.append(graph.input(f"x{position}", operand.dtype, shape))
        else:
            names.append(operand)
    results = graph.node(op_type, *names, **attributes)
    results = [results] if isinstance(results, str) else results
    return graph.model(*filter(None, results)), feeds
