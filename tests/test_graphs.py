"""Trees behind long chains and joins, against brute force: a descendant's change must be traced to every cause."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from oracle import World
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.tree import DecisionTreeClassifier
from test_exactness import SEEDS, check_against_brute_force
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Lever


def make_world(rng, width=6, n=300):
    """A chain, with some extra edges. Its members are whole or not, and some have tight bounds."""
    X, parents, steps = pd.DataFrame(), {}, {}
    for j in range(width):
        own = [name for k, name in enumerate(X) if rng.random() < (0.85 if k == j - 1 else 0.15)]
        values = rng.normal(size=n) + sum(rng.choice([-1.2, -0.6, 0.6, 1.2]) * X[p] / X[p].std() for p in own)
        values = np.clip(values / values.std(), -2, rng.choice([1, 2]))
        whole = rng.random() < 0.4
        X[f"x{j}"], steps[f"x{j}"] = (np.rint(3 * values).astype(int), 1) if whole else (values, 0.5)
        parents |= {f"x{j}": own} if own else {}
    indirect = [name for name in parents if rng.random() < 0.25]
    bounds = {name: (X[name].min(), X[name].max()) for name in X}
    allowed = {
        name: [value for value in steps[name] * np.arange(-6, 7) if low <= value <= high]
        for name, (low, high) in bounds.items()
        if name not in indirect
    }
    weight = {name: float(rng.choice([0.2, 1, 1, 3])) for name in X}
    levers = {
        name: Lever(
            low=low, high=high, weight=weight[name], codes=[], step=steps[name] if name in allowed else None
        )
        for name, (low, high) in bounds.items()
    }
    edges = [(parent, child) for child in parents for parent in parents[child]]
    domain = Domain(edges, [], indirect, levers, mechanisms=dict.fromkeys(parents, "linear"))
    return World(X, parents, allowed, {}, {}, bounds, weight, {}, []), domain


@pytest.mark.parametrize("seed", SEEDS)
def test_trees_behind_a_deep_graph_equal_brute_force(seed):
    rng = np.random.default_rng(seed)
    world, domain = make_world(rng)
    X = world.X
    y = (X / X.std()) @ rng.normal(size=X.shape[1]) + np.sin(X.x2 * X.x4)
    model = (
        XGBClassifier(n_estimators=25, max_depth=4) if seed % 2 else ExtraTreesClassifier(8, random_state=0)
    )
    model.fit(X, (y < y.quantile(0.8)).astype(int))
    penalty = float(rng.choice([0, 0.1]))
    explainer = Explainer(model, X, domain, desired=0, lever_penalty=penalty, safeguards=False)
    meets = lambda rows: model.predict(rows) == 0  # noqa: E731
    check_against_brute_force(world, explainer, meets, 3, penalty, people=3)
    if seed < 2:  # with no room to list a leaf for each of its causes
        with patch("acbfi.search.exact.proof.LEAVES", 400):
            check_against_brute_force(world, explainer, meets, 3, penalty, people=2)


def test_a_change_that_takes_two_parents_together():
    """Neither parent can push `total` far enough alone, and it can't be set."""
    X = pd.DataFrame([(a, b, a + b + 0.0) for a in range(6) for b in range(6)], columns=["a", "b", "total"])
    model = DecisionTreeClassifier().fit(X, X.total >= 9)
    domain = Domain([("a", "total"), ("b", "total")], immutable=[], indirect=["total"])
    with patch("acbfi.search.exact.arrays._FEW_SETS", 0):
        plan = Explainer(model, X, domain, desired=True).prescribe(X.iloc[0])
    assert plan.status == "optimal" and sorted(plan.actions.values()) == [4, 5]
