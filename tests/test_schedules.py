"""The earliest period and its cost, against trying every period, every plan and every path."""

import itertools
import os
import pickle
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from oracle import World
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from test_safeguards import random_trends
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Label, Lever
from acbfi.models.model import Caller

SEEDS = range(int(os.environ.get("ACBFI_SEEDS", 12)))
PERIODS = 5
TOLERANCE = 1.6  # In place of the default, and wide enough that some of these schedules give way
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

    def __init__(self, seed, **options):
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
            {"c": "linear"},
            formulas=formulas,
            rules=self.rules,
            drift={"age": self.drift},
        )
        model, desired = (self.model.predict, (1, None)) if seed % 4 == 2 else (self.model, 1)
        self.explainer = Explainer(model, X, domain, desired=desired, max_levers=2, **options)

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

    def forgives(self, row, base, plan):
        "Whether `plan` keeps to the rules and meets the goal when overshot, and in every version of the graph."
        spans = []
        for name, value in plan.items():
            further = np.arange(int(TOLERANCE * self.world.scale(name)) * (name != "flag") + 1)
            spans.append(np.clip(value + np.sign(value - base[name].item()) * further, 0, 7))
        rows = self.world.play(
            base, [dict(zip(plan, each, strict=True)) for each in itertools.product(*spans)]
        )[0]
        if not (self.model.predict(rows).all() and self.lawful(row, rows).all()):
            return False
        versions = self.world.versions(self.explainer) if "a" in plan else []
        return all(self.model.predict(world.play(base, [plan])[0]).all() for world in versions)

    def cheapest_by_period(self, row, trends=lambda row: ()):
        "The least objective of any plan, and of any that forgives an overshoot."
        every = [
            dict(zip(self.world.allowed, values, strict=True))
            for values in itertools.product(*self.world.allowed.values())
        ]
        bases = [self.drifted(row, period) for period in range(PERIODS + 1)]
        lawful = [self.lawful(row, self.world.play(base, every)[0]).reshape(8, 8, 2) for base in bases]
        for period, base in enumerate(bases):
            self.world.max_change = {name: rate * period for name, rate in self.rates.items()}
            plans = self.world.plans(base, 2)
            rows, cost = self.world.play(base, plans, trends(base), 0.5)
            objective = np.where(
                self.model.predict(rows) == 1, cost + [0.5 * len(plan) for plan in plans], np.inf
            )
            order = np.argsort(objective)[: np.isfinite(objective).sum()]
            one, other = itertools.tee(k for k in order if self.has_path(row, period, plans[k], lawful))
            forgiving = (k for k in other if trends(base) and self.forgives(row, base, plans[k]))
            yield [next((objective[k] for k in each), np.inf) for each in (one, forgiving)]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_earliest_period_and_every_horizon_equal_brute_force(seed):
    case = Case(seed, safeguards=False)
    rows = case.world.X[case.model.predict(case.world.X) == 0].head(3)
    for i, schedule in enumerate(case.explainer.schedule_many(rows, PERIODS)):
        row = rows.iloc[[i]]
        best = np.array(list(case.cheapest_by_period(row)))[:, 0]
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


def gave_way(cautions):
    return any("overshoot" in caution or "in doubt" in caution for caution in cautions)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_safeguards_at_every_period_equal_brute_force(seed):
    case = Case(seed)
    patched, trends = random_trends(np.random.default_rng(seed), case.explainer, case.world.allowed, 3)
    rows = case.world.X[case.model.predict(case.world.X) == 0].head(3)
    with patched, patch("acbfi.problem.DEFAULT_TOLERANCE", TOLERANCE):
        schedules = case.explainer.schedule_many(rows, PERIODS)
    for i, schedule in enumerate(schedules):
        row = rows.iloc[[i]]
        bare, forgiving = np.array(list(case.cheapest_by_period(row, trends))).T
        gives_way = np.isinf(forgiving).all()
        best = bare if gives_way else forgiving
        earliest = next(iter(np.flatnonzero(np.isfinite(best))), None)
        assert (schedule.status, schedule.periods) == (
            "infeasible" if earliest is None else "optimal",
            earliest,
        )
        if earliest is not None:
            plan = schedule.plan
            own = case.world.play(case.drifted(row, earliest), [plan.actions], trends(row), 0.5)[1]
            assert own[0] + 0.5 * len(plan.actions) == pytest.approx(best[earliest]) == plan.bound
            assert gave_way(plan.cautions) == gives_way
            assert all(caution in schedule.message for caution in plan.cautions)
            assert ("little room for error" in schedule.message) == np.isfinite(bare[:earliest]).any()
        for period, (status, _, _, actions, cautions) in enumerate(schedule.horizons.to_numpy()):
            assert status in (("infeasible",) if np.isinf(bare[period]) else ("optimal", "already_met"))
            if status == "optimal":
                own = case.world.play(case.drifted(row, period), [actions], trends(row), 0.5)[1]
                fragile = np.isinf(forgiving[period])
                assert own[0] + 0.5 * len(actions) == pytest.approx((bare if fragile else forgiving)[period])
                assert gave_way(cautions) == fragile


