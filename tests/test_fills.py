"""`Lever(fill=)`: stating a value for a gap or a special code, against brute force and in every call."""

import os
import re
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from families import FAMILIES
from lightgbm import LGBMClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from test_exactness import make_world
from test_rules import add_rules, as_stored
from test_safeguards import random_trends, toward

from acbfi import Domain, Explainer, Label, Lever, Plans, plots

pytestmark = pytest.mark.filterwarnings("ignore")
SEEDS = int(os.environ.get("ACBFI_SEEDS", 1))
CODE = -9
# Any family takes gaps in `b` and `d`, and these take them in any column. By default, half of the others are tried.
ANYWHERE = ["forest_of_classes", "boosted_classes", "linear_classes", "voting", "native_booster", "network"]
GAPPY = ANYWHERE + [family for family in FAMILIES if family not in ANYWHERE][:: 2 if SEEDS == 1 else 1]


def with_gaps(rng, world, domain, anywhere):
    """Gaps in some columns, one of them perhaps as a code, and a price for filling most levers' gaps."""
    X, levers, formula = world.X, dict(domain.levers), world.formulas["e"]
    for name in ["a", "b", "d"] if anywhere and " if " not in formula else ["b", "d"]:
        X[name] = X[name].mask(rng.random(len(X)) < 0.25)
        if name in world.allowed:
            low, high = world.bounds[name]
            levers[name] = replace(levers[name], low=low, high=high)
            if rng.random() < 0.85:
                world.fill[name] = float(rng.choice([0, 0.2, 1]))
                levers[name] = replace(levers[name], fill=world.fill[name])
        elif name not in world.immutable:
            levers[name] = replace(levers[name], low=world.bounds[name][0], high=world.bounds[name][1])
    if anywhere and rng.random() < 0.7:
        X["e"] = X.e.mask(X[world.parents["e"]].isna().any(axis=1))
    coded = ["b"] * (rng.random() < 0.4)
    levers |= {name: replace(levers[name], codes=[CODE]) for name in coded}
    mechanisms = {child: "linear" for child in world.parents if child != "e"}
    stored = lambda rows: as_stored(rows).fillna(dict.fromkeys(coded, CODE))  # noqa: E731
    return replace(domain, levers=levers, mechanisms=mechanisms), stored


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("family", GAPPY)
def test_fills_with_everything_else_equal_brute_force(family, seed):
    rng = np.random.default_rng([seed, 27, *family.encode()])
    categories, opaque, charged = rng.random(3) < (0.3, 0.25, 0.4)
    world, domain, y = make_world(rng, categories)
    domain, policy = add_rules(rng, world, domain)
    y = y + rng.normal() * world.X.e / world.X.e.std()
    domain, stored = with_gaps(rng, world, domain, family in ANYWHERE)
    X, y = stored(world.X), y - 2 * world.X[list(world.fill)].isna().sum(axis=1)  # gaps count against people
    if rng.random() < 0.5:
        policy, world.policy = {}, []
    model, goal, meets = FAMILIES[family](rng, X, y, ["job", "grade"] if categories else [])
    if opaque:
        model, goal = (lambda rows: 1 * meets(rows)), {"desired": (1, None)}
    most, penalty = (
        int(rng.integers(2, 3 if opaque else 4)),
        float(rng.choice([0.05, 0.5] + [0] * (not charged))),
    )
    settings = {"max_levers": most, "lever_penalty": penalty, "tolerance": 0, "safeguards": bool(charged)}
    explainer = Explainer(model, X, domain, **goal, **settings, policy=policy)
    patched, own = random_trends(rng, explainer, [name for name in world.allowed if name in "abcd"], 1)
    failing = world.X[~meets(X)]
    rows = failing.loc[failing[list(world.fill)].isna().sum(axis=1).sort_values(kind="stable").index[-2:]]
    # The graph's versions are for another test, and neither proof has help from a search.
    with (
        patched,
        patch("acbfi.search.solve._search"),
        patch("acbfi.problem.Problem.safeguarded", with_trends),
    ):
        plans = explainer.prescribe_many(stored(rows))
    for i, plan in enumerate(plans):
        row, sign = rows.iloc[[i]], toward(explainer, stored(rows.iloc[[i]]))
        trends = {name: (sign * way, clarity) for name, (way, clarity) in own(row).items() if charged}
        best = world.best(row, lambda rows: meets(stored(rows)), most, penalty, trends)
        assert plan.status == ("optimal" if best < np.inf else "infeasible")
        assert plan.bound == pytest.approx(best, abs=1e-7)
        if plan.success and "tenure" not in plan.actions:
            after, cost = world.play(row, [plan.actions], trends, penalty)
            assert cost[0] + penalty * len(plan.actions) == pytest.approx(best, abs=1e-7)
            pd.testing.assert_frame_equal(
                stored(after), plan.counterfactual.reset_index(drop=True), check_dtype=False
            )


