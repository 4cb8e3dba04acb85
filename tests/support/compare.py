"""Seeded inputs, and comparison of every element with a reference."""

import zlib

import ml_dtypes
import numpy as np

from .sessions import cpu_session, kiln_session, run

# A few roundings of each type. An element may differ by this much of its own size plus the tensor's typical size,
# since a sum that cancels keeps the error of its terms.
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "tf32": 2e-3, "float16": 2e-3, "bfloat16": 1.6e-2}


def is_float(dtype):
    return np.issubdtype(dtype, np.floating) or dtype == ml_dtypes.bfloat16


def random(shape, dtype=np.float32, *, seed=0, scale=1.0, low=None, high=None):
    """Normal floats, or uniform values in [low, high). The shape is part of the seed."""
    dtype = np.dtype(dtype)
    generator = np.random.default_rng([seed, zlib.crc32(repr(tuple(shape)).encode())])
    if dtype == np.bool_:
        return np.asarray(generator.random(shape) < 0.5)
    if not is_float(dtype):
        low = max(-100, np.iinfo(dtype).min) if low is None else low
        return np.asarray(generator.integers(low, 100 if high is None else high, shape, dtype))
    values = generator.standard_normal(shape) if high is None else generator.uniform(low or 0, high, shape)
    return np.asarray(values * scale).astype(dtype)


def assert_close(actual, expected, tolerance=None, label="output"):
    """Integers must be equal, and NaNs and infinities in the same places.

    `tolerance` is a number or a key of TOLERANCE; by default it is that of `actual`'s type.
    """
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, f"{label} has shape {actual.shape}, not {expected.shape}"
    if not is_float(actual.dtype):
        np.testing.assert_array_equal(actual, expected, err_msg=label)
        return
    tolerance = actual.dtype.name if tolerance is None else tolerance
    tolerance = TOLERANCE[tolerance] if isinstance(tolerance, str) else tolerance
    limits = ml_dtypes.finfo(actual.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = expected.astype(actual.dtype).astype(np.float64)
        expected = np.where(np.isinf(rounded), rounded, expected.astype(np.float64))
    sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    # A quantile, so that a few huge elements cannot hide errors in the rest.
    typical = np.quantile(sizes, 0.75, method="lower") if sizes.size else 0.0
    slack = tolerance * typical + (float(limits.smallest_subnormal) if tolerance else 0.0)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=tolerance, atol=slack, err_msg=label)


def assert_outputs_close(actual, expected, tolerance=None):
    assert len(actual) == len(expected)
    for position, (ours, theirs) in enumerate(zip(actual, expected)):
        assert_close(ours, theirs, tolerance, f"output {position}")


def check(model, *feed_sets, reference=None, tolerance=None, **session_options):
    """Runs each set of feeds through one session on Kiln, compares all outputs, and returns the session.

    The reference is the CPU provider, or `reference(**feeds)` with floats widened to float64, which returns an array
    or a list of them. fp32 is computed strictly unless `kiln_precision` says otherwise.
    """
    session = kiln_session(model, **{"kiln_precision": "strict", **session_options})
    oracle = cpu_session(model) if reference is None else None
    for feeds in feed_sets or [{}]:
        actual = run(session, feeds)
        if reference is None:
            expected = oracle.run(None, feeds)
            assert [x.dtype for x in actual] == [x.dtype for x in expected]
        else:
            expected = reference(**{k: x.astype(np.float64) if is_float(x.dtype) else x for k, x in feeds.items()})
        assert_outputs_close(actual, expected if isinstance(expected, list | tuple) else [expected], tolerance)
    return session
