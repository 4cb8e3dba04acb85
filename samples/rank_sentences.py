"""Ranks sentences by their likeness to a query, with MiniLM running through Kiln."""

import argparse
import os
import sys

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Padding, Tokenizer

import onnxruntime_ep_kiln as kiln

MODEL = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I bake bread?"
SENTENCES = [
    "The train leaves at noon.",
    "Knead the dough and heat the oven.",
    "A graphics card has many cores.",
    "Pottery is fired in a kiln.",
]
LEAST_AGREEMENT = 0.999


def tokenize(texts: list[str]) -> dict[str, NDArray[np.int64]]:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    encodings = tokenizer.encode_batch(texts, padding=Padding())  # To the longest text, not the file's fixed length.
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings], np.int64),
    }


def embed(session: onnxruntime.InferenceSession, tokens: dict[str, NDArray[np.int64]]) -> NDArray[np.float64]:
    """One unit vector a text: the direction of its tokens' mean."""
    hidden = session.run(None, tokens)[0]
    total = (hidden * tokens["attention_mask"][..., None]).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    arguments = parser.parse_args()

    if not os.environ.get("KILN_SIMULATE") and (reason := kiln.unavailable_reason()):
        print(f"{reason}\nUsing the simulated driver, which runs the same kernels slowly on the CPU.", flush=True)
        # Kiln chooses its driver once in a process.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"KILN_SIMULATE": "sm_86"})

    model = hf_hub_download(MODEL, "onnx/model.onnx")
    tokens = tokenize([arguments.query, *arguments.sentences])
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    embeddings = embed(kiln.create_session(model, session_options=options), tokens)

    print(f"\n{arguments.query}")
    for score, sentence in sorted(zip(embeddings[1:] @ embeddings[0], arguments.sentences), reverse=True):
        print(f"  {score:6.3f}  {sentence}")

    expected = embed(onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"]), tokens)
    difference, agreement = np.abs(embeddings - expected).max(), (embeddings * expected).sum(axis=1).min()
    print(f"\nAgainst the CPU provider: largest difference {difference:.1e}, least cosine {agreement:.7f}")
    if not agreement >= LEAST_AGREEMENT:
        sys.exit(f"Kiln disagrees with the CPU provider: the cosine should be at least {LEAST_AGREEMENT}.")


if __name__ == "__main__":
    main()
