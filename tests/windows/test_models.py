"""The Windows build under Wine, with ONNX Runtime's own onnxruntime.dll and the simulated driver."""

import json
import shutil

import numpy as np
import onnx
import pytest

import onnxruntime_ep_kiln as kiln
from support import Graph, assert_close, cpu_session, kiln_session, random
from support.engines import NO_GPU, build, run_engine, small_net
from support.systems import feeding, written

X = random([2, 3, 8, 8])
QUICK = ["--warmUp=0", "--duration=0", "--iterations=2"]
STRICT = "option=kiln_precision=strict"


@pytest.fixture(scope="module")
def expected():
    return cpu_session(small_net()).run(None, {"x": X})[0]


@pytest.fixture
def far(tmp_path):
    """A folder beyond MAX_PATH, with letters that no single code page has."""
    folder = tmp_path.joinpath(*["é мой 模型 🔥 " + "n" * 90] * 3)
    folder.mkdir(parents=True)
    return folder


def save_with_external_data(model, path):
    onnx.save(model, path, save_as_external_data=True, location="веса 🔥.bin", size_threshold=0)
    return path


def run_command(wine, folder, *flags, **settings):
    X.tofile(folder / "x.bin")
    files = [("--loadInputs=x:", folder / "x.bin"), ("--exportOutput=", folder / "y.json")]
    wine.run("kiln", "--shapes=x:2x3x8x8", *files, *QUICK, *flags, **settings)
    return np.float32(json.loads((folder / "y.json").read_text())[0]["values"]).reshape(2, 10)


def transformer_block(dtype):
    g = Graph()
    weights = (random([64, 64], dtype, seed=seed, scale=0.125) for seed in range(9))
    x = g.Gather(random([50, 64], dtype), g.input("ids", np.int64, ["batch", "length"]))
    normal = g.LayerNormalization(x, random([64], dtype, seed=1, low=0.5, high=1), random([64], dtype, seed=2))
    q, k, v = (g.MatMul(normal, next(weights)) for _ in range(3))
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), np.array(0.125, dtype))
    mixed = g.Add(x, g.MatMul(g.Softmax(scores), v))
    return g.model(g.Tanh(g.MatMul(mixed, next(weights)), outputs=["y"]))


@pytest.mark.parametrize("name", ["convolutions", "transformer"])
def test_a_model_matches_the_cpu_provider_in_the_same_process(wine, tmp_path, name):
    model, feeds = small_net(), {"x": X}
    if name == "transformer":
        model, feeds = transformer_block(np.float32), {"ids": random([2, 19], np.int64, low=0, high=50)}
    onnx.save(model, tmp_path / "m.onnx")
    on_cpu = ["open-on-cpu=m.onnx", *feeding(tmp_path, feeds), "run=cpu"]
    on_kiln = [STRICT, "open=m.onnx", "run=generic", *["run=warming"] * 3]
    settled = [("load=", wine.plugin), "statistics", "run=specialised", "statistics"]
    process = wine.host(*on_cpu, *on_kiln, *settled, "close", "unregister", cwd=tmp_path)

    (statistics,) = json.loads(process.stdout.rsplit("statistics: ", 1)[1])
    assert statistics["runs"] == 5 and statistics["plans_compiled"] > 1, statistics
    (on_linux,) = cpu_session(model).run(None, feeds)
    for plan in ("generic", "specialised"):
        assert_close(written(tmp_path / plan / "y", on_linux), written(tmp_path / "cpu" / "y", on_linux))
        assert_close(written(tmp_path / plan / "y", on_linux), on_linux)


@pytest.mark.simulator
@pytest.mark.parametrize("target", ["sm_75", "sm_90", "sm_120"])
def test_both_builds_write_the_same_kernels_and_compute_the_same_bits(wine, linux, tmp_path, target):
    onnx.save(transformer_block(np.float16), tmp_path / "m.onnx")
    inputs = list(feeding(tmp_path, {"ids": random([2, 19], np.int64, low=0, high=50)}))
    for system in (wine, linux):
        options = ["option=kiln_specialize=none", "option=kiln_cache=0", f"option=kiln_dump_dir={system.name}"]
        system.host(*options, "open=m.onnx", *inputs, f"run={system.name}", cwd=tmp_path, KILN_SIMULATE=target)
    names = sorted(path.name for path in (tmp_path / "linux").glob("*.ptx"))
    assert names
    for name in [*names, "y"]:
        assert (tmp_path / "windows" / name).read_bytes() == (tmp_path / "linux" / name).read_bytes(), name


def test_engines_cross_in_both_directions(wine, tmp_path, expected):
    onnx.save(small_net(), tmp_path / "m.onnx")
    wine.run("kiln", "--onnx=m.onnx", "--saveEngine=windows.engine", "--noTF32", cwd=tmp_path, **NO_GPU)
    assert_close(run_engine((tmp_path / "windows.engine").read_bytes(), {"x": X})[0], expected)
    (tmp_path / "linux.engine").write_bytes(build(small_net()))
    assert_close(run_command(wine, tmp_path, "--loadEngine=linux.engine", cwd=tmp_path), expected)


def test_engines_with_kernels_cross_too(wine, linux, tmp_path, expected):
    onnx.save(small_net(), tmp_path / "m.onnx")
    for maker, user in [(wine, linux), (linux, wine)]:
        maker.run("kiln", "--onnx=m.onnx", "--saveEngine=e", "--noTF32", "--useGpu", "--skipInference", cwd=tmp_path)
        assert_close(run_command(user, tmp_path, "--loadEngine=e", cwd=tmp_path), expected)


