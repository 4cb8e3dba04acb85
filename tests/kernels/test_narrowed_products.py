"""fp32 products at the rate of fp16: operands are scaled and narrowed, and a tile that loses by it is done again."""

import numpy as np
import pytest
from references import conv

import onnxruntime_ep_kiln as kiln
from support import Graph, assert_close, kiln_session, random
from support.plans import explain, steps

pytestmark = pytest.mark.needs_sm(86)
BOUND = 2.0**-10 + 2.0**-8  # of the sum of the terms' magnitudes, as in docs/accuracy.md


class Product:
    tactics = ("mma tile=64x64 depth=128", "mma tile=128x48 depth=64", "prescaled tile=128x64", "prescaled stages=4")
    shapes = ([75, 328], [328, 88])
    depth_axes = (1, 0)

    def model(self, g, x, weights):
        return g.MatMul(x, weights)

    def exact(self, x, weights):
        return x @ weights


class Convolution:
    tactics = ("mma split=1", "lines depth=32 patches=2", "lines filters=64 depth=64 patches=2", "lines depth=128")
    shapes = ([1, 64, 11, 19], [40, 64, 3, 3])
    depth_axes = (1, 1)

    def model(self, g, x, weights):
        return g.Conv(x, weights, pads=[1] * 4)

    def exact(self, x, weights):
        return conv(x, weights, pads=[1] * 4)


class ConvolutionOf48(Convolution):
    tactics = ("lines filters=48 depth=96",)
    shapes = ([1, 48, 11, 19], [40, 48, 3, 3])


def each_kernel(*cases):
    pairs = [pytest.param(case(), tactic, id=f"{case.__name__}-{tactic}") for case in cases for tactic in case.tactics]
    return pytest.mark.parametrize(("case", "tactic"), pairs)


def operands(case):
    return [random(shape, seed=seed) for seed, shape in enumerate(case.shapes)]


class Runner:
    def __init__(self, folder, case, tactic, weights, card="rtx3060"):
        g = Graph()
        self.case, self.weights = case, weights.astype(np.float32)
        model = g.model(case.model(g, g.input("x", np.float32, case.shapes[0]), self.weights))
        options = {"kiln_card": card, "kiln_specialize": "eager", "kiln_deterministic": 1, "kiln_dump_dir": str(folder)}
        options |= {} if "prescaled" in tactic else {"kiln_disabled_tactics": "prescaled"}
        self.session = kiln_session(model, kiln_tactic_filter=f"promoted {tactic}", **options)
        assert any(set(f"promoted {tactic}".split()) <= set(name.split()) for _, name in steps(folder))

    def redone(self):
        return kiln.statistics(self.session)[0]["steps_redone"]

    def check(self, x):
        """Holds every result to the bound, and gives whether anything was redone."""
        x, before = x.astype(np.float32), self.redone()
        (result,) = self.session.run(None, {"x": x})
        x, weights = x.astype(np.float64), self.weights.astype(np.float64)
        with np.errstate(invalid="ignore"):
            exact, magnitudes = self.case.exact(x, weights), self.case.exact(abs(x), abs(weights))
            is_finite = np.isfinite(exact)
            assert (abs(result - exact) <= BOUND * magnitudes)[is_finite].all()
        np.testing.assert_array_equal(result[~is_finite], exact[~is_finite])
        self.result, self.exact = result, exact
        return self.redone() > before


def along_depth(case, side, factors):
    shape = [1] * len(case.shapes[side])
    shape[case.depth_axes[side]] = -1
    return factors.reshape(shape)


@each_kernel(Product, Convolution, ConvolutionOf48)
@pytest.mark.parametrize("weight_power", [-40, 0, 40])
def test_operands_of_any_scale_are_right_and_never_redone(tmp_path, case, tactic, weight_power):
    x, weights = operands(case)
    runner = Runner(tmp_path, case, tactic, weights * 2.0**weight_power)
    for power in (-40, 3, 40):
        assert not runner.check(x * 2.0**power)
        assert np.linalg.norm(runner.result - runner.exact) < 6e-4 * np.linalg.norm(runner.exact)


