"""Benchmarks: `python -m bench.models` for whole models, `python -m bench.kernels` for single operators."""
