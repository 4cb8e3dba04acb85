"""Weights in a file beside the model are never copied whole into the process's own memory."""

import functools
import json

import numpy as np
import onnx
import pytest

from support import Graph, random, run_python
from support.examples import ort_release
from support.processes import IS_SANITIZED

WIDTH = 4096
MEASURE = """
    import json, re, threading, time
    import numpy as np
    from support import cuda, is_simulated, kiln_session, run_bound
    from support.examples import lookup_model

    def resident(kind):
        return 1024 * int(re.search(kind + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

    def own_bytes():
        # The simulated GPU's memory is the process's too.
        return resident("RssAnon") - (cuda.live_bytes() if is_simulated() else 0)

    def watch():
        while True:
            samples.append(own_bytes())
            time.sleep(0.005)

    warm = kiln_session(lookup_model())
    warm.run(None, {{"x": np.int64([1])}})
    samples = [own_bytes()]
    threading.Thread(target=watch, daemon=True).start()
    session = kiln_session({path!r})
    sums = [run_bound(session, {{"rows": np.int64(rows)}})[0].sum(dtype=np.int64) for rows in ([-1], [0, -1])]
    print(json.dumps([list(map(int, sums)), max(*samples, own_bytes()) - samples[0], own_bytes() - samples[0]]))
"""


def write_model(path, tables, table_bytes, has_branch):
    """Sums rows of several tables. Gives the first row and the last of that sum."""
    g, ends = Graph(), np.zeros([2, WIDTH], np.int64)
    rows, found = g.input("rows", np.int64, [None]), []
    with path.with_suffix(".data").open("wb") as file:
        for number in range(tables):
            table = np.resize(random([3, WIDTH], np.int32, seed=number), [table_bytes // (4 * WIDTH), WIDTH])
            tensor = onnx.TensorProto(name=f"table{number}", dims=table.shape, data_type=onnx.TensorProto.INT32)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": "model.data", "offset": file.tell(), "length": table.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            table.tofile(file)
            g.initializers.append(tensor)
            found.append(g.Gather(tensor.name, rows))
            ends += table[[0, -1]]
    total = functools.reduce(g.Add, found)
    if has_branch:  # As in Phi-3.5. Each outcome is compiled when it first occurs, from weights that Kiln must keep.
        then, otherwise = Graph(), Graph()
        branches = {"then_branch": then.body(then.Identity(total)), "else_branch": otherwise.body(otherwise.Neg(total))}
        total = g.If(g.Equal(g.Size(rows), 1), **branches)
    onnx.save(g.model(total), path)
    return ends


@pytest.mark.parametrize("has_branch", [False, True])
@pytest.mark.parametrize("table_mib", [16, pytest.param(256, marks=pytest.mark.full)])
def test_the_host_keeps_no_copy(tmp_path, table_mib, has_branch):
    if has_branch and ort_release() < (1, 24, 4):
        pytest.skip("this ONNX Runtime leaves an If to the CPU")
    path, size = tmp_path / "model.onnx", 9 * table_mib << 20
    first, last = write_model(path, 9, table_mib << 20, has_branch)
    try:
        # The threshold keeps malloc from holding on to large blocks that have been freed.
        process = run_python(MEASURE.format(path=str(path)), MALLOC_MMAP_THRESHOLD_=1 << 20)
        sums, peak, kept = json.loads(process.stdout)
    finally:
        path.with_suffix(".data").unlink()
    print(f"\n{size >> 20} MiB of weights: own host memory grew by {peak >> 20} MiB at most, and {kept >> 20} MiB stay")
    assert sums == [last.sum(), (first + last).sum() * (-1 if has_branch else 1)]
    if IS_SANITIZED:
        pytest.skip("the result is right, but the memory is mostly the sanitizer's")
    assert peak < size / 2
