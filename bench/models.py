"""Exports the benchmark models, checks Kiln's outputs against fp32 PyTorch, and times Kiln beside its peers."""

import argparse
import hashlib
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import kiln
from bench.jobs import JobError, Turns, run_job
from bench.measure import Array, Result, median_milliseconds, relative_error
from bench.options import PEERS, make_parser, parse
from bench.report import Report, format_table

# Each lies above fp16's rounding error and below the effect of zeroing any one layer, which --audit measures.
TOLERANCES = {
    "resnet50": 0.15,
    "resnet50-b32": 0.15,
    "efficientnet-b0": 0.035,
    "vit-base": 0.05,
    "minilm": 0.07,
    "bert-base": 0.07,
    "bert-base-b8": 0.07,
    "whisper-encoder": 0.05,
    "upscaler": 0.08,
    "latent-decoder": 0.08,
    "llm-fp16": 0.05,
    "llm-int4": 0.05,
}
_BF16_TOLERANCE = 0.4  # For the peer's 4-bit kernel, which works in bf16.
_PYTORCH_TIMEOUT_S = 400
_SOURCES = ("zoo.py", "decoder.py")
_export_locks: dict[str, threading.Lock] = {}

# The jobs import PyTorch themselves: every process loads this module, and Kiln's must start quickly.


def tolerance_of(name: str) -> float:
    return TOLERANCES[name.removesuffix("-fp32")]


def _export(name: str, path: Path, _turns: Turns) -> None:
    import torch

    from bench import decoder, zoo

    model = zoo.build(name)
    if isinstance(model, decoder.Decoder):
        decoder.export(model, path)
    else:
        torch.onnx.export(model, (zoo.fresh_input(name),), path, input_names=["input"], external_data=True)


def write_reference(name: str, path: Path, _turns: Turns) -> str:
    os.nice(5)  # Exporting takes longer, so it gets the cores first.
    from bench import decoder, pytorch, zoo

    model, sample = zoo.build(name), zoo.fresh_input(name)
    feeds = model.feeds(sample) if isinstance(model, decoder.Decoder) else {"input": sample.numpy()}
    np.savez(path, expected=pytorch.reference(model.to(pytorch.device()).float(), [sample]), **feeds)
    return pytorch.describe_machine()


def _measure_peer(name: str, peer: str, turns: Turns) -> Result:
    import torch

    from bench import decoder, pytorch, zoo

    model, sample, tolerance = zoo.build(name).cuda(), zoo.fresh_input(name).cuda(), tolerance_of(name)
    expected = pytorch.reference(model.float(), [sample])
    if name.endswith("-fp32"):
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    else:
        model.half()
    if isinstance(model, decoder.Decoder):
        if model.head.quantized:
            model.use_int4_kernels()
            tolerance = _BF16_TOLERANCE
    else:
        model.to(memory_format=torch.channels_last)
    if sample.dim() == 4:
        sample = sample.contiguous(memory_format=torch.channels_last)
    torch.cuda.empty_cache()  # Dozens of jobs share the GPU.
    start = time.perf_counter()
    mode = "max-autotune-no-cudagraphs" if peer == "autotuned" else None
    replay = pytorch.Replay(model if peer == "libraries" else torch.compile(model, mode=mode), [sample])
    startup_s = time.perf_counter() - start
    torch.cuda.empty_cache()
    turns.monopolise()
    result = replay.measure(expected, tolerance)
    result.startup_s = startup_s
    return result


def _decoding_floor(turns: Turns) -> tuple[int, float]:
    """The bytes that llm-fp16 must read for a token, and the bytes a millisecond that a copy reads and writes."""
    import torch

    from bench import decoder

    source, repeats = torch.randn(1 << 28, device="cuda"), 8
    target = torch.empty_like(source)

    def copy() -> None:
        for _ in range(repeats):
            target.copy_(source)
        torch.cuda.synchronize()

    turns.monopolise()
    return decoder.Sizes().product_weights * 2, 2 * repeats * source.nbytes / median_milliseconds(copy)


def _remark_on_bandwidth(results: list[Result], options: argparse.Namespace) -> None:
    if timed := [(result, result.milliseconds) for result in results if result.milliseconds]:
        weight_bytes, copy_rate = run_job(_decoding_floor, options.results / "copy.log", _PYTORCH_TIMEOUT_S)
        for result, milliseconds in timed:
            rate = weight_bytes / milliseconds
            result.remarks.append(f"reads weights at {rate / 1e9:.2f} TB/s, {rate / copy_rate:.1%} of a copy's rate")


def weakest_layer(model: Any, sample: Any, error_of: Callable[[Array], float]) -> tuple[float, str]:
    """The least error that zeroing one layer's weight causes, and that layer."""
    from bench import pytorch

    errors = []
    for path, parameter in [*model.named_parameters(), *model.named_buffers()]:
        if path.endswith("weight"):
            original, parameter.data = parameter.data, parameter.data * 0
            errors.append((error_of(pytorch.reference(model, [sample])), path))
            parameter.data = original
    return min(errors)


def _weakest_layer(name: str, _turns: Turns) -> tuple[float, str]:
    from bench import pytorch, zoo

    model, sample = zoo.build(name).to(pytorch.device()).float(), zoo.fresh_input(name)
    return weakest_layer(model, sample, partial(relative_error, expected=pytorch.reference(model, [sample])))


