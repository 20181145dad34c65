"""Tolerance, plausibility and ranges, against trying every value through the real model."""

import itertools
import math
import os
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from oracle import World
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Lever

MODELS = [
    lambda: XGBClassifier(n_estimators=15, max_depth=4),
    lambda: RandomForestClassifier(6, random_state=0),
    lambda: LogisticRegression(),
    lambda: make_pipeline(StandardScaler(), MLPClassifier((6,), solver="lbfgs", max_iter=60, random_state=0)),
]
SEEDS = range(int(os.environ.get("ACBFI_SEEDS", 12)))
TOP = 24


def make_case(seed):
    """Two levers in steps of 3 over whole numbers, a flag, a descendant and a formula, and sometimes a rule."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "a": rng.integers(0, TOP + 1, 300),
            "b": rng.integers(0, TOP + 1, 300),
            "flag": rng.integers(0, 2, 300),
        }
    )
    X["c"], X["e"] = 0.37 * X.a - 0.21 * X.b + rng.normal(size=300), (X.a - 12.0) * X.b
    signal = (X - X.mean()) / X.std() @ rng.normal(size=5) + np.sin(X.a / 2) + rng.normal(size=300) / 2
    models = [
        MODELS[seed % 4]().fit(X[part], (signal > signal.median())[part])
        for part in [slice(300), slice(200)][: 1 + (seed % 3 == 0)]
    ]
    steps, rules = range(0, TOP + 1, 3), [("a + b <= 36", [])] * (rng.random() < 0.5)
    allowed, bounds = {"a": steps, "b": steps, "flag": [0, 1]}, {"c": (X.c.min(), X.c.max())}
    parents = {"c": ["a", "b"], "e": ["a", "b"]}
    world = World(
        X,
        parents,
        allowed,
        {},
        {},
        bounds,
        dict.fromkeys(X, 1),
        {},
        [],
        formulas={"e": "(a - 12) * b"},
        rules=rules,
    )
    levers = dict.fromkeys("ab", Lever(step=3))
    domain = Domain(
        [("a", "c"), ("b", "c")],
        [],
        ["c"],
        levers,
        {"c": "linear"},
        formulas=world.formulas,
        rules=[text for text, _ in rules],
    )
    goal = {"desired": int(rng.integers(2)), "challengers": models[1:]}
    return (
        world,
        models[0],
        domain,
        goal,
        lambda rows: np.all([m.predict(rows) == goal["desired"] for m in models], axis=0),
    )


def holding(world, row, meets):
    """Whether each whole-number plan holds, by its a, b and flag. The person's own value is no action."""
    plans = [
        dict(zip(world.allowed, values, strict=True))
        for values in itertools.product(range(TOP + 1), range(TOP + 1), [0, 1])
    ]
    rows, cost = world.play(row, plans)
    return (meets(rows) & np.isfinite(cost)).reshape(TOP + 1, TOP + 1, 2)


def box_holds(holds, row, spans):
    spans = {name: (row[name].item(),) * 2 for name in ("a", "b", "flag")} | spans
    return holds[tuple(slice(low, high + 1) for low, high in spans.values())].all()


