"""Checks of one operator, with sizes that are known only at run time."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support import check, kiln_session, single_node


def check_node(op_type, *operands, tolerance=None, **options):
    """Compares with the CPU provider."""
    return check(*single_node(op_type, *operands, **options), tolerance=tolerance)


def check_node_by_onnx(op_type, *operands, tolerance=None, **options):
    """Compares with ONNX's reference evaluator, for what the CPU provider lacks."""
    model, feeds = single_node(op_type, *operands, **options)
    return check(model, feeds, reference=lambda **_: ReferenceEvaluator(model).run(None, feeds), tolerance=tolerance)


def run_node(op_type, *operands, **options):
    model, feeds = single_node(op_type, *operands, **options)
    outputs = kiln_session(model).run(None, feeds)
    return outputs[0] if len(outputs) == 1 else outputs


def assert_rejects(session, feeds, message):
    with pytest.raises(Exception, match=message):
        session.run(None, feeds)


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)