@pytest.mark.parametrize("case", [Product(), Convolution()], ids=["product", "convolution"])
def test_turing_gets_tensor_cores_and_redoes_without_them(tmp_path, case):
    x, weights = operands(case)
    runner = Runner(tmp_path, case, "mma", weights, "rtx2060")
    assert not runner.check(x)
    x.flat[-1] = 1e30
    assert runner.check(x)


@each_kernel(Product, Convolution)
def test_outliers_nan_and_the_ends_of_the_range(tmp_path, case, tactic):
    x, weights = operands(case)
    runner = Runner(tmp_path, case, tactic, weights)
    for place, value in [(-1, 100), (-1, 1e9), (0, 1e9), (-1, np.inf), (0, np.nan)]:
        odd = x.copy()
        odd.flat[place] = value
        # A row that has a scale of its own has room for any finite outlier.
        assert runner.check(odd) == (not np.isfinite(value) if "prescaled" in tactic else value != 100)
    assert runner.check(x * 2.0**120)
    assert runner.check(x * 2.0**-118)


@each_kernel(Product, Convolution)
def test_channels_whose_scales_the_weights_undo(tmp_path, case, tactic):
    x, weights = operands(case)
    factors = 2.0 ** random([x.shape[1]], np.int32, low=-30, high=30)
    runner = Runner(tmp_path, case, tactic, weights / along_depth(case, 1, factors))
    assert runner.check(x * along_depth(case, 0, factors))
    assert_close(runner.result, runner.exact, "tf32")


