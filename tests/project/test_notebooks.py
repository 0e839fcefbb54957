"""Each notebook is run from top to bottom, and asked for what it claims."""

import pathlib

import pytest
from conftest import HAS_LIBTPU
from support import run_python

pytestmark = pytest.mark.slow

NOTEBOOKS = pathlib.Path(__file__).parents[2] / "notebooks"
CLAIMS = {
    "first_steps": "loss.item() < 0.05",
    "compiling": "new_programs[-1] <= 4 and len(times) == 3",
    "parallelism": "job.stdout.count('holds [32, 16]') == 2 and hidden.device.index == 1",
    "pallas_kernels": "error < 1e-6 and 'tpu_custom_call' in program",
    "planning": "plan.fits"
    if HAS_LIBTPU
    else "'plan' not in globals() and model[0].weight.is_meta",
}


@pytest.mark.parametrize("name", sorted(path.stem for path in NOTEBOOKS.glob("*.py")))
def test_notebook(name):
    script = """
        import runpy, sys
        _, names = runpy.run_path(sys.argv[1])["app"].run()
        assert eval(sys.argv[2], dict(names))
    """
    settings = {"GLOO_SOCKET_IFNAME": "lo", "MPLBACKEND": "agg"}
    run_python(script, NOTEBOOKS / f"{name}.py", CLAIMS[name], **settings)
