"""fp16 sums over slices of the depth, which a GeForce runs at twice the rate, and the checks that make them safe."""

import ml_dtypes
import numpy as np
import pytest

import onnxruntime_ep_kiln as kiln
from support import Graph, assert_close, kiln_session, random
from support.plans import explain, steps
from support.quantized import BlockWeights

pytestmark = pytest.mark.needs_sm(86)
HALF = np.float16


class Product:
    tactics = (
        "mma tile=64x64 warps=2x2x1 split=1",
        "mma tile=32x32 warps=2x2x1 stages=6",
        "mma tile=128x64 stages=2 depth=128",
        "mma tile=96x96",
        "mma tile=48x64 warps=1x2x2",
        "mma tile=64x32 warps=2x1x4 depth=512",
    )
    shapes = ([75, 520], [520, 88])

    def model(self, g, a, b):
        return g.MatMul(a, b)

    def exact(self, a, b):
        return a @ b


class ShortProduct(Product):
    tactics = ("mma tile=64x32 warps=4x1x1 stages=1", "mma tile=96x64 stages=2", "mma warps=2x1x2 stages=1")
    shapes = ([75, 64], [64, 88])


class Convolution:
    tactics = ("mma split=1", "lines patches=1 depth=32", "lines patches=2 depth=64")
    shapes = ([1, 64, 11, 19], [40, 64, 3, 3])

    def model(self, g, a, b):
        return g.Conv(a, b, pads=[1] * 4)

    def exact(self, a, b):
        padded = np.pad(a, [(0, 0), (0, 0), (1, 1), (1, 1)])
        return np.einsum("nchwyx,fcyx->nfhw", np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3)), b)


class ConvolutionOf48(Convolution):
    tactics = ("lines filters=48 warps=2x2 depth=96",)
    shapes = ([1, 48, 11, 19], [48, 48, 3, 3])


class ConvolutionOf24(Convolution):
    tactics = ("lines filters=24 depth=64",)
    shapes = ([1, 24, 11, 19], [24, 24, 3, 3])


class Strip(Convolution):
    tactics = ("lines filters=16 depth=64", "lines filters=48 warps=4x1 depth=32")
    shapes = ([1, 32, 150], [40, 32, 7])

    def model(self, g, a, b):
        return g.Conv(a, b, pads=[9, 9], dilations=[3])

    def exact(self, a, b):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(a, [(0, 0), (0, 0), (9, 9)]), 19, 2)
        return np.einsum("ncwx,fcx->nfw", windows[..., ::3], b)


class Attention:
    """Its operands are the keys and the values."""

    tactics = ("mma queries=64 keys=64 warps=4x1", "mma warps=2x2")
    shapes = ([2, 150, 32], [2, 150, 40])
    queries = random([2, 70, 32], HALF, scale=0.3)

    def model(self, g, a, b):
        return g.MatMul(g.Softmax(g.MatMul(self.queries, g.Transpose(a, perm=[0, 2, 1]))), b)

    def exact(self, a, b):
        scores = self.queries.astype(np.float64) @ a.transpose(0, 2, 1)
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True) @ b


def each_kernel(*cases):
    pairs = [pytest.param(case(), tactic, id=f"{case.__name__}-{tactic}") for case in cases for tactic in case.tactics]
    return pytest.mark.parametrize(("case", "tactic"), pairs)


PRODUCTS = (Product, ShortProduct, Convolution, ConvolutionOf48, ConvolutionOf24, Strip)


class Runner:
    """A session whose product has promoted sums. A factor in its epilogue shows what fp16 could not hold."""

    def __init__(self, folder, case, tactic, card="rtx3060", **options):
        g = Graph()
        a, b = (g.input(name, HALF, shape) for name, shape in zip("ab", case.shapes))
        self.case, self.folder = case, folder
        model = g.model(g.Mul(case.model(g, a, b), g.input("factor", HALF, [])))
        options |= {"kiln_card": card, "kiln_specialize": "eager", "kiln_dump_dir": str(folder)}
        self.session = kiln_session(model, kiln_tactic_filter=tactic, **options)
        assert self.is_promoted()

    def is_promoted(self):
        return any("promoted" in tactic for _, tactic in steps(self.folder))

    def redone(self):
        return kiln.statistics(self.session)[0]["steps_redone"]

    def check(self, a, b, factor=1, tolerance=None):
        """Gives whether anything was redone."""
        a, b, factor, before = a.astype(HALF), b.astype(HALF), np.array(factor, HALF), self.redone()
        (result,) = self.session.run(None, {"a": a, "b": b, "factor": factor})
        with np.errstate(invalid="ignore"):
            assert_close(result, self.case.exact(a.astype(np.float64), b.astype(np.float64)) * float(factor), tolerance)
        return self.redone() > before


