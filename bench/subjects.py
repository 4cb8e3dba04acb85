"""A benchmark model in PyTorch, with fresh inputs, its fp32 reference and the tolerance of the check against that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from bench import app_zoo, decoder, pytorch, zoo
from bench.catalog import TOLERANCES
from bench.measure import Array, relative_error, tolerance_beside


def zeroing_errors(
    model: nn.Module, inputs: Sequence[Tensor], error_of: Callable[[Array], float], most: int | None = None
) -> dict[str, float]:
    """The error that zeroing each weight of an fp32 model causes, or `most` evenly spaced ones in order of use."""
    used: dict[nn.Module, str] = {}

    def note_use(path: str, layer: nn.Module, _inputs: object) -> None:
        used[layer] = path

    hooks = [layer.register_forward_pre_hook(partial(note_use, path)) for path, layer in model.named_modules()]
    pytorch.reference(model, inputs)
    for hook in hooks:
        hook.remove()

    tensors = [(path, getattr(layer, "weight", None)) for layer, path in used.items()]
    weights = [(path, tensor) for path, tensor in tensors if isinstance(tensor, Tensor)]
    if most and most < len(weights):
        weights = [weights[(2 * number + 1) * len(weights) // (2 * most)] for number in range(most)]
    errors = {}
    for path, weight in weights:
        original, weight.data = weight.data, weight.data * 0
        errors[path] = error_of(pytorch.reference(model, inputs))
        weight.data = original
    return errors


@dataclass
class Subject:
    model: nn.Module  # On the GPU if there is one, like the inputs.
    inputs: list[Tensor]
    feeds: dict[str, Array]  # The inputs of the ONNX model.
    expected: Array
    tolerance: float
    dtype: torch.dtype

    @classmethod
    @torch.no_grad()
    def named(cls, name: str) -> "Subject":
        """The model is in fp16, unless its name ends in -fp32. Both have the same weights and tolerance."""
        stem = name.removesuffix("-fp32")
        if stem in app_zoo.ENTRIES:
            model, inputs = app_zoo.build(stem), app_zoo.fresh_inputs(stem)
        else:
            model, inputs = zoo.build(stem).to(pytorch.device()), [zoo.fresh_input(stem)]
        halves = [tensor.to(pytorch.device()) for tensor in inputs]
        dtype = torch.float16 if name == stem else torch.float32
        inputs = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in inputs]
        if isinstance(model, decoder.Decoder):
            feeds = model.feeds(inputs[0])
        else:
            feeds = {f"input{number or ''}": tensor.numpy() for number, tensor in enumerate(inputs)}
        inputs = [tensor.to(pytorch.device()) for tensor in inputs]
        expected = pytorch.reference(model.float(), inputs)
        tolerance = TOLERANCES.get(stem)
        if tolerance is None:
            tolerance = tolerance_beside(relative_error(model.half()(*halves).float().cpu().numpy(), expected))
        return cls(model.to(dtype), inputs, feeds, expected, tolerance, dtype)

    def zeroing_errors(self, most: int | None = None) -> dict[str, float]:
        errors = zeroing_errors(self.model.float(), self.inputs, partial(relative_error, expected=self.expected), most)
        self.model.to(self.dtype)
        return errors
