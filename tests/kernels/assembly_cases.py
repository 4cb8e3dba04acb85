"""Dumps the PTX of every kernel family for the GPU that this process sees, without running any of it."""

import ml_dtypes as ml
import numpy as np
from onnx import TensorProto
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed
from test_cache_forms import Decoder
from test_experts import Experts
from test_linear_attention import conv_layer, linear_layer

from support import Graph, kiln_session, random, single_node
from support.quantized import BlockWeights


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


def quantized_linear(dtype):
    g = Graph()
    scale, zero = np.float16(0.1), np.zeros([], dtype)
    x = g.DequantizeLinear(g.input("x", dtype, [4096, 512]), scale, zero)
    y = g.MatMul(x, g.DequantizeLinear(np.ones([512, 1024], dtype), random([1024], np.float16), axis=1))
    return g.model(g.QuantizeLinear(g.Gelu(g.Add(y, random([1024], np.float16))), scale, zero))


def block_scaled_product(dtype, scale_type, block):
    g = Graph(24)

    def operand(name):
        scales = g.Cast(g.input(f"{name}_scales", scale_type, [2048, 512 // block]), to=TensorProto.FLOAT16)
        return g.DequantizeLinear(g.input(name, dtype, [2048, 512]), scales, axis=1, block_size=block)

    return g.model(g.Gemm(operand("a"), operand("b"), transB=1))


def dump_quantized(folder):
    options = {"kiln_dump_dir": folder, "kiln_specialize": "eager", "kiln_tuning": 0, "optimize": False}
    for dtype in (np.int8, ml.float8_e4m3fn):
        kiln_session(quantized_linear(dtype), **options)
    for formats in [(ml.float4_e2m1fn, ml.float8_e4m3fn, 16), (ml.float8_e4m3fn, ml.float8_e8m0fnu, 32)]:
        for tactic in ("expanded", "block_scaled"):
            kiln_session(block_scaled_product(*formats), kiln_tactic_filter=tactic, **options)


def decoder_layer(tokens, size, quantized):
    g = Graph()

    def project(x, depth, columns):
        return (
            BlockWeights(depth, columns).nbits(g, x)
            if quantized
            else g.MatMul(x, np.ones([depth, columns], np.float16))
        )

    x = g.SimplifiedLayerNormalization(g.input("x", np.float16, [1, tokens, 1024]), random([1024], np.float16))
    past = [g.input(name, np.float16, [1, 2, 2048, size]) for name in "kv"]
    lengths = [g.input("last", np.int32, [1]), np.array(2048, np.int32)]
    tables = [random([2048, size // 2], np.float16, seed=seed) for seed in (0, 1)]
    heads = {"num_heads": 8, "kv_num_heads": 2, "do_rotary": 1, "domain": "com.microsoft"}
    y, *present = g.GroupQueryAttention(
        project(x, 1024, 12 * size), None, None, *past, *lengths, *tables, outputs=3, **heads
    )
    return g.model(project(y, 8 * size, 2048), *present)


def dump_recent_layers(folder):
    options = {"kiln_dump_dir": folder, "kiln_tuning": 0}
    for tokens in (1, 512):
        layers = {"LinearAttention": linear_layer(tokens, (16, 16, 32), (128, 128), batch=1)}
        layers["CausalConvWithState"] = conv_layer(tokens, channels=8192, activation="silu")
        for op_type, (operands, attributes) in layers.items():
            model, _ = single_node(op_type, *operands, dynamic=False, domain="com.microsoft", **attributes)
            kiln_session(model, kiln_specialize="eager", **options)
    models = [Experts(kind=kind, width=1024, inner=512, count=8).model() for kind in ("", "int")]
    models += [
        Decoder(8, 2, 256, has_norms=True).model(),
        Decoder(8, 2, 512).model(),
        Decoder(8, 2, 128, has_norms=True, codes="int8").model(),
    ]
    for model in [*models, decoder_layer("tokens", 128, True)]:
        kiln_session(model, kiln_specialize="none", **options)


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


def dump_cheaper_products(folder):
    """What only some precisions, or only a GeForce, choose."""
    options = {"kiln_dump_dir": folder, "kiln_specialize": "eager", "kiln_tuning": 0}
    for model in (linear(np.float32, 4096, 1024, 512), convolution(np.float32, [8, 64, 64, 64], 64, 1)):
        kiln_session(model, **options)
    kiln_session(attention(np.float32, [4, 8, 1024, 64]), **options)
    winograd = {"kiln_precision": "fp16", "kiln_tactic_filter": "winograd"}
    kiln_session(convolution(np.float16, [8, 64, 64, 64], 64, 1), **winograd, **options)
    kiln_session(attention(np.float16, [1, 8, 2048, 128]), kiln_precision="int8", **options)
    kiln_session(linear(np.float16, 256, 3072, 512), kiln_precision="int8", **options)
    kiln_session(decoder_layer(512, 128, True), kiln_precision="int8", kiln_tactic_filter="int8", **options)
    kiln_session(decoder_layer(512, 128, False), **options)
    for kind in ("", "int"):
        experts = Experts(kind=kind, width=1024, inner=512, count=8).model()
        make_dim_param_fixed(experts.graph, "s", 256)
        kiln_session(experts, **options)
    g = Graph(23)
    causal = g.Attention(*(g.input(name, np.float16, [1, 8, 2048, 64]) for name in "qkv"), is_causal=1)
    kiln_session(g.model(causal), kiln_tactic_filter="skipping", **options)


def mlp(width, hidden):
    g = Graph()
    x = g.input("x", np.float16, [65536, width])
    wide = g.Gelu(g.MatMul(g.LayerNormalization(x, random([width], np.float16)), random([width, hidden], np.float16)))
    return g.model(g.Add(x, g.MatMul(wide, random([hidden, width], np.float16))))


def dump_fused_blocks(folder):
    options = {"kiln_dump_dir": folder, "kiln_specialize": "eager", "kiln_tuning": 0}
    for width, hidden in [(60, 120), (96, 384)]:
        kiln_session(mlp(width, hidden), kiln_tactic_filter="chain", **options)
    g = Graph()
    ones, window = np.ones(128, np.float16), np.ones([128, 128, 3, 3], np.float16)
    image = g.Conv(g.input("x", np.float16, [1, 128, 256, 256]), window, pads=[1] * 4)
    for _ in range(2):
        normal = g.InstanceNormalization(image, ones, ones)
        image = g.Conv(g.Mul(normal, g.Sigmoid(normal)), window, pads=[1] * 4)
    kiln_session(g.model(g.Transpose(image, perm=[0, 2, 3, 1])), **options)
    g = Graph()
    strip = g.Conv(g.input("x", np.float16, [1, 64, 25600]), np.ones([64, 64, 7], np.float16), dilations=[3])
    kiln_session(g.model(g.Transpose(strip, perm=[0, 2, 1])), **options)


def dump_image_blocks(folder):
    def layers(*forms, shape=(1, 270, 480, 32)):
        g = Graph()
        x, channels = g.Transpose(g.input("x", np.float16, list(shape)), perm=[0, 3, 1, 2]), shape[-1]
        for filters, size, group in forms:
            weights = np.ones([filters, channels // group, size, size], np.float16)
            x, channels = (
                g.Relu(g.Conv(x, weights, random([filters], np.float16), pads=[size // 2] * 4, group=group)),
                filters,
            )
        return g, x

    options = {"kiln_dump_dir": folder, "kiln_specialize": "eager", "kiln_tuning": 0}
    narrow, wide = [(32, 3, 1)] * 2, [(64, 3, 1)] * 3
    for tactic, forms in [
        ("overlapped", narrow),
        ("overlapped", [(96, 1, 1), (96, 3, 96), (32, 1, 1)]),
        ("wavefront lines", wide),
    ]:
        g, x = layers(*forms)
        kiln_session(g.model(g.Transpose(x, perm=[0, 2, 3, 1])), kiln_tactic_filter=tactic, **options)
    g, x = layers((32, 3, 32))
    kiln_session(
        g.model(g.Transpose(x, perm=[0, 2, 3, 1]), g.GlobalAveragePool(x)), kiln_tactic_filter="totals", **options
    )


def dump(folder, full):
    dump_image_blocks(folder)
    dump_fused_blocks(folder)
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
    for layer in [(1, 64, True), (2, 128, False), (16, 128, True), (512, 128, True)]:
        kiln_session(decoder_layer(*layer), kiln_dump_dir=folder, kiln_specialize="eager", kiln_tuning=0)
    dump_quantized(folder)
    dump_recent_layers(folder)
    dump_cheaper_products(folder)
    for model in other_families():
        kiln_session(model, kiln_dump_dir=folder, kiln_specialize="none")
