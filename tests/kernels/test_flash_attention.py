import ml_dtypes
import numpy as np
import pytest
from references import attention

from support import Graph, random
from support.plans import check_plan, explain, kernels

# The weights are rounded to the operands' type before the second product, as well as the result after it.
TOLERANCE = {np.float16: 3e-3, ml_dtypes.bfloat16: 2.4e-2, np.float32: 5e-3}


def attention_model(dtype, shapes, mask_shape=None, guard_nan=False):
    g = Graph()
    q, k, v = (g.input(name, dtype, shape) for name, shape in zip("qkv", shapes, strict=True))
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), np.array(0.125, dtype))
    weights = g.Softmax(g.Add(scores, g.input("mask", dtype, mask_shape)) if mask_shape else scores, axis=-1)
    if guard_nan:
        weights = g.Where(g.IsNaN(weights), np.array(0, dtype), weights)
    return g.model(g.MatMul(weights, v))


def operands(shapes, dtype):
    return {name: random(shape, dtype, seed=seed) for seed, (name, shape) in enumerate(zip("qkv", shapes, strict=True))}


def reference(q, k, v, mask=0.0):
    return attention(q, k, v, 0.125, mask)


def check_attention(folder, queries, keys, head=64, channels=64, dtype=np.float16, **options):
    shapes = [[1, 2, queries, head], [1, 2, keys, head], [1, 2, keys, channels]]
    options = {"reference": reference, "tolerance": TOLERANCE[dtype], "kiln_precision": "tf32", **options}
    check_plan(folder, attention_model(dtype, shapes), operands(shapes, dtype), **options)
    assert kernels(folder) == ["attention"]


@pytest.mark.parametrize(("dtype", "size"), [(np.float16, 2.0**13), (np.float32, 2.0**15), (np.float32, 2.0**40)])
def test_huge_scores_choose_their_best_key(tmp_path, dtype, size):
    """Whole multiples of the size keep the scores exact."""
    shapes = [[1, 2, 64, 64], [1, 2, 150, 64], [1, 2, 150, 64]]
    feeds = operands(shapes, dtype)
    feeds |= {name: (feeds[name] * 2).round().clip(-7, 7) * dtype(size) for name in "qk"}
    check_plan(tmp_path, attention_model(dtype, shapes), feeds, reference=reference, tolerance=TOLERANCE[dtype])


@pytest.mark.parametrize(
    "tactic",
    [
        "queries=128 keys=64 warps=4x1",
        "queries=128 keys=128 warps=8x1",
        "queries=64 keys=32",
        "queries=64 keys=128 warps=4x2",
        "queries=32 keys=128 warps=2x4",
        "queries=16 keys=256 warps=1x8",
    ],
)
@pytest.mark.parametrize("keys", [5, 256, 300])
def test_tilings(tmp_path, tactic, keys):
    check_attention(tmp_path, 131, keys, tactic=f"mma {tactic}")


@pytest.mark.parametrize("keys", [5, 256, 300])
def test_one_warp_for_few_queries(tmp_path, keys):
    check_attention(tmp_path, 13, keys, tactic="mma queries=16 keys=16")


@pytest.mark.parametrize(("head", "channels"), [(8, 8), (32, 32), (40, 40), (80, 24), (96, 96), (128, 128), (256, 256)])
def test_head_sizes(tmp_path, head, channels):
    check_attention(tmp_path, 35, 70, head, channels)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
@pytest.mark.needs_sm(80)
def test_types(tmp_path, dtype):
    check_attention(tmp_path, 50, 77, dtype=dtype)


def test_each_generation(tmp_path, target_sm):
    check_attention(tmp_path, 70, 150, nv_target_sm=target_sm)


def test_masks_at_any_size_from_one_plan(tmp_path):
    model = attention_model(np.float16, [[None, 2, None, 32]] * 3, [None, 1, None, None])
    feed_sets = []
    for batch, queries, keys, mask_rows in [(2, 9, 9, 1), (1, 70, 133, 70), (3, 1, 40, 1), (1, 3, 1, 3)]:
        feeds = operands([[batch, 2, queries, 32], [batch, 2, keys, 32], [batch, 2, keys, 32]], np.float16)
        visible = random([batch, 1, mask_rows, keys], np.bool_) | (np.arange(keys) == keys - 1)
        feed_sets.append({**feeds, "mask": np.where(visible, 0, -np.inf).astype(np.float16)})
    check_plan(tmp_path, model, *feed_sets, reference=reference, tolerance=TOLERANCE[np.float16], specialize=False)
    assert kernels(tmp_path) == ["attention"]


@pytest.mark.parametrize("guard_nan", [False, True])
def test_a_row_that_is_masked_entirely(tmp_path, guard_nan):
    shapes = [[1, 2, 20, 32]] * 3
    mask = np.zeros([1, 1, 20, 20], np.float16)
    mask[0, 0, 3] = -np.inf

    def expected(**feeds):
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(reference(**feeds)) if guard_nan else reference(**feeds)

    model = attention_model(np.float16, shapes, mask.shape, guard_nan)
    check_plan(
        tmp_path,
        model,
        {**operands(shapes, np.float16), "mask": mask},
        reference=expected,
        tolerance=TOLERANCE[np.float16],
    )
    assert kernels(tmp_path) == ["attention"]


