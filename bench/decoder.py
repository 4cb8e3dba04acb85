"""A language model of Llama 3.2 1B's shape, in PyTorch and as ONNX Runtime GenAI's model builder lays it out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import torch
from onnx import helper
from torch import Tensor, nn
from torch.nn import functional

BLOCK = 32
EPSILON = 1e-5


@dataclass(frozen=True)
class Sizes:
    vocabulary: int = 128256
    width: int = 2048
    hidden: int = 8192
    layers: int = 16
    heads: int = 32
    key_heads: int = 8
    context: int = 512

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def product_weights(self) -> int:
        """Those that every token reads: all but the embedding and the norms."""
        attention = (2 * self.heads + 2 * self.key_heads) * self.head_size
        return self.width * (self.layers * (attention + 3 * self.hidden) + self.vocabulary)


class Linear(nn.Module):
    """Weights in fp16, or as 4-bit codes with a scale for each block."""

    def __init__(self, depth: int, columns: int, quantized: bool, gain: float = 1.0) -> None:
        super().__init__()
        self.depth, self.columns, self.quantized = depth, columns, quantized
        deviation = gain / math.sqrt(depth)
        if quantized:
            # From 1, so that the codes are even around their zero of 8. bf16 holds the scales too, for the peer.
            self.codes = nn.Buffer(torch.randint(1, 16, (columns, depth), dtype=torch.uint8))
            scales = (0.5 + torch.rand(columns, depth // BLOCK)) * deviation / 4.5
            self.weight = nn.Buffer(scales.bfloat16().half())
        else:
            self.weight = nn.Buffer((torch.randn(columns, depth) * deviation).half())

    def forward(self, x: Tensor) -> Tensor:
        if not self.quantized:
            return functional.linear(x, self.weight)
        blocks = (self.codes.view(self.columns, -1, BLOCK).to(x.dtype) - 8) * self.weight[..., None]
        return functional.linear(x, blocks.flatten(1))


class Int4Linear(nn.Module):
    """The same weights in PyTorch's own 4-bit kernel, which takes bf16."""

    def __init__(self, source: Linear) -> None:
        super().__init__()
        pairs = source.codes[:, ::2] << 4 | source.codes[:, 1::2]
        self.codes = nn.Buffer(torch.ops.aten._convert_weight_to_int4pack(pairs, 8))
        scales = source.weight.T.bfloat16()
        self.scales_and_zeros = nn.Buffer(torch.stack([scales, torch.zeros_like(scales)], -1).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        product: Tensor = torch.ops.aten._weight_int4pack_mm(x, self.codes, BLOCK, self.scales_and_zeros)
        return product


def _norm(width: int) -> nn.RMSNorm:
    norm = nn.RMSNorm(width, EPSILON)
    norm.weight.data = (0.5 + torch.rand(width)).half()
    return norm


class Layer(nn.Module):
    def __init__(self, sizes: Sizes, quantized: bool) -> None:
        super().__init__()
        self.sizes = sizes
        self.first_norm, self.second_norm = _norm(sizes.width), _norm(sizes.width)
        self.qkv = Linear(sizes.width, (sizes.heads + 2 * sizes.key_heads) * sizes.head_size, quantized)
        # Attention averages its values down, and must still count in the output.
        self.out = Linear(sizes.width, sizes.width, quantized, gain=4)
        self.gate_up = Linear(sizes.width, 2 * sizes.hidden, quantized)
        self.down = Linear(sizes.hidden, sizes.width, quantized)
        cache = (1, sizes.key_heads, sizes.context, sizes.head_size)
        self.keys, self.values = nn.Buffer(torch.randn(cache).half()), nn.Buffer(torch.randn(cache).half())

    def forward(self, x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        sizes, tokens = self.sizes, x.shape[0]
        heads = self.qkv(self.first_norm(x)).view(1, tokens, -1, sizes.head_size).transpose(1, 2)
        q, k, v = heads.split([sizes.heads, sizes.key_heads, sizes.key_heads], 1)
        half = sizes.head_size // 2
        q, k = (t * cos + torch.cat([-t[..., half:], t[..., :half]], -1) * sin for t in (q, k))
        self.keys.index_copy_(2, positions, k)
        self.values.index_copy_(2, positions, v)
        y = functional.scaled_dot_product_attention(q, self.keys, self.values, is_causal=tokens > 1, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).reshape(tokens, sizes.width))
        gate, up = self.gate_up(self.second_norm(x)).chunk(2, -1)
        result: Tensor = x + self.down(functional.silu(gate) * up)
        return result


class Decoder(nn.Module):
    """Takes the context's last token, with the others in its cache, or else all of its tokens."""

    def __init__(self, sizes: Sizes, quantized: bool) -> None:
        super().__init__()
        self.sizes = sizes
        self.embedding = nn.Buffer(torch.randn(sizes.vocabulary, sizes.width).half())
        self.layers = nn.ModuleList(Layer(sizes, quantized) for _ in range(sizes.layers))
        self.norm, self.head = _norm(sizes.width), Linear(sizes.width, sizes.vocabulary, quantized)
        angles = 2 * math.pi * torch.rand(sizes.context, sizes.head_size // 2).repeat(1, 2)
        self.cos, self.sin = nn.Buffer(angles.cos().half()), nn.Buffer(angles.sin().half())
        self.positions = nn.Buffer(torch.arange(sizes.context))

    def each_layer(self) -> Iterator[Layer]:
        return (layer for layer in self.layers if isinstance(layer, Layer))

    def forward(self, tokens: Tensor) -> Tensor:
        x, positions = self.embedding[tokens[0]], self.positions[-tokens.shape[1] :]
        cos, sin = self.cos[positions], self.sin[positions]
        for layer in self.layers:
            x = layer(x, positions, cos, sin)
        logits: Tensor = self.head(self.norm(x))[None]
        return logits

    def use_int4_kernels(self) -> None:
        for parent in list(self.modules()):
            for name, child in parent.named_children():
                if isinstance(child, Linear):
                    setattr(parent, name, Int4Linear(child))
        self.bfloat16()

    def feeds(self, tokens: Tensor) -> dict[str, Any]:
        """The inputs of the ONNX model."""
        feeds = {"input_ids": tokens.cpu().numpy(), "attention_mask": np.ones([1, self.sizes.context], np.int64)}
        for number, layer in enumerate(self.each_layer()):
            for name, cache in (("key", layer.keys), ("value", layer.values)):
                feeds[f"past_key_values.{number}.{name}"] = cache.half().cpu().numpy()
        return feeds


def make(quantized: bool) -> Decoder:
    """On the GPU if there is one, since a processor takes long to draw so many numbers."""
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return Decoder(Sizes(), quantized)


class _Writer:
    def __init__(self, weights: BinaryIO) -> None:
        self._weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def weight(self, tensor: Tensor) -> str:
        array = tensor.detach().contiguous().cpu().numpy()
        proto = onnx.TensorProto(name=f"weight{len(self.initializers)}", dims=array.shape)
        proto.data_type, proto.data_location = helper.np_dtype_to_tensor_dtype(array.dtype), onnx.TensorProto.EXTERNAL
        place = {"location": Path(self._weights.name).name, "offset": self._weights.tell(), "length": array.nbytes}
        for key, value in place.items():
            proto.external_data.add(key=key, value=str(value))
        self._weights.write(array.data)
        self._weights.write(bytes(-array.nbytes % 4096))
        self.initializers.append(proto)
        return proto.name

    def node(self, operator: str, *inputs: str, outputs: list[str] | None = None, **attributes: Any) -> str:
        domain, _, op_type = operator.rpartition("::")
        name = f"{op_type}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, outputs or [name], name, domain=domain, **attributes))
        return self.nodes[-1].output[0]

    def linear(self, x: str, linear: Linear, part: slice = slice(None), outputs: list[str] | None = None) -> str:
        weight = linear.weight[part]
        if not linear.quantized:
            return self.node("MatMul", x, self.weight(weight.T), outputs=outputs)
        codes = linear.codes[part]
        pairs = (codes[:, ::2] | codes[:, 1::2] << 4).view(len(codes), -1, BLOCK // 2)
        sizes: dict[str, Any] = {"K": linear.depth, "N": len(codes), "bits": 4, "block_size": BLOCK}
        operands = (x, self.weight(pairs), self.weight(weight))
        return self.node("com.microsoft::MatMulNBits", *operands, outputs=outputs, **sizes)

    def add_and_norm(self, residual: str, x: str, norm: nn.RMSNorm) -> tuple[str, str]:
        names = [f"{x}.normed", "", "", f"{x}.sum"]
        operator = "com.microsoft::SkipSimplifiedLayerNormalization"
        return self.node(operator, residual, x, self.weight(norm.weight), outputs=names, epsilon=EPSILON), names[3]


def export(model: Decoder, path: Path) -> None:
    sizes, layers = model.sizes, list(model.each_layer())
    caches = [f"{number}.{name}" for number in range(sizes.layers) for name in ("key", "value")]
    with path.with_suffix(".data").open("wb") as weights:
        w = _Writer(weights)
        one, ones = w.node("Constant", value_int=1), w.node("Constant", value_ints=[1])
        last = w.node("Sub", w.node("ReduceSum", "attention_mask", ones, keepdims=0), ones)
        total = w.node("Gather", w.node("Shape", "attention_mask"), one)
        lengths = [w.node("Cast", x, to=onnx.TensorProto.INT32) for x in (last, total)]
        tables = [w.weight(table[:, : sizes.head_size // 2]) for table in (model.cos, model.sin)]
        residual = w.node("Gather", w.weight(model.embedding), "input_ids")
        x = w.node("SimplifiedLayerNormalization", residual, w.weight(layers[0].first_norm.weight), epsilon=EPSILON)
        for number, layer in enumerate(layers):
            own = caches[2 * number : 2 * number + 2]
            y = w.node(
                "com.microsoft::GroupQueryAttention",
                *(w.linear(x, layer.qkv), "", "", *(f"past_key_values.{name}" for name in own), *lengths, *tables),
                outputs=[f"attention{number}", *(f"present.{name}" for name in own)],
                num_heads=sizes.heads,
                kv_num_heads=sizes.key_heads,
                do_rotary=1,
            )
            x, residual = w.add_and_norm(residual, w.linear(y, layer.out), layer.second_norm)
            gate, up = (w.linear(x, layer.gate_up, part) for part in (slice(sizes.hidden), slice(sizes.hidden, None)))
            y = w.linear(w.node("Mul", w.node("Mul", gate, w.node("Sigmoid", gate)), up), layer.down)
            x, residual = w.add_and_norm(
                residual, y, layers[number + 1].first_norm if layer != layers[-1] else model.norm
            )
        w.linear(x, model.head, outputs=["logits"])

    def declare(name: str, *shape: int | str) -> onnx.ValueInfoProto:
        element = onnx.TensorProto.INT64 if len(shape) == 2 else onnx.TensorProto.FLOAT16
        return helper.make_tensor_value_info(name, element, shape)

    inputs = [declare("input_ids", "batch", "tokens"), declare("attention_mask", "batch", "total")]
    inputs += [declare(f"past_key_values.{name}", "batch", sizes.key_heads, "past", sizes.head_size) for name in caches]
    outputs = [declare("logits", "batch", "tokens", sizes.vocabulary)]
    outputs += [declare(f"present.{name}", "batch", sizes.key_heads, "total", sizes.head_size) for name in caches]
    graph = helper.make_graph(w.nodes, "decoder", inputs, outputs, w.initializers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
