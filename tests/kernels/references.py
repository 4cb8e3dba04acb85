"""Plain float64 definitions of what the kernels compute."""

import itertools

import numpy as np


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def normalize(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def attention(q, k, v, scale, bias=0.0):
    return softmax(q @ k.swapaxes(-1, -2) * scale + bias) @ v


def conv(x, w, strides=None, pads=None, dilations=None, group=1):
    rank = x.ndim - 2
    strides, pads, dilations = strides or [1] * rank, pads or [0] * 2 * rank, dilations or [1] * rank
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
    sizes = [(x.shape[2 + i] - (w.shape[2 + i] - 1) * dilations[i] - 1) // strides[i] + 1 for i in range(rank)]
    x = x.reshape(x.shape[0], group, -1, *x.shape[2:])
    w = w.astype(np.float64).reshape(group, -1, *w.shape[1:])
    y = 0
    for tap in itertools.product(*map(range, w.shape[3:])):
        starts = [t * d for t, d in zip(tap, dilations, strict=True)]
        window = [slice(a, a + (n - 1) * s + 1, s) for a, n, s in zip(starts, sizes, strides, strict=True)]
        y = y + np.einsum("ngc...,gfc->ngf...", x[(..., *window)], w[(..., *tap)], optimize=True)
    return y.reshape(y.shape[0], -1, *sizes)
