"""Published speech models, unchanged and in one partition: sizes from data, recurrences, branches and caches."""

import importlib.util
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from support import check, is_simulated, partitions, random
from support.published import PIPER, WHISPER_DECODER, WHISPER_ENCODER, fetch

FUSES_BRANCHES = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 27)
slow_when_simulated = pytest.mark.full if is_simulated() else lambda test: test


def check_whole(model, *feed_sets, tolerance=1e-4):
    """Rounding accumulates over the layers, hence the tolerance."""
    session = check(model, *feed_sets, tolerance=tolerance, kiln_specialize="none")
    assert len(partitions(session)) == 1 or not FUSES_BRANCHES


def silero_vad(folder):
    """From its makers' package. That depends on PyTorch, so it is only unpacked unless it is already installed."""
    if "KILN_TEST_MODELS" in os.environ:
        return fetch("", "silero_vad.onnx")
    if package := importlib.util.find_spec("silero_vad"):
        return str(Path(package.origin).parent / "data" / "silero_vad.onnx")
    command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", "silero-vad"]
    if subprocess.run(command, cwd=folder).returncode != 0:
        pytest.skip("the package silero-vad cannot be fetched")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return wheel.read("silero_vad/data/silero_vad.onnx")


def test_silero_vad_at_both_rates(tmp_path):
    def chunk(batch, rate):
        audio = np.sin(np.arange(576 * rate // 16000) / 9, dtype=np.float32) / 3 + random([batch, 1], scale=0.1)
        return {"input": audio, "state": random([2, batch, 128], scale=0.1), "sr": np.array(rate)}

    check_whole(silero_vad(tmp_path), chunk(1, 16000), chunk(3, 8000), chunk(2, 16000))


@slow_when_simulated
def test_piper_speaks_as_the_cpu_does():
    def phonemes(count):
        ids = random([1, count], np.int64, low=3, high=60)
        return {"input": ids, "input_lengths": np.array([count]), "scales": np.array([0, 0.5, 0], np.float32)}

    model = fetch(*PIPER)
    check_whole(model, *map(phonemes, (3, 7) if is_simulated() else (3, 61, 200)), tolerance=1e-3)


@slow_when_simulated
def test_whisper_encoder():
    check_whole(fetch(*WHISPER_ENCODER), {"input_features": random([1, 80, 3000])}, tolerance=1e-3)


@slow_when_simulated
@pytest.mark.parametrize("has_data_file", [False, True])
def test_whisper_decoder_with_and_without_its_cache(tmp_path, has_data_file):
    frames = 20 if is_simulated() else 1500

    def step(tokens, past):
        feeds = {
            "input_ids": random([1, tokens], np.int64, low=0, high=50000),
            "encoder_hidden_states": random([1, frames, 384]),
            "use_cache_branch": np.array([past > 0]),
        }
        for layer in range(4):
            for seed, kind in enumerate(["key", "value"], 2 * layer):
                feeds[f"past_key_values.{layer}.decoder.{kind}"] = random([1, 6, past, 64], seed=seed)
                feeds[f"past_key_values.{layer}.encoder.{kind}"] = random([1, 6, frames * (past > 0), 64], seed=seed)
        return feeds

    model = fetch(*WHISPER_DECODER)
    if has_data_file:  # as a larger one must have
        loaded = onnx.load_from_string(model) if isinstance(model, bytes) else onnx.load(model)
        onnx.save(loaded, model := tmp_path / "decoder.onnx", save_as_external_data=True, location="decoder.onnx_data")
    check_whole(model, step(3, 0), step(1, 3), step(1, 4))
