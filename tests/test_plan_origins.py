"""Wording, ranges and `verify`, for actions against the graph, listed values and edited records."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeClassifier

from acbfi import Domain, Explainer, Lever, Plans

ROW = {"a": 10, "b": 85}


@pytest.fixture(scope="module")
def explainer():
    "As `a` rises, `b` falls one for one."
    X = pd.DataFrame({"a": range(101), "b": range(100, -1, -1)})
    domain = Domain([("a", "b")], immutable=[], mechanisms={"b": lambda rows: -rows.a})
    return Explainer(lambda rows: np.minimum(rows.a - 55, rows.b - 80), X, domain, desired=(0, None))


@pytest.mark.parametrize(
    ("b", "phrase"),
    [
        (84, "raise b to 84 (it is 85 now, and the other changes alone would take it to 40)."),
        (85, "hold b at 85 (the other changes alone would take it to 40)."),
        (90, "raise b from 85 to 90."),
        (30, "lower b from 85 to 30."),
    ],
)
def test_the_verb_goes_by_where_the_graph_would_have_left_the_lever(explainer, b, phrase):
    plan = explainer.what_if(ROW, {"a": 55, "b": b})
    assert phrase in plan.message and phrase in pickle.loads(pickle.dumps(plan)).message


@pytest.mark.parametrize(("b", "verb"), [(84, "raise b to"), (85, "hold b at")])
def test_a_range_against_the_graph_runs_away_from_it(explainer, b, verb):
    plan = explainer.what_if(ROW, {"a": 55, "b": b})
    assert plan.ranges["b"] == (80, 100) and f"{verb} 80 or more" in plan.slack
    checked = explainer.verify(plan)
    assert checked.holds.all() and checked.mismatch.eq("").all()


@pytest.mark.parametrize("readable", [True, False])
@pytest.mark.parametrize("dtype", [int, float])
@pytest.mark.parametrize(("hole", "span"), [((42, 48), (40, 40)), ((52, 53), (40, 50)), ((70, 80), (40, 60))])
def test_a_range_holds_between_listed_values(readable, dtype, hole, span):
    X = pd.DataFrame({"a": np.arange(100, dtype=dtype)})
    tree = DecisionTreeClassifier().fit(X, (X.a >= 39) & ~X.a.between(*hole))
    model, desired = (tree, True) if readable else (tree.predict, (1, None))
    domain = Domain(mutable=["a"], levers={"a": Lever(values=[20, 40, 50, 60])})
    assert Explainer(model, X, domain, desired=desired).what_if({"a": 20}, {"a": 40}).ranges == {"a": span}


def test_a_range_stops_before_a_code():
    X = pd.DataFrame({"a": range(30)})
    domain = Domain(mutable=["a"], levers={"a": Lever(codes=[20])})
    plan = Explainer(lambda rows: rows.a, X, domain, desired=(10, None)).prescribe({"a": 0})
    assert plan.ranges == {"a": (10, 19)} and "between 10 and 19" in plan.slack


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"cost": 0.1}, "cost"),
        ({"score_after": 9.0}, "score after"),
        ({"score_before": 9.0, "cost": None}, "score before and cost"),
        ({"downstream": {"b": 99}}, "'b'"),
        ({"downstream": {}}, "'b'"),
    ],
)
def test_verify_says_what_a_records_actions_dont_give(tmp_path, edit, named):
    X = pd.DataFrame({"a": range(50), "b": range(0, 100, 2)})
    domain = Domain([("a", "b")], mutable=["a"], indirect=["b"], levers={"a": Lever(max_change=15)})
    explainer, path = Explainer(lambda rows: rows.b, X, domain, desired=(60, None)), tmp_path / "plans.jsonl"
    plans = explainer.prescribe_many(X.iloc[[20, 21, 0, 40]])
    assert [plan.status for plan in plans] == ["optimal", "optimal", "infeasible", "already_met"]
    plans.save(path)
    header, first, *rest = path.read_text().splitlines()
    path.write_text("\n".join([header, json.dumps(json.loads(first) | edit), *rest]))
    checked = explainer.verify(Plans.load(path))
    assert checked.mismatch.tolist() == [f"Its actions don't give the stored {named}.", "", "", ""]


def test_the_widget_mends_a_broken_rule_that_a_locked_action_makes_worse():
    X = pd.DataFrame({"a": range(30), "b": range(30)})
    domain = Domain(immutable=[], rules=["a + b <= 10"])
    widget = Explainer(lambda rows: rows.a, X, domain, desired=(8, None)).explore({"a": 5, "b": 10})
    widget.controls["a"].value, widget.locks["a"].value = 9, True
    assert "break the rule" in widget.readout.value
    widget.best.click()
    assert widget.actions == {"a": 9, "b": 6}


def test_the_widget_keeps_to_a_bound_on_a_formula():
    X = pd.DataFrame({"a": range(30), "b": range(29, -1, -1), "gap": range(-29, 30, 2)})
    domain = Domain(immutable=[], formulas={"gap": "a - b"}, levers={"gap": Lever(high=2)})
    widget = Explainer(lambda rows: rows.a, X, domain, desired=(8, None)).explore({"a": 1, "b": 1, "gap": 0})
    widget.controls["a"].value, widget.locks["a"].value = 9, True
    assert "upper bound" in widget.readout.value
    widget.best.click()
    assert widget.actions == {"a": 9, "b": 7}


def test_the_widget_shows_a_lever_that_is_held():
    X = pd.DataFrame({"a": range(21), "b": range(20, -1, -1)})
    domain = Domain([("a", "b")], [], levers={"b": Lever("up")})
    explainer = Explainer(lambda rows: np.minimum(rows.a - 5, rows.b - 20), X, domain, desired=(0, None))
    widget = explainer.explore({"a": 0, "b": 20})
    widget.best.click()
    assert widget.actions == {"a": 5, "b": 20} and "hold b at 20" in widget.readout.value
    widget.controls["a"].value = 3
    assert widget.actions == {"a": 3}


def test_a_stored_plan_against_the_graph_reads_as_it_did(explainer, tmp_path):
    plan = explainer.what_if(ROW, {"a": 55, "b": 84})
    plan.save(tmp_path / "plan.jsonl")
    assert Plans.load(tmp_path / "plan.jsonl")[0].message == plan.message


def test_a_stored_schedule_still_looks_back_to_the_day_that_it_was_made(tmp_path):
    X = pd.DataFrame({"s": range(100)})
    levers, rules = {"s": Lever("up", per_period=6)}, ["s <= before(s) + 25"]
    domain = Domain(mutable=["s"], drift={"s": -2}, levers=levers, rules=rules)
    explainer = Explainer(lambda rows: rows.s, X, domain, desired=(79, None))
    explainer.schedule({"s": 60}).plan.save(tmp_path / "plan.jsonl")
    assert explainer.verify(Plans.load(tmp_path / "plan.jsonl")).holds.all()
