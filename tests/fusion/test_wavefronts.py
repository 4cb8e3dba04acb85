"""Steps that take turns in bands, so that what one stores is still in L2 for the next."""

import re
import time

import numpy as np
import pytest
from layers import channels_last, check_block, exact, feeds_for, image, model_of

from support import assert_outputs_close, from_device, kiln_session, to_device
from support.plans import explain, steps

# Each of up to six layers rounds its result to fp16.
TOLERANCE = 6 * 2e-3


def residual_blocks(height, width, channels=16, batch=1, size=3, count=2):
    def block(g):
        x = image(g, batch, height, width, channels)
        for _ in range(count):
            y = g.Relu(g.conv(g.Relu(g.conv(x, channels, channels, size)), channels, channels, size))
            x = g.Add(x, g.conv(y, channels, channels, size))
        return channels_last(g, x)

    return block


def restoration_block(g):
    x = image(g, 1, 64, 24, 32)
    wide = g.conv(g.conv(g.channel_norm(x, 32), 32, 64), 64, 64, 3, group=64)
    gated = g.Mul(*g.halves(wide, 1))
    return channels_last(g, g.Add(x, g.conv(g.Mul(gated, g.GlobalAveragePool(gated)), 32, 32)))


def encoder_and_decoder(g):
    skip = g.Relu(g.conv(image(g, 1, 80, 16, 16), 16, 16, 3))
    small = g.conv(g.Relu(g.conv(skip, 16, 32, 3, strides=[2, 2])), 32, 64, 3)
    return channels_last(g, g.conv(g.Add(skip, g.DepthToSpace(small, blocksize=2)), 16, 16, 3))


def dense_block(g):
    x = g.conv(image(g, 1, 70, 16, 16), 16, 16, 3)
    for channels in (16, 32, 48):
        x = g.Concat(x, g.Relu(g.conv(x, channels, 16, 3)), axis=1)
    return channels_last(g, g.conv(x, 64, 16, 3))


def upside_down(g):
    x = g.Relu(g.conv(g.conv(image(g, 1, 70, 16, 16), 16, 16, 3), 16, 16, 3))
    y = g.Add(g.conv(x, 16, 16, 3), g.Slice(x, [-1], [-1000], [2], [-1]))
    return channels_last(g, g.conv(g.conv(y, 16, 16, 3), 16, 16, 3))


def normalized(g):
    x = g.conv(g.conv(image(g, 1, 70, 32, 32), 32, 32, 3), 32, 32, 3)
    x = g.silu(g.InstanceNormalization(x, g.weights(32, low=0.5, high=1.5), g.weights(32)))
    return channels_last(g, g.conv(g.conv(x, 32, 32, 3), 32, 32, 3))


def excited(g):
    x = g.conv(g.conv(image(g, 1, 50, 9, 32), 32, 32, 3), 32, 32, 3)
    return channels_last(g, g.Mul(g.conv(x, 32, 32, 3), g.Sigmoid(g.GlobalAveragePool(x))))


def band_counts(folder):
    return [int(count) for _, tactic in steps(folder) for count in re.findall(r"bands=(\d+)", tactic)]


def check_wavefront(folder, block, tactic="", **options):
    options.setdefault("kiln_disabled_tactics", "overlapped,wgmma,halo")
    check_block(folder, block, tactic=f"wavefront {tactic}", tolerance=TOLERANCE, **options)
    assert sum(count > 2 for count in band_counts(folder)) >= 2


@pytest.mark.parametrize("tactic", [pytest.param("lines", marks=pytest.mark.needs_sm(80)), "mma"])
@pytest.mark.parametrize(
    "shape",
    [{"height": 64}, {"height": 79}, {"height": 50, "size": 5}, {"height": 20, "batch": 3}],
    ids=str,
)
def test_convolutions_reuse_the_tensors_that_they_are_done_with(tmp_path, shape, tactic):
    check_wavefront(tmp_path, residual_blocks(width=19, **shape), tactic)


@pytest.mark.needs_sm(80)
def test_a_lag_of_more_than_a_patch(tmp_path):
    check_wavefront(tmp_path, residual_blocks(60, 8, size=5, count=4), "lines")


@pytest.mark.parametrize("block", [restoration_block, encoder_and_decoder, dense_block, upside_down, normalized])
@pytest.mark.parametrize("card", ["rtx2060", pytest.param("rtx3060", marks=pytest.mark.needs_sm(86))])
def test_each_kind_of_step(tmp_path, block, card):
    check_wavefront(tmp_path, block, kiln_card=card, kiln_precision="auto")


