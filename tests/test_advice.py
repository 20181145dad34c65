"""Challengers, slack, alternatives, limits, hints and reasons, against brute force through the real model."""

import copy
import itertools
import pickle
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from oracle import World
from pandas.testing import assert_frame_equal
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Lever, make_challengers
from acbfi.table.cost import CLEAR, UNCLEAR, WEAK

CLARITY = {0: "clear", CLEAR: "clear", WEAK: "weak", UNCLEAR: "unclear"}
PENALTY, LEVERS = 0.5, 2
MODELS = {
    "forest": RandomForestClassifier(6, random_state=0),
    "xgboost": XGBClassifier(n_estimators=12, max_depth=3),
    "linear": LogisticRegression(),
}


class Case:
    """Four levers, of which `c` follows `a` and `b`, and an immutable age."""

    def __init__(self, family, challengers=0, general=False):
        rng = np.random.default_rng(list(MODELS).index(family))
        X = pd.DataFrame(rng.integers(0, 8, (300, 5)), columns=["a", "b", "c", "d", "age"])
        X["c"] = np.clip(np.rint(0.6 * X.a - 0.3 * X.b + 2 + rng.normal(size=300)), 0, 7).astype(int)
        signal = X @ [0.5, 0.6, 0.7, -0.5, -0.9] + 2 * np.sin(X.a * X.d) + rng.normal(size=300)
        y = (signal > signal.quantile(0.6)).astype(int)
        model = copy.deepcopy(MODELS[family]).fit(X, y)
        self.X, self.models = X, [model, *(make_challengers(model, X, y, challengers) if challengers else [])]
        allowed = {name: range(X[name].min(), X[name].max() + 1) for name in "abcd"}
        bounds = {name: (X[name].min(), X[name].max()) for name in X}
        self.world = World(
            X,
            {"c": ["a", "b"]},
            allowed,
            {"a": 1, "c": 1},
            {"b": 3},
            bounds,
            dict.fromkeys(X, 1),
            {},
            ["age"],
        )
        levers = {"a": Lever("up"), "b": Lever(max_change=3), "c": Lever("up")}
        self.domain = Domain([("a", "c"), ("b", "c")], ["age"], levers=levers, mechanisms={"c": "linear"})
        self.general = general
        self.explainer, self.rows = self.explain(self.domain), X[~self.meets(X)].head(8)

    def explain(self, domain):
        models = (
            [lambda rows, m=m: m.predict_proba(rows)[:, 1] for m in self.models]
            if self.general
            else self.models
        )
        goal = {"desired": (0.6, None)} if self.general else {"desired": 1, "threshold": 0.6}
        return Explainer(models[0], self.X, domain, **goal, max_levers=LEVERS, challengers=models[1:])

    def meets(self, rows):
        return np.all([m.predict_proba(rows)[:, 1] >= np.float64(0.6) for m in self.models], axis=0)

    def people(self):
        return (self.rows.iloc[[i]] for i in range(len(self.rows)))

    def holds(self, row, plans):
        rows, cost = self.world.play(row, plans)
        return self.meets(rows) & np.isfinite(cost)

    def trends(self, row):
        """The explainer's own. No scale here is wide enough for a quarter of it to reach another value."""
        codes = self.explainer._for_default_search().trends.at(row.to_numpy(float))[0]
        return {name: (np.sign(code), CLARITY[abs(code)]) for name, code in zip(row, codes, strict=True)}

    def objective(self, row, plan):
        if not plan.success:
            return np.inf
        charged, bare = (
            self.world.play(row, [plan.actions], self.trends(row), each)[1][0] for each in (PENALTY, 0)
        )
        return plan.cost + charged - bare + PENALTY * len(plan.actions)

    def cheapest(self, row, world=None, levers=LEVERS, in_versions=True):
        """The least cost plus charges of each set of levers that works: in every version of the graph, if any does."""
        world = world or self.world
        options = {name: world.options(name, row[name].iloc[0]) for name in world.allowed}
        plans = [
            dict(zip(names, values, strict=True))
            for size in range(1, levers + 1)
            for names in itertools.combinations(options, size)
            for values in itertools.product(*map(options.get, names))
        ]
        (rows, costs), best = world.play(row, plans, self.trends(row), PENALTY), {}
        holds = sure = self.meets(rows) & np.isfinite(costs)
        for version in world.versions(self.explainer) if in_versions else ():
            rows, own = version.play(row, plans)
            sure = sure & self.meets(rows) & np.isfinite(own)
        for plan, cost in itertools.compress(zip(plans, costs, strict=True), sure if sure.any() else holds):
            best[frozenset(plan)] = min(best.get(frozenset(plan), np.inf), cost + PENALTY * len(plan))
        return best


