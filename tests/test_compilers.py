"""Our own compiler is for tested releases of numba. Any other gets the stock one, and the same answers."""

import json
import subprocess
import sys

import llvmlite
import numba
import pytest

from acbfi._util.kernels import OWN_COMPILER, TESTED_RELEASES

pytestmark = pytest.mark.skipif(not OWN_COMPILER, reason="All the other tests use the stock compiler here")

# Poses as the given releases, after numba has made its own check of llvmlite's.
POSE = """
import json, sys, llvmlite, numba
numba.__version__, llvmlite.__version__ = sys.argv[1:]
"""
CHOICE = """
from acbfi._util.kernels import count_upto
print(json.dumps(["acbfi._util.compiling" in sys.modules, count_upto.py_func.__qualname__]))
"""
PLANS = """
from sklearn.ensemble import RandomForestClassifier
from acbfi import Explainer, datasets

data = datasets.load("diabetes")
model = RandomForestClassifier(10, max_depth=5, random_state=0).fit(data.X, data.y)
explainer = Explainer(model, data.X, data.paper_domain, desired=0, threshold=0.7, safeguards=False)
plans = explainer.prescribe_many(data.X[:100])
answers = [[plan.status, plan.actions, plan.downstream, repr(plan.cost)] for plan in plans]
print(json.dumps(["acbfi._util.compiling" in sys.modules, answers]))
"""


def run(script, *releases):
    command = [sys.executable, "-c", POSE + script, *releases]
    return json.loads(subprocess.check_output(command))


def test_each_compiler_has_its_releases_and_its_own_cache_entries():
    ours, llvm = (f"{release}.1" for release in max(TESTED_RELEASES))
    imported, entry = run(CHOICE, ours, llvm)
    assert imported
    for releases in [("0.999.0", llvm), (ours, "0.999.0")]:
        stock_imported, stock_entry = run(CHOICE, *releases)
        assert not stock_imported and stock_entry != entry


def test_the_stock_compiler_gives_the_same_plans():
    imported, plans = run(PLANS, numba.__version__, llvmlite.__version__)
    assert imported and sum(status == "optimal" for status, *_ in plans) > 20
    assert run(PLANS, numba.__version__, "0.999.0") == [False, plans]