def promoted(folder, case, tactic, **options):
    return Runner(folder, case, f"promoted {tactic}", **options)


def operands(case):
    return [random(shape, np.float64, seed=seed) for seed, shape in enumerate(case.shapes)]


@each_kernel(*PRODUCTS, Attention)
def test_ordinary_data_is_right_and_never_redone(tmp_path, case, tactic):
    assert not promoted(tmp_path, case, tactic).check(*operands(case))


@pytest.mark.parametrize("case", [Product(), Convolution(), Attention()], ids=["product", "convolution", "attention"])
def test_turing_promotes_and_redoes(tmp_path, case):
    runner, (a, b) = promoted(tmp_path, case, "", card="rtx2060"), operands(case)
    assert not runner.check(a, b)
    assert runner.check(a, b * 2.0**-20, 2.0**15)


@each_kernel(*PRODUCTS)
def test_operands_across_the_whole_range_are_right(tmp_path, case, tactic):
    runner, (a, b) = promoted(tmp_path, case, tactic), operands(case)
    for power in range(-13, 14, 2):
        is_redone = runner.check(a * 2.0**power, b * 2.0**power, 2.0 ** np.clip(-2 * power - 5, -24, 15))
        assert is_redone if abs(power) >= 9 else not is_redone or abs(power) > 3, power


@each_kernel(*PRODUCTS)
def test_terms_that_each_underflow_still_add_up(tmp_path, case, tactic):
    a, b = (np.full(shape, 2.0**-15) for shape in case.shapes)
    assert promoted(tmp_path, case, tactic).check(a, b, 2.0**15)


@each_kernel(Attention)
def test_values_across_the_whole_range_are_right(tmp_path, case, tactic):
    runner, (keys, values) = promoted(tmp_path, case, tactic), operands(case)
    assert runner.check(keys, values * 2.0**-20, 2.0**15)
    assert runner.check(keys * 0, 50000 + values * 1000)


@each_kernel(Product)
def test_slices_that_overflow_and_cancel_give_a_finite_sum(tmp_path, case, tactic):
    a, b = operands(case)
    a[40, :16], a[40, 256:272] = 4096, -4096
    b[:16] = b[256:272] = 2
    a[40, 16:256] = a[40, 272:] = 0
    assert promoted(tmp_path, case, tactic).check(a, b)


