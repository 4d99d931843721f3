import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "tools" / "demo.py"


def test_demo_trains_on_two_ranks_and_reads_each_sample_once():
    process = subprocess.run([sys.executable, DEMO, "--epochs=3"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("samples a second, 23 steps on each of 2 ranks, each of 1,437 samples once") == 3
    assert float(re.search(r"accuracy on 360 held-out digits: ([\d.]+)%", process.stdout)[1]) > 85
