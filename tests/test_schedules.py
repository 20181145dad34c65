"""The earliest period and its cost, against trying every period, every plan and every path."""

import itertools
import os

import numpy as np
import pandas as pd
import pytest
from oracle import World
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Lever

SEEDS = range(int(os.environ.get("ACBFI_SEEDS", 12)))
PERIODS = 5
RULES = [
    "a + age != 12",
    "a - b != 1",
    "a + b <= 9",
    "not (a == 3 or a == 4)",
    "b >= before(b) - 3",
    "a + e <= 40",
]
MODELS = [
    lambda: XGBClassifier(n_estimators=12, max_depth=3),
    lambda: RandomForestClassifier(5, random_state=0),
    LogisticRegression,
]


class Case:
    """Two slow levers and a quick one. An immutable age drifts, with a child and a formula that follow it."""

    def __init__(self, seed):
        rng, n = np.random.default_rng(seed), 300
        X = pd.DataFrame(
            {"age": rng.integers(0, 12, n), "a": rng.integers(0, 8, n), "b": rng.integers(0, 8, n)}
        )
        X["flag"], X["c"], X["e"] = (
            rng.integers(0, 2, n),
            0.4 * X.age - 0.5 * X.a + rng.normal(size=n),
            X.age * X.b,
        )
        signal = (
            (X - X.mean()) / X.std() @ rng.normal(size=6) + 2 * np.sin(X.age * 0.9) + rng.normal(size=n) / 2
        )
        self.model = MODELS[seed % 3]().fit(X, signal > signal.quantile(0.7))
        self.rates, self.drift = {"a": int(rng.integers(1, 3)), "b": 1}, [0.5, 1, -1][rng.integers(3)]
        self.rules = [str(rule) for rule in rng.choice(RULES, 2 * (seed % 2), replace=False)]
        allowed, parents = (
            {"a": range(8), "b": range(8), "flag": [0, 1]},
            {"c": ["age", "a"], "e": ["age", "b"]},
        )
        bounds, formulas = {"c": (X.c.min(), X.c.max())}, {"e": "age * b"}
        self.world = World(
            X, parents, allowed, {}, {}, bounds, dict.fromkeys(X, 1), {}, [], formulas=formulas
        )
        levers = {name: Lever(per_period=rate) for name, rate in self.rates.items()}
        domain = Domain(
            [("age", "c"), ("a", "c")],
            ["age"],
            ["c"],
            levers,
            formulas=formulas,
            rules=self.rules,
            drift={"age": self.drift},
        )
        model, desired = (self.model.predict, (1, None)) if seed % 4 == 2 else (self.model, 1)
        self.explainer = Explainer(model, X, domain, desired=desired, max_levers=2)

    def drifted(self, row, period):
        return self.world.play(row, [{"age": row.age.item() + int(self.drift * period)}])[0]

    def lawful(self, row, rows):
        today = row.loc[row.index.repeat(len(rows))].set_axis(rows.index)
        holds = (
            self.world.holds((rule, []), today, rows) | ~self.world.holds((rule, []), today, today)
            for rule in self.rules
        )
        return np.all([np.ones(len(rows), bool), *holds], axis=0)

    def has_path(self, row, period, plan, lawful):
        start = {name: row[name].item() for name in self.world.allowed}
        between = [
            np.arange(min(now, plan.get(name, now)), max(now, plan.get(name, now)) + 1)
            for name, now in start.items()
        ]
        origin, states = np.array(list(start.values())), np.array(list(itertools.product(*between)))
        reached, rates = origin[None], np.array([*self.rates.values(), 9])
        for now in range(period + 1):
            progress = np.abs(states - origin)[:, None] - np.abs(reached - origin)
            follows = ((progress >= 0) & (progress <= rates * [now > 0, now > 0, 1])).all(axis=2).any(axis=1)
            reached = states[follows & lawful[now][tuple(states.T)]]
        return (reached == list((start | plan).values())).all(axis=1).any()

    def cheapest_by_period(self, row):
        every = [
            dict(zip(self.world.allowed, values, strict=True))
            for values in itertools.product(*self.world.allowed.values())
        ]
        bases = [self.drifted(row, period) for period in range(PERIODS + 1)]
        lawful = [self.lawful(row, self.world.play(base, every)[0]).reshape(8, 8, 2) for base in bases]
        for period, base in enumerate(bases):
            self.world.max_change = {name: rate * period for name, rate in self.rates.items()}
            plans = self.world.plans(base, 2)
            rows, cost = self.world.play(base, plans)
            objective = np.where(
                self.model.predict(rows) == 1, cost + [0.5 * len(plan) for plan in plans], np.inf
            )
            order = np.argsort(objective)[: np.isfinite(objective).sum()]
            yield next((objective[k] for k in order if self.has_path(row, period, plans[k], lawful)), np.inf)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_earliest_period_and_every_horizon_equal_brute_force(seed):
    case = Case(seed)
    rows = case.world.X[case.model.predict(case.world.X) == 0].head(3)
    for i, schedule in enumerate(case.explainer.schedule_many(rows, PERIODS)):
        row = rows.iloc[[i]]
        best = np.array(list(case.cheapest_by_period(row)))
        earliest = next(iter(np.flatnonzero(np.isfinite(best))), None)
        assert (schedule.status, schedule.periods) == (
            "infeasible" if earliest is None else "optimal",
            earliest,
        ), i
        horizons = schedule.horizons
        assert np.allclose((horizons.cost + 0.5 * horizons.actions.map(len)).fillna(np.inf), best)
        assert not horizons.status.isin(["found", "not_found"]).any()
        if earliest is not None:
            steps = schedule.steps.drop(columns="score")
            assert schedule.plan.cost + 0.5 * len(schedule.plan.actions) == pytest.approx(best[earliest])
            assert (
                len(steps) == earliest + 1 and case.lawful(row, steps).all() and case.model.predict(steps)[-1]
            )
            moves = pd.concat([row, steps]).diff().abs()[["a", "b"]]
            assert not moves.iloc[1].any() and (moves.max() <= pd.Series(case.rates)).all()
            assert np.array_equal(steps.iloc[-1:], schedule.plan.counterfactual) and steps.e.equals(
                steps.age * steps.b
            )
            assert seed % 4 == 2 or np.allclose(schedule.steps.score, case.model.predict_proba(steps)[:, 1])


