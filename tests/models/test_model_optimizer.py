"""Files that NVIDIA's Model Optimizer writes, against its own simulation of them in PyTorch.

They need PyTorch and `pip install nvidia-modelopt[onnx]`, but no GPU.
"""

import io

import numpy as np
import onnx
import pytest

from support import kiln_session, partitions
from support.formats import mxfp8, nvfp4

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def torch(monkeypatch):
    """The tool simulates block formats only with CUDA, so NumPy's definitions stand in. Its export is untouched."""
    torch = pytest.importorskip("torch")
    simulation = pytest.importorskip("modelopt.torch.quantization.tensor_quant")

    def simulate(x, block_size, amax, *_):
        values = x.detach().numpy()
        restored = mxfp8(values) if block_size == 32 else nvfp4(values, np.float32(float(amax) / 6 / 448))
        return torch.from_numpy(restored[2]).to(x.dtype)

    monkeypatch.setattr(simulation, "dynamic_block_quantize_op", simulate)
    return torch


def export(model, x, floats):
    from modelopt.torch._deploy.utils import OnnxBytes, get_onnx_bytes_and_metadata

    exported, _ = get_onnx_bytes_and_metadata(model, (x,), weights_dtype=floats, onnx_opset=23)
    return onnx.load_from_string(OnnxBytes.from_bytes(exported).get_onnx_model_file_bytes())


def export_nvfp4(torch, model, x):
    """In the tool's two steps, as its conversion to fp16 fails on this format without TensorRT."""
    from modelopt.onnx.export import NVFP4QuantExporter
    from modelopt.torch.quantization.export_onnx import configure_linear_module_onnx_quantizers

    buffer = io.BytesIO()
    with configure_linear_module_onnx_quantizers(model), torch.inference_mode():
        torch.onnx.export(model, (x,), buffer, opset_version=23, dynamo=False)
    unfinished = onnx.load_from_string(buffer.getvalue())
    file = NVFP4QuantExporter.process_model(onnx.shape_inference.infer_shapes(unfinished))
    del file.graph.value_info[:]  # The second step needs these, and leaves them out of date.
    return file


@pytest.mark.parametrize(
    ("recipe", "floats"),
    [
        ("INT8_DEFAULT", "fp32"),
        ("FP8_DEFAULT", "fp32"),
        ("FP8_DEFAULT", "fp16"),
        ("NVFP4_DEFAULT", None),
        ("MXFP8_DEFAULT", "fp16"),
        ("INT4_BLOCKWISE_WEIGHT_ONLY", "fp16"),
    ],
)
def test_two_linear_layers(torch, recipe, floats):
    from modelopt.torch import quantization

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.ReLU(), torch.nn.Linear(256, 128)).half().float()
    x = torch.randn(2, 20, 128).half().float()
    with torch.no_grad():
        original = model.eval()(x).numpy()
        quantization.quantize(model, getattr(quantization, f"{recipe}_CFG"), lambda each: each(x))
        expected = model(x).numpy()
    file = export(model, x, floats) if floats else export_nvfp4(torch, model.half(), x.half())
    dtype = onnx.helper.tensor_dtype_to_np_dtype(file.graph.input[0].type.tensor_type.elem_type)

    for sm in ("sm75", "sm89"):
        session = kiln_session(file, nv_target_sm=sm)
        assert len(partitions(session)) == 1
        actual = session.run(None, {file.graph.input[0].name: x.numpy().astype(dtype)})[0]
        # The file's scales are rounded to fp16, which moves a few values to the next code.
        difference, noise = np.abs(actual - expected), np.abs(expected - original)
        assert difference.mean() <= noise.mean() / 3 and difference.max() <= noise.max()
