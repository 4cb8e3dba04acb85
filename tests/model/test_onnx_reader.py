"""ONNX files as writers really store them, and as they should not."""

import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from support import Graph, assert_outputs_close, cpu_session, random
from support.engines import Log, build, refusal, run_engine, small_net, try_build

X = {"x": random([2, 3, 8, 8])}


def same_as_cpu(model, feeds):
    assert_outputs_close(run_engine(build(model), feeds), cpu_session(model).run(None, feeds))


def parse(text):
    return onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21, "local": 1]>' + text)


@pytest.mark.parametrize("raw", [False, True])
def test_constants_of_every_type_keep_their_values(raw):
    types = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.bool_, np.int8, np.int16, np.int32, np.int64]
    types += [np.uint8, np.uint16, np.uint32, np.uint64, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
    types += [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float4_e2m1fn]
    g, arrays = Graph(23), []
    for number, dtype in enumerate(types):
        signed = np.dtype(dtype).name[0] != "u"
        arrays.append(array := np.array([[0, 1, 2], [3, -4 if signed else 4, 6], [1, 1, 0]] * 9).astype(dtype))
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        listed = helper.make_tensor(f"c{number}", kind, array.shape, array.flatten())
        g.initializers.append(numpy_helper.from_array(array, f"c{number}") if raw else listed)
        assert bool(g.initializers[-1].raw_data) == raw
    model = g.model(*(g.Cast(f"c{number}", to=TensorProto.FLOAT) for number in range(len(types))))
    assert_outputs_close(run_engine(build(model), {}), [array.astype(np.float32) for array in arrays], 0)


def test_functions_are_inlined_with_their_attributes_defaults_and_opsets():
    model = parse("""
        g (float[n, 4] x) => (float[n, 4] y, float[n, 4] z) {
            t = local.Outer <slope = 0.5> (x)
            y = local.Outer (t)
            z = local.Leak <alpha = 0.25> (y)
        }
        <domain: "local", opset_import: ["": 21]> Leak <alpha> (a) => (b) {
            two = Constant <value_float = 2.0> ()
            t = LeakyRelu <alpha: float = @alpha> (a)
            b = Mul (t, two)
        }
        <domain: "local", opset_import: ["": 21, "local": 1]> Outer <slope: float = 0.125> (a) => (b) {
            t = local.Leak <alpha: float = @slope> (a)
            b = Add (t, a)
        }
    """)
    x = random([3, 4])
    leak = lambda a, alpha: 2 * np.where(a < 0, alpha * a, a)  # noqa: E731
    y = leak(t := leak(x, 0.5) + x, 0.125) + t
    assert_outputs_close(run_engine(build(model), {"x": x}), [y, leak(y, 0.25)])


def test_a_function_that_calls_itself_is_refused():
    model = parse("""g (float[1] x) => (float[1] y) { y = local.F (x) }
        <domain: "local", opset_import: ["local": 1]> F (a) => (b) { b = local.F (a) }""")
    assert "nested more than" in refusal(model)


def test_branches_and_loops_read_values_around_them():
    model = parse("""
        g (float[n] x, bool flag, int64 trips) => (float[n] y, float[n] z) {
            y = If (flag) <then_branch = a () => (float[n] r) <float[1] c = {2}> { r = Mul (x, c) },
                           else_branch = b () => (float[n] r) <float[1] c = {3}> { r = Add (x, c) }>
            z = Loop (trips, , y) <body = l (int64 i, bool go, float[n] s) => (bool more, float[n] t) {
                more = Identity (go)
                t = Add (s, x)
            }>
        }""")
    for flag in (True, False):
        same_as_cpu(model, {"x": random([5]), "flag": np.array(flag), "trips": np.array(3)})


def test_nodes_in_any_order_and_weights_listed_as_inputs():
    model = small_net()
    model.graph.node.reverse()
    model.graph.input.append(helper.make_tensor_value_info("head", TensorProto.FLOAT, [72, 10]))
    assert_outputs_close(run_engine(build(model), X), cpu_session(small_net()).run(None, X))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer(indices):
    g = Graph()
    model = g.model(g.Add(g.input("x", np.float32, [2, 3]), "s"))
    values = numpy_helper.from_array(np.float32([7, 9]), "s")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 3])
    model.graph.sparse_initializer.append(sparse)
    assert run_engine(build(model), {"x": np.zeros([2, 3], np.float32)})[0].tolist() == [[0, 7, 0], [0, 0, 9]]
    model.graph.sparse_initializer[0].dims[1] = 2
    assert "sparse tensor 's' is malformed" in refusal(model)


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        ("g (float[1] x) => (float[1] y) { t = Add (x, y) y = Neg (t) }", "cycle"),
        ("g (float[1] x) => (float[1] y) { y = Neg (x) y = Abs (x) }", "defines 'y' twice"),
        ("g (float[1] x) => (float[1] y) { y = Add (x, nowhere) }", "'nowhere'"),
        ("g (float[1] x) => (float[1] y) { y = local.Warp (x) }", "local::Warp is not supported; if it is a custom"),
        ("g (string[1] x) => (string[1] y) { y = Identity (x) }", "input 'x' is no tensor of a supported type"),
        ("g (int32[1] x) => (int32[1] y) { y = Sin (x) }", "Sin is supported for floats"),
        ("g (float[1] x, int32[1] i) => (float[1] y) { y = Add (x, i) }", "Add (output 'y')"),
        ("g (float[2, 3] x) => (float[2, 3] y) { y = MatMul (x, x) }", "MatMul"),
    ],
)
def test_a_wrong_graph_is_refused_with_its_cause(graph, cause):
    assert cause in refusal(parse(graph))


