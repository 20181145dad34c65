"""On random small problems, `auto` equals brute force through the real model, and no plan breaks a rule."""

import os
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from oracle import World
from sklearn import ensemble, linear_model, tree
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, OrdinalEncoder, StandardScaler
from xgboost import XGBClassifier, XGBRegressor

from acbfi import Domain, Explainer, Lever
from acbfi.search.exact.arrays import search_arrays

FAMILIES = {
    "xgboost": (XGBClassifier, XGBRegressor, {"n_estimators": 15, "max_depth": 4}),
    "lightgbm": (LGBMClassifier, LGBMRegressor, {"n_estimators": 15, "min_child_samples": 5, "verbose": -1}),
    "forest": (ensemble.RandomForestClassifier, ensemble.RandomForestRegressor, {"n_estimators": 6}),
    "extra": (ensemble.ExtraTreesClassifier, ensemble.ExtraTreesRegressor, {"n_estimators": 4}),
    "boosting": (
        ensemble.GradientBoostingClassifier,
        ensemble.GradientBoostingRegressor,
        {"n_estimators": 20},
    ),
    "histogram": (
        ensemble.HistGradientBoostingClassifier,
        ensemble.HistGradientBoostingRegressor,
        {"max_iter": 15},
    ),
    "tree": (tree.DecisionTreeClassifier, tree.DecisionTreeRegressor, {"max_depth": 6}),
    "linear": (linear_model.LogisticRegression, linear_model.Ridge, {"max_iter": 500}),
}
SEEDS = range(int(os.environ.get("ACBFI_SEEDS", 10)))  # raise it after changing a search
GRADES = ["low", "mid", "high", "top"]


def make_world(rng, categories):
    n = 240
    a = rng.integers(0, 9, n)
    X = pd.DataFrame(
        {"d": 0.0, "c": 0, "a": a, "b": rng.integers(0, 15, n) / 10, "flag": rng.integers(0, 2, n)}
    )
    X["c"] = np.clip(np.rint(6 - 0.6 * a + 2 * X.b + rng.normal(size=n)), 0, 10).astype(int)
    X["d"] = (0.2 * X.c + X.flag + rng.normal(size=n) / 2).round(2)
    allowed = {
        "a": range(9),
        "b": np.arange(15) / 10,
        "flag": [0, 1],
        "c": range(11),
        "d": np.arange(-8, 20) / 2,
    }
    parents = {"c": ["a", "b"], "d": ["c", "flag"]}
    if categories:
        X["job"], X["grade"] = rng.choice(["x", "y", "z"], n), rng.choice(GRADES, n)
        X["d"] += 0.75 * (X.job == "y")
        allowed |= {"job": ["x", "y", "z"], "grade": GRADES}
        parents["d"].append("job")
    parents = {
        child: kept for child in parents if (kept := [p for p in parents[child] if rng.random() < 0.6])
    }
    y = sum(
        rng.normal() * (X[name] - X[name].mean()) / X[name].std() for name in ("a", "b", "c", "d", "flag")
    )
    y += np.sin(X.a * X.b) + rng.normal(size=n) / 2
    if categories:
        y += (X.job == "y") - 0.5 * X.grade.map(GRADES.index)
    if rng.random() < 0.4:
        X.loc[rng.random(n) < 0.15, rng.choice(["b", "d"])] = np.nan

    world = World(X, parents, {}, {}, {}, {}, {}, {"grade": GRADES} if categories else {}, [])
    levers, indirect = {}, []
    for name in X:
        role, lever = rng.choice(["lever", "indirect", "immutable"], p=[0.7, 0.15, 0.15]), {}
        world.weight[name], values = 1, list(allowed[name])
        if role != "immutable" and rng.random() < 0.3:
            lever["weight"] = world.weight[name] = float(rng.choice([0, 0.3, 2]))
        if name not in ("job", "grade"):
            low, high = X[name].min(), X[name].max()
            if role != "immutable" and name != "flag" and rng.random() < 0.3:
                lever["low"] = low = next(value for value in values if value > low)
            world.bounds[name], values = (low, high), [value for value in values if low <= value <= high]
        if role == "lever":
            world.allowed[name] = values
            lever |= {"step": {"b": 0.1, "d": 0.5, "a": 1, "c": 1}.get(name)}
            if name != "job" and rng.random() < 0.35:
                world.direction[name] = rng.choice([-1, 1])
                lever["direction"] = "up" if world.direction[name] > 0 else "down"
            if name != "job" and rng.random() < 0.2:
                lever["max_change"] = world.max_change[name] = 0.3 if name == "b" else 2
        else:
            (indirect if role == "indirect" else world.immutable).append(name)
        levers[name] = Lever(**lever, order=world.ranks.get(name))
    edges = [(parent, child) for child in parents for parent in parents[child]]
    return world, Domain(edges, world.immutable, indirect, levers, dict.fromkeys(parents, "linear")), y


