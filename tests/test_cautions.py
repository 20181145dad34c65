"""A plan's cautions and room are true, and reach the records, tables and report."""

import itertools
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.tree import DecisionTreeClassifier
from test_handing_over import text_of
from test_records import reloaded
from test_safeguards import make_case

from acbfi import Domain, Explainer, Lever, Plans, plots

FIXTURE = Path(__file__).parent / "fixtures" / "plans_v3_safeguards.jsonl"
X = pd.DataFrame(itertools.product(range(101), range(0, 101, 10)), columns=["income", "savings"])
# A pocket, a ledge and a plateau in income, and a ledge in savings.
APPROVED = (X.income >= 70) | X.income.between(30, 40) | X.income.between(55, 56) | (X.savings == 90)
TREE = DecisionTreeClassifier().fit(X, APPROVED)
LEVERS = {"income": Lever(max_change=12), "savings": Lever("up", step=1, max_change=12)}
ROWS = pd.DataFrame({"income": [45, 62, 53, 10], "savings": 0}, ["trend", "neither", "overshoot", "no plan"])


def explainer_for(**options):
    return Explainer(TREE, X, Domain(immutable=[], levers=LEVERS), desired=True, max_levers=1, **options)


@pytest.fixture(scope="module")
def plans():
    return explainer_for().prescribe_many(ROWS)


def test_the_tables_show_which_plans_have_cautions(plans):
    assert plans.to_frame().n_cautions.tolist() == [len(plan.cautions) for plan in plans] == [1, 0, 1, 0]
    assert "trend" in plans[0].cautions[0] and "income" in plans[0].cautions[0]
    assert "overshoot" in plans[2].cautions[0] and "2 have cautions" in repr(plans)
    page = plans._repr_html_()
    assert "against the trend in income" in page and "little room to overshoot" in page
    assert "caution" not in plans[[1, 3]]._repr_html_()
    assert plans.audit(by=list("ppqq")).with_plan.tolist() == [1, 0.5]
    for plan in plans[:3]:
        assert all(each in plan.message and each in text_of(plan._repr_html_()) for each in plan.cautions)
        assert plots.waterfall(plan, ax=Figure().subplots()).patches


def test_records_and_pickles_keep_the_cautions(plans, tmp_path):
    for copy in (reloaded(plans, tmp_path / "plans"), pickle.loads(pickle.dumps(plans)), Plans.load(FIXTURE)):
        assert [plan.cautions for plan in copy] == [plan.cautions for plan in plans]
        assert explainer_for().verify(copy).holds.tolist() == [True, True, True, False]
        assert explainer_for(tolerance=0.25).verify(copy).holds.tolist() == [True, True, False, False]
    _, first, *_ = map(json.loads, (tmp_path / "plans").read_text("utf-8").splitlines())
    assert (first["surcharge"], first["cautions"]) == (2, {"trend": ["income"], "overshoot": False})
    Plans.load(FIXTURE).save(tmp_path / "plans")
    assert (tmp_path / "plans").read_text("utf-8") == FIXTURE.read_text("utf-8")


@pytest.mark.parametrize(
    "options, stored",
    [
        ({}, (3, True, 0.25, True)),
        ({"tolerance": 0.25}, (3, True, 0.25, False)),
        ({"safeguards": False}, (2, None, 0, None)),
    ],
)
def test_records_store_the_setting(options, stored, tmp_path):
    reloaded(explainer_for(**options).prescribe_many(ROWS), tmp_path / "plans")
    header = json.loads((tmp_path / "plans").read_text("utf-8").splitlines()[0])
    assert (
        header["version"],
        *map(header["settings"].get, ["safeguards", "tolerance", "gives_way"]),
    ) == stored


@pytest.mark.parametrize(
    "old, new, complaint",
    [
        ('"gives_way": true', '"gives_way": "no"', "line 1: 'gives_way'"),
        ('"surcharge": 2.0', '"surcharge": null', "line 2: 'surcharge'"),
        ('"trend": ["income"]', '"trend": ["savings"]', "line 2.*'savings'"),
        ('"overshoot": true', '"overshoot": 1', "line 4: 'overshoot'"),
        ('"cautions"', '"caution"', "line 2: It lacks 'cautions'"),
    ],
)
def test_a_corrupt_caution_is_refused(old, new, complaint, tmp_path):
    (tmp_path / "plans").write_text(FIXTURE.read_text("utf-8").replace(old, new, 1), "utf-8")
    with pytest.raises(ValueError, match=complaint):
        Plans.load(tmp_path / "plans")


