"""A kernel that moves over 4 MB uses at least half of the processors. Nothing runs: the plans say so."""

import re

import numpy as np
import pytest

from bench.catalog import NAMES
from bench.options import ROOT
from support import Graph
from support.plans import outline
from support.published import KOKORO_INT8, MINILM_INT8, PIPER, fetch

CARDS = {"rtx3060": 28, "rtx5070": 48, "h100": 132}


def assert_none_starves(model, shapes, card, mode):
    steps = outline(model, shapes, kiln_card=card, kiln_specialize=mode)["steps"]
    large = [step for step in steps if step["tensor_bytes"] > 4e6]
    starved = [step for step in large if 2 * step["blocks"] < CARDS[card]]
    assert not [(re.findall(r"(\w+) '", step["nodes"]), step["tactic"], step["blocks"]) for step in starved]
    return large


def weights(*shape):
    return np.full(shape, 0.01, np.float16)


def conv(g, x, channels, filters, size=3, **attributes):
    return g.Conv(x, weights(filters, channels, size, size), pads=[size // 2] * 4, **attributes)


def group_norm(g, x):
    """As in a UNet, with few groups of channels that make no whole vectors."""
    x = conv(g, x, 64, 480, 1)
    grouped = g.InstanceNormalization(g.Reshape(x, [0, 16, -1]), weights(16), weights(16))
    return conv(g, g.Reshape(grouped, g.Shape(x)), 480, 8, 1)


def squeeze_and_excite(g, x):
    x = g.Relu(conv(g, x, 64, 32))
    return conv(g, g.Mul(x, g.Sigmoid(conv(g, g.GlobalAveragePool(x), 32, 32, 1))), 32, 32)


def repeated_frames(g, x):
    """As in a vocoder, whose samples are a multiple of a length that the data gives."""
    kept = g.Compress(x, g.Greater(g.ReduceMax(x, [0, 1, 3], keepdims=0), np.float16(0)), axis=2)
    samples = g.InstanceNormalization(g.Reshape(kept, [1, 4, -1]), weights(4), weights(4))
    return g.Conv(samples, weights(32, 4, 7), pads=[3, 3])


def quantized(g, x):
    return g.DynamicQuantizeLinear(g.Cast(g.Tanh(x), to=1), outputs=3)[0]


STAND_INS = {
    "group-norm": (group_norm, [1, 64, 64, 64]),
    "instance-norm": (lambda g, x: g.InstanceNormalization(x, weights(64), weights(64)), [1, 64, 256, 256]),
    "squeeze-and-excite": (squeeze_and_excite, [1, 64, 256, 320]),
    "depthwise": (lambda g, x: conv(g, conv(g, x, 64, 64, 1), 1, 64, 7, group=64), [1, 64, 160, 160]),
    "data-length": (repeated_frames, [1, 64, 300, 256]),
    "range": (quantized, [1, 64, 200, 200]),
    "mean": (lambda g, x: g.ReduceMean(x), [1, 64, 200, 200]),
    "recording": (lambda g, x: g.LpNormalization(g.Reshape(x, [64, -1])), [1, 64, 1, 100000]),
    "resize": (lambda g, x: g.Resize(x, None, np.float32([1, 1, 4, 4]), mode="linear"), [1, 64, 48, 48]),
}


@pytest.mark.parametrize("mode", ["eager", "none"])
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", STAND_INS)
def test_stand_ins(name, card, mode):
    build, shape = STAND_INS[name]
    g = Graph()
    model = g.model(build(g, g.input("x", np.float16, [None, 64, None, None])))
    assert assert_none_starves(model, {"x": shape}, card, mode)


@pytest.mark.full
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", NAMES)
def test_benchmark_models(name, card):
    if not (model := ROOT / "build" / "models" / name / "model.onnx").exists():
        pytest.skip(f"python -m bench.export {name} has not been run")
    assert_none_starves(model, None, card, "eager")


def test_a_classifier_of_few_classes():
    g = Graph()
    assert assert_none_starves(
        g.model(g.MatMul(g.input("x", np.float16, [1, 2048]), weights(2048, 1000))), None, "h100", "eager"
    )


TOKENS = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], (32, 128))
PUBLISHED = [
    (*MINILM_INT8, TOKENS),
    (*KOKORO_INT8, {"input_ids": (1, 100)}),
    (*PIPER, {"input": (1, 169)}),
]


@pytest.mark.full
@pytest.mark.parametrize("mode", ["eager", "none"])
@pytest.mark.parametrize(("repository", "file", "shapes"), PUBLISHED)
def test_published_models(repository, file, shapes, mode):
    model = fetch(repository, file)
    if not isinstance(model, str):
        pytest.skip("KILN_TEST_MODELS has only a stand-in")
    assert assert_none_starves(model, shapes, "rtx5070", mode)
