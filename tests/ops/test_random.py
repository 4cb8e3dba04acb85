"""The bounds on statistics are five standard errors or more."""

import math

import numpy as np
import pytest
from operator_checks import run_node

from support import Graph, kiln_session, single_node

COUNT = 20000
ERROR = 5 / math.sqrt(COUNT)
LIKE = np.zeros([COUNT // 100, 100], np.float32)


def assert_follows(samples, cumulative):
    """Kolmogorov's test, and no correlation between neighbours."""
    samples = samples.ravel().astype(np.float64)
    assert np.abs(cumulative(np.sort(samples)) - np.arange(COUNT) / COUNT).max() < ERROR / 2
    assert abs(np.corrcoef(samples[1:], samples[:-1])[0, 1]) < ERROR


@pytest.mark.parametrize("dtype", [1, 10, 11])
def test_uniform_and_normal(dtype):
    uniform = run_node("RandomUniform", shape=[COUNT], low=-1.0, high=3.0, dtype=dtype)
    assert uniform.min() >= -1 and uniform.max() <= 3
    assert_follows(uniform, lambda x: (x + 1) / 4)
    normal = run_node("RandomNormalLike", LIKE, mean=1.0, scale=2.0, dtype=dtype)
    assert_follows(normal, np.vectorize(lambda x: (1 + math.erf((x - 1) / math.sqrt(8))) / 2))


def test_runs_and_nodes_differ():
    g = Graph()
    x = g.input("x", np.float32, [None, None])
    session = kiln_session(g.model(g.RandomUniformLike(x), g.RandomUniformLike(x)))
    draws = np.array([session.run(None, {"x": LIKE}) for _ in range(4)]).reshape(8, COUNT)
    assert np.abs(np.corrcoef(draws) - np.eye(8)).max() < ERROR


def test_a_seed_repeats_from_session_to_session():
    first, again, other = (run_node("RandomNormal", shape=[50], seed=seed) for seed in (1.0, 1.0, 2.0))
    np.testing.assert_array_equal(first, again)
    assert not np.isin(first, other).any()


def test_bernoulli():
    chances = np.tile(np.array([0, 0.3, 1], np.float32), (COUNT, 1))
    never, sometimes, always = run_node("Bernoulli", chances).mean(0)
    assert (never, always) == (0, 1) and abs(sometimes - 0.3) < ERROR / 2


def test_multinomial():
    chances = np.array([[0.1, 0, 0.6, 0.3], [0, 0.5, 0.5, 0]], np.float32)
    with np.errstate(divide="ignore"):
        samples = run_node("Multinomial", np.log(chances) + 70, sample_size=COUNT)
    shares = np.array([np.bincount(row, minlength=4) for row in samples]) / COUNT
    np.testing.assert_allclose(shares, chances, atol=ERROR / 2)
    assert not shares[chances == 0].any()


def test_dropout_in_training():
    model, feeds = single_node("Dropout", LIKE + 3, 0.25, np.array(True), outputs=2)
    y, mask = kiln_session(model).run(None, feeds)
    np.testing.assert_allclose(y, mask * 4.0, rtol=1e-6)
    assert abs(mask.mean() - 0.75) < ERROR / 2


def test_without_a_seed_sessions_differ_unless_results_must_repeat():
    model, _ = single_node("RandomNormal", shape=[50])
    first, second = (kiln_session(model).run(None, {})[0] for _ in range(2))
    assert not np.isin(first, second).any()
    np.testing.assert_array_equal(*(kiln_session(model, kiln_deterministic=1).run(None, {})[0] for _ in range(2)))


def test_a_branch_sees_the_number_that_chose_it():
    g, then, otherwise = Graph(), Graph(), Graph()
    draw = g.RandomUniform(shape=[1])
    branches = {"then_branch": then.body(then.Neg(draw)), "else_branch": otherwise.body(otherwise.Identity(draw))}
    session = kiln_session(g.model(g.If(g.Less(draw, 0.5), **branches)))
    draws = np.array([session.run(None, {})[0] for _ in range(40)])
    assert ((draws > -0.5) & (draws <= 0) | (draws >= 0.5)).all() and draws.min() < 0 < draws.max()
