"""The ways in which a host finds, selects and drops it."""

import re

import onnx
import onnxruntime as ort
import pytest

import onnxruntime_ep_kiln as kiln
from support import assert_close, is_simulated, random, run_python
from support.examples import affine, affine_model, ort_release

PRELUDE = """
        import gc, numpy as np, onnxruntime as ort, onnxruntime_ep_kiln as kiln
        from support import assert_close, random
        from support.examples import affine, affine_model
        model, x = affine_model().SerializeToString(), random([2, 8])
"""


def test_loading_it_and_listing_devices_creates_no_context(system, tmp_path):
    """The host asks the driver itself. Opening a session shows that it would notice."""
    onnx.save(affine_model(), tmp_path / "m.onnx")
    simulated = is_simulated() or system.name == "windows"
    makers = ["calls=cuCtxCreate", "calls=cuDevicePrimaryCtxRetain"] if simulated else []
    driver = ("load=", system.simulator if simulated else system.driver_name)
    lines = system.host("devices", driver, *makers, "contexts", ("open=", tmp_path / "m.onnx"), "contexts").stdout
    devices, *before, after = (int(line.split(": ")[1]) for line in lines.splitlines())
    assert devices > 0 and not any(before) and after > 0, lines


def test_a_device_says_what_it_is():
    device = kiln.register()[0]
    assert device.device.vendor_id == 0x10DE and device.device.type == ort.OrtHardwareDeviceType.GPU
    assert device.ep_metadata["cuda_device_id"] == "0"
    assert re.fullmatch(r"sm\d+", device.ep_metadata["target_architecture"])


@pytest.mark.parametrize("way", ["name", "name and options", "policy"])
def test_every_way_to_select_it(way):
    if way != "policy" and ort_release() < (1, 25):
        pytest.skip("ONNX Runtime 1.24 does not know a plugin by name")
    kiln.register()
    options, name, x = ort.SessionOptions(), kiln.get_ep_name(), random([2, 8])
    options.add_session_config_entry(f"ep.{name.lower()}.kiln_tag", way)
    if way == "policy":
        options.set_provider_selection_policy(ort.OrtExecutionProviderDevicePolicy.PREFER_GPU)
    providers = {"name": [name], "name and options": [(name, {"device_id": 0})], "policy": None}[way]
    session = ort.InferenceSession(affine_model().SerializeToString(), options, providers)
    assert_close(session.run(None, {"x": x})[0], affine(x))
    assert [partition["runs"] for partition in kiln.statistics(way)] == [1]


def test_it_stands_in_for_nvidias_provider():
    code = """
        name = "NvTensorRTRTXExecutionProvider"
        ort.register_execution_provider_library(name, kiln.get_library_path())
        options = ort.SessionOptions()
        options.add_session_config_entry("ep.nvtensorrtrtxexecutionprovider.nv_profile_opt_shapes", "x:2x8,absent:0x4")
        devices = [device for device in ort.get_ep_devices() if device.ep_name == name]
        options.add_provider_for_devices(devices[:1], {"enable_cuda_graph": "0"})
        session = ort.InferenceSession(model, options, enable_fallback=0)
        for _ in range(4):
            assert_close(session.run(None, {"x": x})[0], affine(x))
        assert session.get_providers()[0] == name
        assert [(s["runs"], s["graph_launches"]) for s in kiln.statistics()] == [(4, 0)]
    """
    run_python(PRELUDE + code)


def test_it_can_be_unregistered_and_registered_again():
    code = """
        for _ in range(3):
            session = kiln.create_session(model)
            assert_close(session.run(None, {"x": x})[0], affine(x))
            del session
            gc.collect()
            ort.unregister_execution_provider_library(kiln.get_ep_name())
    """
    run_python(PRELUDE + code)


def test_a_process_may_end_with_sessions_tensors_and_background_work_alive():
    code = """
        from support import to_device
        session, value = kiln.create_session(model), to_device(x)
        for _ in range(5):
            assert_close(session.run(None, {"x": x})[0], affine(x))
    """
    run_python(PRELUDE + code)


def test_each_of_two_gpus_can_be_used_from_any_thread():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        from support import cuda, run_bound, to_device
        assert [device.ep_metadata["cuda_device_id"] for device in kiln.register()] == ["0", "1"]
        sessions = [kiln.create_session(model, {"device_id": ordinal}) for ordinal in (0, 1)]

        def work(ordinal):
            assert_close(sessions[ordinal].run(None, {"x": x})[0], affine(x))
            assert_close(run_bound(sessions[ordinal], {"x": x}, ordinal)[0], affine(x))
            on_the_other = to_device(x, device_id=1 - ordinal)
            assert_close(sessions[ordinal].run_with_ort_values(None, {"x": on_the_other})[0].numpy(), affine(x))
            assert cuda.current_context() is None

        list(ThreadPoolExecutor(2).map(work, [1, 0, 1]))
        assert [partition["runs"] for partition in kiln.statistics()] == [3, 6]
    """
    run_python(PRELUDE + code, KILN_SIMULATE="sm_86", KILN_SIM_DEVICE_COUNT=2)