@each_kernel(Product)
def test_one_small_result_among_large_ones_keeps_its_digits(tmp_path, case, tactic):
    """As in a mel spectrogram, where one band of one frame may be silent."""
    bands = (np.arange(328)[:, None] // 4 % 82 == np.arange(88) % 82) * random([328, 88], low=0.5, high=1)
    runner, power = Runner(tmp_path, case, tactic, bands), random([75, 328], low=0.5, high=1)
    assert not runner.check(power)
    power[33, 40:44] *= 2.0**-26
    assert runner.check(power)


@each_kernel(Product, Convolution)
def test_zeros_are_no_underflow_but_vanished_numbers_are(tmp_path, case, tactic):
    x, weights = operands(case)
    is_convolution = isinstance(case, Convolution)
    weights[np.s_[7] if is_convolution else np.s_[:, 7]] = 0
    runner, some_rows = Runner(tmp_path, case, tactic, weights), np.s_[:, :, 3:7] if is_convolution else np.s_[30:50]
    assert not runner.check(x * 0)
    for factor in (0, 2.0**-60):
        faint = x.copy()
        faint[some_rows] *= factor
        assert runner.check(faint) == (factor != 0 and "prescaled" not in tactic)


@each_kernel(Product, Convolution)
def test_each_filter_has_a_scale_of_its_own(tmp_path, case, tactic):
    x, weights = operands(case)
    factors = 2.0 ** random([weights.shape[1 - case.depth_axes[1]]], np.int32, low=-40, high=40)
    scaled = weights * (factors[:, None, None, None] if isinstance(case, Convolution) else factors)
    assert not Runner(tmp_path, case, tactic, scaled).check(x)


class BatchesOfLongRows(Product):
    shapes = ([3, 21, 2056], [3, 2056, 24])


@pytest.mark.parametrize("card", ["rtx2060", "rtx3060"])
def test_rows_that_several_warps_narrow(tmp_path, card):
    case = BatchesOfLongRows()
    x, weights = operands(case)
    powers = random([3, 21, 1], np.int32, low=-40, high=40)
    assert not Runner(tmp_path, case, "prescaled", weights, card).check(x * 2.0**powers)


@each_kernel(Product)
def test_columns_whose_terms_cancel_are_redone(tmp_path, case, tactic):
    x, weights = operands(case)
    turns = np.arange(len(weights))[:, None]
    assert Runner(tmp_path, case, tactic, weights[:1] * np.where(turns // 64 % 2, -1, 1) * (turns < 256)).check(x + 100)


class LongRows(Product):
    shapes = ([20, 4096], [4096, 24])


@each_kernel(Product, LongRows, Convolution)
@pytest.mark.parametrize("side", [0, 1], ids=["rows", "weights"])
def test_terms_that_all_underflow_in_one_direction(tmp_path, case, tactic, side):
    """The peak of one operand meets almost nothing, and its other elements are alike and ever smaller."""
    others = np.arange(case.shapes[0][1]) > 0
    for power in range(-36, -11, 3):
        factors = {side: np.where(others, 1.49 * 2.0**power, 1), 1 - side: np.where(others, 1, 2.0**-40)}
        x, weights = (np.ones(shape) * along_depth(case, n, factors[n]) for n, shape in enumerate(case.shapes))
        if side == 1 or power == -36:
            runner = Runner(tmp_path / str(power), case, tactic, weights)
        runner.check(x)


@each_kernel(Product, Convolution)
def test_outlier_channels_are_no_reason_to_redo(tmp_path, case, tactic):
    x, weights = operands(case)
    channels = np.arange(x.shape[1])
    outlier = np.where(channels == 3, 100, 1)
    assert not Runner(tmp_path / "rows", case, tactic, weights).check(x * along_depth(case, 0, outlier))
    assert not Runner(tmp_path / "weights", case, tactic, weights * along_depth(case, 1, outlier)).check(x)


@each_kernel(Product, Convolution)
def test_dead_channels_are_no_reason_to_redo(tmp_path, case, tactic):
    x, weights = operands(case)
    factors = np.where(np.arange(x.shape[1]) % 3, 1, 2.0 ** random([x.shape[1]], np.int32, low=-60, high=-20))
    runner = Runner(tmp_path, case, tactic, weights * along_depth(case, 1, factors))
    assert not runner.check(x * along_depth(case, 0, factors[::-1]))


def test_a_gated_mlp_and_a_norm_fuse_with_it(tmp_path):
    x, (gate, up, down) = random([70, 256]), (random([256, 256], seed=seed, scale=1 / 16) for seed in range(3))
    for tactic in ("paired", "statistics", "paired prescaled", "statistics prescaled"):
        g = Graph()
        y = g.input("x", np.float32, [70, 256])
        model = g.model(g.Softmax(g.MatMul(g.Mul(g.Relu(g.MatMul(y, gate)), g.MatMul(y, up)), down / 8)))
        options = {"kiln_card": "rtx3060", "kiln_specialize": "eager", "kiln_dump_dir": str(tmp_path / tactic)}
        (result,) = kiln_session(model, kiln_tactic_filter=f"promoted {tactic}", **options).run(None, {"x": x})
        assert any({"promoted", *tactic.split()} <= set(name.split()) for _, name in steps(tmp_path / tactic))
        powers = np.exp((np.maximum(x.astype(np.float64) @ gate, 0) * (x @ up)) @ down / 8)
        assert_close(result, powers / powers.sum(-1, keepdims=True), "tf32")


def is_narrowed(card="rtx5070", finish=lambda g, y: y, **options):
    g = Graph()
    model = g.model(finish(g, g.MatMul(g.input("x", np.float32, [2048, 1024]), random([1024, 1024]))))
    return any("promoted" in step["tactic"] for step in explain(model, kiln_card=card, **options))


@pytest.mark.parametrize("card", ["rtx2060", "rtx3060", "rtx5070", "a100", "h100"])
def test_the_cost_model_narrows_on_geforce_alone(card):
    assert is_narrowed(card) == card.startswith("rtx")


def test_what_must_be_exact_is_not_narrowed():
    assert not is_narrowed(kiln_precision="tf32")
    assert not is_narrowed(kiln_precision="strict")
    assert not is_narrowed(finish=lambda g, y: g.ArgMax(y, axis=1))


@pytest.mark.parametrize(
    ("rows", "limit", "copies"), [(8192, "0", 2), (8192, "256M", 1), (8192, "16M", 0), (200000, "0", 1)]
)
def test_copies_of_operands_keep_to_the_workspace(rows, limit, copies):
    g = Graph()
    model = g.model(g.MatMul(g.input("x", np.float32, [rows, 2048]), random([2048, 2048])))
    (step,) = explain(model, None, kiln_card="rtx5070", nv_max_workspace_size=limit)
    assert ("promoted" in step["tactic"]) + ("prescaled" in step["tactic"]) == copies
