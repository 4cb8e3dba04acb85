"""The reference for `kiln_precision=int8`: PyTorch in fp32, with the roundings that docs/accuracy.md describes."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from bench import pytorch
from bench.measure import l2_error
from bench.subjects import Subject

_LARGEST_CODE = 127
_LEAST_ROWS = 128


def _rounded(rows: Tensor) -> Tensor:
    """What 8-bit codes stand for, with a scale for each row."""
    step = rows.abs().amax(-1, keepdim=True).clamp(min=1e-30) / _LARGEST_CODE
    return (rows / step).round() * step


def _rotated(rows: Tensor) -> Tensor:
    factors = 4 if rows.shape[-1] % 256 == 0 else 3
    four = (1 - 2 * torch.eye(4, device=rows.device).flip(0)) / 2
    rotation = functools.reduce(torch.kron, [four] * factors)
    return (rows.reshape(-1, len(rotation)) @ rotation).reshape(rows.shape)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    columns, depth = weight.shape
    if columns >= 512 and 512 <= depth <= 32768 and depth % 64 == 0 and x.numel() >= _LEAST_ROWS * depth:
        x, weight = _rounded(_rotated(x)), _rounded(_rotated(weight))
    return functional.linear(x, weight, bias)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *more: Any, **named: Any
) -> Tensor:
    is_masked = attn_mask is not None or named.get("is_causal")
    if not is_masked and key.shape[-2] >= 1024 and query.shape[-2] >= _LEAST_ROWS and key.shape[-1] % 32 == 0:
        query, key = _rounded(query), _rounded(key - key.mean(-2, keepdim=True))
    return functional.scaled_dot_product_attention(query, key, value, attn_mask, *more, **named)


_REPLACEMENTS: dict[object, Callable[..., Tensor]] = {
    functional.linear: _linear,
    functional.scaled_dot_product_attention: _attention,
}


class _EightBits(TorchFunctionMode):
    def __torch_function__(self, function: Any, _types: Any, arguments: Any = (), named: Any = None) -> Any:
        return _REPLACEMENTS.get(function, function)(*arguments, **(named or {}))


def write_data(subject: Subject, path: Path) -> float:
    """Writes a task's data, and gives the L2 error that these roundings cause."""
    with _EightBits():
        expected = pytorch.reference(subject.model.float(), subject.inputs)
    np.savez(path, allow_pickle=False, expected=expected, unquantized=subject.expected, **subject.feeds)
    return l2_error(expected, subject.expected)
