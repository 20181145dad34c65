"""Runs each notebook's cells, apart from those flagged `slow`, in a process of its own."""

import multiprocessing
import sys
from pathlib import Path

import pytest
from nbdev.test import test_nb as run_cells

run_cells.__test__ = False
NBS = Path(__file__).parent.parent / "nbs"
NOTEBOOKS = sorted(path for path in NBS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)

# Forking from a server that has done the imports saves a few seconds for each notebook.
processes = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
processes.set_forkserver_preload(
    ["nbdev.test", "pytest", "acbfi", "sklearn.ensemble", "treelite", "networkx"]
)


def run(path, log):
    with open(log, "w", encoding="utf-8") as sys.__stderr__:
        passed, _ = run_cells(path, skip_flags=["slow"])
    sys.exit(not passed)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.relative_to(NBS).as_posix())
def test_notebook(path, tmp_path):
    process = processes.Process(target=run, args=(path, tmp_path / "log"))
    process.start()
    process.join()
    assert process.exitcode == 0, (tmp_path / "log").read_text(encoding="utf-8")