GRID = pd.DataFrame(
    [(age, savings) for age in range(38, 46) for savings in range(0, 2000, 100)], columns=["age", "savings"]
)


def explainer_for(labels, rate=100, X=GRID, **settings):
    domain = Domain(
        mutable=["savings"],
        levers={"savings": Lever("up", per_period=rate)},
        drift={"age": 1 / 12},
        **settings,
    )
    return Explainer(DecisionTreeClassifier().fit(X, labels), X, domain, desired=True)


def test_a_window_that_opens_and_then_closes():
    explainer = explainer_for((GRID.savings >= 1000) & (GRID.age < 43))
    schedule = explainer.schedule({"age": 42, "savings": 0})
    assert schedule.periods == 10 and schedule.horizons.dropna().index.tolist() == [10, 11]
    assert "in 10 periods" in schedule.message and "No plan gets there sooner" in schedule.message
    late = explainer.schedule({"age": 42, "savings": 0}, levers={"savings": Lever(per_period=80)})
    assert (late.status, late.periods) == ("infeasible", None) and "within 24 periods" in late.message


def test_waiting_alone_and_meeting_the_goal_already():
    explainer = explainer_for(GRID.age >= 43)
    waiting, met = explainer.schedule_many(pd.DataFrame({"age": [41, 44], "savings": 0}))
    assert (waiting.status, waiting.periods, waiting.plan.cost) == (
        "optimal",
        24,
        0,
    ) and "by waiting" in waiting.message
    assert (met.status, met.periods) == ("already_met", 0)


def test_a_rule_that_drift_would_break_is_not_waived():
    explainer = explainer_for(GRID.savings >= 1500, rules=["age <= 42"])
    assert explainer.schedule({"age": 42, "savings": 0}).status == "infeasible"
    assert explainer.schedule({"age": 43, "savings": 0}).periods == 15


def test_amounts_between_the_steps_keep_to_the_rate():
    X = GRID.astype(float)
    schedule = explainer_for(X.savings >= 1000, 70.5, X).schedule({"age": 40, "savings": 0})
    assert (
        schedule.periods == 15
        and schedule.steps.savings.diff().max() <= 70.5
        and schedule.steps.age[12] == 41
    )


def test_no_proof_is_claimed_for_a_model_that_cant_be_read():
    X = pd.DataFrame(np.random.default_rng(0).random((200, 2)), columns=["a", "b"])
    domain = Domain(immutable=[], levers=dict.fromkeys("ab", Lever(step=1e-4, per_period=0.1)))
    schedule = Explainer(lambda rows: rows.a + rows.b, X, domain, desired=(0.7, None)).schedule(
        {"a": 0.1, "b": 0.1}, 4
    )
    assert (schedule.status, schedule.periods) == ("found", 3) and "may exist" in schedule.message


def test_a_batch_keeps_its_index_and_its_bad_rows():
    explainer = explainer_for(GRID.savings >= 300)
    rows = pd.DataFrame({"age": 40, "savings": [0, "n/a", 100]}, index=list("pqr"))
    table = explainer.schedule_many(rows, n_jobs=2).to_frame()
    assert table.status.tolist() == ["optimal", "invalid_row", "optimal"] and table.periods["r"] == 2
    assert "'savings' must be a number" in explainer.schedule_many(rows)[1].message
    for periods in (-1, 2.5, 10**6):
        with pytest.raises(ValueError, match="periods must"):
            explainer.schedule(rows.iloc[0], periods)
    with pytest.raises(ValueError, match="mutable"):
        Explainer(explainer.model, GRID, desired=True).schedule(rows.iloc[0])
