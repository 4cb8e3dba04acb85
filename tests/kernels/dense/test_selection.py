import numpy as np
import pytest

import onnxruntime_ep_kiln as kiln
from support.compare import check, random
from support.graphs import Graph, single_node
from support.sessions import kiln_session


def sparse(shape, density, dtype=np.bool_):
    return np.asarray(random(shape, high=1) < density).astype(dtype)


def test_non_zero_around_every_tile_edge(plan):
    sizes = [
        (0, 1),
        (1, 0),
        (1, 1),
        (33, 0.5),
        (257, 0.5),
        (2048, 1),
        (2049, 0.1),
        (4096, 0.5),
        (4097, 1),
        (9000, 0),
        (30001, 0.3),
    ]
    feeds = [{"x0": sparse((size,), density)} for size, density in sizes]
    check(single_node("NonZero", feeds[0]["x0"])[0], *feeds, **plan)


def test_non_zero_with_more_segments_than_threads():
    check(*single_node("NonZero", sparse((1100, 1001), 0.001)))


@pytest.mark.parametrize("shape", [(), (3, 1, 5), (2, 0, 3), (2, 3, 4, 5)])
@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
def test_non_zero_ranks_and_types(shape, dtype):
    check(*single_node("NonZero", sparse(shape, 0.7, dtype)))


def test_nan_is_not_zero_and_minus_zero_is():
    check(*single_node("NonZero", np.array([np.nan, -0.0, 1e-45, 0], np.float32)))


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_compress(axis):
    x = random((9, 12))
    model, _ = single_node("Compress", x, sparse((9,), 0.5), **({} if axis is None else {"axis": axis}))
    check(
        model, *({"x0": x, "x1": sparse((size,), density)} for size, density in [(9, 0.5), (4, 1), (9, 0), (200, 0.5)])
    )


def detections(batch, classes, count, limit=10**9, ratio=0.4, floor=-1.0, side=60):
    corners = random((batch, count, 2), high=side)
    boxes = np.concatenate([corners, corners + random((batch, count, 2), seed=1, low=-12, high=12)], -1)
    settings = [np.array([limit]), np.array([ratio], np.float32), np.array([floor], np.float32)]
    return {f"x{n}": x for n, x in enumerate([boxes, random((batch, classes, count), seed=2, high=1), *settings])}


def check_suppression(*feeds, plan=None, **attributes):
    check(single_node("NonMaxSuppression", *feeds[0].values(), **attributes)[0], *feeds, **(plan or {}))


def test_suppression_around_every_chunk_edge(plan):
    check_suppression(*(detections(1, 1, count) for count in (0, 1, 33, 255, 256, 257, 513, 1100)), plan=plan)


def test_limits_and_thresholds_across_batches_and_classes():
    settings = [
        {"limit": 0},
        {"limit": -1},
        {"limit": 3},
        {"limit": 270, "side": 900},
        {"floor": 0.5},
        {"floor": 2},
        {"ratio": 0},
        {"ratio": 1},
    ]
    check_suppression(*(detections(2, 2, 530, **setting) for setting in settings))


def test_boxes_by_their_centres():
    feeds = detections(1, 2, 300)
    feeds["x0"][..., 2:] = random((1, 300, 2), low=-2, high=20)
    check_suppression(feeds, center_point_box=1)


def test_a_chain_of_overlaps_with_equal_scores():
    feeds = detections(1, 1, 300, ratio=0.3)
    feeds["x0"][0] = np.arange(300)[:, None] * [1, 0, 1, 0] + [0, 0, 2, 1]
    feeds["x1"][:] = 0.5
    check_suppression(feeds)


def test_a_ratio_at_the_threshold_is_kept_and_nan_scores_are_not():
    feeds = detections(1, 1, 3, ratio=0.5)
    feeds["x0"][0] = [[0, 0, 2, 1], [0, 0, 1, 1], [5, 5, 6, 6]]
    feeds["x1"][0, 0] = [0.9, 0.8, np.nan]
    check_suppression(feeds)


@pytest.mark.parametrize("given", [2, 3, 4])
def test_optional_settings(given):
    check_suppression(dict(list(detections(1, 2, 40).items())[:given]))


def test_a_ratio_above_one_is_an_error():
    feeds = detections(1, 1, 5, ratio=1.5)
    with pytest.raises(Exception, match="iou_threshold must be between 0 and 1"):
        kiln_session(single_node("NonMaxSuppression", *feeds.values())[0]).run(None, feeds)


def test_both_sides_of_a_read_back_replay_as_graphs():
    g = Graph()
    x = g.Exp(g.input("x", np.float32, [None]))
    kept = g.Compress(x, g.Greater(x, 1.0))
    model, feeds = g.model(g.CumSum(g.Softmax(kept), 0)), {"x": random([300])}
    session = check(model, feeds, feeds, feeds, kiln_specialize="none")
    before = kiln.statistics(session)[0]["graph_launches"]
    session.run(None, feeds)
    assert kiln.statistics(session)[0]["graph_launches"] == before + 2
