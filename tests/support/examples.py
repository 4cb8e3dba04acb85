"""Tiny models for tests that are about everything but the arithmetic."""

import ctypes

import numpy as np
import onnxruntime as ort

from .compare import random
from .graphs import Graph


def chain_of_ifs(count, name):
    """ONNX text from y0 to y3, for 3 and the name y. Each of `flags` negates the value, or else adds `one`."""
    return " ".join(
        f"""i{n} = Constant<value_int={n}>()  c{n} = Gather(flags, i{n})
        {name}{n + 1} = If(c{n}) <then_branch = a () => (float[] p{n}) {{ p{n} = Neg({name}{n}) }},
                                  else_branch = b () => (float[] q{n}) {{ q{n} = Add({name}{n}, one) }}>"""
        for n in range(count)
    )


def affine_model(width=8):
    g = Graph()
    x = g.input("x", np.float32, ["rows", width])
    return g.model(g.Add(g.Mul(x, random([width], seed=1)), random([width], seed=2), outputs=["y"]))


def affine(x):
    return x.astype(np.float64) * random(x.shape[-1:], seed=1) + random(x.shape[-1:], seed=2)


def lookup_model():
    """Row i of the table is [2i, 2i + 1], for i from 0 to 9."""
    g = Graph()
    table = np.arange(20, dtype=np.float32).reshape(10, 2)
    return g.model(g.Gather(table, g.input("x", np.int64, ["n"]), name="lookup", outputs=["y"]))


def bind(session, x, y):
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    return binding


def aux_options(handles):
    array = (ctypes.c_void_p * len(handles))(*handles)
    return array, {"user_aux_stream_array": ctypes.addressof(array), "nv_length_aux_stream_array": len(handles)}


def run_options(entries):
    options = ort.RunOptions()
    for key, value in entries.items():
        options.add_run_config_entry(key, value)
    return options


def without_waiting():
    return run_options({"disable_synchronize_execution_providers": "1"})


def ort_release():
    return tuple(int(part) for part in ort.__version__.split(".")[:3])
