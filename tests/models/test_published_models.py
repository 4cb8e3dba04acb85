"""Published models with their real weights, in one partition, at several shapes from one session."""

import copy

import numpy as np
import onnx
import pytest

import onnxruntime_ep_kiln as kiln
from bench.measure import median_milliseconds
from support import (
    assert_close,
    cpu_session,
    empty_on_device,
    from_device,
    is_simulated,
    kiln_session,
    partitions,
    random,
    to_device,
)
from support.published import published, unit_embeddings, with_floats_as

# The tolerances are for a whole network. TF32 and fp16 both keep 10 bits: rounding only the operands of ResNet's
# convolutions to that, on the CPU, moves a logit by up to 0.5% of the logits' typical size.
MODES = [
    pytest.param(np.float16, {}, 2e-2, id="fp16"),
    pytest.param(np.float32, {}, 1e-2, id="tf32"),
    pytest.param(np.float32, {"kiln_precision": "fp16"}, 2e-2, id="fp32-in-fp16"),
    pytest.param(
        np.float32,
        {"kiln_precision": "fp16_accumulate", "nv_target_sm": "sm75"},
        5e-2,
        id="fp16-sums",
        marks=[pytest.mark.full] * is_simulated(),
    ),
    pytest.param(
        np.float32, {"kiln_precision": "strict"}, 1e-4, id="strict", marks=[pytest.mark.full] * is_simulated()
    ),
    pytest.param(np.float16, {"kiln_specialize": "eager"}, 2e-2, id="fp16-specialized", marks=pytest.mark.gpu),
    pytest.param(np.float16, {"nv_target_sm": "sm75"}, 2e-2, id="fp16-sm75", marks=pytest.mark.gpu),
    pytest.param(
        np.float16, {"nv_target_sm": "sm86"}, 2e-2, id="fp16-sm86", marks=[pytest.mark.gpu, pytest.mark.needs_sm(86)]
    ),
]


def open_sessions(name, dtype, options):
    """The reference has the same weights, but computes in fp32."""
    model = published(name, dtype)
    session = kiln_session(model, **options)
    assert len(partitions(session)) == 1
    return session, cpu_session(with_floats_as(model, np.float32))


def with_products_rounded(model):
    """The fp32 model, with the operands of each matrix product rounded to 10 bits."""
    rounded = with_floats_as(model, np.float32)
    nodes = []
    for node in copy.deepcopy(list(rounded.graph.node)):
        for position, name in enumerate(node.input if node.op_type == "MatMul" else []):
            narrow, node.input[position] = (f"{node.output[0]}_{position}_{width}" for width in ("narrow", "wide"))
            nodes.append(onnx.helper.make_node("Cast", [name], [narrow], to=onnx.TensorProto.FLOAT16))
            nodes.append(onnx.helper.make_node("Cast", [narrow], [node.input[position]], to=onnx.TensorProto.FLOAT))
        nodes.append(node)
    del rounded.graph.node[:]
    rounded.graph.node.extend(nodes)
    return rounded


def assert_hidden_states_close(actual, expected, emulated, tolerance, label):
    """In a few of MiniLM's channels large terms cancel: on the CPU alone, rounding moves channel 99 up to 17 times as
    far as the median one. So each channel is also allowed three times what that rounding does to it."""
    allowance = 3 * np.abs(emulated - expected).max(axis=(0, 1))
    assert_close(actual - np.clip(actual - expected, -allowance, allowance), expected, tolerance, label)


