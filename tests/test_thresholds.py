"""A threshold on a call gives what an explainer with that threshold gives. Brute force is in test_improve.py."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import LinearSVC

from acbfi import Domain, Explainer, Label, Lever, Plans, durability, plots

pytestmark = pytest.mark.filterwarnings("ignore")
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.integers(0, 30, (400, 3)), columns=[*"abc"])
SIGNAL = (X - 15) @ [0.12, -0.1, 0.05] + RNG.logistic(size=400)
Y = (SIGNAL > 0) * 1
DOMAIN = Domain(immutable=[], levers={"a": Lever(max_change=9, per_period=2)})
RISK = Domain(immutable=[], labels={Label.SCORE: Label("10-year risk", format=".0%", complement=True)})
LINEAR = LogisticRegression().fit(X, Y)


def forest(y=Y):
    return RandomForestClassifier(10, min_samples_leaf=4, random_state=0).fit(X, y)


CASES = {
    "forest": lambda: (forest(), {"desired": 1}),
    "first class": lambda: (LINEAR, {"desired": 0, "threshold": 0.6}),
    "two of three classes": lambda: (forest(np.digitize(SIGNAL, [-1, 1])), {"desired": {1, 2}}),
    "isotonic": lambda: (
        CalibratedClassifierCV(LogisticRegression(), method="isotonic", ensemble=False).fit(X, Y),
        {"desired": 1},
    ),
    "challenger and policy": lambda: (
        forest(),
        {"desired": 1, "challengers": [LINEAR], "policy": {"c": "c <= 22"}},
    ),
    "unreadable": lambda: (KNeighborsClassifier(9).fit(X, Y), {"desired": 1}),
    "regressor": lambda: (GradientBoostingRegressor(n_estimators=15).fit(X, SIGNAL), {"desired": (None, 0)}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_row_gets_what_an_explainer_with_its_threshold_gives(case):
    model, goal = CASES[case]()
    explainer = pickle.loads(pickle.dumps(Explainer(model, X, DOMAIN, **goal)))
    rows, thresholds = X.iloc[[0, 1, 2, 3, 4, 0, 0, 5]], np.array([0.5, 0.75, 1.0, 0.75, 0.5, 0.75, 0.5, 1.0])
    plans = explainer.prescribe_many(rows, threshold=thresholds)
    for value in set(thresholds):
        own = {"desired": (None, value)} if case == "regressor" else {"threshold": value}
        expected = Explainer(model, X, DOMAIN, **goal | own).prescribe_many(rows[thresholds == value])
        for plan, other in zip(plans[thresholds == value], expected, strict=True):
            assert repr(plan).startswith(repr(other)) and plan.threshold == value
    assert plans[1] == explainer.prescribe(rows.iloc[1], threshold=0.75)
    assert explainer.verify(plans).holds.tolist() == [plan.success for plan in plans]


@pytest.fixture(scope="module")
def explainer():
    return Explainer(LINEAR, X, DOMAIN, desired=1)


def test_every_call_takes_it(explainer):
    row, other = X.iloc[3], Explainer(LINEAR, X, DOMAIN, desired=1, threshold=0.97)
    for call in ("prescribe", "alternatives", "schedule", "diagnose", "report"):
        assert str(getattr(explainer, call)(row, threshold=0.97)) == str(getattr(other, call)(row))
    assert explainer.what_if(row, {"c": 20}, threshold=0.97).message == other.what_if(row, {"c": 20}).message
    assert explainer.explore(row, threshold=0.97).readout.value == other.explore(row).readout.value
    assert repr(explainer.diagnose_many(X[:9], threshold=0.97)) == repr(other.diagnose_many(X[:9]))
    schedules = explainer.schedule_many(X[3:5], threshold=[0.97, 0.6])
    assert repr(schedules[0]) == repr(other.schedule(row)) and schedules[1].plan.threshold == 0.6
    beams = explainer.prescribe_many(X[3:5], "igbs", threshold=[0.97, 0.6])
    assert beams[0].actions == other.prescribe(row, "igbs").actions


def test_records_keep_each_rows_own(explainer, tmp_path):
    thresholds = pd.Series(np.linspace(0.6, 0.9, 6))
    plans = explainer.prescribe_many(X[:6], threshold=thresholds[::-1], n_jobs=2, chunk_size=2)
    plans.save(path := tmp_path / "plans.jsonl")
    assert [json.loads(line)["threshold"] for line in path.read_text().splitlines()[1:]] == list(thresholds)
    loaded = Plans.load(path)
    assert loaded == plans != explainer.prescribe_many(X[:6], threshold=thresholds + 1e-9)
    assert loaded.to_frame().threshold.equals(thresholds.rename("threshold"))
    assert explainer.verify(loaded).holds.all() and durability(loaded, [LINEAR]) == 1
    assert not explainer.verify(loaded, threshold=0.9999).holds.any()
    path.write_text(path.read_text().replace('"threshold":0.9', '"threshold": 0.9').replace(": 0.9,", ": 9,"))
    with pytest.raises(ValueError, match="line 7"):
        Plans.load(path)


def test_a_bad_threshold_spoils_only_its_row(explainer):
    plans = explainer.prescribe_many(X[:4], threshold=[0.7, np.nan, 70, None])
    assert [plan.status == "invalid_row" for plan in plans] == [False, True, True, True]
    assert "probability above 0 and at most 1, not 70" in plans[2].message


@pytest.mark.parametrize(
    "threshold, complaint",
    [
        ([0.7, 0.8], "has 2 numbers, but there are 3 rows"),
        (pd.Series([0.7] * 3, [0, 1, 9]), "no entry for 2"),
        ([70, 80, 90], "probability"),
        (1.5, "probability"),
        ("high", "probability"),
        ({0: 0.7}, "one for each row"),
    ],
)
def test_thresholds_that_dont_suit_are_refused(explainer, threshold, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        explainer.prescribe_many(X[:3], threshold=threshold)


def test_goals_that_have_no_threshold_say_so():
    with pytest.raises(ValueError, match="has two"):
        Explainer(lambda rows: rows.a, X, DOMAIN, desired=(3, 9)).prescribe(X.iloc[0], threshold=4)
    with pytest.raises(ValueError, match="Calibrate"):
        Explainer(LinearSVC().fit(X, Y), X, DOMAIN, desired=1).prescribe(X.iloc[0], threshold=0.7)


def test_the_complement_reads_as_a_risk_everywhere(tmp_path):
    RISK.save(tmp_path / "domain.toml")
    explainer = Explainer(LINEAR, X, Domain.load(tmp_path / "domain.toml"), desired=1, threshold=0.9)
    row = {"a": 10, "b": 20, "c": 15}
    plan = explainer.prescribe(row)
    now = f"{1 - plan.score_before:.0%}"
    plan.save(tmp_path / "plan.jsonl")
    texts = [
        plan.message,
        Plans.load(tmp_path / "plan.jsonl")._repr_html_(),
        repr(plan.diagnosis),
        explainer.report(row).html,
        explainer.explore(row).readout.value,
        explainer.schedule(row).message,
        explainer.schedule_many(pd.DataFrame([row]))._repr_html_(),
    ]
    for text in texts:
        assert now in text and "risk" in text and f" {plan.score_before:.0%}" not in text
    assert "The target is at most 10%" in texts[3] and "points lower on average" in texts[2]
    assert "risk to be at most 90%" in explainer.prescribe(row, threshold=0.1).message
    assert plots.waterfall(plan).xaxis_inverted()
    with pytest.raises(ValueError, match=r"Label\.SCORE"):
        Domain(labels={"a": Label(complement=True)})
