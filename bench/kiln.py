"""Checks and times one ONNX file through ONNX Runtime, in a process that never loads PyTorch."""

import argparse
import importlib.util
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Literal

import numpy as np

from bench import bus
from bench.jobs import JobError, Turns, run_job
from bench.measure import (
    Array,
    Launch,
    Result,
    excess_error,
    l2_error,
    median_milliseconds,
    median_milliseconds_after_pauses,
    relative_error,
)
from bench.options import ROOT, Variant

NVIDIA = 0x10DE
_FLOAT8E4M3FN = 17
_PROFILED_RUNS = 3
_RUNS_TO_SETTLE = 5
CALLERS = ("numpy", "every-200ms")
CUDA_PROVIDER = "CUDAExecutionProvider"
Provider = Literal["kiln", "cpu", "cuda"]


@dataclass(frozen=True)
class Task:
    name: str
    model: Path
    data: Path  # An .npz file: the model's inputs by name, and its first output as "expected".
    tolerance: float
    caller: str = ""  # One of CALLERS, or none for back-to-back calls with tensors on the GPU.


def import_plugin(package: Path | None = None) -> ModuleType:
    """A process has one build, so `package` counts only in the first call."""
    if package:
        sys.path.insert(0, str(package))
    elif importlib.util.find_spec("onnxruntime_ep_kiln") is None:
        sys.path.append(str(ROOT / "build" / "python"))
    return importlib.import_module("onnxruntime_ep_kiln")


class BoundSession:
    """A session whose inputs and output stay on its device."""

    def __init__(
        self, model: Path, data: dict[str, Array], provider_options: dict[str, str], provider: Provider = "kiln"
    ) -> None:
        import onnxruntime as ort

        start = time.perf_counter()
        device_id, place = int(provider_options.get("device_id", 0)), ort.OrtValue.ortvalue_from_numpy
        session_options = ort.SessionOptions()
        session_options.intra_op_num_threads = 1  # Idle workers would spin while others are timed.
        if provider == "cpu":
            session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
        elif provider == "cuda":
            providers = [(CUDA_PROVIDER, provider_options)]
            session = ort.InferenceSession(model, session_options, providers, enable_fallback=0)
            if CUDA_PROVIDER not in session.get_providers():
                raise RuntimeError(f"the ONNX Runtime in {Path(ort.__file__).parent} could not load the CUDA provider")
            place = partial(place, device_type="cuda", device_id=device_id)
        else:
            session_options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            session = import_plugin().create_session(model, provider_options, session_options)
            place = partial(place, device_type="gpu", device_id=device_id, vendor_id=NVIDIA)
        self.creation_s = time.perf_counter() - start

        def place_input(array: Array, onnx_type: str) -> ort.OrtValue:
            if onnx_type != "tensor(float8e4m3fn)":
                return place(array)
            codes = ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, _FLOAT8E4M3FN)  # NumPy has them as bytes.
            if provider == "cpu":
                return codes
            value = ort.OrtValue.ortvalue_from_shape_and_type(array.shape, _FLOAT8E4M3FN, "gpu", device_id, NVIDIA)
            ort.copy_tensors([codes], [value])
            return value

        output, *presents = session.get_outputs()
        self._expected, self._unquantized = data["expected"], data.get("unquantized")
        dtype = np.float16 if output.type == "tensor(float16)" else np.float32
        self._poison = np.full(self._expected.shape, np.nan, dtype)
        self._inputs = {value.name: place_input(data[value.name], value.type) for value in session.get_inputs()}
        self._output = place(self._poison.copy())
        binding = session.io_binding()
        for name, value in self._inputs.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(output.name, self._output)
        for present in presents:  # A language model's cache is updated in place.
            binding.bind_ortvalue_output(present.name, self._inputs[present.name.replace("present", "past_key_values")])
        self.session, self.binding, self.place = session, binding, place
        self.run = partial(session.run_with_iobinding, binding)

    def settle(self) -> None:
        """Runs until no plan is on its way. Steps whose promoted sums keep being redone get a new one."""
        plugin, before = import_plugin(), None
        while before != (plans := [each["plans_compiled"] for each in plugin.statistics(self.session)]):
            for _ in range(_RUNS_TO_SETTLE):
                self.run()
            plugin.wait_until_settled(self.session)
            before = plans

    def poison_output(self) -> None:
        self._output.update_inplace(self._poison)

    def device_bytes(self) -> int:
        """What Kiln holds for weights and activations, and the inputs and the output."""
        held = import_plugin().statistics(self.session)
        tensors = sum(value.tensor_size_in_bytes() for value in [*self._inputs.values(), self._output])
        return int(tensors + sum(partition["weight_bytes"] + partition["scratch_bytes"] for partition in held))

    def output(self) -> Array:
        return np.asarray(self._output.numpy())

    def error(self) -> float:
        if self._unquantized is not None:
            return excess_error(self.output(), self._expected, self._unquantized)
        return relative_error(self.output(), self._expected)

    def l2_error(self) -> float:
        return l2_error(self.output(), self._expected if self._unquantized is None else self._unquantized)


