"""Schedules against a plain simulation: each period brings drift, then the graph, then the moves."""

import itertools
import math
import os
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from acbfi import Domain, Explainer, Lever, datasets
from acbfi.problem import Problem

SEEDS = range(int(os.environ.get("ACBFI_SEEDS", 16)))
PERIODS, TOP = 8, 9
RULES = {
    "a == before(a) or month >= 3": lambda a, b, month, a0, b0: a == a0 or month >= 3,
    "b == before(b) or month >= 4": lambda a, b, month, a0, b0: b == b0 or month >= 4,
    "a == before(a) or abs(a - before(a)) >= 2": lambda a, b, month, a0, b0: a == a0 or abs(a - a0) >= 2,
    "a + b <= 8": lambda a, b, month, a0, b0: a + b <= 8,
    "a <= before(a) + 3": lambda a, b, month, a0, b0: a <= a0 + 3,
    "a + b != before(a) + before(b) + 2": lambda a, b, month, a0, b0: a + b != a0 + b0 + 2,
    "b - before(b) <= month - 1 or month == 0": lambda a, b, month, a0, b0: b - b0 <= month - 1 or month == 0,
}
GRID = pd.DataFrame(
    itertools.product(range(TOP + 1), range(TOP + 1), range(PERIODS + 1)), columns=["a", "b", "month"]
)


