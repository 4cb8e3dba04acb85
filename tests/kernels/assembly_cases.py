"""Dumps the PTX of every kernel family for the GPU that this process sees, without running any of it."""

import numpy as np

from support import Graph, kiln_session, random, single_node


def linear(dtype, rows, columns, depth):
    g = Graph()
    product = g.MatMul(g.input("x", dtype, [rows, depth]), np.ones([depth, columns], dtype))
    return g.model(g.Add(g.Gelu(g.Add(product, random([columns], dtype))), g.input("residual", dtype, [rows, columns])))


def convolution(dtype, shape, filters, stride):
    g = Graph()
    x = g.input("x", dtype, shape)
    y = g.Conv(
        x, np.ones([filters, shape[1], 3, 3], dtype), random([filters], dtype), pads=[1] * 4, strides=[stride] * 2
    )
    return g.model(g.Transpose(g.Relu(y), perm=[0, 2, 3, 1]))


def attention(dtype, shape):
    g = Graph()
    q, k, v = (g.input(name, dtype, shape) for name in "qkv")
    return g.model(g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), axis=-1), v))


def other_families():
    x = random([64, 300])
    yield single_node("Softmax", x, dynamic=False)[0]
    yield single_node("ReduceMax", x, [0], dynamic=False)[0]
    yield single_node("Tanh", x, dynamic=False)[0]
    yield single_node("CumSum", x, 1, dynamic=False)[0]
    yield single_node("TopK", x, [5], outputs=2, dynamic=False)[0]
    yield single_node("ScatterElements", x, np.zeros([1, 300], np.int64), x[:1], reduction="add", dynamic=False)[0]
    yield single_node("NonZero", x, dynamic=False)[0]
    yield single_node("NonMaxSuppression", random([1, 50, 4]), random([1, 2, 50]), [9], dynamic=False)[0]
    yield single_node("GRU", random([4, 2, 8]), random([1, 48, 8]), random([1, 48, 16]), hidden_size=16, dynamic=False)[
        0
    ]


def dump(folder, full):
    for dtype in [np.float16, np.float32] if full else [np.float16]:
        models = [
            linear(dtype, 4096, 1024, 512),
            linear(dtype, 100, 96, 1536),
            convolution(dtype, [8, 64, 64, 64], 128, 1),
            convolution(dtype, [8, 64, 56, 56], 128, 2),
            attention(dtype, [4, 8, 1000, 64]),
            attention(dtype, [4, 8, 512, 128]),
        ]
        for model in models:
            for mode in ["eager", "none"] if full else ["eager"]:
                kiln_session(model, kiln_dump_dir=folder, kiln_specialize=mode, kiln_tuning=0)
    half_sums = {"kiln_precision": "fp16_accumulate", "kiln_tactic_filter": "sums=fp16", "kiln_specialize": "none"}
    kiln_session(linear(np.float16, 4096, 1024, 512), kiln_dump_dir=folder, **half_sums)
    for model in other_families():
        kiln_session(model, kiln_dump_dir=folder, kiln_specialize="none")