@each_kernel(Product)
def test_columns_whose_terms_cancel_keep_their_digits(tmp_path, case, tactic):
    a, b = operands(case)
    b = np.repeat(b[:1], 520, 0) * np.where(np.arange(520) // 64 % 2, -1, 1)[:, None] * (np.arange(520) < 256)[:, None]
    assert promoted(tmp_path, case, tactic).check(a + 100, b / 8)


@each_kernel(Product, Convolution)
def test_rows_that_are_alike_are_not_redone_by_chance(tmp_path, case, tactic):
    runner, (a, b) = promoted(tmp_path, case, tactic), operands(case)
    shared = a[:1] if isinstance(case, Product) else a[..., :1, :1]
    assert not runner.check(shared + a / 100, b)


@pytest.mark.parametrize("width", [22, 24])
def test_alike_pixels_at_an_edge_are_not_redone_by_chance(tmp_path, width):
    class Ragged(Convolution):
        shapes = ([1, 128, 4, width], [384, 128, 3, 3])

    case = Ragged()
    runner = promoted(tmp_path, case, "lines patch=8x16 filters=48 warps=4x1")
    for seed in range(4):
        a, b = (random(shape, seed=seed, scale=scale) for shape, scale in zip(case.shapes, (0.3, 0.02)))
        b[..., 1, 1] *= 8  # so that the padding changes little
        a, b = (a[..., :1, :1] + a / 100).astype(HALF), b.astype(HALF)
        (result,) = runner.session.run(None, {"a": a, "b": b, "factor": np.array(1, HALF)})
        a, b = a.astype(np.float64), b.astype(np.float64)
        assert np.all(np.abs(result - case.exact(a, b)) <= 2**-8 * case.exact(np.abs(a), np.abs(b)))
    assert runner.redone() == 0


@each_kernel(Product)
@pytest.mark.parametrize(("noise", "quiet_columns"), [(1, np.s_[85]), (0, np.s_[::2])], ids=["varied", "alike"])
def test_quiet_columns_are_noticed(tmp_path, case, tactic, noise, quiet_columns):
    a, b = operands(case)
    a = np.tile(a[:1, :256] + noise * a[:, :256], 3)[:, :520]
    b[256:512, quiet_columns] = b[256:512, quiet_columns] / 100 - b[:256, quiet_columns]
    b[512:] = 0
    assert promoted(tmp_path, case, tactic).check(a, b)


def test_a_last_tile_with_one_row_is_not_redone_by_chance(tmp_path):
    class Ragged(Product):
        shapes = ([65, 1024], [1024, 512])

    runner = promoted(tmp_path, Ragged(), "tile=64x64 warps=2x2x1 split=1")
    for seed in range(6):
        assert not runner.check(random([65, 1024], seed=seed, scale=0.3), random([1024, 512], seed=seed, scale=0.02))


@each_kernel(Product)
@pytest.mark.parametrize("side", ["row", "column"])
def test_one_small_line_keeps_its_digits(tmp_path, case, tactic, side):
    runner, (a, b) = promoted(tmp_path, case, tactic), operands(case)
    line = np.s_[70] if side == "row" else np.s_[:, 85]
    (a if side == "row" else b)[line] *= 2.0**-18
    a, b = (a / 8).astype(HALF), (b / 8).astype(HALF)
    (result,) = runner.session.run(None, {"a": a, "b": b, "factor": np.array(2**12, HALF)})
    assert_close(result[line], (a.astype(np.float64) @ b * 2**12)[line])


@each_kernel(Strip)
@pytest.mark.parametrize("start", range(60, 72))
def test_a_strip_tells_each_silent_row_from_each_faint_one(tmp_path, case, tactic, start):
    runner, (a, b) = promoted(tmp_path, case, tactic), operands(case)
    a[..., start : start + 19 : 3] = 0
    assert not runner.check(a, b)
    a[0, 5, start + start % 7 * 3] = 2.0**-20
    assert runner.check(a, b)


def test_a_strip_whose_phases_are_too_short_to_check_is_not_promoted():
    def is_offered(length):
        g = Graph()
        model = g.model(g.Conv(g.input("x", HALF, [1, 32, length]), random([32, 32, 3], HALF), dilations=[64]))
        planned = explain(model, kiln_card="rtx3060", kiln_tactic_filter="lines promoted")
        return any({"lines", "promoted"} <= set(step["tactic"].split()) for step in planned)

    assert is_offered(700) and not is_offered(600)


def test_slices_that_cancel_between_warps_are_noticed(tmp_path):
    """Each warp's own share of the depth adds up soundly."""
    runner, (a, b) = promoted(tmp_path, Product(), "tile=48x64 warps=1x2x2 depth=128"), operands(Product)
    b = b[:1] * np.where(np.arange(520) // 32 % 2, -1, 1)[:, None] * (np.arange(520) < 512)[:, None]
    assert runner.check(a + 100, b / 64)


@each_kernel(*PRODUCTS)
def test_zeros_are_no_underflow(tmp_path, case, tactic):
    runner, (a, b) = promoted(tmp_path, case, tactic), operands(case)
    assert not runner.check(a * 0, b)
    assert not runner.check(a, b * 0)
    if isinstance(case, Convolution):
        a[:, :, : a.shape[2] // 2], b[7] = 0, 0
    else:
        a[30:], b[:, 7] = 0, 0
    assert not runner.check(a, b)


@each_kernel(*PRODUCTS)
def test_nan_and_infinity_stay_where_they_belong(tmp_path, case, tactic):
    a, b = operands(case)
    a.flat[100], a.flat[-100] = np.nan, np.inf
    assert promoted(tmp_path, case, tactic).check(a, b)


def test_the_error_on_random_data_is_near_that_of_rounding_the_result(tmp_path):
    class Deep(Product):
        shapes = ([64, 4096], [4096, 64])

    a, b = (x.astype(HALF) for x in operands(Deep))
    runner = promoted(tmp_path, Deep(), "warps=2x2x1 depth=128")
    (result,) = runner.session.run(None, {"a": a, "b": b, "factor": np.array(1, HALF)})
    exact = a.astype(np.float64) @ b
    assert 1.1 < np.linalg.norm(result - exact) / np.linalg.norm(exact.astype(HALF) - exact) < 2


class Large(Product):
    shapes = ([512, 512], [512, 256])


@pytest.mark.parametrize("deterministic", [0, 1])
def test_a_step_that_keeps_being_redone_gets_wide_sums(tmp_path, deterministic):
    runner, (a, b) = Runner(tmp_path, Large(), "", kiln_deterministic=deterministic), operands(Large)
    for _ in range(4):
        runner.check(a * 2.0**-10, b * 2.0**-10, 2.0**12)
    kiln.wait_until_settled(runner.session)
    assert runner.is_promoted() == runner.check(a * 2.0**-10, b * 2.0**-10, 2.0**12) == bool(deterministic)


def test_a_few_tiles_or_rare_runs_do_not_move_a_step(tmp_path):
    runner, (a, b) = Runner(tmp_path, Large(), "tile=32x32"), operands(Large)
    one_small_row = a.copy()
    one_small_row[300] *= 2.0**-20
    for _ in range(3):
        assert runner.check(a * 2.0**-10, b * 2.0**-10, 2.0**12)
        for _ in range(18):
            assert runner.check(one_small_row, b)
    kiln.wait_until_settled(runner.session)
    assert runner.is_promoted()


def test_one_tile_moves_a_step_whose_few_blocks_all_wait_for_it(tmp_path):
    runner, (a, b) = Runner(tmp_path, Large(), "tile=64x64"), operands(Large)
    a[300] *= 2.0**-20
    for _ in range(4):
        runner.check(a, b)
    kiln.wait_until_settled(runner.session)
    assert not runner.is_promoted()


def is_promoted(make_output, card="rtx5070", **options):
    g = Graph()
    model = g.model(make_output(g, g.input("x", HALF, [2048, 1024])))
    return any("promoted" in step["tactic"] for step in explain(model, kiln_card=card, **options))


def linear(g, x):
    return g.MatMul(x, random([1024, 1024], HALF))


@pytest.mark.parametrize("card", ["rtx2060", "rtx3060", "rtx4060-laptop", "rtx4090", "rtx5070", "a100", "h100"])
def test_the_cost_model_promotes_on_geforce_alone(card):
    assert is_promoted(linear, card) == card.startswith("rtx")


@pytest.mark.parametrize("precision", ["auto", "fp16", "tf32", "strict", "fp32"])
def test_the_precision_decides(precision):
    assert is_promoted(linear, kiln_precision=precision) == (precision in ("auto", "fp16"))


def test_a_product_that_feeds_an_integer_keeps_wide_sums():
    assert not is_promoted(lambda g, x: g.ArgMax(linear(g, x), axis=1), kiln_tactic_filter="promoted")


def test_attention_that_feeds_an_integer_keeps_wide_sums():
    def attend(g, x):
        x = g.Reshape(x, [16, 2048, 64])
        return g.MatMul(g.Softmax(g.MatMul(x, g.Transpose(x, perm=[0, 2, 1]))), x)

    assert is_promoted(attend)
    assert not is_promoted(lambda g, x: g.ArgMax(attend(g, x), axis=2))


def test_products_of_codes_and_wide_scores_keep_wide_sums():
    def of_codes(g, x):
        one, zero = np.float16(1), np.zeros([], ml_dtypes.float8_e4m3fn)
        weights = g.DequantizeLinear(np.ones([1024, 1024], zero.dtype), one)
        return g.MatMul(g.DequantizeLinear(g.QuantizeLinear(x, one, zero), one), weights)

    def scores(g, _):
        y = g.input("y", np.float32, [2048, 1024])
        return g.MatMul(y, g.Transpose(y))

    assert not is_promoted(of_codes, "rtx3060")
    assert not is_promoted(scores, kiln_precision="fp16")


def test_quantised_weights_are_promoted(tmp_path):
    g, weights, x = Graph(), BlockWeights(544, 88), random([37, 544], HALF)
    model = g.model(weights.nbits(g, g.input("x", HALF, [37, 544])))
    options = {"kiln_card": "rtx3060", "kiln_specialize": "eager", "kiln_dump_dir": str(tmp_path)}
    session = kiln_session(model, kiln_tactic_filter="promoted", **options)
    assert_close(session.run(None, {"x": x})[0], x.astype(np.float64) @ weights.values)
    assert "promoted" in steps(tmp_path)[-1][1] and kiln.statistics(session)[0]["steps_redone"] == 0


@pytest.mark.parametrize("tactic", ["depth=32 patches=2", "depth=64", "depth=128", "filters=48"])
def test_winograd_is_right_and_redoes_the_direct_way(tmp_path, tactic):
    case = Convolution()
    runner, (a, b) = promoted(tmp_path, case, f"winograd {tactic}", kiln_precision="fp16"), operands(case)
    assert any("winograd" in name for _, name in steps(tmp_path))
    tolerance = 4e-3  # Operands and results are rounded again as they are transformed.
    assert not runner.check(a, b, tolerance=tolerance)
    assert runner.check(np.full(a.shape, 40000.0), b * 2.0**-12)
    a.flat[100] = np.nan
    assert runner.check(a, b, tolerance=tolerance)


def test_the_default_keeps_to_direct_convolution():
    g = Graph()
    model = g.model(g.Conv(g.input("x", HALF, [1, 64, 256, 256]), random([64, 64, 3, 3], HALF), pads=[1] * 4))
    for precision in ("auto", "fp16"):
        planned = explain(model, kiln_card="rtx5070", kiln_precision=precision, kiln_tactic_filter="winograd")
        assert any("winograd" in step["tactic"] for step in planned) == (precision == "fp16")
