import subprocess
import sys
from pathlib import Path


def test_recalibration_beats_a_slow_average_early_in_training(tmp_path):
    script, plot = Path(__file__).parents[1] / "examples" / "digits.py", tmp_path / "digits.png"
    command = [sys.executable, script, "--seeds=1", "--steps=20", f"--out={plot}"]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    last = {line[:28].strip(): line.split()[-1] for line in lines}
    assert float(last["recalibrated"]) > float(last["fixed, decay 0.999"]) + 30
    assert plot.read_bytes().startswith(b"\x89PNG")
