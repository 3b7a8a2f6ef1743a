"""Run the code of docs/tutorial.md, and print only its timings."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "tutorial.md"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "tutorial.py")
        program.write_text("\n".join(re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)))
        output = subprocess.run([sys.executable, program], stdout=subprocess.PIPE, text=True, check=True).stdout
    print(*(line for line in output.splitlines() if line.endswith("NumPy's speed")), sep="\n")
