"""Engines through the Python API, and the programs that the build makes."""

import os
import subprocess
from pathlib import Path

import onnx

import onnxruntime_ep_kiln as kiln
from onnxruntime_ep_kiln import native as trt

from .compare import random


class Log(trt.ILogger):
    def __init__(self):
        self.errors, self.warnings = [], []

    def log(self, severity, msg):
        if severity <= trt.ILogger.WARNING:
            (self.warnings if severity == trt.ILogger.WARNING else self.errors).append(msg)


def try_build(model, log, configure=None, **options):
    """`model` is a ModelProto, its bytes or a path. Gives None on failure."""
    builder = trt.Builder(log)
    network, config = builder.create_network(), builder.create_builder_config()
    for key, value in options.items():
        config.set_option(key, value)
    if configure:
        configure(builder, config)
    parser = trt.OnnxParser(network, log)
    model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    parsed = parser.parse(model) if isinstance(model, bytes) else parser.parse_from_file(model)
    return builder.build_serialized_network(network, config) if parsed else None


def build(model, configure=None, **options):
    serialized = try_build(model, log := Log(), configure, **{"kiln_precision": "strict", **options})
    assert serialized, log.errors
    return bytes(serialized)


def refusal(model, **options):
    assert try_build(model, log := Log(), **options) is None
    return "\n".join(log.errors)


def load(serialized):
    engine = trt.Runtime(log := Log()).deserialize_cuda_engine(serialized)
    assert engine, log.errors
    return engine


def context_of(engine, **options):
    engine = load(engine) if isinstance(engine, bytes) else engine
    config = engine.create_runtime_config()
    for key, value in options.items():
        config.set_option(key, value)
    context = engine.create_execution_context(config)
    assert context, engine.logger.errors
    return context


def run_engine(engine, feeds, **options):
    return list(context_of(engine, **options).run(feeds).values())


def stripping(builder, config):
    config.set_flag(trt.BuilderFlag.STRIP_PLAN)


def small_net(seed=0):
    """From x [n, 3, 8, 8] to y [n, 10], through a convolution, a product and a softmax."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]> net (float[n, 3, 8, 8] x) => (float[n, 10] y) {
            [stem] features = Conv (x, filters)
            active = Relu (features)
            pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (active)
            flat = Flatten (pooled)
            [classify] logits = MatMul (flat, head)
            y = Softmax (logits)
        }""")
    for name, shape in [("filters", [8, 3, 3, 3]), ("head", [72, 10])]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(random(shape, seed=seed, scale=0.2), name))
    return model


def built_file(name):
    """A program or a library from the folder of the plugin's own file."""
    return Path(kiln.get_library_path()).resolve().with_name(name)


def run_program(*arguments, expect=0, cwd=None, **environment):
    """A variable set to None is removed."""
    merged = {key: str(value) for key, value in {**os.environ, **environment}.items() if value is not None}
    process = subprocess.run(
        list(map(str, arguments)), env=merged, cwd=cwd, capture_output=True, text=True, timeout=300, check=False
    )
    assert process.returncode == expect, f"exit code {process.returncode}\n{process.stdout}\n{process.stderr}"
    return process


NO_GPU = {"KILN_SIMULATE": None, "CUDA_VISIBLE_DEVICES": ""}
