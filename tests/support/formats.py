"""The block-scaled formats, defined in NumPy. Blocks run along the last axis."""

import ml_dtypes as ml
import numpy as np

FP8, FP4 = ml.float8_e4m3fn, ml.float4_e2m1fn


def rounded(x, dtype):
    largest = float(ml.finfo(dtype).max)
    return np.clip(x, -largest, largest).astype(np.float32).astype(dtype).astype(np.float32)


def block_maxima(x, size):
    return np.abs(x).reshape(*x.shape[:-1], -1, size).max(-1).astype(np.float32)


def nvfp4(x, global_scale):
    """Codes, block scales, and what they stand for."""
    scales = rounded(block_maxima(x, 16) / (np.float32(6) * global_scale), FP8)
    each = np.repeat(scales * global_scale, 16, -1)
    codes = rounded(np.divide(x.astype(np.float32), each, out=np.zeros_like(each), where=each != 0), FP4)
    return codes.astype(FP4), scales.astype(FP8), codes.astype(np.float64) * each


def mxfp8(x):
    with np.errstate(divide="ignore"):
        exponents = np.maximum(np.ceil(np.log2(block_maxima(x, 32).astype(np.float64) / 448)), -127)
    each = np.repeat(2.0**exponents, 32, -1)
    codes = rounded(x / each, FP8)
    return codes.astype(FP8), (exponents + 127).astype(np.uint8), codes * each
