"""A record says which model, domain and policy made it, and `verify` says which have changed."""

import json
import pickle
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Label, Lever, Plans
from acbfi.models.fingerprint import content_digest

FIXTURES = Path(__file__).parent / "fixtures"
X = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 2)).round(3), columns=["a", "b"])
Y, OTHER_Y = X.a + X.b > 0, X.a > 0
DOMAIN = Domain(mutable=["a", "b"], levers={"a": Lever("up")}, rules=["a < 9", "b < 9"])
CHANGES = ["model_changed", "challengers_changed", "domain_changed", "policy_changed"]


def models():
    columns = make_column_transformer((StandardScaler(), make_column_selector(dtype_include="number")))
    return [
        make_pipeline(columns, FunctionTransformer(np.tanh), LogisticRegression()),
        RandomForestClassifier(3, random_state=0),
        GradientBoostingClassifier(n_estimators=3, random_state=0),
        HistGradientBoostingClassifier(max_iter=3),
        KNeighborsClassifier(),
        CalibratedClassifierCV(SVC(), method="isotonic", cv=2),
        XGBClassifier(n_estimators=3),
        LGBMClassifier(n_estimators=3, verbose=-1),
        CatBoostClassifier(iterations=3, verbose=False, allow_writing_files=False),
    ]


def changed(explainer, plans):
    """The things that have changed, with a question mark on those that can't be told."""
    flags = explainer.verify(plans)[CHANGES].iloc[0]
    names = {name.removesuffix("_changed"): flag for name, flag in flags.items()}
    return [f"{name}?" if flag is pd.NA else name for name, flag in names.items() if flag is pd.NA or flag]


def test_a_fingerprint_survives_use_and_another_process_but_not_a_refit(tmp_path):
    fitted = [model.fit(X, Y) for model in models()]
    digests = list(map(content_digest, fitted))
    assert None not in digests and len(set(digests)) == len(digests)
    for model in fitted:
        model.predict(X)
    (tmp_path / "models").write_bytes(pickle.dumps(fitted))
    script = (
        "import pickle, sys; from acbfi.models.fingerprint import content_digest;"
        "print(*map(content_digest, pickle.load(open(sys.argv[1], 'rb'))))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, tmp_path / "models"], text=True).split()
        == digests
    )
    for model, digest in zip(fitted, digests, strict=True):
        assert content_digest(model) == digest != content_digest(model.fit(X, OTHER_Y))


def test_verify_says_what_has_changed(tmp_path):
    model, policy = LogisticRegression().fit(X, Y), {"cap": "a <= 2"}

    def today(background=X, domain=DOMAIN, **options):
        return Explainer(model, background, domain, desired=True, **{"policy": policy} | options)

    explainer = today()
    explainer.what_if(X.iloc[0], {"a": 1}).save(tmp_path / "plans")
    stored = Plans.load(tmp_path / "plans")
    assert changed(pickle.loads(pickle.dumps(explainer)), stored) == []
    assert changed(today(X[["b", "a"]][:60], replace(DOMAIN, rules=DOMAIN.rules[::-1])), stored) == []
    assert changed(today(domain=replace(DOMAIN, levers={"a": Lever("up", high=2)})), stored) == ["domain"]
    assert changed(today(policy={"cap": "a <= 3"}), stored) == ["policy"]
    assert changed(today(challengers=[model]), stored) == ["challengers"]
    plan = explainer.what_if(X.iloc[0], {"a": 1})
    model.fit(X, OTHER_Y)
    plan.save(tmp_path / "plans")  # after the refit, but made before it
    assert changed(explainer, Plans.load(tmp_path / "plans")) == ["model"]
    assert changed(explainer, explainer.what_if(X.iloc[0], {"a": 1})) == []


def test_a_function_is_known_by_its_answers():
    model = LogisticRegression().fit(X, Y)

    def over(background, double=lambda rows: 2 * rows.a):
        domain = Domain([("a", "b")], mechanisms={"b": double})
        return Explainer(
            lambda rows: model.predict_proba(rows)[:, 1], background, domain, desired=(0.5, None)
        )

    explainer = over(X)
    plan = explainer.what_if(X.iloc[0], {"a": 1})
    assert changed(over(X[::-1]), plan) == [] and changed(over(X[:60]), plan) == ["model?"]
    assert changed(over(X, lambda rows: 3 * rows.a), plan) == ["domain"]
    model.fit(X, OTHER_Y)
    assert changed(explainer, plan) == ["model"]
    assert changed(explainer, explainer.what_if(X.iloc[0], {"a": 1})) == []


def test_a_record_has_the_time_and_the_labels_but_none_of_the_background(tmp_path):
    background = X.assign(name=[f"person {i}" for i in range(len(X))])
    labels = {"a": Label("savings", "$", categories={-9: "no record"})}
    explainer = Explainer(lambda rows: rows.a, background, replace(DOMAIN, labels=labels), desired=(1, None))
    start = datetime.now(UTC).replace(microsecond=0)
    plan = explainer.what_if({"a": 0, "b": 0, "name": "someone"}, {"a": 1})
    plan.save(tmp_path / "plans")
    text = (tmp_path / "plans").read_text()
    header, record = map(json.loads, text.splitlines())
    assert start <= datetime.fromisoformat(record["provenance"]["time"]) <= datetime.now(UTC)
    assert header["domain"]["levers"] == {"a": {"direction": "up"}}
    assert "person" not in text and not any(f"{value:.3f}" in text for value in X.a if value)
    (tmp_path / "plans").write_text(text.replace(record["provenance"]["time"], "2020-01-01T00:00:00+00:00"))
    (older,) = Plans.load(tmp_path / "plans")
    assert older == plan and older.message == plan.message and older._labelled.settings.labels == labels


