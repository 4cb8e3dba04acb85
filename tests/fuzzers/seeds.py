"""Writes the fuzzers' first inputs: `python tests/fuzzers/seeds.py FOLDER` fills FOLDER/onnx and FOLDER/engine."""

import collections
import contextlib
import hashlib
import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS / name) for name in ("", "ops", "fuzz")]

import onnxruntime_ep_kiln as kiln  # noqa: E402
from support import engines  # noqa: E402

LARGEST_SEED = 12_000
LARGEST_INLINE_TENSOR = 2048
SEEDS_OF_A_KIND = 2
FUNCTIONS = """
    <ir_version: 10, opset_import: ["": 21, "local": 1]>
    g (float[n, 4] x, bool flag) => (float[n, 4] y) {
        t = local.Outer <slope = 0.5> (x)
        y = local.Choose <first = a () => (float[n, 4] r) { r = Add (t, sparse) }> (flag, t)
    }
    <domain: "local", opset_import: ["": 21]> Leak <alpha> (a) => (b) {
        two = Constant <value_float = 2.0> ()
        t = LeakyRelu <alpha: float = @alpha> (a)
        b = Mul (t, two)
    }
    <domain: "local", opset_import: ["": 21, "local": 1]> Outer <slope: float = 0.125> (a) => (b) {
        b = local.Leak <alpha: float = @slope> (a)
    }
    <domain: "local", opset_import: ["": 21]> Choose <first> (c, a) => (b) {
        b = If (c) <then_branch: graph = @first, else_branch = e () => (float[n, 4] r) { r = Neg (a) }>
    }"""


def models_of_the_tests():
    """The first model that each test of operators and kernels would run."""
    models = []

    def keep_and_skip(source, *_, **__):
        if isinstance(source, bytes):
            models.append(onnx.load_from_string(source))
        pytest.skip()

    folders = [str(TESTS / name) for name in ("ops", "kernels", "passes")]
    chosen = "not node_suite and not assembly and not shared_limit"
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()):
        patch.setattr(kiln, "create_session", keep_and_skip)
        pytest.main(["-q", "-k", chosen, *folders])
    return models


def node_cases():
    """Each as it is, and with the sizes, axes and scales that it takes as inputs made constant."""
    from node_suite import cases

    for case in cases().values():
        model = onnx.load_from_string(case.model)
        small = {name: x for name, x in list(case.feeds.items())[1:] if x.size <= 8}
        if small:
            yield onnx.load_from_string(case.model)
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in small.items())
        yield model


def random_graphs():
    from cases import random_case

    return [case.model(case.is_half) for case in map(random_case, range(60))]


def with_functions_and_a_sparse_tensor():
    model = onnx.parser.parse_model(FUNCTIONS)
    values, indices = onnx.numpy_helper.from_array(np.float32([7, 9]), "sparse"), np.int64([[0, 1], [0, 3]])
    sparse = onnx.helper.make_sparse_tensor(values, onnx.numpy_helper.from_array(indices), [1, 4])
    model.graph.sparse_initializer.append(sparse)
    return model


def without_large_weights(model):
    """The fuzzer has a file of this name."""
    for tensor in model.graph.initializer:
        if len(tensor.raw_data) > LARGEST_INLINE_TENSOR:
            onnx.external_data_helper.set_external_data(tensor, "weights.bin", 0, len(tensor.raw_data))
            tensor.ClearField("raw_data")
    return model


def few_of_each_kind(models):
    """A seed costs time whenever the fuzzer starts, and it finds near variants by itself."""
    counts = collections.Counter()
    for model in models:
        nodes = {(node.op_type, len(node.input)) for node in model.graph.node}
        counts[kind := (frozenset(nodes), len(model.graph.input))] += 1
        if counts[kind] <= SEEDS_OF_A_KIND:
            yield model


def with_profile(builder, config):
    profile = builder.create_optimization_profile()
    profile.set_shape("x", (1, 3, 8, 8), (2, 3, 8, 8), (4, 3, 8, 8))
    config.add_optimization_profile(profile)


def engine_files(models):
    yield from (path.read_bytes() for path in (TESTS / "model/formats").iterdir())
    yield engines.build(engines.small_net(), with_profile, nv_max_shared_mem_size="48K")
    for number, model in enumerate(models):
        yield bytes(engines.try_build(model, engines.Log(), engines.stripping if number % 3 == 0 else None) or b"")
    with tempfile.TemporaryDirectory() as folder:
        kiln.compile_model(engines.small_net().SerializeToString(), Path(folder, "compiled.onnx"))
        yield Path(folder, "compiled.kiln").read_bytes()


def write(folder, seeds):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        if 0 < len(seed) <= LARGEST_SEED:
            (folder / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    print(f"{folder}: {len(list(folder.iterdir()))} inputs")


def main(folder):
    models = [with_functions_and_a_sparse_tensor()]
    models += few_of_each_kind([*models_of_the_tests(), *node_cases(), *random_graphs()])
    with_bodies = [model for model in models if any(x.g.node for node in model.graph.node for x in node.attribute)]
    write(folder / "engine", engine_files(models[::8] + with_bodies))
    write(folder / "onnx", [without_large_weights(model).SerializeToString() for model in models])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