def test_a_tensor_whose_size_lies_is_refused():
    for dims, cause in [([72, 11], "has 2880 bytes"), ([2**40, 2**40], "impossible"), ([-72, -10], "impossible")]:
        model = small_net()
        model.graph.initializer[1].dims[:] = dims
        assert cause in refusal(model)


def test_what_is_no_model_is_named(tmp_path):
    assert "not an ONNX model" in refusal(b"")
    assert "not an ONNX model" in refusal(small_net().SerializeToString()[:2000])
    assert "git lfs pull" in refusal(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n")
    assert "is an engine" in refusal(build(small_net()))
    assert "No such file" in refusal(tmp_path / "absent.onnx")
    assert "folder" in refusal(tmp_path)


def test_damaged_models_never_crash():
    sound = small_net().SerializeToString()
    structure = [at for at in range(len(sound)) if at < sound.rindex(b"filters") + 12 or at > len(sound) - 100]
    generator, outcomes = np.random.default_rng(0), set()
    for _ in range(300):
        damaged = bytearray(sound)
        damaged[generator.choice(structure)] = generator.integers(256)
        built = try_build(bytes(damaged), log := Log())
        assert built or log.errors
        outcomes.add(bool(built))
    assert outcomes == {True, False}


def save_external(folder, location="weights.bin"):
    """The weights are in folder/weights.bin, and the model says that they are at `location`."""
    folder.mkdir(parents=True)
    onnx.save(small_net(), folder / "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=100)
    model = onnx.load(folder / "m.onnx", load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize("location", ["weights.bin", "./weights.bin", ".\\weights.bin", "a/../weights.bin"])
def test_external_data_in_a_folder_of_any_name(tmp_path, location):
    path = save_external(tmp_path / "моя папка 模型", location)
    assert_outputs_close(run_engine(build(path), X), cpu_session(small_net()).run(None, X))


def test_a_model_in_a_hugging_face_cache_loads_through_its_links(tmp_path):
    save_external(blobs := tmp_path / "blobs")
    (snapshot := tmp_path / "snapshots/0123/onnx").mkdir(parents=True)
    for number, name in enumerate(["m.onnx", "weights.bin"]):
        (blobs / name).rename(blobs / f"hash{number}")
        (snapshot / name).symlink_to(os.path.relpath(blobs / f"hash{number}", snapshot))
    assert build(snapshot / "m.onnx") == build(small_net())


def test_external_data_may_not_leave_the_folder(tmp_path):
    outside = save_external(tmp_path / "outside").with_name("weights.bin")
    for number, (location, cause) in enumerate(
        [
            ("../outside/weights.bin", "outside its folder"),
            ("a\\..\\..\\outside\\weights.bin", "outside its folder"),
            (str(outside), "absolute path"),
            ("C:weights.bin", "absolute path"),
            ("link.bin", "link that leads out"),
            ("door/weights.bin", "link that leads out"),
        ]
    ):
        path = save_external(tmp_path / str(number), location)
        path.with_name("link.bin").symlink_to(outside)
        path.with_name("door").symlink_to(outside.parent)
        assert cause in refusal(path)


def test_missing_or_short_external_data_is_named(tmp_path):
    path = save_external(tmp_path / "m")
    assert "came from memory" in refusal(path.read_bytes())
    os.truncate(path.with_name("weights.bin"), 1000)
    assert "'head' takes 2880 bytes" in refusal(path)
    path.with_name("weights.bin").unlink()
    assert "weights.bin: No such file" in refusal(path)
