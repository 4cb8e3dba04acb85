"""What each family of kernels counts for the cost model, against what the simulated driver executes."""

import ml_dtypes
import numpy as np
import pytest

from support import Graph, cuda, kiln_session, random, run_bound
from support.plans import explain
from support.quantized import BlockWeights

pytestmark = pytest.mark.simulator


def weights(*shape, dtype=np.float16, seed=0):
    return random(shape, dtype, seed=seed, scale=0.05)


def product(g, dtype=np.float16):
    return g.MatMul(g.input("x", dtype, [256, 512]), weights(512, 256, dtype=dtype))


def paired(g):
    x = g.input("x", np.float16, [256, 512])
    return g.Mul(g.Relu(g.MatMul(x, weights(512, 128))), g.MatMul(x, weights(512, 128, seed=1)))


def convolution(g, dtype=np.float16):
    return g.Conv(g.input("x", dtype, [1, 64, 32, 32]), weights(64, 64, 3, 3, dtype=dtype), pads=[1] * 4)


def attention(g, dtype=np.float16):
    query, key, value = (g.input(name, dtype, [2, 256, 64]) for name in "qkv")
    return g.MatMul(g.Softmax(g.MatMul(query, g.Transpose(key, perm=[0, 2, 1]))), value)


CASES = {
    "mma tile=128x128 split=1": product,
    "mma tile=64x64 warps=2x2x2 split=1": product,
    "mma tile=32x32 split=1": lambda g: product(g, np.float32),
    "mma tile=64x64 split=1": lambda g: product(g, ml_dtypes.bfloat16),
    "mma paired split=1": paired,
    "mma statistics": lambda g: g.Softmax(product(g)),
    "mma tile=128x64 split=1": convolution,
    "chain loops=1": lambda g: g.MatMul(
        g.Relu(g.MatMul(g.input("x", np.float16, [256, 64]), weights(64, 256))), weights(256, 64)
    ),
    "mma promoted split=1": product,
    "lines promoted": convolution,
    "mma promoted tile=128x128": lambda g: product(g, np.float32),
    "lines promoted filters=64": lambda g: convolution(g, np.float32),
    "mma promoted queries=64 keys=64": attention,
    "mma promoted queries=128 keys=32": lambda g: attention(g, np.float32),
    "mma promoted prescaled queries=64 keys=64": lambda g: attention(g, np.float32),
    "lines": convolution,
    "halo turns": convolution,
    "wgmma split=1": product,
    "mma queries=64 keys=64": attention,
    "wgmma queries=128": attention,
    "stream": lambda g: g.MatMul(g.input("x", np.float16, [2, 1024]), weights(1024, 512)),
    "stream warps=8": lambda g: BlockWeights(1024, 512).nbits(g, g.input("x", np.float16, [1, 1024])),
    "thin": lambda g: BlockWeights(1024, 512).nbits(g, g.input("x", np.float16, [16, 1024])),
    "int8": lambda g: BlockWeights(1024, 256).nbits(g, g.input("x", np.float16, [128, 1024]), accuracy_level=4),
    "threads_per_row=32": lambda g: g.Softmax(g.input("x", np.float16, [256, 512])),
    "vectors=1": lambda g: g.Relu(g.Add(*(g.input(name, np.float16, [256, 512]) for name in "xy"))),
}


@pytest.mark.needs_sm(90)
@pytest.mark.parametrize("tactic", CASES)
def test_counts_match_what_runs(tactic):
    g = Graph()
    model = g.model(CASES[tactic](g))
    options = {"kiln_tactic_filter": tactic} | ({"kiln_card": "rtx3060"} if "promoted" in tactic else {})
    planned = explain(model, **options)
    assert any(set(tactic.split()) <= set(step["tactic"].split()) for step in planned)
    session = kiln_session(model, kiln_specialize="eager", kiln_tuning=0, **options)
    types = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(bfloat16)": ml_dtypes.bfloat16}
    feeds = {value.name: random(value.shape, types[value.type]) for value in session.get_inputs()}
    run_bound(session, feeds)
    cuda.reset_counts()
    run_bound(session, feeds)

    executed = cuda.executed()
    counted = {key: sum(step["counts"][key] for step in planned) for key in executed}
    assert counted["multiply_adds"] == executed["multiply_adds"]
    # Padding is counted as if it were copied, and what a block finds in L1 is not counted.
    assert counted["global_bytes"] == pytest.approx(executed["global_bytes"], rel=0.2)
    # The count is of machine code, and the assembler folds away most of PTX's moves and address arithmetic.
    assert executed["instructions"] / 8 < counted["instructions"] < executed["instructions"] * 1.5
