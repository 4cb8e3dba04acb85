"""Folders as ONNX Runtime GenAI's model builder writes them."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from .compare import random
from .graphs import Graph
from .published import with_floats_as
from .sessions import cpu_session

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The builder cannot tie INT4 embeddings in the layout for TensorRT RTX.
BUILDS = {
    "cuda-fp16": ["-e", "cuda", "-p", "fp16", "--extra_options"],
    "cuda-int4": ["-e", "cuda", "-p", "int4", "--extra_options"],
    "rtx-fp16": ["-e", "NvTensorRtRtx", "-p", "fp16", "--extra_options"],
    "rtx-int4": ["-e", "NvTensorRtRtx", "-p", "int4", "--extra_options", "shared_embeddings=false"],
}
LAYERS, HEADS, CACHED_HEADS, HEAD_SIZE, CONTEXT, WINDOW = 2, 4, 2, 16, 512, 6
CHARACTERS = [chr(code) for code in range(ord("!"), ord("~") + 1)] + ["Ġ", "Ċ"]  # a byte-level space and newline
VOCABULARY = len(CHARACTERS) + 1


def prebuilt(name):
    """That folder of KILN_TEST_MODELS, or None if the model builder can make it here. Otherwise the test is skipped."""
    if models := os.environ.get("KILN_TEST_MODELS"):
        folder = Path(models) / name
        return folder if folder.is_dir() else pytest.skip(f"KILN_TEST_MODELS lacks {folder.name}")
    for package in ("onnx_ir", "onnxruntime_genai", "torch", "transformers"):
        pytest.importorskip(package)
    return None


def built_smol(build, tmp_path_factory):
    """The folder smol-BUILD in KILN_TEST_MODELS, or else built once in a run of the tests."""
    if folder := prebuilt(f"smol-{build}"):
        return folder
    folder = tmp_path_factory.getbasetemp() / f"smol-{build}"
    if not (folder / "tokenizer.json").exists():  # which the builder writes last
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", SMOL, "-o", folder]
        subprocess.run([*builder, "-c", folder.with_name("downloads"), *BUILDS[build], "hf_token=false"], check=True)
    return folder


class _TinyDecoder:
    """Its layers are "attention", "window" or "recurrent". A draft head also takes hidden states."""

    WIDTH, CONTRIB = HEADS * HEAD_SIZE, {"domain": "com.microsoft"}

    def __init__(self, layers, seed=0, is_head=False, hidden_output=None):
        g = self.g = Graph()
        self.seeds, self.outputs = itertools.count(100 * seed), []
        tokens = ["batch_size", "sequence_length"]
        ids = g.input("input_ids", np.int64, tokens)
        mask = g.input("attention_mask", np.int64, ["batch_size", "total_sequence_length"])
        last = g.Cast(g.Sub(g.ReduceSum(mask, [1], keepdims=0), [1]), to=onnx.TensorProto.INT32)
        self.lengths = last, g.Cast(g.Gather(g.Shape(mask), 1), to=onnx.TensorProto.INT32)
        angles = np.arange(CONTEXT)[:, None] * 1e4 ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False)
        self.rotation = [g.constant(function(angles).astype(np.float16)) for function in (np.cos, np.sin)]
        x = g.Gather(random([VOCABULARY, self.WIDTH], np.float16, seed=seed), ids)
        if is_head:
            x = g.Add(x, g.input("hidden_states", np.float16, [*tokens, self.WIDTH]))
        for number, kind in enumerate(layers):
            mixed = self.recur(self.norm(x), number) if kind == "recurrent" else self.attend(self.norm(x), number, kind)
            x = g.Add(x, self.dense(mixed, self.WIDTH))
            normed = self.norm(x)
            gate = self.dense(normed, 128)
            active = g.Mul(g.Mul(gate, g.Sigmoid(gate)), self.dense(normed, 128))
            x = g.Add(x, self.dense(active, self.WIDTH, depth=128))
        hidden = self.norm(x, outputs=[hidden_output or "last_norm"])
        self.dense(hidden, VOCABULARY, outputs=["logits"])
        self.outputs += [(hidden, np.float16, [*tokens, self.WIDTH])] if hidden_output else []
        self.model = g.model(("logits", np.float16, [*tokens, VOCABULARY]), *self.outputs)

    def weights(self, shape, scale):
        return random(shape, np.float16, seed=next(self.seeds), scale=scale)

    def dense(self, x, columns, depth=WIDTH, **attributes):
        return self.g.MatMul(x, self.weights([depth, columns], depth**-0.5), **attributes)

    def norm(self, x, **attributes):
        ones = np.ones(self.WIDTH, np.float16)
        return self.g.SimplifiedLayerNormalization(x, ones, axis=-1, epsilon=1e-5, **attributes)

    def carry(self, past, present, shape):
        grown = [size.replace("past", "total") if isinstance(size, str) else size for size in shape]
        self.outputs.append((present, np.float16, ["batch_size", *grown]))
        return self.g.input(past, np.float16, ["batch_size", *shape]), present

    def attend(self, x, layer, kind):
        shape = [CACHED_HEADS, "past_sequence_length", HEAD_SIZE]
        names = [f"{layer}.key", f"{layer}.value"]
        past, present = zip(*(self.carry(f"past_key_values.{name}", f"present.{name}", shape) for name in names))
        packed = self.dense(x, (HEADS + 2 * CACHED_HEADS) * HEAD_SIZE)
        attributes = {"num_heads": HEADS, "kv_num_heads": CACHED_HEADS, "do_rotary": 1, "scale": 0.5, **self.CONTRIB}
        attributes |= {"local_window_size": WINDOW} if kind == "window" else {}
        operands = (packed, None, None, *past, *self.lengths, *self.rotation)
        return self.g.GroupQueryAttention(*operands, outputs=[f"mixed{layer}", *present], **attributes)[0]

    def recur(self, x, layer):
        """It forgets slowly, so that a wrong state shows long after."""
        g = self.g
        past, present = self.carry(f"past.{layer}.conv", f"present.{layer}.conv", [self.WIDTH, 3])
        operands = (g.Transpose(x, perm=[0, 2, 1]), self.weights([self.WIDTH, 1, 4], 0.5), None, past)
        y, _ = g.CausalConvWithState(*operands, outputs=[f"convolved{layer}", present], **self.CONTRIB)
        y = g.Transpose(y, perm=[0, 2, 1])
        query, key, value = (self.dense(y, self.WIDTH) for _ in range(3))
        decay = g.Mul(g.Sigmoid(self.dense(x, HEADS)), np.float16(-0.1))
        past, present = self.carry(f"past.{layer}.recurrent", f"present.{layer}.recurrent", [HEADS, *[HEAD_SIZE] * 2])
        attributes = {"q_num_heads": HEADS, "kv_num_heads": HEADS, "update_rule": "gated", "scale": 0.1, **self.CONTRIB}
        return g.LinearAttention(query, key, value, past, decay, outputs=[f"mixed{layer}", present], **attributes)[0]


def write_tiny_model(folder, layers=("attention",) * LAYERS, seed=0, with_head=False):
    """A seeded decoder over ASCII characters, by default a Llama, which needs neither PyTorch nor a network."""
    end = len(CHARACTERS)
    decoder = {
        "filename": "model.onnx",
        "session_options": {"provider_options": []},
        "hidden_size": HEADS * HEAD_SIZE,
        "head_size": HEAD_SIZE,
        "num_attention_heads": HEADS,
        "num_key_value_heads": CACHED_HEADS,
        "num_hidden_layers": len(layers),
        "inputs": {name: name for name in ("input_ids", "attention_mask")}
        | {f"past_{kind}_names": f"past_key_values.%d.{kind}" for kind in ("key", "value")},
        "outputs": {"logits": "logits"} | {f"present_{kind}_names": f"present.%d.{kind}" for kind in ("key", "value")},
    }
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], end)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    files = {
        "genai_config.json": {
            "model": {"type": "llama", "context_length": CONTEXT, "vocab_size": end + 1, "decoder": decoder, **ends},
            "search": {"max_length": CONTEXT, "past_present_share_buffer": True},
        },
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [{"id": end, "content": "<end>", "special": True, **flags}],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": {text: token for token, text in enumerate(CHARACTERS)}, "merges": []},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "GPT2Tokenizer",
            "eos_token": "<end>",
            "chat_template": "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}a:",
        },
    }
    if with_head:
        files["genai_config.json"]["model"]["mtp"] = {"filename": "mtp.onnx", "head_size": HEAD_SIZE}
        onnx.save(_TinyDecoder(["attention"], seed + 1, True, "hidden_states_out").model, folder / "mtp.onnx")
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), "utf-8")
    hidden_output = "hidden_states" if with_head else None
    onnx.save(_TinyDecoder(layers, seed, hidden_output=hidden_output).model, folder / "model.onnx")
    return folder


def write_markov_model(folder, logits):
    """The logits of the next token are a row of a table: that of the last token, counted round the table's length."""
    folder.mkdir(exist_ok=True)
    g = Graph()
    ids = g.input("input_ids", np.int64, ["batch_size", "sequence_length"])
    g.input("attention_mask", np.int64, ["batch_size", "total_sequence_length"])
    g.Gather(logits, g.Mod(ids, len(logits)), outputs=["logits"])
    onnx.save(g.model(("logits", logits.dtype, [None, None, logits.shape[1]])), folder / "model.onnx")
    model = {"context_length": 4096, "vocab_size": logits.shape[1], "decoder": {"filename": "model.onnx"}}
    (folder / "genai_config.json").write_text(json.dumps({"model": model}), "utf-8")
    return folder


