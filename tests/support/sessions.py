"""Sessions on Kiln and on the CPU provider, and tensors on the GPU."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort

NVIDIA = 0x10DE


def _source(model):
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def _session_options(optimize, config):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in config.items():
        options.add_session_config_entry(key, value)
    return options


def kiln_session(model, *, allow_cpu=False, optimize=True, config=None, **provider_options):
    """Fails if Kiln declines a node, unless `allow_cpu`. `config` has session config entries."""
    import onnxruntime_ep_kiln as kiln

    config = {"session.disable_cpu_ep_fallback": "0" if allow_cpu else "1", **(config or {})}
    config["session.record_ep_graph_assignment_info"] = "1"
    return kiln.create_session(_source(model), provider_options, _session_options(optimize, config))


def cpu_session(model, *, optimize=False, quiet=False):
    options = _session_options(optimize, {})
    if quiet:
        options.log_severity_level = 4
    return ort.InferenceSession(_source(model), options, providers=["CPUExecutionProvider"], enable_fallback=False)


def partitions(session):
    """The operator types in each of Kiln's partitions."""
    assigned = session.get_provider_graph_assignment_info()
    return [[node.op_type for node in part.get_nodes()] for part in assigned if part.ep_name != "CPUExecutionProvider"]


def empty_on_device(shape, dtype, device_id=0):
    import onnxruntime_ep_kiln as kiln

    kiln.register()
    element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return ort.OrtValue.ortvalue_from_shape_and_type(list(shape), element_type, "gpu", device_id, NVIDIA)


def _is_nibbles(dtype):
    return dtype in (ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.float4_e2m1fn)


def _host_view(array):
    """NumPy keeps each 4-bit element in a byte, so only the first half of such an array is in view."""
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    plain = array.view(f"u{array.itemsize}") if array.dtype.isbuiltin == 2 else array
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(plain, element_type)


def to_device(array, into=None, device_id=0):
    """Copies an array of any type to a new tensor on the GPU or to an existing one."""
    array = np.asarray(array, order="C")
    if _is_nibbles(array.dtype):
        packed = np.frombuffer(onnx.numpy_helper.from_array(array).raw_data, np.uint8)
        array = np.resize(packed, array.shape).view(array.dtype)
    value = empty_on_device(array.shape, array.dtype, device_id) if into is None else into
    if array.size:
        ort.copy_tensors([_host_view(array)], [value])
    return value


def from_device(value):
    array = np.empty(value.shape(), onnx.helper.tensor_dtype_to_np_dtype(value.element_type()))
    if array.size:
        ort.copy_tensors([value], [_host_view(array)])
    if _is_nibbles(array.dtype):
        packed = array.reshape(-1).view(np.uint8)
        array = np.stack([packed & 15, packed >> 4], -1).ravel()[: array.size].view(array.dtype).reshape(array.shape)
    return array


def run_bound(session, feeds, device_id=0):
    """Like `session.run(None, feeds)`, with all tensors on the GPU. Unlike it, this takes and returns any type."""
    binding = session.io_binding()
    inputs = {name: to_device(array, device_id=device_id) for name, array in feeds.items()}
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        # In a CPU-only wheel the public `bind_output` cannot name a vendor.
        binding._iobinding.bind_output(output.name, ort.OrtDevice.make("gpu", device_id, NVIDIA)._get_c_device())
    session.run_with_iobinding(binding)
    return [from_device(value) for value in binding.get_outputs()]


def run(session, feeds):
    """Runs on Kiln with NumPy arrays of any type."""
    values = session.get_inputs() + session.get_outputs()
    if any(word in value.type for value in values for word in ("bfloat16", "float8", "float4", "int4")):
        return run_bound(session, feeds)
    return session.run(None, feeds)
