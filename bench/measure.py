"""What is measured, in the same way for Kiln and for its peers."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass
class Launch:
    kernel: str
    microseconds: float
    details: dict[str, Any]


@dataclass
class Result:
    milliseconds: float | None = None  # Absent after a failure, and on the simulated driver.
    error: float | None = None
    startup_s: float | None = None
    device_bytes: int | None = None  # At its peak during a run.
    failure: str | None = None
    remarks: list[str] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)

    @classmethod
    def checked(cls, milliseconds: float | None, error: float, tolerance: float) -> "Result":
        """A time counts only with a right answer."""
        if error <= tolerance:
            return cls(milliseconds, error)
        return cls(error=error, failure=f"wrong output: the error is {error:.3g}, and {tolerance:g} is allowed")


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference in any element, in units of the expected values' root mean square."""
    if actual.shape != expected.shape:
        raise ValueError(f"the output has shape {actual.shape}, but should have {expected.shape}")
    largest = float(np.abs(actual.astype(np.float32) - expected).max())
    error = largest / math.sqrt(np.square(expected).mean(dtype=np.float64))
    return math.inf if math.isnan(error) else error


def l2_error(actual: Array, expected: Array) -> float:
    """The Euclidean distance, in units of the expected values' length."""
    return math.sqrt(
        np.square(actual.astype(np.float64) - expected).sum() / np.square(expected, dtype=np.float64).sum()
    )


def tolerance_beside(pytorch_error: float) -> float:
    """A tolerance for a model on which PyTorch's own fp16 has this error. It is finite even if PyTorch overflows."""
    return min(4 * pytorch_error, 0.25)


def excess_error(actual: Array, expected: Array, unquantized: Array) -> float:
    """The part of a quantised model's error that quantising does not explain, as a root mean square like the above.

    Any rounding moves some values to the next code, after which two right results differ by about as much as each does
    from the unquantised one. But both are equally far from that, and a fault adds to the distance. One element that is
    far out counts as infinite.
    """
    if not relative_error(actual, unquantized) <= 1.5 * relative_error(expected, unquantized):
        return math.inf
    ours, theirs = (np.square(x.astype(np.float64) - unquantized).mean() for x in (actual, expected))
    return math.sqrt(abs(ours - theirs) / np.square(unquantized).mean(dtype=np.float64))


def _durations(call: Callable[[], object], seconds: float, least_calls: int) -> list[float]:
    durations: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(durations) < least_calls:
        call()
        durations.append(time.perf_counter() - start)
    return durations


def median_milliseconds(call_and_wait: Callable[[], object], seconds: float = 0.15, least_calls: int = 9) -> float:
    _durations(call_and_wait, seconds / 3, 3)  # Brings the GPU's clocks up.
    return 1e3 * statistics.median(_durations(call_and_wait, seconds, least_calls))


def median_milliseconds_after_pauses(call_and_wait: Callable[[], object], pause_s: float) -> float:
    durations = []
    for _ in range(11):
        time.sleep(pause_s)
        durations += _durations(call_and_wait, 0, 1)
    return 1e3 * statistics.median(durations)
