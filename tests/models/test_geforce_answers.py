"""With real weights and inputs, a GeForce's default plan gives the CPU provider's rankings, classes, text and speech.

`pytest -s --full` prints the errors, and how many steps were partly redone.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import onnxruntime_ep_kiln as kiln
from bench.measure import l2_error
from support import Graph, cpu_session, kiln_session
from support.published import PIPER, WHISPER_DECODER, WHISPER_ENCODER, fetch, published, unit_embeddings, with_floats_as

tokenizers = pytest.importorskip("tokenizers")
pytestmark = [pytest.mark.full, pytest.mark.needs_sm(86)]
both_types = pytest.mark.parametrize("dtype", [np.float32, np.float16])

SENTENCES = [
    "How do I bake bread at home?",
    "Knead the dough, let it rise overnight and heat the oven well.",
    "The train to the coast leaves at noon from the second platform.",
    "A graphics card has many cores, which share one fast memory.",
    "Pottery is fired in a kiln at about a thousand degrees.",
    "Sourdough needs only flour, water, salt and patience.",
    "The committee postponed its decision until next spring.",
    "She cooked a pot of soup for the neighbours.",
]
PHONEMES = "ðə wˈɛðɚ ɪz kˈoʊld tədˈeɪ."  # noqa: RUF001
SPOKEN = "the weather is cold today."


class GeForce:
    """A session with an RTX 3060's plan, beside the same weights in fp32 on the CPU provider."""

    def __init__(self, model, folder, reference=None):
        self.folder = folder
        self.session = kiln_session(model, kiln_card="rtx3060", kiln_specialize="eager", kiln_dump_dir=str(folder))
        self.oracle = cpu_session(reference or model)

    def run(self, label, feeds, most_error):
        """Gives the first output of both."""
        actual = self.session.run(None, feeds)[0].astype(np.float32)
        widened = {key: x.astype(np.float32) if x.dtype == np.float16 else x for key, x in feeds.items()}
        expected = self.oracle.run(None, widened)[0]
        assert actual.shape == expected.shape
        error = l2_error(actual, expected)
        promoted = sum(path.read_text().count(" promoted") for path in self.folder.glob("*_steps.txt"))
        redone = kiln.statistics(self.session)[0]["steps_redone"]
        print(f"\n{label}: L2 error {error:.3%}, {promoted} promoted steps, {redone} redone")
        assert promoted > 0 and error <= most_error
        return actual, expected


def in_type(model, dtype, folder):
    stored = with_floats_as(model, dtype)
    return GeForce(stored, folder, with_floats_as(stored, np.float32))


def tokenizer_of(repository):
    return tokenizers.Tokenizer.from_file(fetch(repository, "tokenizer.json")).compile()


@both_types
def test_minilm_ranks_sentences(tmp_path, dtype):
    encodings = tokenizer_of("Xenova/all-MiniLM-L6-v2").encode_batch(SENTENCES, padding=tokenizers.Padding())
    ids, mask = (
        np.array([getattr(each, field) for each in encodings], np.int64) for field in ("ids", "attention_mask")
    )
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

    def ranking(hidden):
        units = unit_embeddings(hidden, mask)
        return np.argsort(units[1:] @ units[0]).tolist()

    actual, expected = in_type(published("minilm", np.float32), dtype, tmp_path).run("MiniLM", feeds, 5e-3)
    assert ranking(actual) == ranking(expected)


