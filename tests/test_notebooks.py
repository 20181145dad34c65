"""Runs each notebook's cells, apart from those flagged `slow`."""

import subprocess
import sys
from pathlib import Path

import pytest

NBS = Path(__file__).parent.parent / "nbs"
NOTEBOOKS = sorted(path for path in NBS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
RUN = "import sys; from nbdev.test import test_nb; sys.exit(not test_nb(sys.argv[1], skip_flags=['slow'])[0])"


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.relative_to(NBS).as_posix())
def test_notebook(path):
    done = subprocess.run([sys.executable, "-c", RUN, path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
