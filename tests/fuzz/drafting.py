"""A random model while it grows. Each node is run as it is added, which gives its shapes and tests its validity."""

import contextlib
import dataclasses

import ml_dtypes
import numpy as np
import onnxruntime as ort
from onnx import helper, numpy_helper

from support.graphs import onnx_type
from support.sessions import cpu_session

OPSET = 22
RUNS = 2  # sets of feeds, which differ in the dynamic sizes
SIZES = [1, 1, 2, 3, 3, 4, 5, 7, 8, 8, 9, 12, 16, 16, 17, 24, 31, 32, 33, 40, 64, 65, 72, 130]
LARGE_SIZES = [96, 128, 197, 256, 384, 520, 1024, 1031, 4096, 9001, 40_000]
ROUNDING = 2.0**-11  # of fp16 and TF32
TOLERANCE = 1.5e-2  # at that rounding
BFLOAT16_COARSENESS = 8  # how many times as large its rounding is
KEEPS_ITS_TYPE = "fp32_"  # the prefix of constants that stay fp32 in an fp16 model

# These give the same bits everywhere, so a comparison of their results cannot go either way.
EXACT = {
    *("Compress", "Equal", "NonZero", "Range", "Size"),
    *("Abs", "ArgMax", "ArgMin", "Cast", "Clip", "Concat", "DepthToSpace", "Expand", "Flatten", "Floor", "Gather"),
    *("GatherElements", "Greater", "Identity", "Max", "MaxPool", "Min", "Neg", "Pad", "ReduceMax", "ReduceMin", "Relu"),
    *("Reshape", "Shape", "Slice", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Trilu", "Unsqueeze", "Where"),
}
# The CPU provider crashes on these, or leaves their output unwritten, when an operand is empty.
NEEDS_ELEMENTS = {"Conv", "ConvTranspose", "Einsum", "InstanceNormalization", "Resize", "ScatterND"}


class Unsuitable(Exception):
    """The step that was tried does not fit its operand."""


def require(condition):
    if not condition:
        raise Unsuitable


def bodies_of(node):
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def names_read_by(node):
    """With those that its bodies take from around them."""
    names = dict.fromkeys(filter(None, node.input))
    for body in bodies_of(node):
        own = {x.name for x in body.input} | {name for inner in body.node for name in inner.output}
        names |= dict.fromkeys(name for inner in body.node for name in names_read_by(inner) if name not in own)
    return list(names)


def make_model(nodes, inputs, outputs, initializers=()):
    graph = helper.make_graph(
        nodes, "random", inputs, [helper.make_empty_tensor_value_info(name) for name in outputs], initializers
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)


@dataclasses.dataclass(eq=False)
class Value:
    name: str
    arrays: list  # one for each run
    noisy: list  # the same, had every operand on the way been disturbed by a rounding error
    is_exact: bool = True
    tolerance: float = TOLERANCE

    @property
    def shape(self):
        """A size is a number if it is the same in all runs, and a tuple otherwise."""
        return [sizes[0] if len(set(sizes)) == 1 else sizes for sizes in zip(*(x.shape for x in self.arrays))]

    @property
    def rank(self):
        return self.arrays[0].ndim

    def is_well_behaved(self):
        """Whether any right implementation must stay well within the tolerance."""
        for x, noisy in zip(self.arrays, self.noisy):
            if x.size == 0 and x.dtype == np.float32:
                continue
            if x.dtype != np.float32 or not x.any() or not 1e-2 < np.abs(x).max() < 200:
                return False
            typical = np.quantile(np.abs(x[x != 0]), 0.75, method="lower")
            if typical < 1e-3 or not (np.abs(noisy - x) <= self.tolerance / 4 * (np.abs(x) + typical)).all():
                return False
        return True


class Draft:
    """Operators are methods, as in support.graphs.Graph. All floats are fp32 values that `half_type` can hold."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.dynamic_share = self.choose([0, 0.3, 0.6])
        self.is_large = self.chance(0.15)  # enough for kernels to split their work
        self.most_elements = 150_000 if self.is_large else 30_000
        self.is_bfloat16 = self.chance(0.2)
        self.half_type = ml_dtypes.bfloat16 if self.is_bfloat16 else np.float16
        coarseness = BFLOAT16_COARSENESS if self.is_bfloat16 else 1
        self.rounding, self.tolerance = ROUNDING * coarseness, TOLERANCE * coarseness
        self.nodes, self.inputs, self.initializers, self.made = [], [], [], []
        self.values = {}  # by name
        self.feeds = {}
        self.pool = []  # what later steps may use
        self._serial = 0

    def choose(self, options):
        return options[self.random.integers(len(options))]

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def between(self, low, high):
        require(low <= high)
        return int(self.random.integers(low, high + 1))

    def size(self, most=130, dynamic=False):
        sizes = [size for size in SIZES if size <= most]
        if self.is_large and self.chance():
            sizes = [size for size in SIZES + LARGE_SIZES if most / 2 <= size <= most**2.2]
        if not dynamic or not self.chance(self.dynamic_share):
            return self.choose(sizes)
        return (self.choose(sizes), 0 if self.chance(0.06) else self.choose(sizes))

    def normal(self, shape, scale=1.0):
        require(np.prod(shape) <= 4 * self.most_elements)
        return np.asarray(self.random.standard_normal(shape) * scale).astype(self.half_type).astype(np.float32)

    def input(self, shape, fill=None):
        shapes = [[size if isinstance(size, int) else size[run] for size in shape] for run in range(RUNS)]
        require(max(map(np.prod, shapes)) <= self.most_elements)
        arrays = [np.asarray((fill or self.normal)(sizes)) for sizes in shapes]
        name = self.name("x")
        declared = [
            size if isinstance(size, int) and not self.chance(self.dynamic_share / 4) else None for size in shape
        ]
        self.inputs.append(helper.make_tensor_value_info(name, onnx_type(arrays[0].dtype), declared))
        self.feeds[name] = arrays
        return self._made(Value(name, arrays, arrays))

    def constant(self, value, prefix="c"):
        array = np.asarray(value)
        if array.dtype.kind == "f":
            array = array.astype(self.half_type).astype(np.float32)
        name = self.name(prefix)
        self.initializers.append(numpy_helper.from_array(array, name))
        self.values[name] = Value(name, [array] * RUNS, [array] * RUNS)
        return self.values[name]

    def weight(self, shape, scale=1.0):
        """Now and then it is an input instead."""
        require(all(isinstance(size, int) for size in shape))
        if self.chance(0.1):
            return self.input(shape, lambda sizes: self.normal(sizes, scale))
        if len(shape) >= 2 and self.chance(0.15):  # or computed from constants
            return self.Mul(self.Transpose(self.normal(shape[::-1], scale)), self.normal(shape[-1:], 0.2) + 1)
        return self.constant(self.normal(shape, scale))

    def node(self, op_type, *operands, outputs=1, **attributes):
        values = [x if x is None or isinstance(x, Value) else self.constant(x) for x in operands]
        names = [self.name(op_type.lower()) for _ in range(outputs)]
        node = helper.make_node(op_type, [x.name if x else "" for x in values], names, names[0], **attributes)
        require(not self.is_bfloat16 or op_type not in ("Compress", "Einsum", "TopK"))  # which this opset lacks for it
        results = list(map(self._made, self._evaluate(node, self.values)))
        self.nodes.append(node)
        return results[0] if outputs == 1 else results

    def add_worked_out(self, op_type, operands, results, **attributes):
        """Adds a node whose results the caller knows. One that is not a tensor is just a name."""
        names = [x if isinstance(x, str) else self._made(x).name for x in results]
        require(all(y.size <= 2 * self.most_elements for x in results if isinstance(x, Value) for y in x.arrays))
        self.nodes.append(helper.make_node(op_type, operands, names, names[0], **attributes))

    def stand_in(self, x):
        """An input of a body, which first has the value x."""
        name = self.name("carried")
        self.values[name] = dataclasses.replace(x, name=name, is_exact=False)
        return self.values[name]

    @contextlib.contextmanager
    def inside_body(self):
        """The nodes that are added meanwhile end up in the list that this gives, and their results out of reach."""
        nodes, first_node, first_value = [], len(self.nodes), len(self.made)
        yield nodes
        nodes += self.nodes[first_node:]
        del self.nodes[first_node:]
        self.made[first_value:] = [x for x in self.made[first_value:] if x.name in self.feeds]

    def replay(self, nodes, given):
        """All values by name, after running a body's nodes with other inputs."""
        require(all(node.op_type != "SequenceEmpty" for node in nodes))
        values = self.values | given
        for node in nodes:
            values |= {x.name: x for x in self._evaluate(node, values)}
        return values

    def _evaluate(self, node, values):
        op_type, names = node.op_type, list(node.output)
        given = {name: values[name] for name in names_read_by(node)}
        inputs = [helper.make_tensor_value_info(name, onnx_type(x.arrays[0].dtype), None) for name, x in given.items()]
        require(op_type not in NEEDS_ELEMENTS or all(x.arrays[-1].size for x in given.values()))
        disturb = np.asarray if op_type in EXACT else self._disturb
        try:
            session, quiet = cpu_session(make_model([node], inputs, names), quiet=True), ort.RunOptions()
            quiet.log_severity_level = 4
            exact = [
                session.run(None, {name: x.arrays[run] for name, x in given.items()}, quiet) for run in range(RUNS)
            ]
            require(all(y.size for y in exact[0]))
            require(all(y.size <= 2 * self.most_elements for results in exact for y in results))
            noisy = [
                session.run(
                    None,
                    {
                        name: x.noisy[run] if name.startswith(KEEPS_ITS_TYPE) else disturb(x.noisy[run])
                        for name, x in given.items()
                    },
                )
                for run in range(RUNS)
            ]
        except Exception as error:
            raise Unsuitable from error
        if op_type in ("Sigmoid", "Gelu"):  # in 16 bits, their error is partly absolute
            for (y,), x in zip(noisy, values[node.input[0]].arrays):
                y += ROUNDING / 2 * (np.minimum(np.abs(x), 8) if op_type == "Gelu" else 1)
        is_exact = op_type in EXACT and all(x.is_exact for x in given.values())
        return [
            Value(name, [y[n] for y in exact], [y[n] for y in noisy], is_exact, self.tolerance)
            for n, name in enumerate(names)
        ]

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *operands, **attributes: self.node(op_type, *operands, **attributes)

    def attempt(self, step, *operands):
        """Adds a step and returns its result, or leaves the draft as it was and returns None."""
        lists = [self.nodes, self.inputs, self.initializers, self.made]
        lengths = [len(items) for items in lists]
        try:
            result = step(self, *operands)
            require(result.is_well_behaved())
        except Unsuitable:
            for items, length in zip(lists, lengths):
                del items[length:]
            return None
        # Using what lies inside a pattern tests that matching it leaves such values intact.
        inside = [x for x in self.made[lengths[-1] :] if x is not result and self.chance(0.3)]
        self.pool += [*filter(Value.is_well_behaved, inside), result]
        return result

    def _disturb(self, x):
        if x.dtype != np.float32 or x.size == 1:
            return x
        return (x * (1 + self.rounding * self.random.uniform(-1, 1, x.shape))).astype(np.float32)

    def _made(self, value):
        value.tolerance = self.tolerance
        self.values[value.name] = value
        self.made.append(value)
        return value

    def name(self, prefix):
        self._serial += 1
        return f"{prefix}{self._serial}"