@both_types
def test_resnet18_classifies_a_photograph(tmp_path, dtype):
    from matplotlib import cbook, image

    photograph = image.imread(cbook.get_sample_data("grace_hopper.jpg"))[:448:2, 32:480:2] / 255
    images = ((photograph - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)[None].astype(dtype)
    network = in_type(published("resnet18", np.float32), dtype, tmp_path)
    actual, expected = network.run("ResNet-18", {"images": images}, 5e-3)
    assert np.argsort(-actual[0])[:5].tolist() == np.argsort(-expected[0])[:5].tolist()


def distilgpt2(length):
    """Gives the logits after each of so many tokens."""
    file = fetch("distilbert/distilgpt2", "model.safetensors")
    stored = pytest.importorskip("safetensors.numpy").load_file(file)
    weights = {name.removeprefix("transformer."): value for name, value in stored.items()}
    g = Graph(opset=23)

    def norm(x, name):
        return g.LayerNormalization(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def dense(x, name):
        return g.Add(g.MatMul(x, weights[f"{name}.weight"]), weights[f"{name}.bias"])

    x = g.Add(g.Gather(weights["wte.weight"], g.input("ids", np.int64, [1, length])), weights["wpe.weight"][:length])
    for layer in (f"h.{number}" for number in range(6)):
        packed = dense(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        parts = (g.Slice(packed, [start], [start + 768], [2]) for start in (0, 768, 1536))
        x = g.Add(x, dense(g.Attention(*parts, is_causal=1, q_num_heads=12, kv_num_heads=12), f"{layer}.attn.c_proj"))
        hidden = g.Gelu(dense(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc"), approximate="tanh")
        x = g.Add(x, dense(hidden, f"{layer}.mlp.c_proj"))
    g.MatMul(norm(x, "ln_f"), weights["wte.weight"].T, outputs=["logits"])
    return g.model(("logits", np.float32, [1, length, len(weights["wte.weight"])]))


@both_types
def test_distilgpt2_predicts_each_token_of_a_text(tmp_path, dtype):
    ids = np.array([tokenizer_of("distilbert/distilgpt2").encode(" ".join(SENTENCES[1:6])).ids], np.int64)
    actual, expected = in_type(distilgpt2(ids.size), dtype, tmp_path).run("DistilGPT2", {"ids": ids}, 5e-3)
    chosen = np.take_along_axis(expected, actual.argmax(-1, keepdims=True), -1)[..., 0]
    print(f"{(chosen == expected.max(-1)).sum()} of {ids.size} tokens are the CPU's")
    # Operands have the 11 bits of fp16 in either file, as under TF32. Logits that differ by less are a tie.
    assert (expected.max(-1) - chosen <= np.spacing(np.abs(chosen).astype(np.float16))).all()


def test_distilgpt2_in_eight_bits():
    ids = np.array([tokenizer_of("distilbert/distilgpt2").encode(" ".join(2 * SENTENCES)).ids[:128]], np.int64)
    model = distilgpt2(ids.size)
    session = kiln_session(model, kiln_card="rtx3060", kiln_precision="int8")
    (actual,), (expected,) = (each.run(None, {"ids": ids}) for each in (session, cpu_session(model)))
    # All of a token's logits share a large offset, which would hide the error.
    error = l2_error(*(logits - logits.mean(-1, keepdims=True) for logits in (actual, expected)))
    same = (actual.argmax(-1) == expected.argmax(-1)).sum()
    print(f"\nDistilGPT2 in 8 bits: L2 error {error:.2%}, {same} of {ids.size} tokens are the CPU's")
    assert 0.005 < error < 0.1 and same > 0.8 * ids.size


def piper():
    """The voice, and its inputs for the sentence, without noise."""
    repository, file = PIPER
    numbers = json.loads(Path(fetch(repository, f"{file}.json")).read_text("utf-8"))["phoneme_id_map"]
    ids = np.array([[numbers[each][0] for each in "_".join(f"^{PHONEMES}$")]], np.int64)
    feeds = {"input": ids, "input_lengths": np.array([ids.size]), "scales": np.array([0, 1, 0], np.float32)}
    return fetch(repository, file), feeds


def test_piper_speaks_a_sentence(tmp_path):
    voice, feeds = piper()
    GeForce(voice, tmp_path).run("Piper", feeds, 5e-2)


def whisper_features(speech, rate):
    """The log-mel spectrogram of 30 s at 16 kHz."""
    length = speech.size * 16000 // rate
    audio = np.pad(np.fft.irfft(np.fft.rfft(speech), length) * length / speech.size, (200, 480200 - length))
    frames = np.lib.stride_tricks.sliding_window_view(audio, 400)[::160][:3000] * np.hanning(401)[:-1]
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 82)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    bands = np.lib.stride_tricks.sliding_window_view(edges, 3)
    filters = np.array([np.interp(np.arange(201) * 40, band, [0, 2 / (band[2] - band[0]), 0]) for band in bands])
    logarithms = np.log10(np.maximum(filters @ np.abs(np.fft.rfft(frames).T) ** 2, 1e-10))
    return ((np.maximum(logarithms, logarithms.max() - 8) + 4) / 4)[None].astype(np.float32)


def transcribe(decoder, encoded):
    """Greedily, and without the cache."""
    start, end = [50258, 50259, 50359, 50363], 50257  # English, transcribed, with no timestamps
    feeds = {x.name: np.zeros([1, 6, 0, 64], np.float32) for x in decoder.get_inputs() if x.name.startswith("past")}
    feeds |= {"encoder_hidden_states": encoded, "use_cache_branch": np.array([False])}
    tokens = start.copy()
    while tokens[-1] != end and len(tokens) < 20:
        tokens.append(int(decoder.run(["logits"], feeds | {"input_ids": np.array([tokens])})[0][0, -1].argmax()))
    return tokenizer_of("Xenova/whisper-tiny").decode(tokens[len(start) : -1]).strip()


def test_whisper_hears_that_sentence(tmp_path):
    voice, feeds = piper()
    features = whisper_features(cpu_session(voice).run(None, feeds)[0].ravel(), 22050)
    encoder = GeForce(fetch(*WHISPER_ENCODER), tmp_path)
    actual, expected = encoder.run("Whisper's encoder", {"input_features": features}, 2e-2)
    file = fetch(*WHISPER_DECODER)
    assert transcribe(cpu_session(file), expected) == SPOKEN
    assert transcribe(kiln_session(file, kiln_card="rtx3060", kiln_specialize="eager"), actual) == SPOKEN
