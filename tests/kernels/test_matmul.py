import ml_dtypes
import numpy as np
import pytest

from support import Graph, random, single_node
from support.plans import check_plan, kernels

TILINGS = [
    "tile=256x128",
    "tile=128x256",
    "tile=128x128 warps=2x2x1",
    "tile=128x128 warps=2x4x1",
    "tile=256x64",
    "tile=128x96",
    "tile=128x64",
    "tile=64x128",
    "tile=128x32",
    "tile=128x16",
    "tile=64x64 warps=2x2x1",
    "tile=64x64 warps=2x2x2",
    "tile=64x32 warps=4x1x1",
    "tile=64x32 warps=2x1x4",
    "tile=32x64",
    "tile=32x32 warps=2x1x4",
    "tile=32x32 warps=2x2x1",
    "tile=16x32",
    "tile=16x16",
]


def check_linear(folder, rows, columns, depth, dtype=np.float16, **options):
    """A product with a bias, a residual and an activation in its epilogue."""
    w, bias = random([depth, columns], dtype, scale=depth**-0.5), random([columns], dtype)
    g = Graph()
    x, residual = g.input("x", dtype, [rows, depth]), g.input("residual", dtype, [rows, columns])
    model = g.model(g.Relu(g.Add(g.Add(g.MatMul(x, w), bias), residual)))
    feeds = {"x": random([rows, depth], dtype, seed=1), "residual": random([rows, columns], dtype, seed=2)}

    def reference(x, residual):
        return np.maximum(x @ w.astype(np.float64) + bias.astype(np.float64) + residual, 0)

    check_plan(folder, model, feeds, reference=reference, optimize=False, **options)


@pytest.mark.parametrize("tiling", TILINGS)
def test_every_tiling_with_ragged_edges(tmp_path, tiling):
    check_linear(tmp_path, 261, 264, 840, tactic=f"mma split=1 {tiling}")
    assert kernels(tmp_path) == ["matmul"]


@pytest.mark.parametrize("stages", [2, 3, 4, 6])
@pytest.mark.parametrize("extra_tiles", [0, 1, 4])
def test_depths_around_the_pipelines_length(tmp_path, stages, extra_tiles):
    check_linear(
        tmp_path, 64, 64, 64 * (stages + extra_tiles), tactic=f"mma tile=64x64 split=1 stages={stages} depth=128"
    )


@pytest.mark.parametrize(("split", "depth"), [(2, 512), (3, 1000), (8, 2056)])
@pytest.mark.parametrize("tiling", ["tile=32x32 warps=2x1x4", "tile=64x64 warps=2x2x1"])
def test_depth_split_across_blocks(tmp_path, tiling, split, depth):
    check_linear(tmp_path, 70, 40, depth, tactic=f"mma {tiling} split={split}")


@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [
        (np.float16, "tf32", None),
        (ml_dtypes.bfloat16, "tf32", None),
        (np.float32, "tf32", "tf32"),
        (np.float32, "strict", None),
    ],
)
@pytest.mark.parametrize("specialize", [True, False])
def test_types_on_each_generation(tmp_path, target_sm, dtype, precision, tolerance, specialize):
    options = {"nv_target_sm": target_sm, "kiln_precision": precision, "tolerance": tolerance}
    check_linear(tmp_path, 77, 75, 203, dtype, specialize=specialize, **options)


@pytest.mark.parametrize("limit", ["48K", "32K"])
def test_under_a_shared_memory_limit(tmp_path, limit):
    check_linear(tmp_path, 256, 256, 512, nv_max_shared_mem_size=limit)


@pytest.mark.parametrize("rows", [1, 2])
def test_thin_products_are_reductions(tmp_path, rows):
    check_linear(tmp_path, rows, 100, 520)
    assert kernels(tmp_path) == ["reduce_rows"]


def test_one_generic_plan_serves_any_sizes(tmp_path):
    shapes = [
        ([3, 33, 17], [3, 17, 9]),
        ([1, 5, 64], [4, 64, 70]),
        ([2, 1, 1], [1, 1, 1]),
        ([2, 4, 0], [2, 0, 3]),
        ([2, 0, 4], [2, 4, 3]),
    ]
    feed_sets = [{"x0": random(a, np.float16), "x1": random(b, np.float16, seed=1)} for a, b in shapes]
    model, _ = single_node("MatMul", *feed_sets[0].values())
    check_plan(tmp_path, model, *feed_sets, reference=lambda x0, x1: x0 @ x1, specialize=False)


def test_a_transposed_output_is_written_by_the_epilogue(tmp_path):
    w = random([64, 96], np.float16, scale=0.1)
    g = Graph()
    heads = g.Reshape(g.MatMul(g.input("x", np.float16, [2, 37, 64]), w), [2, 37, 4, 24])
    model = g.model(g.Transpose(heads, perm=[0, 2, 3, 1]))

    def reference(x):
        return (x @ w.astype(np.float64)).reshape(2, 37, 4, 24).transpose(0, 2, 3, 1)

    check_plan(tmp_path, model, {"x": random([2, 37, 64], np.float16)}, reference=reference)
    assert kernels(tmp_path) == ["matmul"]


@pytest.mark.needs_sm(90)
@pytest.mark.parametrize(
    ("tactic", "columns", "depth"),
    [
        ("tile=64x16 consumers=1 split=1", 48, 72),
        ("tile=64x48 consumers=1 split=1", 100, 1000),
        ("tile=128x128 consumers=1 split=1", 160, 448),
        ("tile=128x256 consumers=2 split=1", 288, 448),
        ("tile=256x96 consumers=2 split=1", 224, 64),
        ("tile=64x64 consumers=1 split=2", 96, 384),
        ("tile=64x32 consumers=1 split=4", 64, 3072),
        ("tile=128x64 consumers=2 split=8", 64, 1024),
    ],
)
def test_wgmma_tilings(tmp_path, tactic, columns, depth):
    check_linear(tmp_path, 261, columns, depth, tactic=f"wgmma {tactic}")


@pytest.mark.needs_sm(90)
@pytest.mark.parametrize("tactic", ["tile=64x16 turns", "tile=128x32 turns", "tile=64x16 consumers=1"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_wgmma_blocks_that_take_many_tiles(tmp_path, tactic, dtype):
    check_linear(tmp_path, 4000, 160, 136, dtype, tactic=f"wgmma split=1 {tactic}")


@pytest.mark.needs_sm(90)
def test_wgmma_on_a_batch_of_any_size(tmp_path):
    g = Graph()
    a, b = g.input("a", np.float16, [3, "rows", 64]), g.input("b", np.float16, [3, 40, 64])
    model = g.model(g.MatMul(a, g.Transpose(b, perm=[0, 2, 1])))
    feed_sets = [{"a": random([3, rows, 64], np.float16), "b": random([3, 40, 64], np.float16)} for rows in (1, 150)]
    check_plan(
        tmp_path, model, *feed_sets, reference=lambda a, b: a @ b.swapaxes(1, 2), tactic="wgmma", specialize=False
    )