RANGE = pd.DataFrame({"income": range(101)})


@pytest.mark.parametrize("opaque", [False, True])
def test_a_schedule_waits_for_room_to_overshoot_if_it_has_the_time(opaque):
    tree = DecisionTreeClassifier().fit(RANGE, RANGE.income.between(55, 56) | (RANGE.income >= 70))
    model, desired = (lambda rows: tree.predict(rows) * 1, (1, None)) if opaque else (tree, True)
    domain = Domain(mutable=["income"], levers={"income": Lever("up", per_period=5)})
    explainer = Explainer(model, RANGE, domain, desired=desired)
    patient, hurried = (explainer.schedule({"income": 45}, periods) for periods in (5, 4))
    assert (patient.status, patient.periods, patient.plan.cautions) == ("optimal", 5, [])
    assert "It could be met in 2 periods" in patient.message and "sooner" not in patient.message
    assert patient.horizons.cautions.map(len).tolist() == [0, 0, 1, 1, 1, 0]
    assert (hurried.status, hurried.periods, hurried.plan.ranges) == ("optimal", 2, {"income": (55, 55)})
    assert "overshoot" in hurried.message and "No plan gets there sooner" in hurried.message
    assert explainer.schedule({"income": 45}, 1).status == "infeasible"
    binding = Explainer(tree, RANGE, domain, desired=True, tolerance=0.25)
    assert binding.schedule({"income": 45}, 4).status == "infeasible"


def test_the_trend_is_the_one_at_the_drifted_row():
    X, drift = RANGE.assign(month=RANGE.income % 2), {"income": 50, "month": 1}
    domain = Domain(mutable=["income"], levers={"income": Lever("down", per_period=60)}, drift=drift)

    def score(rows):
        return 100 * rows.month - (rows.income - 50).abs()

    explainer = Explainer(score, X, domain, desired=(90, None))
    assert explainer.features.trend.income.startswith("up until")
    plan = explainer.schedule({"income": 30, "month": 0}, 1).plan
    assert (plan.actions, plan.cautions) == ({"income": 60}, []) and plan.bound == pytest.approx(
        plan.cost + 0.5
    )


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


@pytest.mark.parametrize("own_thresholds", [False, True])
def test_a_batch_shares_its_calls_of_the_model(own_thresholds):
    case = Case(0)
    domain = replace(case.explainer.domain, rules=["a + b <= 12", "b >= before(b) - 3"])
    explainer = Explainer(case.model, case.world.X, domain, desired=1, max_levers=2)
    rows = case.world.X[case.model.predict(case.world.X) == 0].drop_duplicates(["a", "b"]).head(30)
    threshold = np.linspace(0.4, 0.6, len(rows)) if own_thresholds else None
    with patch.object(Caller, "ask", autospec=True, side_effect=Caller.ask) as ask:
        schedules = explainer.schedule_many(rows, PERIODS, threshold=threshold)
    # For the plans, for their safeguards, and for the plans in place of those that don't keep them
    assert 1 <= ask.call_count <= 3 and sum(each.success for each in schedules) > 15


