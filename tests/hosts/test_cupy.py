import numpy as np
import pytest

import onnxruntime_ep_kiln as kiln
from support import assert_close, kiln_session, random
from support.examples import affine, affine_model

cupy = pytest.importorskip("cupy")


@pytest.mark.gpu
@pytest.mark.parametrize("wait", [True, False])
def test_arrays_go_in_and_come_out_in_the_current_streams_order(wait):
    own, values = cupy.cuda.Stream(non_blocking=True), random([8, 3])
    session = kiln_session(affine_model(), user_compute_stream=own)
    with cupy.cuda.Stream(non_blocking=True):
        y = kiln.run(session, {"x": cupy.asarray(values).T}, wait=wait)["y"]
        z = cupy.empty((3, 8), np.float32)
        assert isinstance(y, cupy.ndarray) and kiln.run(session, {"x": y}, {"y": z}, wait=wait)["y"] is z
        assert_close(z.get(), affine(affine(values.T)))
    del session
