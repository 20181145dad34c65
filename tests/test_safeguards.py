"""The trend's charge and the tolerance that gives way, against brute force through the real model."""

import itertools
import math
import os
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from families import FAMILIES
from oracle import World
from scipy.special import expit
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier
from test_exactness import check_against_brute_force, make_world
from test_forgiving import MODELS
from test_rules import add_rules, as_stored
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Lever
from acbfi.table.cost import CLEAR, UNCLEAR, WEAK
from acbfi.trends import Trends

pytestmark = pytest.mark.filterwarnings("ignore")
SEEDS = int(os.environ.get("ACBFI_SEEDS", 1))
CLARITY = {"clear": CLEAR, "weak": WEAK, "unclear": UNCLEAR}


def random_trends(rng, explainer, names, turn):
    """Trends of every kind, which change where a lever passes `turn`. The package's form, and a row's own."""
    drawn = {
        name: [
            (rng.choice([-1, 0, 1], p=[0.45, 0.1, 0.45]), rng.choice(list(CLARITY), p=[0.6, 0.3, 0.1]))
            for _ in "ab"
        ]
        for name in names
    }
    order = list(explainer.scm.propagator.features.schema.names)
    codes = [
        [way * CLARITY[clarity] for way, clarity in drawn.get(name, [(0, "clear")] * 2)] for name in order
    ]
    cuts = [[np.inf if name == "grade" else turn] for name in order]

    def own(row):
        return {name: both[int(name != "grade" and row[name].item() > turn)] for name, both in drawn.items()}

    return patch("acbfi.problem.fit_trends", return_value=Trends(np.array(cuts), np.array(codes, float))), own


def toward(explainer, row):
    """Whether this person needs a higher score or a lower one."""
    if not isinstance(desired := explainer._problem.goal.desired, tuple) or desired[1] is None:
        return 1
    if desired[0] is None:
        return -1
    score = explainer.what_if(row, {}).score_before
    return (score < desired[0]) - (score > desired[1])


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("family", FAMILIES)
def test_the_charge_with_everything_else_equals_brute_force(family, seed):
    rng = np.random.default_rng([seed, 24, *family.encode()])
    categories = rng.random() < 0.5
    world, domain, y = make_world(rng, categories)
    domain, policy = add_rules(rng, world, domain)
    X = as_stored(world.X)
    model, goal, meets = FAMILIES[family](rng, X, y, ["job", "grade"] if categories else [])
    settings = {"max_levers": int(rng.integers(2, 4)), "lever_penalty": float(rng.choice([0.05, 0.2, 0.5]))}
    explainer = Explainer(model, X, domain, **goal, **settings, policy=policy, tolerance=0)
    patched, own = random_trends(
        rng, explainer, [name for name in world.allowed if name not in ("job", "tenure")], 1
    )

    def trends(row):
        sign = toward(explainer, as_stored(row))
        return {name: (sign * way, clarity) for name, (way, clarity) in own(row).items()}

    with patched:
        check_against_brute_force(world, explainer, meets, *settings.values(), 3, as_stored, trends)


TOP, SLOPE = 60, -0.47  # The slope is stated, so that the graph has no other versions


def make_case(seed):
    """Two levers in steps of 3 over whole numbers, of which one may follow the other; a flag, and a rule."""
    rng = np.random.default_rng([seed, 25])
    X = pd.DataFrame({"a": rng.integers(0, TOP + 1, 400), "flag": rng.integers(0, 2, 400)})
    X["b"] = np.clip(np.rint(45 - 0.47 * X.a + rng.normal(0, 22, 400)), 0, TOP).astype(int)
    signal = (X - X.mean()) / X.std() @ rng.normal(size=3) + np.sin(X.a / 3) + rng.normal(size=400)
    if seed % 5 == 4:  # a narrow goal, which few plans can overshoot
        model = GradientBoostingRegressor(n_estimators=20, random_state=0).fit(X, signal)
        low, high = np.quantile(model.predict(X), [0.6, 0.68]) + 1e-6
        goal, meets = (low, high), lambda rows: (model.predict(rows) >= low) & (model.predict(rows) <= high)
    else:
        model = MODELS[seed % 5]().fit(X, signal > signal.quantile(0.7))
        goal, meets = True, lambda rows: model.predict(rows).astype(bool)
    parents = {"b": ["a"]} if rng.random() < 0.5 else {}
    rules = [("abs(a - before(a)) + abs(b - before(b)) <= 20", [])] * (rng.random() < 0.6)
    allowed = {"a": range(0, TOP + 1, 3), "b": range(0, TOP + 1, 3), "flag": [0, 1]}
    world = World(X, parents, allowed, {}, {}, {"b": (0, TOP)}, dict.fromkeys(X, 1), {}, [], rules=rules)
    world.slopes = {"b": [SLOPE]}
    domain = Domain(
        [("a", "b")] * len(parents),
        [],
        levers=dict.fromkeys("ab", Lever(step=3, low=0, high=TOP)),
        effects={("a", "b"): SLOPE} if parents else {},
        rules=[text for text, _ in rules],
    )
    return rng, world, model, domain, goal, meets


