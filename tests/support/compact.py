"""Makes an fp32 model small enough to take along: its weights as fp16, and the largest as just their spread."""

import numpy as np
import onnx
from onnx import numpy_helper

from .compare import random

SMALLEST_WEIGHT = 1024


def compact(model, seeded_from):
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor)
        if values.dtype != np.float32 or values.size < SMALLEST_WEIGHT:
            continue
        if values.size >= seeded_from:
            note = f"spread {values.std()}"
            tensor.CopyFrom(onnx.TensorProto(name=tensor.name, dims=values.shape, doc_string=note))
        else:
            tensor.CopyFrom(numpy_helper.from_array(values.astype(np.float16), tensor.name))
            tensor.doc_string = "narrowed"
    return model


def expand(model):
    for seed, tensor in enumerate(model.graph.initializer):
        if tensor.doc_string == "narrowed":
            values = numpy_helper.to_array(tensor).astype(np.float32)
        elif tensor.doc_string.startswith("spread "):
            values = random(list(tensor.dims), seed=seed, scale=float(tensor.doc_string.split()[1]))
        else:
            continue
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    return model