class Reference:
    """The model in fp32 on the CPU provider, run over whole sequences with no cache."""

    def __init__(self, folder, file="model.onnx"):
        self.decoder = json.loads((folder / "genai_config.json").read_text("utf-8"))["model"]["decoder"]
        model = with_floats_as(onnx.load(folder / file), np.float32)
        del model.graph.value_info[:]  # The CPU provider trusts these, and the spelt-out norms' are wrong.
        self.session = cpu_session(model)

    def caches(self, batch, length, dtype):
        shape = [batch, self.decoder["num_key_value_heads"], length, self.decoder["head_size"]]
        pasts = [x for x in self.session.get_inputs() if x.name.startswith("past")]
        return {x.name: np.zeros(shape if "key_values" in x.name else [batch, *x.shape[1:]], dtype) for x in pasts}

    def output(self, name, tokens, **other_feeds):
        ids = np.array([tokens], np.int64)
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), **self.caches(1, 0, np.float32)}
        return self.session.run([name], feeds | other_feeds)[0][0]

    def logits(self, tokens):
        return self.output("logits", tokens)

    def assert_greedy(self, prompt, continuation, margin=0.05):
        """Each token is the likeliest after those before it, or within rounding of that."""
        logits = self.logits([*prompt, *continuation])[len(prompt) - 1 : -1]
        shortfall = logits.max(1) - logits[np.arange(len(continuation)), continuation]
        assert len(continuation) > 0 and shortfall.max() <= margin, (continuation, logits.argmax(1), shortfall)


def edited(source, target, edit):
    shutil.copytree(source, target)
    model = onnx.load(target / "model.onnx")
    edit(model.graph)
    onnx.save(model, target / "model.onnx")
    return target


def shorten_rotary_tables(graph, rows=16):
    for tensor in graph.initializer:
        if tensor.dims[:1] == [CONTEXT]:
            tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)[:rows], tensor.name))
