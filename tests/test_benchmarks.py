import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.onnx_lookup import IDS, save_lookup
from support.onnx_models import single
from support.systems import on_linux

pytestmark = on_linux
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


@pytest.mark.slow
def test_a_peer_that_refuses_the_model_does_not_end_the_race(tmp_path):
    pytest.importorskip("openvino")
    model, feeds = single("Det", np.eye(3, dtype="float32"))
    onnx.save(model, tmp_path / "det.onnx")
    np.savez(tmp_path / "det.npz", **feeds)
    command = [sys.executable, RACE, tmp_path / "det.onnx", "--rounds", "1", "--seconds", "0.01"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "| refused |" in done.stdout, done.stderr


def test_a_graph_longer_than_the_recursion_limit_compiles():
    command = [sys.executable, RACE.with_name("growth.py"), "--nodes", "1500", "--shapes", "layers"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.splitlines()[-1].split("|")[-2]) < 1e-5