def outcomes(world, row, meets, only_allowed):
    """Every plan of up to two actions, whether it meets the goal, and whether all its overshoots do."""
    plans = world.plans(row, 2)
    left = world.play(row, [{"a": plan["a"]} if "a" in plan else {} for plan in plans])[0]
    tried, owners = [], []
    for k, plan in enumerate(plans):
        spans = []
        for name, value in plan.items():
            way = np.sign(value - (left.b[k] if name == "b" else row[name].item())) * (name != "flag")
            further = {
                min(max(value + way * step, 0), TOP) for step in range(int(0.25 * world.scale(name)) + 1)
            }
            spans.append([value, *(v for v in further if v != value and not (only_allowed and v % 3))])
        own = [dict(zip(plan, values, strict=True)) for values in itertools.product(*spans)]
        tried += own
        owners += [k] * len(own)
    rows, cost = world.play(row, tried)
    holds = pd.Series(meets(rows) & np.isfinite(cost)).groupby(owners)
    return plans, holds.first().to_numpy(), holds.all().to_numpy()


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("seed", range(10 * SEEDS))
def test_both_safeguards_equal_brute_force(seed, opaque):
    rng, world, model, domain, goal, meets = make_case(seed)
    if opaque:
        model, goal = (
            (model.predict, goal) if goal is not True else (lambda rows, f=meets: f(rows) * 1, (1, None))
        )
    explainer = Explainer(model, world.X, domain, desired=goal, max_levers=2)
    patched, own = random_trends(rng, explainer, world.allowed, 30)
    rows = world.X[~meets(world.X)].head(4)
    with patched:
        answers = explainer.prescribe_many(rows)
    assert ("Search: exact" in repr(explainer)) != opaque
    for i, answer in enumerate(answers):
        row = rows.iloc[[i]]
        trends = {name: (toward(explainer, row) * way, clarity) for name, (way, clarity) in own(row).items()}
        plans, holds, forgives = outcomes(world, row, meets, only_allowed=opaque)
        objective = world.play(row, plans, trends, 0.5)[1] + [0.5 * len(plan) for plan in plans]
        best = objective[forgives if forgives.any() else holds].min(initial=np.inf)
        assert (answer.status, answer.bound) == (
            "optimal" if holds.any() else "infeasible",
            pytest.approx(best),
        )
        if answer.success:
            chosen = plans.index(answer.actions)
            assert objective[chosen] == pytest.approx(best) and forgives[chosen] == forgives.any()
            assert any("overshoot" in caution for caution in answer.cautions) != forgives[chosen]


@pytest.fixture(scope="module")
def people():
    rng = np.random.default_rng(1)
    X = pd.DataFrame(rng.normal(100, 20, (1600, 5)).round(), columns=["p", "q", "r", "s", "noise"])
    return (
        X[:1400],
        ((X - 100) @ [0.04, -0.04, 0.03, -0.02, 0] + rng.logistic(size=1600) > 0)[:1400] * 1,
        X[1400:],
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: XGBClassifier(n_jobs=1),
        lambda: RandomForestClassifier(30, random_state=0),
        lambda: KNeighborsClassifier(7),
    ],
)
def test_default_advice_follows_the_truth_and_costs_nobody_their_plan(people, make):
    X, y, test = people
    model = make().fit(X, y)
    rows = test[model.predict(test) == 0][: 12 if isinstance(model, KNeighborsClassifier) else 80]
    bare, guarded = (
        Explainer(model, X, Domain(immutable=[]), desired=1, safeguards=flag).prescribe_many(rows)
        for flag in (False, True)
    )

    def misguided(plans):
        changes = plans.changes()
        truth = changes.feature.map({"p": 1, "q": -1, "r": 1, "s": -1, "noise": 0})
        return ((changes.after - changes.before) * truth <= 0).mean()

    assert guarded.to_frame().success.all() and misguided(guarded) <= 0.1 < 0.15 <= misguided(bare)
    further = [
        plan.row | {k: v + 2 * np.sign(v - plan.row[k]) for k, v in plan.actions.items()} for plan in guarded
    ]
    assert model.predict(pd.DataFrame(further).clip(X.min(), X.max(), axis=1)).all()