@pytest.mark.parametrize("embed", [False, True])
def test_compiled_models_cross_in_both_directions(wine, tmp_path, expected, embed):
    (folder := tmp_path / "é 模型 🔥").mkdir()
    onnx.save(small_net(), folder / "m.onnx")
    compiling = ["config=ep.context_enable=1", f"config=ep.context_embed_mode={int(embed)}"]
    wine.host(STRICT, *compiling, ("open=", folder / "m.onnx"))
    assert [node.op_type for node in onnx.load(folder / "m_ctx.onnx").graph.node] == ["EPContext"]
    assert_close(kiln_session(folder / "m_ctx.onnx").run(None, {"x": X})[0], expected)

    kiln.compile_model(folder / "m.onnx", folder / "с linux.onnx", {"kiln_precision": "strict"}, embed=embed)
    wine.host(("open=", folder / "с linux.onnx"), *feeding(tmp_path, {"x": X}), ("run=", tmp_path))
    assert_close(written(tmp_path / "y", expected), expected)


def test_every_file_of_the_command_may_have_a_long_path_in_any_script(wine, far, expected):
    model = save_with_external_data(small_net(), far / "m.onnx")
    flags = [("--saveEngine=", far / "m.engine"), ("--option=kiln_dump_dir=", far / "dump"), "--noTF32"]
    flags += [
        ("--runtimeCacheFile=", far / "m.cache"),
        ("--option=nv_profiling_output_file=", far / "trace.json"),
        "--option=nv_enable_profiling=1",
    ]
    assert_close(run_command(wine, far, ("--onnx=", model), *flags, KILN_CACHE_DIR=far / "cache"), expected)
    assert list((far / "dump").glob("*.ptx")) and list((far / "cache").glob("*.kiln")) and (far / "m.cache").exists()
    assert json.loads((far / "trace.json").read_text())["traceEvents"]
    verbatim = ("--loadEngine=\\\\?\\", far / "m.engine")
    assert_close(run_command(wine, far, verbatim), expected)
    assert wine.path(far / "absent") in wine.run("kiln", ("--onnx=", far / "absent"), expect=1).stderr


def test_a_sessions_files_may_have_a_long_path_in_any_script(wine, far, tmp_path, expected):
    """Unlike the command, this host has a legacy code page. Under Wine, ONNX Runtime's own check of external data fails
    for a long path."""
    onnx.save(small_net(), far / "m.onnx")
    (near := tmp_path / "мой 模型 🔥").mkdir()
    for model in (far / "m.onnx", save_with_external_data(small_net(), near / "m.onnx")):
        steps = [STRICT, ("option=kiln_dump_dir=", far / "dump"), ("open=", model), *feeding(far, {"x": X})]
        wine.host(*steps, ("run=", model.parent), KILN_CACHE_DIR=far / "cache")
        assert_close(written(model.with_name("y"), expected), expected)
    assert list((far / "dump").glob("*.ptx")) and list((far / "cache").glob("*.kiln"))


def test_custom_operators_come_from_a_dll(wine, far):
    g = Graph()
    smooth = g.node("SmoothStep", g.input("x", np.float32, [3, 70]), domain="sample")
    onnx.save(g.model(g.node("Histogram", smooth, domain="sample", bins=8, outputs=["y"])), far / "m.onnx")
    x = random([3, 70], np.int32, low=-2, high=19).astype(np.float32) / 16  # exact, so none is on a bin's edge
    x.tofile(far / "x.bin")
    libraries = [shutil.copy(wine.custom_op(name), far / f"{name}.dll") for name in ("smoothstep", "histogram")]
    files = [("--onnx=", far / "m.onnx"), ("--loadInputs=x:", far / "x.bin"), ("--exportOutput=", far / "y.json")]
    wine.run("kiln", *files, *(("--customOpLibrary=", path) for path in libraries), *QUICK)
    t = np.clip(x, 0, 1)
    bins = np.clip(t * t * (3 - 2 * t) * 8, 0, 7).astype(int)
    counts = json.loads((far / "y.json").read_text())[0]["values"]
    assert counts == np.concatenate([np.bincount(row, minlength=8) for row in bins]).tolist()


def test_an_engine_can_be_saved_over_the_file_that_it_is_mapped_from(wine, tmp_path, expected):
    (path := tmp_path / "engines" / "m.engine").parent.mkdir()
    path.write_bytes(before := build(small_net()))
    flags = [("--loadEngine=", path), ("--saveEngine=", path), "--stripWeights"]
    assert_close(run_command(wine, tmp_path, *flags), expected)  # with the weights of the old file
    assert list(path.parent.iterdir()) == [path] and path.stat().st_size < len(before) / 2


def test_verify_works_with_every_library_in_a_long_path_in_any_script(wine, far):
    onnx.save(small_net(), far / "m.onnx")
    for file in (wine.program("kiln"), wine.plugin, wine.simulator, wine.onnxruntime):
        shutil.copy(file, far)
    assert "ok   'y' with the final plan" in wine.run(far / "kiln.exe", "verify", far / "m.onnx", "--noTF32").stdout


def test_doctor_finds_nothing_wrong(wine):
    text = wine.run("kiln", "doctor", KILN_ONNXRUNTIME=wine.onnxruntime).stdout
    assert " on Windows" in text and "ONNX Runtime: 1." in text and r"AppData\Local\kiln" in text
    assert "Nothing is wrong" in text
