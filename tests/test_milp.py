"""At a realistic size, the optimum is the one that a mixed-integer program finds from the model's own trees."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import LinearConstraint, milp
from scipy.sparse import lil_array
from scipy.special import logit
from sklearn.ensemble import GradientBoostingClassifier

from acbfi import Domain, Explainer, Lever

STEP, PENALTY, LEVERS = 0.001, 0.5, 3


def leaves_of(tree, node=0, path=()):
    """Each leaf's value, and the (feature, threshold, goes left) on the way to it."""
    if tree.children_left[node] < 0:
        yield tree.value[node, 0, 0], path
        return
    for child, left in ((tree.children_left[node], True), (tree.children_right[node], False)):
        yield from leaves_of(tree, child, (*path, (tree.feature[node], tree.threshold[node], left)))


def optimum(model, X, x, threshold):
    """One variable for the cheapest value between each two cuts of a feature, and one for each leaf."""
    trees = [list(leaves_of(tree.tree_)) for tree in model.estimators_[:, 0]]
    features, values, prices = [], [], []
    for j, (_, column) in enumerate(X.items()):
        grid = np.arange(np.ceil(column.min() / STEP), np.floor(column.max() / STEP) + 1) / round(1 / STEP)
        cuts = np.unique([cut for tree in trees for _, path in tree for k, cut, _ in path if k == j])
        options = pd.Series(np.append(x[j], grid))
        nearest = (options - x[j]).abs().groupby(np.searchsorted(cuts, options.astype("float32"))).idxmin()
        features += [j] * len(nearest)
        values += options[nearest].tolist()
        prices += (np.abs(options[nearest] - x[j]) / (column - column.median()).abs().median()).tolist()
    features, values, prices = map(np.array, (features, values, prices))
    count, rows = len(values), []
    for j in range(X.shape[1]):
        rows.append((dict.fromkeys(np.flatnonzero(features == j), 1), 1, 1))
    rows.append((dict.fromkeys(np.flatnonzero(prices > 0), 1), 0, LEVERS))
    margin, total = {}, count
    for tree in trees:
        below = {}
        for value, path in tree:
            margin[total] = model.learning_rate * value
            for split in path:
                below.setdefault(split, {})[total] = 1
            total += 1
        rows.append((dict.fromkeys(range(total - len(tree), total), 1), 1, 1))
        for (j, cut, left), leaves in below.items():
            side = np.flatnonzero((features == j) & ((values.astype("float32") <= cut) == left))
            rows.append((leaves | dict.fromkeys(side, -1), -np.inf, 0))
    rows.append((margin, logit(threshold) - logit(model.init_.class_prior_[1]), np.inf))
    A = lil_array((len(rows), total))
    for i, (entries, _, _) in enumerate(rows):
        A[i, list(entries)] = list(entries.values())
    objective = np.append(prices + PENALTY * (prices > 0), np.zeros(total - count))
    _, lows, highs = zip(*rows, strict=True)
    solved = milp(
        objective,
        integrality=np.arange(total) < count,
        bounds=(0, 1),
        constraints=LinearConstraint(A, lows, highs),
        options={"mip_rel_gap": 0},
    )
    return solved.fun if solved.success else np.inf


def test_a_hundred_trees_on_fine_steps():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(1000, 6)), columns=list("abcdef"))
    model = GradientBoostingClassifier(random_state=0).fit(
        X, X.a * X.b + X.c - abs(X.d) + X.e / 2 + rng.normal(size=1000) > 0
    )
    domain = Domain(immutable=[], levers=dict.fromkeys(X, Lever(step=STEP)))
    rows = X[model.predict(X) == 0].head(4)
    plans = Explainer(model, X, domain, desired=True, threshold=0.85, safeguards=False).prescribe_many(rows)
    assert max(len(plan.actions) for plan in plans) > 1
    for plan, x in zip(plans, rows.to_numpy(), strict=True):
        assert plan.status == "optimal"
        assert plan.cost + PENALTY * len(plan.actions) == pytest.approx(optimum(model, X, x, 0.85), abs=1e-6)