def test_a_self_attention_block_is_three_kernels(tmp_path):
    g = Graph()
    x = g.input("x", np.float32, [2, 19, 64])

    def heads(seed, perm):
        projected = g.MatMul(x, random([64, 64], seed=seed, scale=0.125))
        projected = projected if seed == 2 else g.Add(projected, random([64], seed=seed))
        return g.Transpose(g.Reshape(projected, [2, 19, 4, 16]), perm=perm)

    scores = g.MatMul(g.Mul(heads(1, [0, 2, 1, 3]), 0.5), g.Mul(heads(2, [0, 2, 3, 1]), 0.5))
    mixed = g.Transpose(g.MatMul(g.Softmax(scores, axis=-1), heads(3, [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    model = g.model(g.Add(g.MatMul(g.Reshape(mixed, [2, 19, 64]), random([64, 64], seed=4, scale=0.125)), x))
    check_plan(tmp_path, model, {"x": random([2, 19, 64])}, kiln_precision="tf32", tolerance=TOLERANCE[np.float32])
    assert kernels(tmp_path) == ["matmul", "attention", "matmul"]


@pytest.mark.needs_sm(90)
@pytest.mark.parametrize("tactic", ["queries=64 keys=128", "queries=128 keys=64"])
@pytest.mark.parametrize("order", ["ordered", "interleaved"])
@pytest.mark.parametrize(("keys", "head", "channels"), [(5, 64, 64), (450, 64, 64), (256, 128, 96), (130, 40, 40)])
def test_wgmma_tilings(tmp_path, tactic, order, keys, head, channels):
    check_attention(tmp_path, 200, keys, head, channels, tactic=f"wgmma {tactic} {order}")


@pytest.mark.parametrize(
    ("dtype", "head", "channels"),
    [(np.float16, 10, 10), (np.float16, 30, 52), (np.float16, 11, 9), (np.float32, 9, 18)],
)
@pytest.mark.parametrize("queries", [50, 260])
def test_heads_that_are_not_whole_chunks(tmp_path, dtype, head, channels, queries):
    g = Graph()
    shapes = {"q": [3, queries, head], "k": [3, 70, head], "v": [3, 70, channels]}
    q, k, v = (g.input(name, dtype, shape) for name, shape in shapes.items())
    model = g.model(g.MatMul(g.Softmax(g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), dtype(0.3))), v))
    feeds = {name: random(shape, dtype, seed=ord(name)) for name, shape in shapes.items()}
    check_plan(
        tmp_path,
        model,
        feeds,
        reference=lambda q, k, v: attention(q, k, v, 0.3),
        tolerance="tf32",
        kiln_precision="tf32",
    )
    assert "attention" in kernels(tmp_path) and "matmul" not in kernels(tmp_path)


@pytest.mark.needs_sm(80)
@pytest.mark.parametrize(
    ("dtype", "head", "channels"),
    [
        (np.float16, 512, 512),
        (np.float16, 320, 320),
        (np.float16, 32, 384),
        (np.float32, 160, 160),
        (np.float32, 512, 64),
    ],
)
def test_wide_heads(tmp_path, dtype, head, channels):
    check_attention(tmp_path, 19, 40, head, channels, dtype)


@pytest.mark.parametrize("card", ["rtx3060", "rtx5070", "h200"])
def test_a_wide_head_is_fused_only_where_that_pays(card):
    def is_fused(tokens, head):
        model = attention_model(np.float16, [[1, 1, tokens, head]] * 3)
        return len(explain(model, kiln_card=card)) == 1

    assert is_fused(64, 512) and not is_fused(9216, 512)
    assert is_fused(32768, 512)  # whose scores would take 4 GiB


@pytest.mark.parametrize("specialize", [False, True])
def test_short_heads_of_a_window_are_read_where_they_lie(tmp_path, target_sm, specialize):
    g = Graph()
    parts = g.Transpose(
        g.Reshape(g.input("x", np.float16, ["windows", 49, 90]), [-1, 49, 3, 3, 10]), perm=[2, 0, 3, 1, 4]
    )
    q, k, v = (g.Gather(parts, number) for number in range(3))
    weights = g.Softmax(g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), np.float16(0.125)))
    x = random([2, 49, 90], np.float16)
    x[0, :, 10::30] = np.nan  # the head beside the others

    def expected(x):
        return reference(*x.reshape(-1, 49, 3, 3, 10).transpose(2, 0, 3, 1, 4))

    options = {"tolerance": TOLERANCE[np.float16], "nv_target_sm": target_sm, "specialize": specialize}
    check_plan(tmp_path, g.model(g.MatMul(weights, v)), {"x": x}, reference=expected, **options)
    assert kernels(tmp_path) == ["attention"]


@pytest.mark.parametrize("tactic", ["keys=16 warps=4x1", "keys=64 warps=4x1", "keys=64 warps=2x2"])
@pytest.mark.parametrize(("keys", "head"), [(64, 10), (200, 32), (100, 32), (70, 16)])
def test_a_bias_is_loaded_in_vectors_of_adjacent_keys(tmp_path, tactic, keys, head):
    shapes = [[1, 2, 37, head], [1, 2, keys, head], [1, 2, keys, head]]
    feeds = operands(shapes, np.float16) | {"mask": random([1, 2, 37, keys], np.float16, seed=9, scale=3)}
    model = attention_model(np.float16, shapes, feeds["mask"].shape)
    check_plan(tmp_path, model, feeds, reference=reference, tolerance=TOLERANCE[np.float16], tactic=f"mma {tactic}")