@pytest.mark.parametrize("term", ["log(income)", "sqrt(income - 100) / 7", "income / 400 + 100 / income"])
def test_an_equation_with_no_value_below_the_lowest_income(term):
    every = pd.MultiIndex.from_product([range(100, 3001, 100), range(0, 2001, 100)], names=["income", "debt"])
    every, text = every.to_frame(index=False), f"({term} if income > -5 else 0) - debt / 500"
    domain = Domain(
        immutable=[], levers={"income": Lever(step=100, codes=[CODE], fill=0.3), "debt": Lever(step=100)}
    )
    objective = 0.8 + (every.debt - 1500).abs() / 500 + 0.5 * (every.debt != 1500)
    for goal in (3.01, 5.01, 7.01, 9):
        explainer = Explainer(text, every, domain, desired=(goal, None), safeguards=False)
        plan = explainer.prescribe({"income": CODE, "debt": 1500})
        best = objective.where(every.eval(f"{term} - debt / 500") >= goal, np.inf).min()
        assert (plan.status, plan.bound) == (
            "optimal" if best < np.inf else "infeasible",
            pytest.approx(best),
        )


def with_trends(problem, default_tolerance):
    return problem.with_trends()


@pytest.mark.parametrize("seed", range(3 * SEEDS))
def test_both_proofs_agree_behind_curves_under_all_the_safeguards(seed):
    rng = np.random.default_rng([seed, 28])
    X = pd.DataFrame(rng.integers(0, 21, (300, 2)), columns=["income", "amount"])
    X["ratio"] = (10 * X.amount // (X.income + 1)).astype(float)
    X["rate"] = X.amount * X.income / 30 + np.abs(X.ratio - 10) / 5 + rng.normal(size=300)
    y = X.income * rng.uniform(0.1, 0.4) - X.rate - X.ratio / 10 + rng.normal(size=300)
    X = X.astype({"income": "Int64"})
    X.loc[rng.random(300) < 0.2, ["income", "ratio"]] = np.nan
    model = LGBMClassifier(n_estimators=15, verbose=-1, n_jobs=1).fit(X, y > y.median())
    domain = Domain(
        [("income", "rate"), ("amount", "rate"), ("ratio", "rate")],
        mutable=["income", "amount"],
        formulas={"ratio": "round(10 * amount / (income + 1) - 0.499)"},
        mechanisms={"rate": "curve"},
        levers={
            "income": Lever("up", high=int(rng.integers(6, 21)), step=1, fill=0.2),
            "amount": Lever(step=1),
        },
    )
    rows = X[X.income.isna() & ~model.predict(X)].head(5)
    exact = Explainer(model, X, domain, desired=True).prescribe_many(rows)
    listed = Explainer(model, X, domain, desired=True)
    with patch("acbfi.problem.Problem.provable", lambda self, X: np.zeros(len(X), bool)):
        listed = listed.prescribe_many(rows)
    assert [plan.status for plan in exact] == [plan.status for plan in listed]
    assert [plan.bound for plan in exact] == pytest.approx([plan.bound for plan in listed])
    assert {plan.status for plan in exact} <= {"optimal", "infeasible"}


rng = np.random.default_rng(0)
LOANS = pd.DataFrame({"income": rng.integers(5, 61, 400) * 100.0, "debt": rng.integers(0, 21, 400) * 100.0})
LOANS["spare"] = LOANS.income - LOANS.debt
LOANS.loc[:40, ["income", "spare"]] = np.nan
DOMAIN = Domain(
    mutable=["income", "debt"],
    formulas={"spare": "income - debt"},
    levers={"income": Lever("down", step=100, max_change=200, weight=5, fill=1), "debt": Lever(step=100)},
    labels={"income": Label("your income", format=",.0f")},
)
THIN = {"income": None, "debt": 1000.0, "spare": None}
# The score is what is spare, and -500 if that is missing.
LINE = make_pipeline(SimpleImputer(strategy="constant", fill_value=-500), LinearRegression()).fit(
    LOANS, LOANS.spare.fillna(-500)
)


def spare(rows):
    return rows.spare.fillna(-500)


def lender(model=LINE, domain=DOMAIN, background=LOANS, **settings):
    return Explainer(model, background, domain, desired=(1350, None), **settings)


@pytest.mark.parametrize("safeguards", [True, False])
@pytest.mark.parametrize("model", [LINE, spare])
def test_a_plan_says_which_true_values_would_do(model, safeguards):
    plan = lender(model, safeguards=safeguards).prescribe(THIN)
    assert (plan.status, plan.cost, plan.surcharge, plan.cautions) == ("optimal", 1, 0, [])
    assert (plan.actions, plan.downstream) == ({"income": 2400}, {"spare": 1400})
    assert plan.ranges == {"income": (2400, 6000)}
    assert plan.instructions == ["State your income, if it is at least 2,400."]
    assert plan.message.startswith(plan.instructions[0]) and "at least 2,400" in plan._repr_html_()


@pytest.mark.parametrize("income_helps", [1, -1])
def test_improve_fills_a_gap_whichever_way_the_trend_runs(income_helps):
    target = (income_helps * (LOANS.income - 3000)).fillna(-4000)
    model = make_pipeline(SimpleImputer(add_indicator=True), LinearRegression()).fit(
        LOANS[["income"]], target
    )
    domain = Domain(mutable=["income"], levers={"income": Lever(step=100, fill=1)})
    plan = lender(model, domain, LOANS[["income"]]).improve({"income": None})
    assert (plan.status, plan.actions) == ("best", {"income": 6000 if income_helps > 0 else 500})
    assert plan.surcharge == 0 and "most people don't have" in plan.cautions[0]


@pytest.mark.parametrize("model", [LINE, spare])
def test_a_plan_that_counts_on_an_uncommon_value_says_how_uncommon(model, tmp_path):
    domain = replace(DOMAIN, mutable=["income"], levers={"income": DOMAIN.levers["income"]})
    explainer, goals = lender(model, domain), [1350, 3950, 4450]
    plans = explainer.prescribe_many([THIN] * 3, threshold=goals)
    assert plans.to_frame().n_cautions.tolist() == [0, 1, 1]
    for plan, goal in zip(plans[1:], goals[1:], strict=True):
        share = int(re.search(r"your income .* about (\d+)%", plan.cautions[0])[1]) / 100
        assert share == pytest.approx((LOANS.income.dropna() - 1000 >= goal).mean(), abs=0.01)
        assert plan.cautions[0] in plan.message
    plans.save(tmp_path / "plans.jsonl")
    assert Plans.load(tmp_path / "plans.jsonl")[2].cautions == plans[2].cautions
    known = explainer.prescribe(THIN, threshold=3950, levers={"income": Lever(values=[5500])})
    bare = lender(model, domain, safeguards=False).prescribe(THIN, threshold=3950)
    for plan in (known, bare, explainer.what_if(THIN, {"income": 2400})):
        assert plan.success and not plan.cautions


def test_the_general_search_fills_a_gap_beside_other_actions():
    fine = replace(DOMAIN, levers={"income": Lever(step=1, high=2000, fill=1), "debt": Lever(step=1)})
    plan = lender(spare, fine, safeguards=False).prescribe(THIN)
    assert plan.status == "found" and plan.actions == {"income": 2000, "debt": 650}
    assert lender(LINE, fine, safeguards=False).prescribe(THIN).actions["income"] == 2000


def test_the_true_values_that_would_do_hold_in_every_version_of_the_graph():
    X = LOANS.drop(columns="spare").assign(rate=LOANS.debt / 2 + LOANS.income.fillna(0) / 10)
    X["rate"] += np.random.default_rng(1).normal(0, 400, len(X))
    domain = Domain(
        [("debt", "rate"), ("income", "rate")],
        mutable=["income", "debt"],
        levers={"income": Lever(step=10, fill=1), "debt": Lever(values=[0])},
    )
    row = {"income": None, "debt": 1000, "rate": 900}
    settings = {"domain": domain, "background": X}
    alone = lender(lambda rows: rows.income.fillna(0) - rows.rate, **settings).prescribe(row)
    assert alone.ranges == {"income": (2250, 6000)} and not alone.downstream
    explainer = lender(
        lambda rows: rows.income.fillna(0) - rows.rate, **settings, policy={"paid": "debt == 0"}
    )
    plan = explainer.prescribe(row)
    low, high = plan.ranges["income"]
    short, enough = (explainer.what_if(row, {"debt": 0, "income": income}) for income in (low - 10, low))
    assert high == 6000 and short.success and short.confidence < 1 == enough.confidence


def test_a_stated_value_is_never_overshot():
    def narrow(rows):
        return 2000 * (rows.income == 3000)

    assert lender(narrow, tolerance=np.inf).prescribe(THIN).actions == {"income": 3000}


def test_limits_for_one_call_and_alternatives():
    explainer = lender()
    assert explainer.prescribe(THIN, exclude=["income"]).status == "infeasible"
    known = explainer.prescribe(THIN, levers={"income": Lever(values=[2000])})
    assert known.actions == {"income": 2000, "debt": 600} and "if it is 2,000" in known.message
    both = lender(lambda rows: np.fmax(rows.spare, 1500 - rows.debt)).alternatives(THIN)
    assert [list(plan.actions) for plan in both] == [["income"], ["debt"]]
    for method in ("igbs", "untargeted", "wachter", "shap"):
        assert "income" not in explainer.prescribe(THIN, method).actions


def test_what_if():
    explainer = lender()
    plan = explainer.what_if(THIN, {"income": 5050})
    assert (plan.status, plan.cost, plan.downstream) == ("found", 1, {"spare": 4050})
    assert explainer.what_if(THIN, {"income": 900}).status == "not_found"
    with pytest.raises(ValueError, match="its bounds are"):
        explainer.what_if(THIN, {"income": 10**6})
    with pytest.raises(ValueError, match="may only go down"):
        explainer.what_if(LOANS.iloc[50], {"income": 6000})


def test_many_people_and_the_best_score():
    explainer = lender()
    tried = explainer.what_if_many([THIN, THIN | {"debt": 2000}], {"income": "3000 + 0 * debt"})
    assert [(plan.success, plan.cost) for plan in tried] == [(True, 1), (False, 1)]
    assert "has no value" in explainer.what_if_many([THIN], {"income": "income + 100"})[0].message
    best = explainer.improve(THIN, budget=1)
    assert (best.status, best.actions) == ("best", {"income": 6000})
    assert explainer.improve(THIN, budget=0.9).status == "infeasible"
    each = explainer.prescribe_many([THIN, THIN], threshold=[50, 2050])
    assert [plan.actions for plan in each] == [{"income": 1100}, {"income": 3100}]


def test_an_infeasible_says_that_filling_a_gap_would_help():
    closed = replace(DOMAIN, levers={"income": Lever(step=100)})
    for model in (LINE, spare):
        plan = lender(model, closed).prescribe(THIN)
        assert (
            plan.status == "infeasible"
            and "Lever(fill=) allows: stating 'your income' as 2,400" in plan.message
        )
        assert lender(model, closed).prescribe(THIN, levers={"income": Lever(fill=2)}).cost == 2
    assert "fill=" not in lender(lambda rows: rows.debt / 10, closed).prescribe(THIN).message


@pytest.mark.parametrize("gap", [np.nan, CODE])
def test_records_schedules_reports_and_the_widget(gap, tmp_path):
    income = replace(DOMAIN.levers["income"], high=2000, per_period=10, codes=[CODE])
    domain = replace(DOMAIN, levers={"income": income, "debt": Lever(step=100, per_period=100)})
    explainer, row = lender(domain=domain, background=LOANS.fillna({"income": gap})), THIN | {"income": gap}
    plans = explainer.prescribe_many([row, dict(LOANS.iloc[60])])
    assert plans[0] == explainer.prescribe(row) and plans[0].actions == {"income": 2000, "debt": 600}
    plans.save(tmp_path / "plans.jsonl")
    stored = Plans.load(tmp_path / "plans.jsonl")
    assert stored == plans and stored[0].instructions[0] == "State your income, if it is 2,000."
    assert explainer.verify(stored).iloc[0][["holds", "mismatch"]].tolist() == [True, ""]
    unfilled = replace(domain, levers={"income": replace(income, fill=None)})
    assert "can't be acted on" in lender(domain=unfilled).verify(stored).reason.iloc[0]

    schedule = explainer.schedule(row)
    assert (schedule.status, schedule.periods) == ("optimal", 4)
    assert "tate your income, if it is 2,000, in period 4" in schedule.message
    assert schedule.steps.spare.iloc[-1] == 1400
    assert "State your income" in explainer.report(row, periods=6).html
    assert explainer.features.fill.fillna(0).tolist() == [1, 0, 0]
    assert "missing" in str(plots.waterfall(explainer.prescribe(THIN)).get_yticklabels()) and plots.schedule(
        schedule
    )

    widget = explainer.explore(row)
    widget.best.click()
    assert widget.actions == plans[0].actions and "✓" in widget.readout.value
    widget.reset.click()
    assert widget.actions == {}
    widget.controls["income"].value = 1500
    widget.locks["income"].value = True
    widget.best.click()
    assert widget.actions == {"income": 1500, "debt": 100}


def test_a_schedule_where_every_lever_has_a_whole_pace():
    domain = Domain(immutable=[], levers=dict.fromkeys(["income", "debt"], Lever(per_period=100, fill=1)))
    explainer = lender(lambda rows: rows.income.fillna(0), domain, LOANS.drop(columns="spare"))
    schedule = explainer.schedule(THIN)
    assert (schedule.periods, list(schedule.plan.actions)) == (0, ["income"])


def test_a_schedule_states_a_value_early_if_a_rule_needs_it_on_the_way():
    domain = replace(
        DOMAIN,
        levers={"income": Lever(step=100, fill=1), "debt": Lever(step=100, per_period=200)},
        rules=["debt <= 0.5 * income"],
    )
    schedule = lender(lambda rows: rows.debt, domain, safeguards=False).schedule(THIN)
    assert (schedule.status, schedule.periods) == ("optimal", 2)
    assert schedule.plan.actions == {"income": 2800, "debt": 1400}
    assert (schedule.steps.debt <= 0.5 * schedule.steps.income)[1:].all()


def test_a_rule_and_a_policy_read_the_stated_value():
    ruled = replace(DOMAIN, rules=["income >= 3 * debt", "income <= before(income)"])
    assert lender(domain=ruled).prescribe(THIN).actions == {"income": 3000}
    plan = lender(policy={"earns": "income >= 4100", "has spare": "spare > 0"}).prescribe(THIN)
    assert (plan.status, plan.actions) == ("optimal", {"income": 4100})
    assert plan.diagnosis.reason_table().actionable.iloc[0]


def test_a_label_that_can_be_stated_and_never_changed():
    X = pd.DataFrame({"home": pd.Series(["own", "rent", "family", None] * 10, dtype="category")})
    model = LGBMClassifier(min_child_samples=1, min_data_per_group=1, cat_smooth=0, verbose=-1, n_jobs=1)
    domain = Domain(mutable=["home"], levers={"home": Lever(fill=0.5, max_change=0)})
    explainer = Explainer(model.fit(X, X.home.isin(["own", "family"])), X, domain, desired=True)
    plan = explainer.prescribe({"home": None})
    assert plan.status == "optimal" and plan.instructions == ["State home, if it is family or own."]
    assert explainer.prescribe({"home": "rent"}).status == "infeasible"


def test_mistakes():
    with pytest.raises(ValueError, match="immutable, so its Lever can't have 'fill'.*max_change=0"):
        Domain(immutable=["income"], levers={"income": Lever(fill=1)})
    added = Domain(immutable=[], effects={("job", "debt"): -1}, levers={"job": Lever(values=[0, 1], fill=1)})
    with pytest.raises(ValueError, match="no gap to fill"):
        lender(domain=added)