def overshoots(world, row, plan, tolerance):
    reach = {name: 0 if name == "flag" else int(min(tolerance * world.scale(name), TOP)) for name in plan}
    return {
        name: (value, value + reach[name])
        if value > row[name].item()
        else (max(value - reach[name], 0), value)
        for name, value in plan.items()
    }


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_tolerance_and_plausibility_equal_brute_force(seed):
    world, model, domain, goal, meets = make_case(seed)
    tolerance, share = [0.4, 1, math.inf, 0, 0.7][seed % 5], [None, 0.3][seed // 2 % 2]
    explainer = Explainer(
        model, world.X, domain, **goal, tolerance=tolerance, plausibility=share, safeguards=False
    )
    background = pd.DataFrame(explainer.scm.sample, columns=world.X.columns)
    usual = IsolationForest(random_state=0).fit(background).score_samples
    rows = world.X[~meets(world.X)].head(4)
    with patch("acbfi.search.solve._search"), patch("acbfi.search.solve._enumerate"):
        plans = explainer.prescribe_many(rows)
    for i, plan in enumerate(plans):
        row = rows.iloc[[i]]
        # The quantile is taken of depths, which are the logarithms of scikit-learn's scores.
        level = (
            -np.inf
            if share is None
            else min(-np.exp(-np.quantile(-np.log(-usual(background)), share)), usual(row)[0])
        )
        holds = holding(world, row, lambda rows, level=level: meets(rows) & (usual(rows) >= level - 1e-12))
        options = [
            each
            for each in world.plans(row, 3)
            if box_holds(holds, row, overshoots(world, row, each, tolerance))
        ]
        best = min(world.play(row, options)[1] + [0.5 * len(each) for each in options]) if options else np.inf
        assert (plan.status, plan.bound) == ("optimal" if options else "infeasible", pytest.approx(best)), i
        assert box_holds(holds, row, plan.ranges) == plan.success and "not in between" not in plan.slack


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(4))
def test_ranges_are_one_box_that_cant_grow(seed):
    world, model, domain, goal, meets = make_case(seed)
    explainer, rows = Explainer(model, world.X, domain, **goal), world.X[~meets(world.X)].head(3)
    for i in range(len(rows)):
        row, holds = rows.iloc[[i]], holding(world, rows.iloc[[i]], meets)
        own = (
            dict(zip("ab", values, strict=True)) for values in itertools.product(world.allowed["a"], repeat=2)
        )
        both = [
            each
            for each in own
            if box_holds(holds, row, overshoots(world, row, each, 0))
            and not (row[[*"ab"]] == each).any(axis=None)
        ]
        for actions in both[:: max(len(both) // 3, 1)]:
            ranges = explainer.what_if(row, actions).ranges
            assert box_holds(holds, row, ranges)
            for name, (low, high) in ranges.items():
                now = row[name].item()
                for wider in [(low - 3, high), (low, high + 3)]:
                    allowed = wider[0] >= 0 and wider[1] <= TOP and not wider[0] <= now <= wider[1]
                    assert not allowed or not box_holds(holds, row, ranges | {name: wider})


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_hole_of_any_width_is_found(dtype):
    X = pd.DataFrame({"pay": [*range(101), 33.5, 33.5001, 33.5002]}, dtype=dtype)
    tree = DecisionTreeClassifier().fit(X, (X.pay >= 30) & (X.index != 102))
    explainer = Explainer(
        tree, X, Domain(immutable=[], levers={"pay": Lever(step=1)}), desired=True, tolerance=0.25
    )
    plan = explainer.prescribe({"pay": 0})
    assert (plan.status, plan.actions, plan.ranges) == ("optimal", {"pay": 34}, {"pay": (34, 100)})
    short = explainer.what_if({"pay": 0}, {"pay": 30})
    assert (
        short.status == "not_found"
        and "overshot" in short.message
        and "overshot" in explainer.verify(short).reason.item()
    )


@pytest.mark.parametrize("method", ["auto", "igbs"])
def test_a_model_that_cant_be_read_is_sampled_and_not_proved(method):
    X = pd.DataFrame({"pay": np.arange(101.0)})
    score = lambda rows: (rows.pay >= 20) & ~rows.pay.between(23.2, 23.8)  # noqa: E731
    plan = Explainer(score, X, Domain(immutable=[]), desired=(1, None), tolerance=0.25).prescribe(
        {"pay": 0}, method
    )
    assert (plan.status, plan.actions, plan.bound) == ("found", {"pay": 24 if method == "auto" else 40}, 0)
    assert "not in between" in plan.slack


@pytest.mark.parametrize(
    "option", [{"tolerance": -1}, {"tolerance": "0.1"}, {"plausibility": 1}, {"plausibility": True}]
)
def test_bad_settings(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Explainer(lambda rows: rows.a, pd.DataFrame({"a": range(9)}), desired=(5, None), **option)


@pytest.mark.parametrize("most", [None, 50])
def test_a_move_that_only_an_overshoot_needs(most):
    """Past 90, `a` needs `b` as well. No affordable plan goes so far, but an overshoot does."""
    X = pd.MultiIndex.from_product([range(101), range(21), range(0, 21, 2)], names=list("abc")).to_frame(
        index=False
    )
    tree = DecisionTreeClassifier().fit(X, (X.a >= 30) & ((X.a <= 90) | (X.b >= 11)) | (X.c >= 14))
    domain = Domain(immutable=[], levers={"a": Lever(max_change=most)})
    plan = Explainer(tree, X, domain, desired=True, tolerance=np.inf).prescribe({"a": 0, "b": 10, "c": 0})
    assert (plan.status, plan.actions) == ("optimal", {"a": 30, "b": 11})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_lever_that_the_graph_moves_is_overshot_away_from_where_it_was_left(seed):
    rng, tolerance = np.random.default_rng(seed), [0.4, 0.8][seed % 2]
    X = pd.DataFrame({"a": rng.integers(0, TOP + 1, 300)})
    X["b"] = np.clip(np.rint(TOP - 0.83 * X.a + rng.normal(0, 5, 300)), 0, TOP).astype(int)
    signal = X.a + rng.uniform(0, 2) * X.b + 4 * np.sin(X.b / 2) + rng.normal(0, 2, 300)
    model = MODELS[seed // 2 % 4]().fit(X, signal > signal.quantile(0.7))
    allowed = dict.fromkeys("ab", range(0, TOP + 1, 3))
    world = World(X, {"b": ["a"]}, allowed, {}, {}, {"b": (0, TOP)}, dict.fromkeys(X, 1), {}, [])
    levers = dict.fromkeys("ab", Lever(step=3, low=0, high=TOP))
    domain = Domain([("a", "b")], [], levers=levers, mechanisms={"b": "linear"})
    rows = X[~model.predict(X).astype(bool)].head(4)
    with patch("acbfi.search.solve._search"), patch("acbfi.search.solve._enumerate"):
        explainer = Explainer(model, X, domain, desired=True, tolerance=tolerance, safeguards=False)
        plans = explainer.prescribe_many(rows)
    for i, plan in enumerate(plans):
        row = rows.iloc[[i]]
        options = world.plans(row, 2)
        left = world.play(row, [{"a": each["a"]} if "a" in each else {} for each in options])[0]
        tried, owners = [], []
        for k, each in enumerate(options):
            starts, spans = {"a": row.a.item(), "b": left.b[k]}, []
            for name, value in each.items():
                steps = np.arange(int(tolerance * world.scale(name)) + 1)
                spans.append(np.clip(value + np.sign(value - starts[name]) * steps, 0, TOP))
            own = [dict(zip(each, values, strict=True)) for values in itertools.product(*spans)]
            tried, owners = tried + own, owners + [k] * len(own)
        holds = pd.Series(model.predict(world.play(row, tried)[0]).astype(bool)).groupby(owners).all()
        objective = world.play(row, options)[1] + [0.5 * len(each) for each in options]
        best = objective[holds.to_numpy()].min(initial=np.inf)
        assert (plan.status, plan.bound) == (
            "optimal" if best < np.inf else "infeasible",
            pytest.approx(best),
        )