@pytest.mark.parametrize("seed", [1, 2, 7])
def test_a_schedule_is_the_same_in_any_batch(seed):
    case = Case(seed)
    rows = case.world.X[case.model.predict(case.world.X) == 0].iloc[[0, 1, 2, 3, 4, 5, 0, 1]]
    thresholds = np.linspace(0.4, 0.7, len(rows))  # two people come twice, with different ones
    alone = [case.explainer.schedule(rows.iloc[[i]], PERIODS, threshold=t) for i, t in enumerate(thresholds)]
    for order, n_jobs in ((np.arange(8), 1), (np.array([7, 3, 1, 6, 5]), 2)):
        batch = case.explainer.schedule_many(
            rows.iloc[order], PERIODS, threshold=thresholds[order], n_jobs=n_jobs
        )
        for i, schedule in zip(order, batch, strict=True):
            assert (schedule.status, schedule.plan.actions) == (alone[i].status, alone[i].plan.actions)
            pd.testing.assert_frame_equal(schedule.steps, alone[i].steps)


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


def keeps_its_pace(schedule, rates):
    moves = schedule.steps[list(rates)].diff().abs().max().fillna(0)
    return (moves <= pd.Series(rates) * (1 + 1e-6)).all()


@pytest.mark.parametrize("option", ["tolerance", "policy", "challengers", "plausibility"])
def test_each_horizon_is_what_prescribe_gives_under_the_whole_goal(option):
    rng = np.random.default_rng(1)
    X = pd.DataFrame(rng.integers(0, 30, (400, 3)), columns=["age", "a", "b"]).assign(
        kind=pd.Categorical(rng.choice(list("pqr"), 400))
    )
    y = X.a + X.b + 6 * np.sin(X.age + X.a) + 5 * (X.kind == "q") + rng.normal(size=400) > 36
    model, other = (
        XGBClassifier(n_estimators=15, max_depth=depth, enable_categorical=True).fit(X, y) for depth in (3, 2)
    )
    setting = {"tolerance": 0.4, "policy": {"b": "b >= age"}, "challengers": [other], "plausibility": 0.3}
    levers = {"a": Lever("up", per_period=2), "b": Lever(per_period=1)}
    domain = Domain(immutable=["age"], levers=levers, drift={"age": 0.5})
    explainer = Explainer(model, X, domain, desired=True, **{option: setting[option]})
    rows = X[(model.predict(X) == 0) & (X.age < 20)].head(3)
    schedules = explainer.schedule_many(rows, 8)
    assert any(schedule.periods for schedule in schedules)
    for i, schedule in enumerate(schedules):
        plans = [
            explainer.prescribe(
                rows.iloc[[i]].assign(age=rows.age.iloc[i] + period // 2),
                levers={"a": Lever(max_change=2 * period), "b": Lever(max_change=period)},
            )
            for period in range(9)
        ]
        assert schedule.horizons.status.tolist() == [plan.status for plan in plans]
        assert np.allclose(schedule.horizons.cost, [plan.cost for plan in plans], equal_nan=True)
        assert schedule.periods == next((t for t, plan in enumerate(plans) if plan.success), None)
        assert keeps_its_pace(schedule, {"a": 2, "b": 1}) and schedule.steps.kind[:-1].nunique() <= 1
        assert schedule.message


def test_sentences_start_from_today_and_use_the_labels():
    X = GRID.assign(backing=pd.Categorical(np.resize(["no", "yes", "no"], len(GRID))))
    labels = {
        "savings": Label("your savings", unit="$"),
        "age": Label("<your> age"),
        Label.SCORE: Label("rating"),
    }
    levers = {"savings": Lever("up", per_period=100)}
    domain = Domain(immutable=["age"], levers=levers, drift={"age": 1 / 2}, labels=labels)

    def rating(rows):
        return rows.savings + rows.age + 1000 * (rows.backing == "yes")

    schedule = Explainer(rating, X, domain, desired=(1440, None)).schedule(X.iloc[0])
    assert schedule.plan.row["age"] == 40 and "Rating goes from 38 to 1440" in schedule.message
    assert "Raise your savings from $0 to $400, by $100 each period." in schedule.message
    assert "Change backing from no to yes in period 4." in schedule.message
    assert "Time alone is expected to move <your> age from 38 to 40." in schedule.message
    assert "$0 to $400, by $100" in schedule.instructions[0]
    assert "<your>" not in schedule._repr_html_() and "your savings</th>" in schedule._repr_html_()


def test_no_schedule_says_whether_time_is_what_is_short():
    row = {"age": 38, "savings": 0}
    assert "a longer schedule may help" in explainer_for(GRID.savings >= 1000).schedule(row, 3).message
    never = explainer_for((GRID.savings >= 1000) & (GRID.age > 44)).schedule(row, 3)
    assert "Even at any pace, there is no plan" in never.message and never.steps.savings.eq(0).all()
    barred = explainer_for(GRID.savings >= 300, rules=["savings < 50 or savings > 250"]).schedule(row, 5)
    assert barred.status == "infeasible" and "break a rule on the way" in barred.message


def test_a_pace_that_adds_up_to_just_the_least_change():
    X = pd.DataFrame({"a": np.arange(60) / 10})
    domain = Domain(immutable=[], levers={"a": Lever(step=0.1, per_period=0.7, min_change=2.1)})
    schedule = Explainer(lambda rows: rows.a, X, domain, desired=(1, None)).schedule({"a": 0.0})
    assert (schedule.status, schedule.periods) == ("optimal", 3)


def test_a_path_may_pass_listed_values_that_lie_within_one_period():
    X = pd.DataFrame({"a": [0, 9.5, 10] * 3, "b": np.repeat([0, 1, 2], 3)})
    levers = {"a": Lever(per_period=1), "b": Lever(per_period=1)}
    domain = Domain(immutable=[], levers=levers, rules=["b != 1 or a > 0 or age < 3"], drift={"age": 1})
    X, goal = X.assign(age=0), (12, None)
    explainer = Explainer(lambda rows: rows.a + rows.b, X, domain, desired=goal, max_levers=2)
    schedule = explainer.schedule(X.iloc[0], 10)
    assert (schedule.status, schedule.periods) == ("optimal", 10) and schedule.steps.b[3] != 1


def test_a_listed_lever_that_drifts_is_set_only_to_its_values():
    X = pd.DataFrame({"a": np.arange(13.0)})
    domain = Domain(immutable=[], levers={"a": Lever(values=[4, 8, 12], per_period=2)}, drift={"a": 0.25})
    schedule = Explainer(lambda rows: rows.a, X, domain, desired=(12, None)).schedule({"a": 0.0})
    assert schedule.steps.a.tolist() == [0, 0.25, 4, 4, 8, 8, 12]


def test_an_action_adds_evenly_to_what_the_graph_does():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.integers(0, 40, 200).astype(float)})
    X["b"] = 10 * X.a**0.5
    levers = {"a": Lever("up", step=1, per_period=4), "b": Lever("up", step=1, per_period=12)}
    domain = Domain([("a", "b")], [], levers=levers, mechanisms={"b": lambda rows: 10 * rows.a**0.5})
    explainer = Explainer(lambda rows: np.minimum(rows.a - 16, rows.b - 44), X, domain, desired=(0, None))
    schedule = explainer.schedule({"a": 0.0, "b": 0.0})
    assert (schedule.status, schedule.periods) == ("optimal", 4)
    assert np.allclose(schedule.steps.b, 10 * schedule.steps.a**0.5 + np.arange(5))