def sentences(batch, length):
    """Ordinary word pieces between the start and end marks. Every sentence but the first is padded."""
    lengths = np.linspace(length, min(length, 3), batch).astype(np.int64)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = random([batch, length], np.int64, low=2000, high=12000) * mask
    ids[np.arange(batch), lengths - 1] = 102
    ids[:, 0] = 101
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def pictures(batch, height, width):
    """Blocks of colour with some grain, which give clearer classes than noise does."""
    blocks = random([batch, 3, height // 16 + 1, width // 16 + 1]).repeat(16, 2).repeat(16, 3)
    return blocks[:, :, :height, :width] + random([batch, 3, height, width], scale=0.2)


@pytest.mark.parametrize(("dtype", "options", "tolerance"), MODES)
def test_minilm_embeds_as_the_cpu_does(dtype, options, tolerance):
    session, oracle = open_sessions("minilm", dtype, options)
    is_exact = options.get("kiln_precision") == "strict"
    emulator = oracle if is_exact else cpu_session(with_products_rounded(published("minilm", dtype)))
    shapes = [(1, 7), (3, 5)] if is_simulated() else [(1, 7), (1, 128), (3, 33), (32, 64), (2, 512), (1, 1), (1, 7)]
    for shape in shapes:
        feeds = sentences(*shape)
        (actual,), (expected,) = session.run(None, feeds), oracle.run(None, feeds)
        mask = feeds["attention_mask"]
        cosines = (unit_embeddings(actual, mask) * unit_embeddings(expected, mask)).sum(axis=1)
        assert cosines.min() >= 0.999, shape
        assert_hidden_states_close(actual, expected, emulator.run(None, feeds)[0], tolerance, f"at {shape}")


@pytest.mark.parametrize(("dtype", "options", "tolerance"), MODES)
def test_resnet18_classifies_as_the_cpu_does(dtype, options, tolerance):
    session, oracle = open_sessions("resnet18", dtype, options)
    small = [(1, 64, 64), (2, 33, 47)]
    for shape in small if is_simulated() else [(1, 224, 224), (8, 224, 224), (3, 191, 257), *small, (1, 224, 224)]:
        images = pictures(*shape).astype(dtype)
        (actual,) = session.run(None, {"images": images})
        (expected,) = oracle.run(None, {"images": images.astype(np.float32)})
        assert_close(actual, expected, tolerance / 2 if tolerance > 1e-2 else tolerance, f"logits at {shape}")
        # Two classes whose logits round to neighbouring fp16 numbers are a tie.
        chosen = np.take_along_axis(expected, actual.argmax(axis=1, keepdims=True), axis=1)[:, 0]
        assert (expected.max(axis=1) - chosen <= np.spacing(np.abs(chosen).astype(np.float16))).all(), shape


@pytest.mark.gpu
def test_shapes_that_never_repeat_compile_nothing():
    session, oracle = open_sessions("minilm", np.float16, {"kiln_specialize": "none"})
    emulator = cpu_session(with_products_rounded(published("minilm", np.float16)))
    session.run(None, sentences(1, 2))
    before = kiln.statistics(session)[0]
    for step in range(200):
        feeds = sentences(1 + step % 3, 3 + step)
        (actual,) = session.run(None, feeds)
        if step % 20 == 0:
            expected, emulated = oracle.run(None, feeds)[0], emulator.run(None, feeds)[0]
            assert_hidden_states_close(actual, expected, emulated, 2e-2, f"at step {step}")
    after = kiln.statistics(session)[0]
    assert [after[key] - before[key] for key in ("plans_compiled", "kernels_compiled", "runs")] == [0, 0, 200]


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("options", [{}, {"nv_target_sm": "sm86"}], ids=["own", "sm86"])
@pytest.mark.parametrize(("name", "batch"), [("minilm", 1), ("minilm", 32), ("resnet18", 1), ("resnet18", 32)])
@pytest.mark.needs_sm(86)
def test_fp16_mode_is_about_as_fast_as_an_fp16_file(name, batch, options):
    def milliseconds(dtype, precision):
        feeds = sentences(batch, 128) if name == "minilm" else {"images": pictures(batch, 224, 224).astype(dtype)}
        session = kiln_session(published(name, dtype), kiln_precision=precision, kiln_specialize="eager", **options)
        (first,) = session.run(None, feeds)
        binding, output = session.io_binding(), empty_on_device(first.shape, first.dtype)
        inputs = {key: to_device(array) for key, array in feeds.items()}
        for key, value in inputs.items():
            binding.bind_ortvalue_input(key, value)
        binding.bind_ortvalue_output(session.get_outputs()[0].name, output)
        return median_milliseconds(lambda: session.run_with_iobinding(binding)), from_device(output)

    (file, expected), (mode, actual) = milliseconds(np.float16, "tf32"), milliseconds(np.float32, "fp16")
    print(f"\n{name}, batch {batch}, {options}: the fp16 file {file:.3f} ms, the fp32 file in fp16 {mode:.3f} ms")
    assert actual.dtype == np.float32 and np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.9999
    assert mode <= 1.1 * file
