"""Checks an installed Kiln against the CPU provider. It needs nothing of the checkout: copy it anywhere and run it."""

import numpy as np
import onnx
import onnxruntime

import onnxruntime_ep_kiln as kiln

GRAPH = """
<ir_version: 10, opset_import: ["": 20]>
net (float[batch, 3, 16, 16] image) => (float[batch, 10] y) {
  features = Conv<pads = [1, 1, 1, 1]>(image, filters)
  active = Relu(features)
  pooled = GlobalAveragePool(active)
  flat = Flatten(pooled)
  logits = MatMul(flat, weights)
  y = Softmax(logits)
}"""

generator = np.random.default_rng(0)
model = onnx.parser.parse_model(GRAPH)
for name, shape in [("filters", (16, 3, 3, 3)), ("weights", (16, 10))]:
    model.graph.initializer.append(onnx.numpy_helper.from_array(generator.standard_normal(shape, np.float32) / 4, name))
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
session = kiln.create_session(model.SerializeToString(), {"kiln_precision": "strict"}, options)
reference = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
for batch in (1, 3):
    feeds = {"image": generator.standard_normal((batch, 3, 16, 16), np.float32)}
    for y in (session.run(None, feeds)[0], kiln.run(session, feeds)["y"].numpy()):
        np.testing.assert_allclose(y, reference.run(None, feeds)[0], rtol=1e-5)
device = kiln.register()[0].ep_metadata
print(kiln.get_library_path(), "matches the CPU provider on", device["device_name"], "simulated:", device["simulated"])