def traced_runs(trace: Path) -> list[list[Launch]]:
    """The launches of each run in one of Kiln's Chrome traces."""
    runs = defaultdict(list)
    for event in json.loads(trace.read_text())["traceEvents"]:
        if event["ph"] == "X":
            runs[event["args"]["run"]].append(Launch(event["name"], event["dur"], event["args"]))
    return list(runs.values())


def _remarks_on_limits(session: BoundSession, provider_options: dict[str, str], simulated: bool) -> list[str]:
    held, remarks = import_plugin().statistics(session.session), []
    if "nv_max_shared_mem_size" in provider_options:
        largest = max(partition["largest_shared_bytes"] for partition in held)
        remarks.append(f"the driver counts at most {largest / 1024:.2f} KiB of shared memory in a kernel")
    if streamed := sum(partition["streamed_weight_bytes"] for partition in held):
        resident = sum(partition["weight_bytes"] for partition in held)
        remarks.append(f"{resident / 1e9:.3f} GB of weights on the GPU and {streamed / 1e9:.3f} GB on the host")
        if not simulated:
            remarks.append(
                f"the bus moves {bus.gigabytes_a_second(int(provider_options.get('device_id', 0))):.1f} GB/s"
            )
    return remarks


def _time(session: BoundSession, caller: str, data: dict[str, Array]) -> float:
    if caller == "every-200ms":
        return median_milliseconds_after_pauses(session.run, 0.2)
    if caller != "numpy":
        return median_milliseconds(session.run)
    call = partial(session.session.run, None, {"input": data["input"]})
    if not np.array_equal(call()[0], session.output()):
        raise ValueError("plain run gives another result than the bound one")
    return median_milliseconds(call)


def _measure(task: Task, variant: Variant, options: argparse.Namespace, turns: Turns) -> Result:
    import onnxruntime  # noqa: F401 (so that importing it does not count as start-up)

    data = dict(np.load(task.data))
    if options.alone:
        turns.monopolise()
    start = time.perf_counter()
    dumping = {"kiln_dump_dir": str(options.results / f"{task.name}.{variant.name}")} if options.dump else {}
    session = BoundSession(task.model, data, variant.provider_options | dumping, "cpu" if options.cpu else "kiln")
    session.run()
    startup_s = time.perf_counter() - start
    first_error = session.error()

    # Profiling turns CUDA graphs off, so it needs a session of its own.
    trace = options.results / f"{task.name}.{variant.name}.trace.json"
    profiled = None
    if options.profile:
        tracing = {"nv_enable_profiling": "1", "nv_profiling_output_file": str(trace)}
        profiled = BoundSession(task.model, data, variant.provider_options | tracing)
        profiled.run()

    simulated = bool(os.environ.get("KILN_SIMULATE")) and not options.cpu
    milliseconds = None
    if not simulated:
        turns.monopolise()
        milliseconds = _time(session, task.caller, data)
    remarks = [] if options.cpu else _remarks_on_limits(session, variant.provider_options, simulated)
    if profiled:
        for _ in range(_PROFILED_RUNS - 1):
            profiled.run()

    # Repeated runs take another path than the first, so the output is checked again.
    turns.share()
    session.poison_output()
    session.run()
    result = Result.checked(milliseconds, max(first_error, session.error()), task.tolerance)
    result.remarks = remarks
    result.startup_s = None if simulated else startup_s
    result.device_bytes = None if options.cpu else session.device_bytes()
    if profiled:
        del profiled
        result.launches = traced_runs(trace)[-1]
    return result


Method = Callable[[Task, Variant, argparse.Namespace, Turns], Result]


def _measure_with(method: Method, task: Task, variant: Variant, options: argparse.Namespace, turns: Turns) -> Result:
    if variant.package:
        import_plugin(variant.package)
    return method(task, variant, options, turns)


def measure(task: Task, variant: Variant, options: argparse.Namespace, method: Method = _measure) -> Result:
    log = options.results / f"{task.name}.{variant.name}.log"
    try:
        return run_job(
            partial(_measure_with, method, task, variant, options), log, options.timeout, variant.environment
        )
    except JobError as error:
        return Result(failure=str(error))