def make_case(family, seed):
    rng = np.random.default_rng([seed, list(FAMILIES).index(family)])
    categories, regress = rng.random(2) < (0.5, 0.3)
    world, domain, y = make_world(rng, categories)
    X, (classifier, regressor, options) = world.X, FAMILIES[family]
    model = (regressor if regress else classifier)(**options, random_state=seed)
    fill = X.isna().any(axis=None) and (family in ("boosting", "linear") or rng.random() < 0.5)
    steps = [SimpleImputer(add_indicator=bool(seed % 2))] * int(fill)
    steps += [[], [StandardScaler()], [MinMaxScaler()]][rng.integers(3)]
    if categories:
        encoder = [OneHotEncoder(), OneHotEncoder(drop="first"), OrdinalEncoder()][rng.integers(3)]
        numbers = make_pipeline(*steps) if steps else "passthrough"
        steps = [make_column_transformer((encoder, ["job", "grade"]), remainder=numbers, sparse_threshold=0)]
    model = make_pipeline(*steps, model) if steps else model
    y = y if regress else (y > y.median()).astype(int)
    halves = [X.sample(frac=0.8, random_state=k).index for k in range(2 * (rng.random() < 0.25))]
    models = [model.fit(X, y), *(clone(model).fit(X.loc[half], y[half]) for half in halves)]
    if regress:  # ends that the model really predicts, so that ties happen
        low, high = map(float, np.sort(model.predict(X))[[150, 190]])
        goal = {"desired": [(low, None), (None, -low), (low, high)][rng.integers(3)]}
        low, high = (
            sign * np.inf if end is None else end for sign, end in zip((-1, 1), goal["desired"], strict=True)
        )
        holds = lambda m, rows: (m.predict(rows) >= np.float64(low)) & (m.predict(rows) <= np.float64(high))  # noqa: E731
    elif rng.random() < 0.5:
        goal = {"desired": int(rng.integers(2))}
        holds = lambda m, rows: m.predict(rows) == goal["desired"]  # noqa: E731
    else:
        goal = {"desired": int(rng.integers(2)), "threshold": float(rng.choice([0.3, 0.5, 0.75, 5 / 6, 1]))}
        holds = lambda m, rows: m.predict_proba(rows)[:, goal["desired"]] >= np.float64(goal["threshold"])  # noqa: E731
    settings = {"max_levers": int(rng.integers(1, 4)), "lever_penalty": float(rng.choice([0, 0.1, 0.5]))}
    explainer = Explainer(model, X, domain, **goal, **settings, challengers=models[1:], safeguards=False)
    return world, explainer, lambda rows: np.all([holds(m, rows) for m in models], axis=0), settings


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_auto_equals_brute_force(family, seed):
    world, explainer, meets, settings = make_case(family, seed)
    max_levers, penalty = settings.values()
    check_against_brute_force(world, explainer, meets, max_levers, penalty)


def check_against_brute_force(
    world, explainer, meets, max_levers, penalty, people=4, as_stored=lambda rows: rows, trends=lambda row: {}
):
    """The exact search, with no help from the others, gives the oracle's status and objective."""
    assert "Search: exact" in repr(explainer)
    rows = pd.concat([world.X[~meets(as_stored(world.X))].head(people), world.X.tail(1)])
    with patch("acbfi.search.solve._search"), patch("acbfi.search.solve._enumerate"):
        plans = explainer.prescribe_many(as_stored(rows))
        # These problems are too small for a descendant's causes to be traced, unless we insist.
        with patch("acbfi.search.exact.proof.search_arrays", lambda p: search_arrays(p)._replace(few_sets=0)):
            traced = explainer.prescribe_many(as_stored(rows))
    assert [plan.status for plan in traced] == [plan.status for plan in plans]
    assert [plan.bound for plan in traced] == pytest.approx([plan.bound for plan in plans], abs=1e-7)
    versions = world.versions(explainer) if "versions of the graph" in repr(explainer) else []
    for i, plan in enumerate(plans):
        row = rows.iloc[[i]]
        best = world.best(
            row, lambda rows: meets(as_stored(rows)), max_levers, penalty, trends(row), versions
        )
        met = meets(as_stored(row))[0] and world.passes_policy(row, row)[0]
        if penalty and best == 0 and not met:  # on a knot, the model's own last digit depends on its batch
            continue
        assert plan.status == ("already_met" if met else "optimal" if best < np.inf else "infeasible"), i
        assert plan.bound == pytest.approx(best, abs=1e-7)
        if plan.success:
            actions = {name: value for name, value in plan.actions.items() if name in as_stored(row)}
            charged = (
                replace(world, rules=[]).play(row, [actions], trends(row), penalty)[1]
                - replace(world, rules=[]).play(row, [actions])[1]
                if trends(row)
                else [0]
            )
            assert plan.cost + charged[0] + penalty * len(plan.actions) == pytest.approx(best, abs=1e-7)
            assert meets(plan.counterfactual)[0]
            assert all(value in world.options(name, row[name].iloc[0]) for name, value in actions.items())


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("method", ["igbs", "untargeted"])
@pytest.mark.parametrize("seed", SEEDS)
def test_beam_plans_hold_and_follow_the_rules(method, seed):
    world, explainer, meets, settings = make_case(list(FAMILIES)[seed % len(FAMILIES)], seed)
    rows = world.X.head(12)
    plans = explainer.prescribe_many(rows, method)
    # The beam may miss a plan, but not everybody's.
    if sum(plan.status == "optimal" for plan in explainer.prescribe_many(rows)) >= 3:
        assert any(plan.status == "found" for plan in plans)
    for i, plan in enumerate(plans):
        row = rows.iloc[[i]]
        assert plan.success == meets(plan.counterfactual)[0]
        assert len(plan.actions) <= settings["max_levers"]
        assert all(value in world.options(name, row[name].iloc[0]) for name, value in plan.actions.items())
        after, cost = world.play(row, [plan.actions])
        pd.testing.assert_frame_equal(plan.counterfactual.reset_index(drop=True), after)
        assert not plan.success or plan.cost == pytest.approx(cost[0])
