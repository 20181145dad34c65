"""Runs each notebook's cells, apart from those flagged `slow`.

Starting Python and importing the libraries takes far longer than most notebooks do. So one server does that, and runs
no notebook itself. Each gets a fork of it, and whatever a notebook patches, registers or caches ends with that fork.

A page's visible code must run as copied. So while a visible cell runs, the names that deeper cells have set are out of
its reach, and so are the packages that the page doesn't say to install.
"""

import ast
import gc
import importlib
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.machinery import PathFinder
from unittest.mock import patch

import pytest
from execnb.shell import CaptureShell
from fastcore.nbio import mk_cell, new_nb, write_nb
from nbdev.test import nb_test_cells
from nbdev.test import test_nb as run_cells
from pages import NBS, PAGES, Depth, depth_of, lacking, script
from ruff import find_ruff_bin

from acbfi._util.kernels import OWN_COMPILER

run_cells.__test__ = False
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


def without_modules(names):
    "What is loaded already has to stay, as IPython runs the cell. `test_visible_imports` covers those."
    find = PathFinder.find_spec
    return patch.object(
        PathFinder, "find_spec", lambda name, *a, **k: None if name in names else find(name, *a, **k)
    )


def run_page(path, absent):
    os.environ["IN_TEST"] = "1"
    os.chdir(path.parent)
    shell, depths = CaptureShell(path), {}
    names = shell.user_ns
    for cell in nb_test_cells(path, skip_flags=["slow"]):
        depth = depth_of(cell.source)
        unseen = {name: names.pop(name) for name in list(names) if depths.get(name, Depth.OPEN) > depth}
        before = dict(names)
        with without_modules(set() if depth is Depth.UNSEEN else absent):
            shell.cell(cell, timeout=600)
        if shell.exc:
            print(shell.prettytb(path), file=sys.__stderr__)
            return False
        depths |= {name: depth for name in names if name not in before or names[name] is not before[name]}
        names.update(unseen | names)
    return True


def run(path, log, absent):
    with open(log, "w", encoding="utf-8") as sys.__stderr__:
        passed = run_cells(path, skip_flags=["slow"])[0] if absent is None else run_page(path, absent)
    sys.exit(not passed)


def run_in_fork(*arguments):
    processes = multiprocessing.get_context("spawn" if sys.platform == "win32" else "fork")
    process = processes.Process(target=run, args=arguments)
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

    def failure_of(path, as_page=False):
        log = tmp_path / "log"
        code = server.submit(run_in_fork, path, log, lacking(path) if as_page else None).result()
        return f"Exit code {code}.\n{log.read_text(encoding='utf-8')}" if code else None

    return failure_of


def name_of(path):
    return path.relative_to(NBS).as_posix()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=name_of)
def test_notebook(path, failure_of):
    if path.stem.endswith("_compiling") and not OWN_COMPILER:
        pytest.skip("This release of numba gets the stock compiler")
    if failure := failure_of(path, as_page=path in PAGES):
        pytest.fail(failure, pytrace=False)


@pytest.mark.parametrize("path", PAGES, ids=name_of)
def test_visible_imports(path):
    "This reads the code, so it covers the `slow` cells too."
    nodes = list(ast.walk(ast.parse(script(path, Depth.FOLDED))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert not {name.partition(".")[0] for name in modules} & lacking(path), "Say what to `pip install`."
    for depth in (Depth.OPEN, Depth.FOLDED):
        command = [find_ruff_bin(), "check", "--isolated", "--select", "F821", "-"]
        lint = subprocess.run(command, input=script(path, depth), capture_output=True, encoding="utf-8")
        assert lint.returncode == 0, lint.stdout + lint.stderr


def test_visible_code_gets_nothing_that_its_reader_lacks(failure_of, tmp_path):
    def run_cells(*sources, prose=""):
        write_nb(new_nb([mk_cell(prose, "markdown"), *map(mk_cell, sources)]), tmp_path / "page.ipynb")
        return failure_of(tmp_path / "page.ipynb", as_page=True)

    hide, fold = "#| hide\n", "#| code-fold: true\n"
    assert "NameError" in run_cells("#| export\nimport math", "math.pi")
    assert "NameError" in run_cells(fold + "a = 1", "a")
    assert "NameError" in run_cells("a = 1", hide + "a = 2", "a")
    assert run_cells(hide + "a = 1", "b = 2", fold + "c = b", hide + "assert a + b + c == 5") is None
    assert "ModuleNotFoundError" in run_cells("import mypy")
    assert run_cells("import math", hide + "import mypy") is None
    assert run_cells("import mypy", prose='First `pip install ".[dev]"`.') is None


def test_a_failure_is_reported_and_nothing_reaches_the_next_notebook(failure_of, tmp_path):
    def run_cell(source):
        write_nb(new_nb([mk_cell(source)]), tmp_path / "cell.ipynb")
        return failure_of(tmp_path / "cell.ipynb")

    assert "planted" in run_cell("import acbfi\nacbfi.leak = True\nassert False, 'plan' + 'ted'")
    assert "Exit code 3" in run_cell("import os\nos._exit(3)")
    assert run_cell("import acbfi\nassert not hasattr(acbfi, 'leak')") is None