@pytest.mark.needs_sm(80)
@pytest.mark.parametrize(
    ("block", "tactic"), [(excited, "totals"), (normalized, "prologue"), (restoration_block, "chain")]
)
def test_merged_steps(tmp_path, block, tactic):
    check_wavefront(tmp_path, block, tactic)


@pytest.mark.parametrize("shape", [(6, 12, 12, 64), (40, 7, 7, 128)], ids=str)
def test_a_product_waits_for_the_means_that_a_stencil_finishes(tmp_path, shape):
    def block(g):
        channels = shape[-1]
        y = g.silu(g.conv(g.conv(image(g, *shape), channels, channels), channels, channels, 3, group=channels))
        gate = g.Sigmoid(g.conv(g.Relu(g.conv(g.ReduceMean(y, [2, 3]), channels, 16)), 16, channels))
        return channels_last(g, g.conv(g.Mul(y, gate), channels, channels))

    check_wavefront(tmp_path, block, f"height={shape[1]} totals", kiln_disabled_tactics="overlapped,chain,wgmma")


@pytest.mark.needs_sm(86)
@pytest.mark.parametrize("tactic", ["lines", "mma"])
def test_weights_are_narrowed_once_before_the_first_band(tmp_path, tactic):
    block, options = residual_blocks(70, 19), {"kiln_card": "rtx3060", "kiln_precision": "auto"}
    check_wavefront(tmp_path, block, f"promoted {tactic}", dtype=np.float32, **options)
    assert [kernel for kernel, name in steps(tmp_path) if "promoted" in name] == ["narrow_rows conv"] * 6


@pytest.mark.parametrize("way", [{"nv_length_aux_stream_array": 3}, {"nv_weight_streaming_budget": 1}], ids=str)
def test_bands_change_no_number(way):
    model = model_of(residual_blocks(70, 19))
    feeds = feeds_for(model)
    options = {"kiln_specialize": "eager", "kiln_tuning": 0, "kiln_precision": "strict"}
    whole = kiln_session(model, kiln_tactic_filter="mma", **options).run(None, feeds)
    session = kiln_session(model, kiln_tactic_filter="mma wavefront", **way, **options)
    for _ in range(3):
        np.testing.assert_array_equal(session.run(None, feeds), whole)


def test_an_output_may_take_the_memory_of_an_input_that_later_bands_read(tmp_path):
    def block(g):
        flipped = g.Slice(image(g, 1, 70, 19, 16), [-1], [-1000], [2], [-1])
        return channels_last(g, g.conv(flipped, 16, 16, 3))

    model = model_of(block)
    feeds = feeds_for(model)
    options = {"kiln_specialize": "eager", "kiln_tuning": 0, "kiln_dump_dir": str(tmp_path)}
    session = kiln_session(model, kiln_tactic_filter="mma wavefront", **options)
    memory, binding = to_device(feeds["x"]), session.io_binding()
    binding.bind_ortvalue_input("x", memory)
    binding.bind_ortvalue_output(model.graph.output[0].name, memory)
    session.run_with_iobinding(binding)
    assert_outputs_close([from_device(memory)], exact(block)(**feeds), TOLERANCE)
    assert min(band_counts(tmp_path)) > 2


def total(plan, key):
    return sum(step[key] for step in plan)


def test_a_large_l2_spares_most_of_the_traffic():
    model = model_of(residual_blocks(1080, 1920, 48, count=3))
    options = {"kiln_card": "rtx5070", "nv_max_workspace_size": 1 << 34}
    banded, whole = explain(model, **options), explain(model, kiln_disabled_tactics="wavefront", **options)
    assert total(banded, "dram_bytes") < 0.4 * total(whole, "dram_bytes")
    assert total(banded, "projected_us") < total(whole, "projected_us")


@pytest.mark.parametrize(("card", "height"), [("rtx3060", 1080), ("rtx5070", 60)])
def test_no_bands_where_none_would_fit_or_the_whole_does(card, height):
    plan = explain(model_of(residual_blocks(height, 1920, 48)), kiln_card=card, nv_max_workspace_size=1 << 34)
    assert not any("wavefront" in step["tactic"] for step in plan)


@pytest.mark.parametrize("height", [1080, 3000])
def test_looking_for_bands_in_vain_takes_little_time(height):
    model = model_of(residual_blocks(height, 1920, count=15))

    def seconds(**options):
        start = time.process_time()
        explain(model, kiln_card="rtx3060", nv_max_workspace_size=1 << 34, **options)
        return time.process_time() - start

    assert seconds() < 10 * seconds(kiln_disabled_tactics="wavefront")
