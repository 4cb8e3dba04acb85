"""The benchmarks that run in waves: two builds, and the cost model."""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxruntime_ep_kiln
from bench import builds, cost_model, waves
from bench.export import Check
from bench.kiln import Task
from support.compare import random
from support.graphs import Graph

TABLE = """MatMul (output 'y') (used 2 times, 81 tactics)
   0     10.00 us  (estimate 11.00)  mma tile=16x16  [matmul registers=36 shared=4096 local=0]
*  1      8.00 us  (estimate 4.00)  mma tile=32x32  [matmul registers=37 shared=8192 local=0]
   2  refused  mma tile=16x32  too many registers
  10 123456.00 us  (estimate 98764.80)  mma tile=8x8  [matmul registers=37 shared=8192 local=0]

Conv (output 'z') (used 1 times, 9 tactics)
  not tuned: it needs more memory than tuning may use
"""


@pytest.fixture
def task(tmp_path):
    x, weights = random((3, 24), seed=1), random((24, 40), seed=2)
    graph = Graph()
    onnx.save(graph.model(graph.MatMul(graph.input("input", np.float32, x.shape), weights)), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", input=x, expected=x @ weights)
    return Task("tiny", tmp_path / "model.onnx", tmp_path / "data.npz", 0.01)


def options_for(folder, **others):
    return argparse.Namespace(**{"results": folder, "jobs": 4, "timeout": 60, "package": None} | others)


def test_each_build_comes_from_its_own_folder(tmp_path, task):
    copy = tmp_path / "old" / "onnxruntime_ep_kiln"
    shutil.copytree(Path(onnxruntime_ep_kiln.__file__).parent, copy)
    with (copy / "__init__.py").open("a") as file:
        file.write("print('the old build')\n")
    sheet = waves.Sheet(tmp_path / "builds.json", ["tiny"])
    options = options_for(tmp_path, baseline=copy.parent, only=None, path=["native"], starts=2)
    builds.measure(sheet, [task], options)
    assert len(sheet.cell("tiny", "native-cold-s-new").samples) == 2
    for column in ("native-ms", "native-cold-s"):
        assert sheet.ratios(f"{column}-new", f"{column}-old")["tiny"] > 0
        logs = [(tmp_path / f"tiny.{column}-{build}.log").read_text() for build in ("old", "new")]
        assert ["the old build" in log for log in logs] == [True, False]
    builds.report(sheet, options)
    assert "native-cold-s" in (tmp_path / "builds.svg").read_text()


def test_a_model_fails_alone_and_a_wrong_one_does_not_count(tmp_path, task, capsys):
    tasks = [
        replace(task, name="absent", model=tmp_path / "absent.onnx"),
        replace(task, name="wrong", tolerance=0),
        task,
    ]
    sheet = waves.Sheet(tmp_path / "sheet.json", [each.name for each in tasks])
    cost_model.measure(sheet, tasks, options_for(tmp_path, place=["whole"]))
    assert list(sheet.ratios("whole-untuned", "whole-tuned")) == ["tiny"]
    assert "tactics" in sheet.cell("tiny", "whole-tuned").details["table"]
    assert sheet.print_failures() == 1
    printed = capsys.readouterr().out
    assert "FAILED absent whole-tuned" in printed and "FAILED wrong whole-tuned: wrong output" in printed


def test_a_later_run_adds_to_the_sheet(tmp_path):
    waves.Sheet(tmp_path / "sheet.json", ["a"]).add("a", {"old": waves.Cell([1, 2, 90]), "new": waves.Cell([7])})
    waves.Sheet(tmp_path / "sheet.json", ["a"]).add("a", {"new": waves.Cell([3])})
    assert waves.Sheet(tmp_path / "sheet.json", ["a", "b"]).ratios("new", "old") == {"a": 1.5}


def test_waves_hold_every_model_once():
    assert waves.batches("abcdefg", 3) == ["adg", "be", "cf"]


def test_the_cost_models_report(tmp_path, capsys):
    sheet = waves.Sheet(tmp_path / "sheet.json", ["a", "b"])
    for name, untuned, table in [("a", 2, TABLE), ("b", 8, "*  0      1.00 us  (estimate 0.70)  rows  [rows]\n")]:
        sheet.add(
            name, {"whole-untuned": waves.Cell([untuned]), "whole-tuned": waves.Cell([2], details={"table": table})}
        )
    cost_model.report(sheet)
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "whole: untuned over tuned: 2.000 (geometric mean of 2), worst 4.000 (b)",
        "whole: median |estimate/measured - 1| of rank 0: 20.0% (of 2), worst 30.0% (b)",
        "whole: median |estimate/measured - 1| of all ranks: 25.0% (of 4), worst 30.0% (b)",
    ]


def test_a_check_that_misses_half_of_the_zeroed_layers_is_blind():
    check = Check(0.1, {"a": 0.5, "b": 0.1, "c": float("inf")})
    assert check.missed() == ["b"] and not check.is_blind()
    assert Check(0.1, check.zeroing_errors | {"d": 0}).is_blind()