class Simulation:
    """Two levers that hold whole numbers. Each keeps the part of a unit that its moves have built up."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.rates = [Fraction(str(rng.choice(["1/3", "1/2", "1", "3/2", "2", "3"]))) for _ in "ab"]
        self.drift = int(rng.choice([0, 0, -1, 1])) if self.rates[0].denominator == 1 else 0
        self.rules = [str(rule) for rule in rng.choice(list(RULES), rng.integers(3), replace=False)]
        self.codes = [4] if seed % 4 == 3 and self.rates[1] >= 2 else []
        signal = GRID @ [*rng.choice([-1, 1, 1], 2), rng.normal() / 4] + np.sin(GRID.a * GRID.b)
        self.approved = (signal > signal.quantile(0.75)).to_numpy().reshape(TOP + 1, TOP + 1, -1)
        levers = {
            "a": Lever(low=0, high=TOP, per_period=float(self.rates[0])),
            "b": Lever(per_period=float(self.rates[1]), codes=self.codes),
        }
        drift = {"month": 1} | ({"a": self.drift} if self.drift else {})
        domain = Domain(mutable=["a", "b"], levers=levers, rules=self.rules, drift=drift)
        model = DecisionTreeClassifier().fit(GRID, self.approved.ravel())
        self.explainer = Explainer(model, GRID, domain, desired=True)

    def moves(self, k, value, built, side):
        "Each value that lever `k` can show after one more period, and what is then built up."
        value = min(max(value + (0 if k else self.drift), 0), TOP)
        for sixths in range(int(6 * self.rates[k]) + 1):
            units, rest = divmod(built + sixths, 6)
            if 0 <= (new := value + side * units) <= TOP and not (k and new in self.codes):
                yield new, rest

    def lawful(self, a, b, month, a0, b0):
        "The one rule that can be broken today may then be no worse than by waiting."
        waiting = min(max(a0 + self.drift * month, 0), TOP) + b0
        return all(
            RULES[rule](a, b, month, a0, b0) or not RULES[rule](a0, b0, 0, a0, b0) and a + b <= waiting
            for rule in self.rules
        )

    def reachable(self, a0, b0, only=None):
        "By period: every row that some way of moving can be at. `only` holds the way to some rows."
        found = [set() for _ in range(PERIODS + 1)]
        for sides in itertools.product((-1, 1), repeat=2):
            states = {((a0, 0), (b0, 0))}
            for month in range(PERIODS + 1 if only is None else len(only)):
                if month:
                    options = [
                        {own: set(self.moves(k, *own, sides[k])) for own in {s[k] for s in states}}
                        for k in (0, 1)
                    ]
                    states = {
                        new for a, b in states for new in itertools.product(options[0][a], options[1][b])
                    }
                rows = {(a, b) for (a, _), (b, _) in states}
                rows = {row for row in rows if self.lawful(*row, month, a0, b0)}
                rows &= rows if only is None else {only[month]}
                states = {(a, b) for a, b in states if (a[0], b[0]) in rows}
                found[month] |= rows
        return found


@pytest.mark.parametrize("seed", SEEDS)
def test_a_schedule_is_the_earliest_and_cheapest_that_the_simulation_allows(seed):
    world = Simulation(seed)
    scale = world.explainer.features.scale
    declined = GRID[~world.approved.ravel() & (GRID.month == 0) & ~GRID.b.isin(world.codes)]
    for a0, b0, _ in declined.sample(3, random_state=seed).to_numpy().tolist():
        schedule = world.explainer.schedule({"a": a0, "b": b0, "month": 0}, PERIODS)
        good = [
            [row for row in rows if world.approved[(*row, t)]]
            for t, rows in enumerate(world.reachable(a0, b0))
        ]
        earliest = next((t for t, rows in enumerate(good) if rows), None)
        proved = schedule.status in ("optimal", "infeasible")
        assert schedule.message and (schedule.periods == earliest if proved else world.drift and world.rules)
        if (earliest := schedule.periods) is None:
            continue
        steps = list(zip(schedule.steps.a, schedule.steps.b, strict=True))
        assert world.reachable(a0, b0, only=steps)[earliest] and steps[-1] in good[earliest]
        waiting = min(max(a0 + world.drift * earliest, 0), TOP)
        cheapest = min(
            abs(a - waiting) / scale.a + abs(b - b0) / scale.b + (a != waiting) / 2 + (b != b0) / 2
            for a, b in good[earliest]
        )
        assert not proved or schedule.plan.cost + len(schedule.plan.actions) / 2 == pytest.approx(cheapest)
        checked = world.explainer.verify(schedule.plan)
        assert checked.holds.all() and checked.mismatch.eq("").all()


def tree_for(X, approved, domain, **options):
    return Explainer(
        DecisionTreeClassifier(random_state=0).fit(X, approved), X, domain, desired=True, **options
    )


def uniform(names, top=100, n=600):
    return pd.DataFrame(np.random.default_rng(0).uniform(0, top, (n, len(names))), columns=list(names))


@pytest.mark.parametrize("kind", ["whole", "listed", "ordered"])
def test_a_lever_that_was_held_back_has_one_move_ready_and_no_more(kind):
    X = pd.DataFrame(
        itertools.product(range(60), range(10 if kind == "whole" else 5)), columns=["month", "grade"]
    )
    tree = DecisionTreeClassifier().fit(X, X.grade >= 4)
    model, desired, first = tree, True, 0
    if kind == "ordered":
        X["grade"] = pd.Categorical.from_codes(X.grade, list("vwxyz"), ordered=True)
        model, desired, first = (lambda rows: rows.grade.cat.codes), (4, None), "v"
    rules, levers = ["grade == before(grade) or month >= 20"], {"grade": Lever("up", per_period=0.2)}
    domain = Domain(mutable=["grade"], drift={"month": 1}, levers=levers, rules=rules)
    schedule = Explainer(model, X, domain, desired=desired).schedule({"month": 0, "grade": first}, 48)
    assert schedule.status == "optimal"
    assert schedule.steps.drop_duplicates("grade").index.tolist() == [0, 20, 25, 30, 35]


@pytest.mark.parametrize("side", [-1, 1])
def test_drift_takes_back_what_was_gained_after_it_would_have_reached_its_bound(side):
    X = side * uniform(["savings"], 1000)

    def schedule(rate, start):
        lever = Lever(step=10, per_period=rate, **{"low" if side > 0 else "high": 0})
        domain = Domain(mutable=["savings"], drift={"savings": -100 * side}, levers={"savings": lever})
        return tree_for(X, side * X.savings >= 595, domain).schedule({"savings": side * start})

    assert schedule(50, 300.0).status == "infeasible"
    assert (side * schedule(150, 300.0).steps.savings).tolist() == [300, 350, 400, 450, 500, 550, 600]
    assert "by 150 each period" in schedule(150, 300.0).message
    assert (side * schedule(200, 0.0).steps.savings).tolist() == [0, 200, 300, 400, 500, 600]


def test_drift_through_the_graph_goes_on_too():
    X = uniform(["age", "noise"]).assign(fitness=lambda X: 100 - X.age + X.noise / 10)
    levers = {"fitness": Lever(step=1, low=0, per_period=2)}
    domain = Domain([("age", "fitness")], mutable=["fitness"], levers=levers, drift={"age": 3})
    assert (
        tree_for(X, X.fitness >= 30, domain).schedule({"age": 20, "noise": 0, "fitness": 10}).status
        == "infeasible"
    )


def test_drift_takes_back_what_an_action_gains_through_the_graph():
    X = uniform(["pay", "noise"]).assign(savings=lambda X: X.pay + X.noise / 10)
    levers = {"pay": Lever(step=1, per_period=5), "savings": Lever(low=0)}
    domain = Domain(
        [("pay", "savings")], mutable=["pay"], indirect=["savings"], levers=levers, drift={"savings": -10}
    )
    assert not tree_for(X, X.savings >= 60, domain).schedule({"pay": 10, "noise": 0, "savings": 30}).success


@pytest.mark.parametrize(
    ("rate", "steps"), [(1, [3, 4, 4, 6, 7]), (2, [3, 4, 6, 7]), (0.5, [3, 3, 4, 4, 4, 4, 6, 6, 7])]
)
def test_no_step_lands_on_a_code(rate, steps):
    X = pd.DataFrame({"a": range(20)})
    domain = Domain(mutable=["a"], levers={"a": Lever(codes=[5], per_period=rate)})
    assert tree_for(X, X.a >= 7, domain).schedule({"a": 3}).steps.a.tolist() == steps


def test_drift_waits_before_a_code():
    X = pd.DataFrame({"a": range(20)})
    domain = Domain(immutable=["a"], levers={"a": Lever(codes=[5])}, drift={"a": 1})
    assert tree_for(X, (X.a >= 7) | (X.a == 5), domain).schedule({"a": 3}).steps.a.tolist() == [3, 4, 4, 6, 7]


@pytest.mark.parametrize("together", [False, True])
def test_a_long_schedule_with_every_path_blocked_takes_little_work(together, monkeypatch):
    X, calls, apply = uniform("abc", 1), [], Problem.apply
    rules = [f"{x} == before({x}) or abs({x} - before({x})) >= 0.2" for x in "abc"]
    rules = (
        ["a + b + c <= before(a) + before(b) + before(c) + 0.1 or a + b + c >= 1.2"] if together else rules
    )
    domain = Domain(immutable=[], levers=dict.fromkeys("abc", Lever(per_period=0.05)), rules=rules)
    explainer = Explainer(LogisticRegression(C=100).fit(X, X.sum(axis=1) > 2.3), X, domain, desired=True)
    monkeypatch.setattr(Problem, "apply", lambda *given: calls.append(1) or apply(*given))
    schedule = explainer.schedule(dict.fromkeys("abc", 0.2), 480)
    assert schedule.status == ("not_found" if together else "infeasible") and "rule" in schedule.message
    assert len(calls) < (3000 if together else 50)


def against_the_graph(readable=True):
    X = pd.DataFrame(itertools.product(range(101), range(50, 151)), columns=["a", "b"]).eval("b = b - a")
    levers = {"a": Lever("up", step=1), "b": Lever(step=1, per_period=2)}
    mechanism = "linear" if readable else lambda rows: -rows.a
    domain = Domain([("a", "b")], mutable=["a", "b"], levers=levers, mechanisms={"b": mechanism})
    return tree_for(X, (X.a >= 49.5) & (X.b >= 79.5), domain)


def test_an_action_against_the_graph_keeps_its_pace():
    schedule = against_the_graph().schedule({"a": 10, "b": 85}, 48)
    assert (schedule.periods, schedule.plan.actions) == (18, {"a": 50, "b": 80})
    assert against_the_graph(readable=False).schedule({"a": 10, "b": 85}, 48).periods == 18
    own = schedule.steps.b + schedule.steps.a - 95
    assert own[0] == pytest.approx(0) and own.diff()[1:].between(0, 2).all()
    assert "Raise b to 80, by about 1.9 each period (it is 85 now, and would be 45" in schedule.message


@pytest.mark.parametrize("seed", SEEDS)
def test_a_lever_is_paced_from_where_the_graph_leaves_it(seed):
    rng, X = (
        np.random.default_rng(seed),
        pd.DataFrame(itertools.product(range(13), repeat=3), columns=list("abc")),
    )
    slopes, rates = (
        rng.choice([-2, -1, 1, 2], 2),
        dict(zip("abc", rng.integers(1, 3, 3).tolist(), strict=True)),
    )
    low = rng.integers(0, 11, 3)
    approved = ((low <= X) & (low + rng.integers(1, 8, 3) >= X)).all(axis=1)
    model = DecisionTreeClassifier().fit(X, approved) if seed % 4 else None
    levers = {name: Lever(low=0, high=12, per_period=rate) for name, rate in rates.items()}
    background, mechanisms = X.assign(b=X.b + (X[["a", "c"]] - 6) @ slopes), {"b": "linear"}
    domain = Domain([("a", "b"), ("c", "b")], [], levers=levers, mechanisms=mechanisms)
    unread = lambda rows: approved.to_numpy()[rows[list("abc")].clip(0, 12) @ [169, 13, 1]] * 1.0  # noqa: E731
    explainer, guarded = (
        Explainer(model or unread, background, domain, desired=True if model else (1, None), safeguards=flag)
        for flag in (False, True)
    )
    assert model is None or "Search: exact" in repr(explainer)
    for a, b, c in X[~approved].sample(4, random_state=seed).to_numpy().tolist():
        goals = X[approved]
        left_at = (b + (goals[["a", "c"]] - [a, c]) @ slopes).clip(0, 12)
        moves = pd.DataFrame({"a": goals.a - a, "b": goals.b - left_at, "c": goals.c - c}).abs()
        periods = np.ceil(moves / pd.Series(rates)).max(axis=1)
        scales = explainer.features.scale
        objective = (
            (moves / scales).sum(axis=1) + (left_at - b).abs() / scales.b + (moves > 0).sum(axis=1) / 2
        )
        schedule = explainer.schedule({"a": a, "b": b, "c": c}, 12)
        assert (schedule.status, schedule.periods) == ("optimal", periods.min())
        cheapest = objective[periods == periods.min()].min()
        assert schedule.plan.cost + len(schedule.plan.actions) / 2 == pytest.approx(cheapest)
        careful = guarded.schedule({"a": a, "b": b, "c": c}, 12)
        assert careful.status == "optimal" and careful.periods >= schedule.periods
        assert ("little room for error" in careful.message) == (careful.periods > schedule.periods)


def test_a_schedule_may_hold_a_lever_where_it_is():
    X = pd.DataFrame(itertools.product(range(21), repeat=2), columns=["a", "b"])
    levers = {"a": Lever("up", per_period=5), "b": Lever("up", per_period=1)}
    domain = Domain([("a", "b")], [], levers=levers, mechanisms={"b": lambda rows: -rows.a})
    schedule = tree_for(X, (X.a >= 10) & (X.b == 20), domain).schedule({"a": 0, "b": 20})
    assert (schedule.status, schedule.periods, schedule.plan.actions) == ("optimal", 10, {"a": 10, "b": 20})
    assert schedule.steps.b.eq(20).all() and "Hold b at 20, making up 1 each period" in schedule.message


def test_a_bound_on_a_formula_holds_at_every_step():
    X = pd.DataFrame(itertools.product(range(1, 21), repeat=2), columns=["debt", "pay"]).eval(
        "ratio = debt / pay"
    )
    levers = {"debt": Lever(per_period=4), "pay": Lever(per_period=1), "ratio": Lever(high=1)}
    domain = Domain(mutable=["debt", "pay"], levers=levers, formulas={"ratio": "debt / pay"})
    steps = tree_for(X, X.debt >= 12, domain).schedule({"debt": 4, "pay": 5, "ratio": 0.8}).steps
    # A debt of 12 takes 7 periods, and one more leaves room to overshoot it within the bound.
    assert len(steps) == 9 and steps.ratio.equals(steps.debt / steps.pay) and steps.ratio.max() <= 1


def test_a_rule_that_reads_a_gap_holds_a_lever_back():
    X = pd.DataFrame(itertools.product(range(10), [0, 1, np.nan]), columns=["dose", "pregnant"])
    domain = Domain(
        mutable=["dose"], levers={"dose": Lever(per_period=1)}, rules=["dose <= 2 or pregnant == 0"]
    )
    explainer = tree_for(X, X.dose >= 5, domain)
    assert explainer.schedule({"dose": 0, "pregnant": 0}).periods == 5
    assert explainer.schedule({"dose": 0, "pregnant": np.nan}).status == "infeasible"


@pytest.mark.parametrize("name", ["diabetes", "german_credit"])
def test_schedules_on_real_data_keep_their_pace_and_verify(name):
    data = datasets.load(name)
    X = data.X.astype(dict.fromkeys(data.X.select_dtypes(exclude="number"), "category"))
    model = pytest.importorskip("xgboost").XGBClassifier(
        n_estimators=30, max_depth=3, enable_categorical=True
    )
    explainer = Explainer(model.fit(X, data.y), X, data.domain, desired=0, threshold=0.8)
    schedules = [each for each in explainer.schedule_many(X[model.predict(X) == 1].head(12)) if each.periods]
    assert schedules
    for schedule in schedules:
        checked = explainer.verify(schedule.plan)
        assert checked.holds.all() and checked.mismatch.eq("").all()
        row, actions = schedule.plan.row, schedule.plan.actions
        for lever, value in actions.items():
            if isinstance(value, str) or math.isnan(rate := explainer.features.per_period[lever]):
                continue
            others = {other: actions[other] for other in actions if other != lever}
            left_at = explainer.what_if(row, others).counterfactual[lever].item()
            assert abs(value - left_at) <= rate * schedule.periods + 1e-9