@pytest.mark.parametrize("resaved", [False, True])
def test_nothing_is_known_of_what_made_a_version_1_file(resaved, tmp_path):
    plans = Plans.load(FIXTURES / "plans_v1.jsonl")
    if resaved:
        plans.save(tmp_path / "plans")
        plans = Plans.load(tmp_path / "plans")
    explainer = Explainer(lambda rows: rows.rate, plans.counterfactuals[["rate"]][:3], desired=(0, None))
    assert changed(explainer, plans) == ["model?", "challengers?", "domain?", "policy?"]


def test_version_2_stays_readable(tmp_path):
    plans = Plans.load(FIXTURES / "plans_v2.jsonl")
    settings = plans._labelled.settings
    assert [plan.actions for plan in plans] == [{"savings": 500}, {}]
    assert (settings.tolerance, settings.policy) == (np.inf, {"some savings": "savings >= 100"})
    assert settings.labels["savings"].unit == "$" and settings.provenance.models[0].basis == "answers"
    plans.save(tmp_path / "plans")
    assert (tmp_path / "plans").read_text("utf-8") == (FIXTURES / "plans_v2.jsonl").read_text("utf-8")


JOBS = X.assign(job=pd.Categorical(np.resize(list("wxyz"), len(X))))
BY_JOB = (JOBS.a + 2 * (JOBS.job == "w") > 0.5) * 1


def by_job(model, **goal):
    return Explainer(model, JOBS, Domain(mutable=["a"]), **{"desired": 1} | goal)


def catboost(rows=JOBS, labels=BY_JOB):
    return CatBoostClassifier(5, cat_features=["job"], verbose=0, allow_writing_files=False).fit(rows, labels)


class Lender:
    def __init__(self, model, cut_off=0.5):
        self.model, self.cut_off, self.classes_, self.calls = model, cut_off, model.classes_, 0

    def predict_proba(self, rows):
        self.calls += 1
        return self.model.predict_proba(rows[["a", "b"]])

    def predict(self, rows):
        return (self.predict_proba(rows)[:, 1] > self.cut_off) * 1


class WithKnockOut(Lender):
    def predict(self, rows):
        return super().predict(rows) * (rows.a < 100)


def lender(kind=Lender, **options):
    return kind(LogisticRegression().fit(X, BY_JOB), **options)


def cut_at(threshold):
    inner = HistGradientBoostingClassifier(max_iter=3, random_state=0)
    return FixedThresholdClassifier(inner, threshold=threshold).fit(JOBS, BY_JOB)


def formula(slope=0.0):
    results = smf.logit("y ~ b + job", JOBS.assign(y=Y * 1)).fit(disp=0)
    results._results.params[-1] += slope
    return results


PAIRS = {  # No background row tells most of these apart
    "threshold": (lambda: cut_at(0.5), lambda: cut_at(0.500001)),
    "own threshold": (lender, lambda: lender(cut_off=0.500001)),
    "own rule": (lender, lambda: lender(WithKnockOut)),
    "categories": (catboost, lambda: catboost(JOBS.assign(job=JOBS.job.cat.rename_categories(list("zxyw"))))),
    "labels": (catboost, lambda: catboost(labels=BY_JOB.replace(0, -1))),
    "formula": (formula, lambda: formula(1e-12)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_whatever_can_change_an_answer_changes_the_fingerprint(name):
    first, second = PAIRS[name]
    plan = by_job(first()).what_if(JOBS.iloc[0], {"a": 1})
    assert changed(by_job(first()), plan) == [] and changed(by_job(second()), plan) == ["model"]


def test_verify_sees_an_edit_that_the_watch_misses():
    model = RandomForestClassifier(1, bootstrap=False, random_state=0).fit(X, Y)
    explainer = Explainer(model, X, DOMAIN, desired=True)
    row = X[~Y].iloc[[0]]
    plan = explainer.prescribe(row)
    tree = model.estimators_[0]
    tree.tree_.value[tree.apply(plan.counterfactual.to_numpy())] = [1, 0]
    assert changed(explainer, plan) == ["model"] and not explainer.verify(plan).holds.any()
    again = explainer.prescribe(row)
    assert (
        again == Explainer(model, X, DOMAIN, desired=True).prescribe(row) and changed(explainer, again) == []
    )


@pytest.mark.parametrize("make", [catboost, lender, lambda: cut_at(0.5)])
def test_a_record_with_only_the_first_digest_is_compared_on_that(make, tmp_path):
    by_job(make()).what_if(JOBS.iloc[0], {"a": 1}).save(tmp_path / "plans")
    text = (tmp_path / "plans").read_text()
    fingerprint = json.loads(text.splitlines()[0])["models"][0]["fingerprint"]
    (tmp_path / "plans").write_text(text.replace(fingerprint, fingerprint[:64]))
    assert len(fingerprint) > 64 and changed(by_job(make()), Plans.load(tmp_path / "plans")) == []