def nested(a, b):
    return a <= b or b <= a


@pytest.fixture(
    scope="module",
    params=[("forest", 0), ("xgboost", 3), ("linear", 2), ("xgboost", 1, True)],
    ids=str,
)
def case(request):
    return Case(*request.param)


def test_plans_satisfy_every_challenger_and_stay_exact(case):
    for row, plan in zip(case.people(), case.explainer.prescribe_many(case.rows), strict=True):
        best = min(case.cheapest(row).values(), default=np.inf)
        assert plan.success == case.meets(plan.counterfactual)[0]
        assert plan.score_after == pytest.approx(case.models[0].predict_proba(plan.counterfactual)[0, 1])
        if not case.general:
            assert plan.status in ("optimal", "infeasible") and case.objective(row, plan) == pytest.approx(
                best
            )


def test_challengers_of_other_families():
    case = Case("forest")
    case.models += [
        copy.deepcopy(MODELS[name]).fit(case.X, case.meets(case.X)) for name in ("linear", "xgboost")
    ]
    for row, plan in zip(case.people(), case.explain(case.domain).prescribe_many(case.rows), strict=True):
        assert plan.status in ("optimal", "infeasible")
        assert case.objective(row, plan) == pytest.approx(min(case.cheapest(row).values(), default=np.inf))


def test_ranges_hold_together(case):
    checked = 0
    for row in case.people():
        for plan in case.explainer.alternatives(row, 2):
            assert plan.ranges.keys() == plan.actions.keys()
            assert all(low <= plan.actions[name] <= high for name, (low, high) in plan.ranges.items())
            box = itertools.product(*(range(low, high + 1) for low, high in plan.ranges.values()))
            holds = case.holds(row, [dict(zip(plan.ranges, values, strict=True)) for values in box])
            assert (holds == plan.success).all()
            alone = case.models[0].predict_proba(row.assign(**plan.actions))[0, 1]
            assert plan.score_without_downstream == pytest.approx(alone)
            checked += len(plan.ranges)
    assert checked > 3


def test_ranges_of_long_grids_labels_and_your_own_actions():
    X = pd.DataFrame(
        {"x": [0.0, 5], "job": ["a", "b"], "grade": pd.Categorical(["low", "top"], ["low", "top"], True)}
    )
    X = pd.concat([X, X.assign(job=["c", "d"])])

    def model(rows):
        return rows.x.between(1, 4) & (rows.x != 3.5) & rows.job.isin(["b", "d"]) & (rows.grade == "top")

    explainer = Explainer(model, X, Domain(immutable=[], levers={"x": Lever(step=0.001)}), desired=(1, None))
    plan = explainer.what_if(X.iloc[0], {"x": 1.00005, "job": "b", "grade": "top"})
    assert plan.ranges == {"x": (1, 3.499), "job": ["b", "d"], "grade": ("top", "top")}
    assert plan.slack.startswith(
        "Raise x to between 1 and 3.499, change job to b or d and change grade to top."
    )
    assert explainer.what_if(X.iloc[0], {"x": 2}).ranges == {}


def test_alternatives_are_the_cheapest_sets_that_dont_nest(case, monkeypatch):
    monkeypatch.setattr("acbfi.search.alternatives._TOKEN_SHARE", 0)
    several = 0
    for row in case.people():
        choices, left = case.explainer.alternatives(row, 4), case.cheapest(row)
        assert choices[0] == case.explainer.prescribe(row)
        several += len(choices) > 1
        for plan in (plan for plan in choices if plan.success):
            assert frozenset(plan.actions) in left and case.holds(row, [plan.actions])[0]
            assert case.general or case.objective(row, plan) == pytest.approx(min(left.values()))
            left = {
                levers: cost for levers, cost in left.items() if not nested(levers, frozenset(plan.actions))
            }
        assert len(choices) == 4 or not left
        assert "optimal" not in [plan.status for plan in choices[1:]]
    assert several


def test_no_alternative_is_earlier_work_plus_a_token(case):
    pairs = 0
    for row in case.people():
        plans = list(case.explainer.alternatives(row, 4))
        for earlier, later in itertools.combinations(plans, 2):
            work = {
                name: abs(v - row[name].item()) / case.world.scale(name) for name, v in later.actions.items()
            }
            assert (
                sum(work[name] for name in work.keys() - earlier.actions) >= 0.25 * sum(work.values()) - 1e-9
            )
            assert case.holds(row, [later.actions])[0]
            pairs += 1
    assert pairs


