"""Tactics that are close when timed alone are tried in the whole plan."""

import re

import numpy as np

import onnxruntime_ep_kiln as kiln
from support import Graph, assert_close, kiln_session, random
from support.plans import steps

WEIGHTS = random([64, 64], np.float16, scale=0.15)


def tuned(folder, layers):
    """Gives the tuner's table and the session's statistics."""
    g = Graph()
    y = g.input("x", np.float16, [1, 64])
    expected = x = random([1, 64], np.float16)
    for _ in range(layers):
        y, expected = g.Add(g.MatMul(y, WEIGHTS), np.float16(1)), expected @ WEIGHTS.astype(np.float64) + 1
        y, expected = g.Tanh(y), np.tanh(expected)
    session = kiln_session(g.model(y), kiln_specialize="eager", kiln_dump_dir=str(folder), kiln_tag=str(layers))
    assert_close(session.run(None, {"x": x})[0], expected)
    return "".join(path.read_text() for path in folder.glob("*.tuning.txt")), kiln.statistics(session)[0]


def test_the_winner_in_the_whole_plan_is_adopted_and_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    table, _ = tuned(tmp_path / "first", 16)
    finalists = re.findall(r"^  ([> ]) +([\d.]+) us  (.*)$", table, re.MULTILINE)
    ((least, winner),) = [(float(time), tactic) for mark, time, tactic in finalists if mark == ">"]
    assert len(finalists) > 1
    assert least < 1.004 * min(float(time) for _, time, _ in finalists)
    assert {tactic for _, tactic in steps(tmp_path / "first")} == {winner}

    _, statistics = tuned(tmp_path / "second", 16)
    assert statistics["problems_tuned"] == 0
    assert steps(tmp_path / "second") == steps(tmp_path / "first")


def test_a_plan_of_few_steps_has_no_playoff(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    table, _ = tuned(tmp_path / "dump", 3)
    assert "*" in table
    assert "whole plan" not in table
