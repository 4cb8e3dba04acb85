import pytest


@pytest.fixture(params=["none", "eager"], ids=["generic", "specialised"])
def plan(request):
    """Session options for each kind of plan, within the least shared memory that an app may ask for."""
    return {"kiln_specialize": request.param, "kiln_tuning": "0", "nv_max_shared_mem_size": str(32 * 1024)}
