"""Tiny models of each family, as GenAI's model builder writes them by default, against PyTorch."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support import kiln_session, partitions
from support.language_models import prebuilt

pytestmark = pytest.mark.full
FAMILIES = ["qwen3", "qwen35", "qwen35_experts", "qwen25_vl", "qwen3_vl", "gemma3", "gemma4", "gemma4_experts"]
FAMILIES += ["lfm2", "gpt_oss", "mistral"]
RUNS, WINDOW, CAPACITY = (19, 1, 1, 4, 1, 1), 8, 64


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The folder `families` in KILN_TEST_MODELS, or else built now."""
    if folder := prebuilt("families"):
        return folder
    folder = tmp_path_factory.mktemp("families")
    subprocess.run(
        [sys.executable, "-I", Path(__file__).parents[1] / "support" / "build_families.py", folder], check=True
    )
    return folder


def empty_state(family, declared):
    shape = [1, *declared.shape[1:]]
    if "key_values" in declared.name:
        shape[2] = WINDOW if "sliding" in shape[2] else CAPACITY
        if isinstance(shape[3], str):
            shape[3] = 64 if family.startswith("gemma4") and ".1." in declared.name else 32
    return np.zeros(shape, np.float16 if declared.type == "tensor(float16)" else np.float32)


@pytest.mark.parametrize("plan", ["none", "eager"])
@pytest.mark.parametrize("layout", ["cuda", "rtx"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_over_a_prompt_and_past_the_window(built, family, layout, plan):
    reference = np.load(built / f"{family}.npz")
    session = kiln_session(str(built / f"{family}-{layout}" / "model.onnx"), kiln_specialize=plan, kiln_tuning=0)
    assert len(partitions(session)) == 1
    inputs, names = {each.name: each for each in session.get_inputs()}, [each.name for each in session.get_outputs()]
    states = {name: empty_state(family, each) for name, each in inputs.items() if name.startswith("past")}
    logits = []
    for count in RUNS:
        start, end = len(logits), len(logits) + count
        feeds = {"input_ids": reference["ids"][:, start:end], "attention_mask": (np.arange(CAPACITY) < end)[None] * 1}
        if "position_ids" in inputs:
            feeds["position_ids"] = np.tile(np.arange(start, end), [*inputs["position_ids"].shape[:-2], 1, 1])
        outputs = dict(zip(names, session.run(names, feeds | states)))
        logits += list(outputs["logits"][0])
        states = {name: outputs[name.replace("past_key_values", "past").replace("past", "present")] for name in states}
    expected, spread = reference["logits"][: len(logits)], reference["spread"][: len(logits)]
    errors, largest = np.abs(logits - expected).max(1), np.abs(expected).max()
    print(f"\n{family}-{layout}: off by {np.median(errors) / largest:.2%}, and at worst {errors.max() / largest:.2%}")
    assert (errors <= 2 * spread + 2**-10 * largest).all()