def exported(name: str, options: argparse.Namespace, progress: Callable[[str], None]) -> Path:
    folder: Path = options.cache / name
    model, stamp = folder / "model.onnx", folder / "source.sha256"
    source = hashlib.sha256(b"".join(Path(__file__).with_name(file).read_bytes() for file in _SOURCES)).hexdigest()
    with _export_locks.setdefault(name, threading.Lock()):
        if not (model.exists() and stamp.exists() and stamp.read_text() == source):
            folder.mkdir(parents=True, exist_ok=True)
            stamp.unlink(missing_ok=True)
            log = options.results / f"{name}.export.log"
            # A language model's weights are drawn on the GPU.
            environment = {} if name.startswith("llm") else {"CUDA_VISIBLE_DEVICES": ""}
            run_job(partial(_export, name, model), log, _PYTORCH_TIMEOUT_S, environment)
            stamp.write_text(source)
            progress(f"exported {name}")
    return model


def run_kiln(row: str, options: argparse.Namespace, report: Report) -> None:
    """A row is a model's name, and then perhaps one of `kiln.CALLERS`."""
    caller = next((each for each in kiln.CALLERS if row.endswith(f"-{each}")), "")
    name = row.removesuffix(f"-{caller}")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(options.variants)) as pool:
        data, log = Path(folder) / "data.npz", options.results / f"{row}.reference.log"
        reference = pool.submit(run_job, partial(write_reference, name, data), log, _PYTORCH_TIMEOUT_S)
        try:
            task = kiln.Task(row, exported(name, options, report.progress), data, tolerance_of(name), caller)
            report.machine = reference.result()
        except JobError as error:
            report.fail(row, f"PyTorch could not export or run the model: {error}")
            return
        results = list(pool.map(lambda variant: kiln.measure(task, variant, options), options.variants))
        if row == "llm-fp16" and not options.cpu:
            _remark_on_bandwidth(results, options)
        for variant, result in zip(options.variants, results):
            report.add(row, variant.name, result)


def run_peer(name: str, peer: str, options: argparse.Namespace, report: Report) -> None:
    log = options.results / f"{name}.{peer}.log"
    # Inductor would start a worker a core for every model.
    workers = (4 if peer == "autotuned" else 2) * (os.cpu_count() or 1) // len(options.names)
    environment = {"TORCHINDUCTOR_COMPILE_THREADS": str(max(2, workers))}
    try:
        result = run_job(partial(_measure_peer, name, peer), log, options.peer_timeout, environment)
    except JobError as error:
        result = Result(failure=str(error))
    report.add(name, peer, result)


def _audit(options: argparse.Namespace, pool: ThreadPoolExecutor) -> int:
    def weakest(name: str) -> tuple[float, str]:
        return run_job(partial(_weakest_layer, name), options.results / f"{name}.audit.log", _PYTORCH_TIMEOUT_S)

    rows = [["", "tolerance", "least error", "from zeroing", "caught"]]
    for name, (error, layer) in zip(options.names, pool.map(weakest, options.names)):
        rows.append([name, f"{TOLERANCES[name]:g}", f"{error:.4f}", layer, "yes" if error > TOLERANCES[name] else "NO"])
    print(format_table(rows))
    return int(any(row[-1] == "NO" for row in rows))


def _parse_peers(text: str) -> list[str]:
    peers = list(dict.fromkeys(text.lower().replace(",", " ").split()))
    if not set(peers) <= set(PEERS):
        raise argparse.ArgumentTypeError(f"'{text}' is not a list of: {', '.join(PEERS)}")
    return peers


def _start_and_memory(_name: str, result: Result) -> str:
    start = "-" if result.startup_s is None else f"{result.startup_s:.1f}"
    return start if result.device_bytes is None else f"{start}/{result.device_bytes / 2**20:.0f}"


def main() -> int:
    parser = make_parser("models", __doc__)
    parser.add_argument(
        "--peers",
        type=_parse_peers,
        default=[],
        metavar=",".join(PEERS),
        help="also time eager PyTorch (cuBLAS and cuDNN), Inductor, or its max-autotune mode, each as a CUDA graph",
    )
    parser.add_argument(
        "--peer-timeout", type=int, default=_PYTORCH_TIMEOUT_S, metavar="S", help="for a peer to compile one model"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--export-only", action="store_true", help="stop after exporting")
    mode.add_argument("--audit", action="store_true", help="only test that zeroing any one layer fails the check")
    options = parse(parser, TOLERANCES)
    report = Report(options, options.peers)

    with ThreadPoolExecutor(os.cpu_count()) as pool, ThreadPoolExecutor(2 * (os.cpu_count() or 1)) as peer_pool:
        if options.audit:
            return _audit(options, pool)
        if options.export_only:
            print(*pool.map(lambda name: exported(name, options, report.progress), options.names), sep="\n")
            return 0
        work = [pool.submit(run_kiln, name, options, report) for name in options.names]
        for peer in options.peers:
            work += [peer_pool.submit(run_peer, name, peer, options, report) for name in options.names]
        for future in work:
            future.result()
    return report.finish("start s/MiB", _start_and_memory)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except JobError as failure:
        sys.exit(str(failure))