def test_a_plan_is_worded_with_its_room_and_the_value_that_it_is_scored_at(plans):
    assert [plan.instructions for plan in plans[:3]] == [
        ["Lower income from 45 to between 33 and 40."],
        ["Raise income from 62 to between 70 and 74."],
        ["Raise income from 53 to between 55 and 56."],
    ]
    for plan in plans[:3]:
        assert plan.message.startswith(plan.instructions[0])
        assert f"These figures are for income at {plan.actions['income']}." in plan.message


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_the_ranges_of_default_plans_hold_by_brute_force(seed, opaque):
    _, world, model, domain, goal, meets = make_case(seed)
    if opaque:
        model, goal = (lambda rows: meets(rows) * 1), (1, None)
    rows = world.X[~meets(world.X)].head(6)
    for i, plan in enumerate(
        Explainer(model, world.X, domain, desired=goal, max_levers=2).prescribe_many(rows)
    ):
        if not plan.success:
            continue
        proved = "was tried at" not in plan.slack
        assert proved == ("spot-checked" not in plan.message) and (proved or opaque)
        spans = [
            span
            if isinstance(span, list)
            else range(span[0], span[1] + 1, 1 if proved or name == "flag" else 3)
            for name, span in plan.ranges.items()
        ]
        if proved or len(spans) == 1:
            tried = [dict(zip(plan.ranges, values, strict=True)) for values in itertools.product(*spans)]
            after, cost = world.play(rows.iloc[[i]], tried)
            assert plan.actions in tried and meets(after).all() and np.isfinite(cost).all()


@pytest.mark.parametrize("opaque", [False, True])
def test_a_hole_between_the_steps_is_never_said_to_hold(opaque):
    tree = DecisionTreeClassifier().fit(X, X.income.between(30, 39) & (X.income != 33))
    model, desired = (lambda rows: tree.predict(rows) * 1, (1, None)) if opaque else (tree, True)
    domain = Domain(mutable=["income"], levers={"income": Lever(step=6, low=0, high=96)})
    plan = Explainer(model, X, domain, desired=desired).prescribe({"income": 0, "savings": 0})
    assert plan.ranges == {"income": (30, 36 if opaque else 30)}
    assert ("spot-checked" in plan.message, bool(plan.cautions)) == (opaque, not opaque)


@pytest.mark.parametrize("step, least, most", [(1, 57.5, 10_000), (0.01, 57.5, 100), (1, 58, 100)])
def test_printing_a_plan_asks_little_of_a_model_that_cant_be_read(step, least, most):
    asked, wide = [], pd.DataFrame(np.random.default_rng(0).uniform(0, 100, (200, 3)))

    def capped(rows):
        asked.append(len(rows))
        return rows.clip(upper=20).sum(axis=1)

    domain = Domain(immutable=[], levers=dict.fromkeys(wide, Lever(step=step)))
    plan = Explainer(capped, wide, domain, desired=(least, None)).prescribe(dict.fromkeys(wide, 10.0))
    asked.clear()
    assert len(plan.actions) == 3 and ("or more" if most > 100 else "overshooting") in repr(plan)
    assert plan._repr_html_() and sum(asked) <= most and len(asked) <= 40


def test_the_report_shows_each_plans_cautions(plans):
    explainer, row = explainer_for(), {"income": 45, "savings": 80}
    choices = explainer.alternatives(row)
    parts = text_of(explainer.report(row).html).split("Other ways to get there")
    parts += [text_of(explainer.report(plans[2].row, periods=periods).html) for periods in (None, 3)]
    assert choices[1].cautions and "That figure is for income at 55" in parts[2]
    for plan, part in zip([*choices, plans[2], plans[2]], parts, strict=True):
        assert part.count("Take care") == len(plan.cautions) and all(each in part for each in plan.cautions)
    assert "Take care" not in explainer.report(plans[1].row).html
