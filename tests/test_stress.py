import subprocess
import sys
from pathlib import Path


def test_killed_commands_resume_to_the_same_bits():
    script = Path(__file__).parents[1] / "scripts/stress.py"
    out = subprocess.check_output([sys.executable, script, "--kills", "4"], text=True, timeout=400)
    assert out.count("all with the same result") == 4