def test_alternatives_never_pad_a_plan():
    X = pd.DataFrame(np.random.default_rng(0).integers(0, 9, (200, 3)), columns=["a", "b", "idle"])
    model = XGBClassifier(n_estimators=5).fit(X, (X.a > 4) | (X.b > 6))
    for judge, desired in ((model, 1), (model.predict, (1, None))):
        explainer = Explainer(judge, X, Domain(immutable=[]), desired=desired)
        choices = explainer.alternatives({"a": 0, "b": 0, "idle": 0}, 9)
        assert [plan.actions for plan in choices] == [{"a": 5}, {"b": 7}]
        assert [plan.status for plan in explainer.alternatives({"a": 8, "b": 0, "idle": 0})] == [
            "already_met"
        ]


def test_a_persons_limits_equal_a_rebuilt_explainer(case):
    before, table = case.explainer.prescribe_many(case.rows), case.explainer.features
    limits = {"exclude": ["c"], "levers": {"a": Lever(max_change=2, weight=2), "d": Lever(values=[0, 3, 7])}}
    levers = {
        "a": Lever("up", max_change=2, weight=2),
        "b": Lever(max_change=3),
        "d": Lever(values=[0, 3, 7]),
    }
    rebuilt = case.explain(replace(case.domain, indirect=["c"], levers=levers))
    allowed = {"a": range(8), "b": range(8), "d": [0, 3, 7]}
    world = replace(
        case.world, allowed=allowed, max_change={"a": 2, "b": 3}, weight=case.world.weight | {"a": 2}
    )
    for row, own in zip(case.people(), case.explainer.prescribe_many(case.rows, **limits), strict=True):
        plan = rebuilt.prescribe(row)
        assert (own.status, own.actions, own.downstream) == (plan.status, plan.actions, plan.downstream)
        assert own.ranges == plan.ranges and own == case.explainer.alternatives(row, 1, **limits)[0]
        best = min(case.cheapest(row, world).values(), default=np.inf)
        assert case.general or case.objective(row, own) == pytest.approx(best)
    assert case.explainer.prescribe_many(case.rows) == before and case.explainer.features.equals(table)


@pytest.mark.parametrize(
    "limits, complaint",
    [
        ({"exclude": "a"}, "must be a list"),
        ({"exclude": ["aa"]}, "Did you mean 'a'"),
        ({"levers": {"age": Lever("down")}}, "immutable"),
        ({"levers": {"a": 3}}, "must be a Lever"),
        ({"levers": []}, "must be a dict"),
    ],
)
def test_bad_limits(limits, complaint):
    X = pd.DataFrame({"a": range(9), "age": range(9)})
    explainer = Explainer(lambda rows: rows.a, X, Domain(immutable=["age"]), desired=(5, None))
    with pytest.raises((TypeError, ValueError), match=complaint):
        explainer.prescribe(X.iloc[0], **limits)


def test_hints_are_true(case):
    """Lifting the one limit that a hint names lets brute force find a plan."""
    limits = {"exclude": ["d"], "levers": {name: Lever(max_change=1) for name in "abc"}}
    tight = replace(
        case.world, allowed={n: case.world.allowed[n] for n in "abc"}, max_change=dict.fromkeys("abc", 1)
    )
    rows, hinted = case.X[~case.meets(case.X)].head(16), 0
    for i, plan in enumerate(case.explainer.prescribe_many(rows, **limits)):
        if plan.success:
            continue
        row, world, levers = rows.iloc[[i]], copy.deepcopy(tight), LEVERS
        assert case.general or not case.cheapest(row, world, in_versions=False)
        if reached := re.search(r"can bring the score to ([\d.]*\d)", plan.message):
            assert plan.score_before - 1e-3 <= float(reached[1]) <= 0.6
        if "'d' isn't excluded" in plan.message:
            world.allowed["d"] = case.world.allowed["d"]
        elif named := re.search(r"'(.)' can't be set to .*: it may move at most", plan.message):
            del world.max_change[named[1]]
        elif named := re.search(r"'(.)' can't be set to (-?\d+): its bounds", plan.message):
            world.allowed[named[1]] = [*world.allowed[named[1]], int(named[2])]
            world.max_change.pop(named[1])
        elif "max_levers=3" in plan.message:
            levers = 3
        else:
            assert "A plan exists" not in plan.message
            continue
        assert case.cheapest(row, world, levers, in_versions=False), plan.message
        hinted += 1
    assert hinted


