"""Published libraries that build their own sessions for the CUDA provider, unmodified, after `enable`."""

import pytest

from support import run_python
from support.installs import pip_install

pytestmark = pytest.mark.full
PRELUDE = """
        import warnings, numpy as np, onnxruntime_ep_kiln as kiln
        from huggingface_hub import hf_hub_download
        from support import assert_close
        warnings.simplefilter("error", RuntimeWarning)
"""


def test_fastembed_finds_the_gpu_by_itself(tmp_path):
    code = """
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType
        name, texts = "Xenova/all-MiniLM-L6-v2", ["A dog barks.", "Tax law"]
        TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
        expected = np.stack([*TextEmbedding(name).embed(texts)])
        assert kiln.statistics() == []

        kiln.enable({"kiln_precision": "strict"})
        model = TextEmbedding(name)
        assert_close(np.stack([*model.embed(texts)]).astype(np.float32), expected, 1e-4)
        (whole_model,) = kiln.statistics()
        assert whole_model["runs"] > 0
    """
    process = run_python(PRELUDE + code, PYTHONPATH=pip_install(tmp_path, "fastembed"), FASTEMBED_CACHE_PATH=tmp_path)
    assert "fastembed" not in process.stderr  # which logs what ONNX Runtime refuses


def test_piper_speaks(tmp_path):
    code = """
        from piper import PiperVoice, SynthesisConfig
        file = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
        paths = [hf_hub_download("rhasspy/piper-voices", file + suffix) for suffix in ("", ".json")]
        def speak(voice):
            (chunk,) = voice.synthesize("Hi.", SynthesisConfig(noise_scale=0, noise_w_scale=0))
            return chunk.audio_float_array
        expected = speak(PiperVoice.load(*paths))
        assert kiln.statistics() == [] and expected.size > 4000

        kiln.enable({"kiln_precision": "strict"})
        voice = PiperVoice.load(*paths, use_cuda=True)
        assert_close(speak(voice), expected, 2e-4)
        (whole_model,) = kiln.statistics(voice.session)
        assert whole_model["runs"] == 1
    """
    run_python(PRELUDE + code, timeout=900, PYTHONPATH=pip_install(tmp_path, "piper-tts"))