def test_a_linear_models_plans_are_the_bare_ones(people):
    X, y, test = people
    bare, guarded = (
        Explainer(
            LogisticRegression().fit(X, y), X, Domain(immutable=[]), desired=1, safeguards=flag
        ).prescribe_many(test)
        for flag in (False, True)
    )
    pd.testing.assert_frame_equal(bare.changes(), guarded.changes())
    assert bare.to_frame().bound.equals(guarded.to_frame().bound) and not any(
        plan.cautions for plan in guarded
    )


RANGE = pd.DataFrame({"x": range(101)})
LEDGE = DecisionTreeClassifier().fit(RANGE, RANGE.x.between(55, 56))


def test_a_given_tolerance_is_binding_and_the_default_gives_way():
    domain, row = Domain(mutable=["x"]), {"x": 10}
    plan = Explainer(LEDGE, RANGE, domain, desired=True).prescribe(row)
    assert (plan.status, plan.actions, len(plan.cautions)) == ("optimal", {"x": 55}, 1)
    assert Explainer(LEDGE, RANGE, domain, desired=True, tolerance=0.25).prescribe(row).status == "infeasible"


def test_what_if_verify_and_the_papers_methods_judge_by_what_was_given(people):
    explainer = Explainer(LEDGE, RANGE, Domain(mutable=["x"]), desired=True)
    plan = explainer.what_if({"x": 10}, {"x": 56})
    assert plan.success and not plan.cautions and explainer.verify(plan).holds.all()
    X, y, test = people
    model = XGBClassifier(n_estimators=20, n_jobs=1).fit(X, y)
    bare, guarded = (
        Explainer(model, X, Domain(immutable=[]), desired=1, safeguards=flag).prescribe_many(
            test[:10], "igbs"
        )
        for flag in (False, True)
    )
    assert bare == guarded and bare.to_frame().n_actions.any()


def test_a_move_that_a_policy_needs_stays_possible_and_says_so():
    X = pd.DataFrame(itertools.product(range(0, 100, 5), repeat=2), columns=["income", "hours"])
    model = LinearRegression().fit(X, X.income + X.hours)
    explainer = Explainer(
        model, X, Domain(immutable=[]), desired=(60, None), policy={"rested": "hours <= 60"}
    )
    plan = explainer.prescribe({"income": 50, "hours": 80})
    assert (plan.status, plan.actions) == ("optimal", {"hours": 60}) and plan.bound == pytest.approx(
        plan.cost + 2.5
    )
    assert plan.bound == pytest.approx(plan.cost + 0.5 + 2)
    assert len(plan.cautions) == 1 and "hours" in plan.cautions[0]


def test_the_trend_follows_a_refit_and_not_the_backgrounds_order(people):
    X, y, _ = people
    model = LogisticRegression().fit(X, y)
    explainer = Explainer(model, X, Domain(immutable=["noise"]), desired=1)
    assert explainer.features.trend[:4].tolist() == ["up", "down", "up", "down"]
    model.fit(X, 1 - y)
    assert explainer.features.trend[:4].tolist() == ["down", "up", "down", "up"]
    forest = RandomForestClassifier(10, random_state=0).fit(X, y)
    one, other = (Explainer(forest, rows, Domain(immutable=[]), desired=1).features for rows in (X, X[::-1]))
    pd.testing.assert_frame_equal(one, other)


def test_safeguards_must_be_true_or_false():
    with pytest.raises(TypeError, match="safeguards must be True or False"):
        Explainer(LEDGE, RANGE, desired=True, safeguards="no")


@pytest.mark.parametrize("base", [-3, -9])
def test_a_rare_outcome_has_a_trend_too(base):
    X = pd.DataFrame({"a": range(101)})

    def chances(rows):
        risk = expit(base + 0.02 * rows.a - 1.2 * rows.a.between(84, 95))
        return np.column_stack([1 - risk, risk])

    explainer = Explainer(chances, X, Domain(immutable=[]), desired=0, threshold=1 - expit(base + 0.901))
    assert explainer.features.trend["a"] == "down" and explainer.prescribe({"a": 80}).actions == {"a": 45}


def test_a_mechanism_that_refuses_values_which_no_plan_reaches_costs_no_plan():
    X = pd.DataFrame({"a": range(100), "b": range(5, 105), "s": math.sqrt(5)})
    mechanism = {"s": lambda rows: [math.sqrt(b - a) for a, b in zip(rows.a, rows.b, strict=True)]}
    domain = Domain(
        [("a", "s"), ("b", "s")], mutable=["a"], levers={"a": Lever("down")}, mechanisms=mechanism
    )
    assert Explainer(lambda rows: rows.a, X, domain, desired=(None, 20)).prescribe(X.iloc[50]).actions == {
        "a": 20
    }
