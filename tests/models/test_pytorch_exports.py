"""Models as PyTorch's two exporters write them. These need the packages of the benchmarks."""

import os

import numpy as np
import pytest

from support import check, partitions, random

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]
both_exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Wrapper(torch.nn.Module):
    def __init__(self, network, call):
        super().__init__()
        self.network, self.call = network, call

    def forward(self, *inputs):
        return self.call(self.network, *inputs)


def check_export(folder, module, free_axes, example, *feed_sets, dynamo=False):
    """Rounding accumulates over the layers, hence the tolerance. Returns the session."""
    path = str(folder / "model.onnx")
    if dynamo:
        sizes = {
            "dynamic_shapes": (tuple(dict.fromkeys(free_axes[name], torch.export.Dim.DYNAMIC) for name in example),)
        }
    else:
        sizes = {"dynamic_axes": free_axes}
    inputs = tuple(map(torch.from_numpy, example.values()))
    torch.onnx.export(module.eval(), inputs, path, input_names=list(example), opset_version=18, dynamo=dynamo, **sizes)
    session = check(path, *feed_sets, tolerance=1e-4, kiln_specialize="none")
    assert len(partitions(session)) == 1
    return session


@both_exporters
def test_distilgpt2_with_its_cache(tmp_path, dynamo):
    def call(network, ids, mask, past):
        cache = transformers.DynamicCache([(layer[0], layer[1]) for layer in past.unbind(0)])
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, past.shape[4] :]
        output = network(ids, past_key_values=cache, attention_mask=mask, position_ids=positions)
        return output.logits, torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])

    def step(batch, tokens, past):
        mask = np.ones([batch, past + tokens], np.int64)
        mask[1:, :1] = past == 0
        ids = random([batch, tokens], np.int64, low=0, high=50000)
        return {"ids": ids, "mask": mask, "past": random([6, 2, batch, 12, past, 64], scale=0.3)}

    if "KILN_TEST_MODELS" in os.environ:  # no network, so the architecture with seeded weights
        network = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    else:
        network = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    module = Wrapper(network, call)
    free_axes = {"ids": [0, 1], "mask": [0, 1], "past": [2, 4]}
    check_export(tmp_path, module, free_axes, step(2, 3, 4), step(1, 4, 0), step(2, 1, 4), dynamo=dynamo)


@both_exporters
def test_vit_at_any_image_size(tmp_path, dynamo):
    config = transformers.ViTConfig(hidden_size=96, num_hidden_layers=2, num_attention_heads=3, intermediate_size=192)
    module = Wrapper(transformers.ViTModel(config), lambda network, x: network(x, interpolate_pos_encoding=True)[0])
    images = [{"images": random([batch, 3, *size])} for batch, size in [(2, (64, 96)), (1, (48, 80)), (3, (112, 32))]]
    check_export(tmp_path, module, {"images": [0, 2, 3]}, *images, dynamo=dynamo)


def test_detector_with_its_suppression(tmp_path):
    network = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights=None, weights_backbone=None, num_classes=4, min_size=64, max_size=96, rpn_post_nms_top_n_test=10
    )
    # With untrained statistics the features vanish, all scores tie, and rounding would decide the order of the boxes.
    norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        network.backbone.train()(torch.rand(16, 3, 64, 96) * 4 - 2)
    module = Wrapper(network, lambda network, image: tuple(network([image])[0].values()))
    images = [{"image": random([3, *size], high=1)} for size in [(60, 80), (50, 71), (90, 64)]]
    session = check_export(tmp_path, module, {"image": [1, 2]}, *images)
    assert len(session.run(None, images[1])[0]) > 3
