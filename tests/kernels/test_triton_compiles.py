import os
import subprocess
import sys
from pathlib import Path

from helpers import needs_triton

KERNELS = "top_k count_positive gather_positive reconstruct decode_backward sum_runs row_gradient"


@needs_triton
def test_every_kernel_compiles_for_a100_and_h100():
    here = Path(__file__).parent
    variables = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(here.parent)}
    out = subprocess.check_output(
        [sys.executable, here / "compile_triton.py", "80", "90"], env=variables, text=True
    )
    assert set(out.splitlines()) == {
        f"{capability} {name}" for capability in (80, 90) for name in KERNELS.split()
    }
