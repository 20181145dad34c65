"""Runs each notebook's cells, apart from those flagged `slow`.

Starting Python and importing the libraries takes far longer than most notebooks do. So one server does that, and runs
no notebook itself. Each gets a fork of it, and whatever a notebook patches, registers or caches ends with that fork.
"""

import gc
import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from fastcore.nbio import mk_cell, new_nb, write_nb
from nbdev.test import test_nb as run_cells

from acbfi._util.kernels import OWN_COMPILER

run_cells.__test__ = False
NBS = Path(__file__).parent.parent / "nbs"
NOTEBOOKS = sorted(path for path in NBS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
LIBRARIES = [
    "acbfi",
    "matplotlib.pyplot",
    "matplotlib_inline.backend_inline",
    "networkx",
    "sklearn.ensemble",
    "treelite",
]


def warm_up():
    import numba

    for name in LIBRARIES:
        importlib.import_module(name)
    numba.njit(lambda: 0)()  # numba loads most of itself on first use
    gc.freeze()  # or each fork's collector would go through all of this, and so copy it


def run(path, log):
    with open(log, "w", encoding="utf-8") as sys.__stderr__:
        passed, _ = run_cells(path, skip_flags=["slow"])
    sys.exit(not passed)


def run_in_fork(path, log):
    processes = multiprocessing.get_context("spawn" if sys.platform == "win32" else "fork")
    process = processes.Process(target=run, args=(path, log))
    process.start()
    process.join()
    return process.exitcode


@pytest.fixture(scope="session")
def server():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), warm_up) as pool:
        yield pool


@pytest.fixture
def failure_of(server, tmp_path):
    """Runs a notebook, and gives what went wrong, or `None`."""

    def failure_of(path):
        log = tmp_path / "log"
        code = server.submit(run_in_fork, path, log).result()
        return f"Exit code {code}.\n{log.read_text(encoding='utf-8')}" if code else None

    return failure_of


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.relative_to(NBS).as_posix())
def test_notebook(path, failure_of):
    if path.stem.endswith("_compiling") and not OWN_COMPILER:
        pytest.skip("This release of numba gets the stock compiler")
    if failure := failure_of(path):
        pytest.fail(failure, pytrace=False)


def test_a_failure_is_reported_and_nothing_reaches_the_next_notebook(failure_of, tmp_path):
    def run_cell(source):
        write_nb(new_nb([mk_cell(source)]), tmp_path / "cell.ipynb")
        return failure_of(tmp_path / "cell.ipynb")

    assert "planted" in run_cell("import acbfi\nacbfi.leak = True\nassert False, 'plan' + 'ted'")
    assert "Exit code 3" in run_cell("import os\nos._exit(3)")
    assert run_cell("import acbfi\nassert not hasattr(acbfi, 'leak')") is None
