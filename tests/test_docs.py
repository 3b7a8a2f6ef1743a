"""The Python in the README, in docs/ and in examples/ runs."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.gpu_runs import require_opencl
from support.systems import require_posix

ROOT = Path(__file__).parent.parent
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
NEEDS_POSIX = re.compile("needs a C compiler|a library is for Linux|cannot be linked into code for Windows")
NEEDS_OPENCL = re.compile("running OpenCL needs|OpenCL code cannot run here")
ALL_PAGES = ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))
PAGES = [page for page in ALL_PAGES if CODE_BLOCK.search(page.read_text("utf-8"))]


def code_of(page):
    """The page's blocks as one program, with each line where it is in the page, so that tracebacks point there."""
    text, program = page.read_text("utf-8"), ""
    for block in CODE_BLOCK.finditer(text):
        program += "\n" * (text.count("\n", 0, block.start(1)) - program.count("\n")) + block[1]
    return program


def case(path):
    marks = [pytest.mark.networks] if path.name in ("language-models.md", "generate_text.py") else []
    return pytest.param(path, id=path.relative_to(ROOT).as_posix(), marks=marks)


@pytest.mark.parametrize("path", [case(path) for path in (*PAGES, *sorted(ROOT.glob("examples/*.py")))])
def test_it_runs(path, tmp_path):
    if path.name == "generate_text.py":
        subprocess.run([sys.executable, ROOT / "benchmarks" / "models.py", "distilgpt2"], check=True)
    script = path
    if path.suffix == ".md":  # as a file, because script is parsed from the source of the functions that it decorates
        script = tmp_path / f"{path.stem}_page.py"
        script.write_text(code_of(path), "utf-8")
    environment = os.environ | {"TREADLE_CACHE_DIR": str(tmp_path / "cache"), "PYTHONIOENCODING": "utf-8"}
    done = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True)
    errors = done.stderr.decode(errors="replace")
    if done.returncode and NEEDS_POSIX.search(errors):
        require_posix()
    if done.returncode and NEEDS_OPENCL.search(errors):
        require_opencl()
    assert done.returncode == 0, errors
