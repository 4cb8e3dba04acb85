"""Helpers that all Python tests share.

g = Graph()
x = g.input("x", np.float16, ["n", 8])
model = g.model(g.Relu(g.MatMul(x, random([8, 4], np.float16))))
check(model, {"x": random([3, 8], np.float16)})
"""

from .compare import assert_close, assert_outputs_close, check, random
from .device import is_simulated
from .graphs import Graph, single_node
from .processes import run_python
from .sessions import cpu_session, empty_on_device, from_device, kiln_session, partitions, run, run_bound, to_device

__all__ = [
    "Graph",
    "assert_close",
    "assert_outputs_close",
    "check",
    "cpu_session",
    "empty_on_device",
    "from_device",
    "is_simulated",
    "kiln_session",
    "partitions",
    "random",
    "run",
    "run_bound",
    "run_python",
    "single_node",
    "to_device",
]
