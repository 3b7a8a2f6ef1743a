import subprocess
import sys
from pathlib import Path

import numpy as np
from onnx_lookup import IDS, save_lookup

RACE = Path(__file__).parent.parent / "benchmarks" / "run.py"


def test_a_race_prints_a_table(tmp_path):
    save_lookup(tmp_path / "tiny.onnx")
    np.savez(tmp_path / "tiny.npz", ids=IDS)
    command = [sys.executable, RACE, tmp_path / "tiny.onnx", "--rounds", "2", "--seconds", "0.01"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    header, _, row = ([cell.strip() for cell in line.split("|")] for line in done.stdout.splitlines()[-3:])
    cells = dict(zip(header, row, strict=True))
    assert cells["model"] == "tiny" and float(cells["error"]) < 1e-6 and float(cells["to ONNX Runtime"]) > 0
