"""Promoted sums in the kernels of a language model's prompt: experts, and attention over a cache."""

import numpy as np
import pytest
from test_cached_attention import FORMS, Layer
from test_experts import Experts
from test_experts import pytestmark as needs_recent_schemas

import onnxruntime_ep_kiln as kiln
from support import assert_close, kiln_session
from support.compare import TOLERANCE
from support.plans import steps
from support.quantized import pack_fields

pytestmark = pytest.mark.needs_sm(86)


def promoting(folder, model, kernel, card="rtx3060"):
    """A function that runs the model, and gives its first output and whether anything was redone."""
    options = {"kiln_card": card, "kiln_specialize": "eager", "kiln_dump_dir": str(folder)}
    session = kiln_session(model, kiln_tactic_filter="promoted", **options)

    def run(feeds):
        before = kiln.statistics(session)[0]["steps_redone"]
        result = session.run(None, feeds)[0]
        assert any(kernel in kernels and "promoted" in tactic for kernels, tactic in steps(folder))
        return result, kiln.statistics(session)[0]["steps_redone"] > before

    return run


@needs_recent_schemas
@pytest.mark.parametrize("kind", ["", "int", "nvfp4", "fp8"])
@pytest.mark.parametrize("tokens", [70, 170])
def test_experts_with_ordinary_data_are_never_redone_and_err_like_other_products(tmp_path, kind, tokens):
    experts = Experts(kind=kind, width=352 if kind != "fp8" else 256, inner=96)
    feeds = experts.feeds(tokens)
    result, is_redone = promoting(tmp_path, experts.model(), "routed_matmul")(feeds)
    wide = kiln_session(experts.model(), kiln_precision="strict").run(None, feeds)[0]
    expected = experts.reference(**feeds)
    ours, theirs = (np.linalg.norm(each - expected, axis=-1) for each in (result, wide))
    assert np.linalg.norm(ours) <= 2.5 * np.linalg.norm(theirs)
    # Two layers and a gate round too often for a bound on single elements, so each token has one.
    assert (ours <= TOLERANCE["float16"] * np.linalg.norm(expected, axis=-1)).all()
    assert not is_redone


def one_product(kind):
    """Each token takes one expert, whose second layer only copies."""
    experts = Experts({"activation_type": "identity"}, kind=kind, count=3, chosen=1, width=352, inner=96)
    first, second = experts.layers
    first.bias[:] = second.bias[:] = 0
    second.weights[:] = np.eye(352, 96)
    if kind:
        second.stored[:], second.scales[:] = pack_fields(8 + second.weights.astype(np.uint8), 4), 1
    else:
        second.stored[:] = second.weights
    return experts


@needs_recent_schemas
@pytest.mark.parametrize("kind", ["", "int"])
@pytest.mark.parametrize("tokens", [70, 170])
def test_an_experts_product_is_right_across_the_range(tmp_path, kind, tokens):
    experts = one_product(kind)
    run = promoting(tmp_path, experts.model(), "routed_matmul")
    for power in (-15, -6, 0, 6, 12):
        feeds = experts.feeds(tokens)
        feeds["x"] *= np.float16(2.0**power)
        result, is_redone = run(feeds)
        assert_close(result, experts.reference(**feeds))
        assert is_redone == (power == -15), power


@needs_recent_schemas
@pytest.mark.parametrize("kind", ["", "int"])
def test_experts_whose_slices_overflow_and_cancel_give_finite_sums(tmp_path, kind):
    experts = one_product(kind)
    first = experts.layers[0]
    for tensor, block in ((first.weights, 32), (first.stored, 16 if kind else 32), (first.scales, 1)):
        if tensor is not None:
            tensor[..., 8 * block : 9 * block] = tensor[..., :block]
    for tensor, block in ((first.weights, 32), (first.scales, 1) if kind else (first.stored, 32)):
        tensor[..., :block] *= 16
        tensor[..., 8 * block : 9 * block] *= 16
    feeds = experts.feeds(170)
    feeds["x"][..., :32] = feeds["x"][..., 256:288] = feeds["x"][0, 100] = 0
    feeds["x"][0, 100, 0], feeds["x"][0, 100, 256] = 60000, -60000
    result, is_redone = promoting(tmp_path, experts.model(), "routed_matmul")(feeds)
    assert_close(result, experts.reference(**feeds))
    assert is_redone


NARROW_HEADS = {name: form for name, form in FORMS.items() if form.get("size", 64) <= 128}


@pytest.mark.parametrize("case", [(41, [0, 0]), (25, [530]), (150, [0, 90, 5])], ids=["first", "split", "many"])
@pytest.mark.parametrize("form", NARROW_HEADS.values(), ids=NARROW_HEADS)
def test_a_prompt_with_ordinary_data_is_never_redone(tmp_path, form, case):
    layer = Layer(**form)
    feeds = layer.feeds(*case)
    result, is_redone = promoting(tmp_path, layer.model(), "cached_attention")(feeds)
    assert_close(result, layer.reference(**feeds)[0])
    assert not is_redone


@pytest.mark.parametrize("case", [(25, [530]), (150, [0, 90, 5])], ids=["split", "many"])
@pytest.mark.parametrize(("offset", "factor"), [(50000, 1000), (0, 2**-16)], ids=["large", "small"])
def test_cached_values_at_the_ends_of_the_range_are_right(tmp_path, case, offset, factor):
    layer = Layer(packed=False)
    feeds = layer.feeds(*case)
    feeds["q"] *= np.float16(0.1)
    for name in ("v", "past_v"):
        feeds[name] = (offset + feeds[name].astype(np.float32) * factor).astype(np.float16)
    result, is_redone = promoting(tmp_path, layer.model(), "cached_attention")(feeds)
    # Small results are subnormal, so even the nearest has a rounding error of half their spacing.
    np.testing.assert_allclose(result, layer.reference(**feeds)[0], rtol=2e-3, atol=2**-24)
    assert is_redone