def test_nothing_is_claimed_once_drift_leaves_a_formula_with_no_value():
    X = GRID.assign(rate=GRID.savings / (50 - GRID.age))
    domain = Domain(
        mutable=["savings"],
        levers={"savings": Lever(per_period=100)},
        formulas={"rate": "savings / (50 - age)"},
        drift={"age": 1},
    )
    explainer = Explainer(lambda rows: rows.age, X, domain, desired=(50, None))
    schedule = explainer.schedule({"age": 45, "savings": 500, "rate": 100.0}, 8)
    assert schedule.status == "not_found" and "no value" in schedule.message


def test_horizons_are_for_the_model_as_it_is_now_and_a_schedule_pickles():
    explainer = explainer_for(GRID.savings >= 1000)
    schedule = explainer.schedule({"age": 40, "savings": 0}, 12)
    assert pickle.loads(pickle.dumps(schedule)).message == schedule.message
    explainer.model.fit(GRID, (GRID.savings >= 1000) | GRID.savings.eq(300))
    assert schedule.horizons.dropna().index[0] == 3 and schedule.horizons.cautions[3]


def test_a_long_schedule():
    X = GRID.astype(float)
    schedule = explainer_for(X.savings >= 1100, 1, X).schedule({"age": 40, "savings": 0}, 1200)
    assert schedule.periods == 1100 and "by 1 each period" in schedule.message
