"""SmolLM2 with its real weights, as GenAI's model builder writes it in each layout and precision."""

import numpy as np
import pytest

from support import assert_close, is_simulated, kiln_session, partitions
from support.language_models import BUILDS, Reference, built_smol

pytestmark = pytest.mark.full

# "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
PROMPT = [1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47, 2, 198, 1, 520, 9531, 198]


@pytest.mark.parametrize("build", BUILDS)
def test_logits_match_over_prefill_and_decoding(tmp_path_factory, build):
    folder = built_smol(build, tmp_path_factory)
    reference, session = Reference(folder), kiln_session(str(folder / "model.onnx"))
    assert len(partitions(session)) == 1
    names = [output.name for output in session.get_outputs()]
    tokens, logits, cache = PROMPT[: 5 if is_simulated() else None], [], reference.caches(1, 0, np.float16)
    new = list(tokens)
    for _ in range(4 if is_simulated() else 24):
        feeds = {"input_ids": np.array([new]), "attention_mask": np.ones([1, len(tokens)], np.int64), **cache}
        outputs = dict(zip(names, session.run(names, feeds)))
        logits += list(outputs.pop("logits")[0])
        cache = {name.replace("present", "past_key_values"): value for name, value in outputs.items()}
        new = [int(logits[-1].argmax())]
        tokens += new
    expected = reference.logits(tokens[:-1])
    print(f"\n{build}: logits of size {expected.std():.2f} differ by at most {np.abs(logits - expected).max():.3f}")
    assert_close(logits, expected, 2e-2)