def test_reasons_are_the_largest_main_effects(case):
    row, reference = case.rows.head(1), case.X.tail(20)
    score = lambda rows: case.models[0].predict_proba(rows)[:, 1].mean()  # noqa: E731
    gains = {
        name: score(case.world.play(row, [{name: value} for value in reference[name]])[0]) - score(row)
        for name in case.X
    }
    diagnosis = case.explainer.diagnose(row, reference)
    sign = -1 if score(row) >= 0.6 else 1
    expected = sorted(
        (name for name in gains if sign * gains[name] > 1e-6), key=lambda name: -sign * gains[name]
    )
    reasons, interaction = diagnosis.reasons(top=3)[: len(expected)], diagnosis.reasons(top=99)[-1]
    assert [reason.split()[0].lower() for reason in reasons] == expected[:3]
    for name, reason in zip(expected, reasons, strict=False):
        assert re.match(rf"{name.capitalize()} (is {row[name].iloc[0]},|\({row[name].iloc[0]}\))", reason)
        assert float(re.search(r"would be ([\d.]+)", reason)[1]) == pytest.approx(abs(gains[name]), rel=0.05)
    assert interaction.lower().startswith("{} and {}".format(*diagnosis.pairs.abs().stack().idxmax()))


def test_diagnose_many_equals_diagnose(case, monkeypatch):
    monkeypatch.setattr("acbfi.diagnosis.population.batch_size", lambda *_: 3)
    rows = case.rows.astype(object).set_axis(pd.MultiIndex.from_product([["x", "y"], range(4)]))
    rows.iloc[2, 0] = "?"
    population = case.explainer.diagnose_many(rows, 20)
    each = {label: case.explainer.diagnose(row, 20) for label, row in rows.drop(("x", 2)).iterrows()}
    assert population.skipped.index.tolist() == [("x", 2)] and population.people == 7
    for label, diagnosis in each.items():
        assert_frame_equal(population.effects.loc[label], diagnosis.effects)
    assert_frame_equal(population.pairs, sum(d.pairs for d in each.values()) / 7)
    means = sum(d.effects[["c_g1", "c_g4", "score", "target"]].astype(float) for d in each.values()) / 7
    means["bottleneck"] = [np.mean([d.targets[0] == name for d in each.values()]) for name in case.X]
    assert_frame_equal(population.summary, means)


def test_diagnose_many_skips_what_the_model_refuses():
    X = pd.DataFrame({"a": [1.0, 2, 3], "job": list("xyz")})
    explainer = Explainer(lambda rows: rows.a.astype(int), X, Domain(immutable=[]), desired=(9, None))
    population = explainer.diagnose_many(X.assign(a=[1, np.nan, 2], job="new").set_axis([5, 5, 5]))
    assert population.effects.xs("a", level="feature").c_g1.tolist() == [1, 0]
    assert "'a' is missing" in population.skipped[5]


def test_audit_by_a_number_a_group_of_dummies_or_one_dummy():
    X = pd.get_dummies(pd.DataFrame({"x": [0, 1, 6, 2, 9], "sex": list("ffmmm"), "kids": [1, 1, 0, 2, 0]}))
    domain = Domain(immutable=["sex", "kids"], levers={"x": Lever(step=1, max_change=4)})
    plans = Explainer(lambda rows: rows.x, X, domain, desired=(5, None)).prescribe_many(X)
    assert plans.audit("sex").with_plan.to_dict() == {"f": 0.5, "m": 1}
    assert plans.audit("sex_f").people.to_dict() == {False: 1, True: 2}
    assert plans.audit("kids").people.to_dict() == {0: 0, 1: 2, 2: 1}


def test_a_pickled_plan_leaves_the_model_behind(case):
    plans = case.explainer.prescribe_many(case.rows)
    assert plans[0].diagnosis.effects.equals(case.explainer.diagnose(case.rows.iloc[0]).effects)
    again = pickle.loads(pickle.dumps(plans))
    assert again == plans
    with pytest.raises(RuntimeError, match="no model"):
        _ = again[0].diagnosis


def test_users_text_stays_text_in_html():
    name = "<b>x</b>"
    X = pd.DataFrame(
        {name: ["<i>a</i>", "$5-$10", "<u>c"], "<s>y": [1, 2, 9]}, index=pd.Index(["<em>"] * 3, name="<q>")
    )
    explainer = Explainer(
        lambda rows: rows[name] == "$5-$10", X, Domain([(name, "<s>y")], immutable=[]), desired=(1, None)
    )
    plans, refused = explainer.prescribe_many(X), explainer.prescribe(X.iloc[0], exclude=[name])
    for shown in (explainer, plans, plans[0], refused, plans[0].diagnosis, explainer.diagnose_many(X)):
        html = shown._repr_html_()
        assert "&lt;b&gt;x" in html and not re.search(r"<(b|i|u|s|em|q)>|\$5", html)
