"""A NumPy model of DynamicQuantizeLSTM, whose hidden state the CPU provider rounds to bytes and Kiln keeps whole."""

import numpy as np
from onnx import numpy_helper

from .compare import assert_close


def rounded_to_bytes(x):
    """In fp32, so that the codes are the CPU provider's."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / np.float32(255) or np.float32(1)
    zero = np.rint(-low / scale)
    return (np.clip(np.rint(x / scale) + zero, 0, 255) - zero).astype(np.float64) * scale


def lstm(x, weights, recurrent_weights, bias, rounding=None):
    """Bidirectional, from a state of zeros. With `rounding`, each step reads that result's last state as bytes."""
    drives = rounded_to_bytes(x)[:, None] @ weights + sum(np.split(bias[:, None].astype(np.float64), 2, axis=-1))
    y = np.zeros((*drives.shape[:-1], recurrent_weights.shape[1]))
    for direction, steps in enumerate([range(len(x)), reversed(range(len(x)))]):
        hidden = cell = np.zeros(y.shape[2:])
        for step in steps:
            *gates, candidate = np.split(drives[step, direction] + hidden @ recurrent_weights[direction], 4, axis=-1)
            admitted, shown, kept = (1 + np.tanh(np.divide(gates, 2))) / 2
            cell = kept * cell + admitted * np.tanh(candidate)
            hidden = y[step, direction] = shown * np.tanh(cell)
            if rounding is not None:
                hidden = rounded_to_bytes(rounding[step, direction])
    return y


def with_whole_states(model, tensors):
    """The CPU provider's tensors, with the result that each LSTM gives if it does not round its state.

    The same model with that rounding must give the CPU provider's result, so nothing else is excused.
    """
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    results = {}
    for node in (node for node in model.graph.node if node.op_type == "DynamicQuantizeLSTM"):
        w, r, bias, w_scale, w_zero, r_scale, r_zero = (
            numpy_helper.to_array(constants[node.input[position]]) for position in (1, 2, 3, 8, 9, 10, 11)
        )
        weights = [
            (codes.astype(np.float64) - zero.reshape(2, 1, -1)) * scale.reshape(2, 1, -1)
            for codes, scale, zero in [(w, w_scale, w_zero), (r, r_scale, r_zero)]
        ]
        x, y = tensors[node.input[0]], tensors[node.output[0]]
        assert_close(y, lstm(x, *weights, bias, rounding=y), label=f"the CPU provider's {node.output[0]}")
        results[node.output[0]] = lstm(x, *weights, bias)
    return tensors | results
