"""A survival model's score is its own chance of the event by the horizon."""

import json

import numpy as np
import pandas as pd
import pytest
from checks import SIGNAL, X, check_kept, check_plans, explain
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sksurv.ensemble import GradientBoostingSurvivalAnalysis, RandomSurvivalForest
from sksurv.linear_model import CoxnetSurvivalAnalysis, CoxPHSurvivalAnalysis, IPCRidge
from sksurv.metrics import as_concordance_index_ipcw_scorer
from sksurv.preprocessing import OneHotEncoder
from sksurv.util import Surv

from acbfi import durability, make_challengers

TIMES = np.random.default_rng(1).exponential(6 * np.exp(SIGNAL)).round() + 1
OUTCOMES = Surv.from_arrays(TIMES < 15, np.minimum(TIMES, 15))
JOBS = X.assign(job=pd.Categorical(np.resize(["cook", "nurse", "pilot"], len(X))), ward=X.index % 2)
GOAL = {"desired": (None, 0.25), "horizon": 5.5}


def is_low(model, horizon=5.5):
    return lambda rows: np.array([1 - f(horizon) for f in model.predict_survival_function(rows)]) <= 0.25


def test_a_cox_model_from_end_to_end(tmp_path):
    model = make_pipeline(OneHotEncoder(), CoxPHSurvivalAnalysis()).fit(JOBS, OUTCOMES)
    explainer = explain(model, JOBS, **GOAL)
    stored = check_kept(explainer, check_plans(explainer, is_low(model), JOBS), tmp_path)
    header = json.loads((tmp_path / "plans.jsonl").read_text().splitlines()[0])
    assert (header["version"], header["goal"]["horizon"]) == (3, 5.5)
    assert "the chance of the event by time 5.5" in repr(explainer)

    later = explain(model, JOBS, desired=(None, 0.25), horizon=14).verify(stored)
    assert not later.holds.any() and not later.model_changed.any()
    challengers = make_challengers(model, JOBS, OUTCOMES, n=2)
    kept = np.mean([is_low(each)(stored.counterfactuals) for each in challengers])
    assert durability(stored, challengers) == kept
    assert (
        durability(
            explain(model, JOBS, **GOAL, challengers=challengers).prescribe_many(JOBS[:5]), challengers
        )
        == 1
    )

    model.fit(JOBS[:150], OUTCOMES[:150])
    assert explainer.verify(stored).model_changed.all()
    check_plans(explainer, is_low(model), JOBS, people=1)


def test_boosting_in_single_precision_inside_a_search():
    single = X.astype({"debt": "float32"})
    boosting = as_concordance_index_ipcw_scorer(
        GradientBoostingSurvivalAnalysis(n_estimators=9, learning_rate=1)
    )
    search = GridSearchCV(boosting, {}, scoring=lambda *_: 0, cv=2).fit(single, OUTCOMES)
    check_plans(explain(search, single, **GOAL), is_low(search.best_estimator_), single, people=2)


def test_any_other_survival_function_gets_the_general_search():
    class Exponential:
        def predict_survival_function(self, rows):
            return [
                lambda time, rate=rate: np.exp(-rate * time) for rate in np.exp(rows.debt - rows.pay / 10)
            ]

    forest = RandomSurvivalForest(3, min_samples_leaf=15, random_state=0).fit(X, OUTCOMES)
    assert "RandomSurvivalForest isn't one of" in repr(explain(forest, **GOAL))
    for model in forest, Exponential():
        plans = check_plans(explain(model, **GOAL), is_low(model), search="general", people=1)
        assert not explain(model, **GOAL | {"horizon": 9}).verify(plans).model_changed.any()


def test_mistakes():
    cox, lines = CoxPHSurvivalAnalysis().fit(X, OUTCOMES), LinearRegression().fit(X, TIMES)
    for model, options, match in [
        (cox, {"horizon": None}, "Give Explainer a horizon"),
        (make_pipeline(cox), {"horizon": None}, "Give Explainer a horizon"),
        (cox, {"horizon": 15.5}, "past the model's follow-up, whose times run from 1 to 15"),
        (cox, {"horizon": 0.5}, "before the model's follow-up, whose times run from 1 to 15"),
        *((cox, {"horizon": odd}, "must be a time above 0") for odd in (0, -1, np.inf, np.nan, "10", True)),
        *((cox, {"desired": odd}, "an interval of chances") for odd in (0, (None, 10), (-1, None))),
        (CoxPHSurvivalAnalysis(), {}, "not fitted"),
        (CoxnetSurvivalAnalysis().fit(X, OUTCOMES), {}, "fit_baseline_model"),
        (GradientBoostingSurvivalAnalysis(loss="squared", n_estimators=1).fit(X, OUTCOMES), {}, "coxph"),
        (IPCRidge().fit(X, OUTCOMES), {}, "no survival function"),
        (lines, {}, "only for a survival model"),
    ]:
        with pytest.raises((TypeError, ValueError), match=match):
            explain(model, **GOAL | options)
    with pytest.raises(ValueError, match="must be a probability"):
        explain(cox, **GOAL).prescribe(X[:1], threshold=10)


def fitted(name, arguments, **options):
    fitter = getattr(pytest.importorskip("lifelines"), name)(**arguments)
    data = JOBS if "formula" in options else X
    return fitter.fit(data.assign(T=OUTCOMES["time"], E=OUTCOMES["event"]), "T", "E", **options), data


def fitter_is_low(fitter):
    def meets(rows):
        curves = fitter.predict_survival_function(rows.reset_index(drop=True), times=[5.5]).loc[:5.5]
        return 1 - curves.iloc[-1].sort_index() <= 0.25

    return meets


SPLINES = {"baseline_estimation_method": "spline", "n_baseline_knots": 2}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "arguments", "options", "search"),
    [
        ("CoxPHFitter", {}, {}, "exact"),
        ("CoxPHFitter", SPLINES, {}, "exact"),
        ("CoxPHFitter", {}, {"formula": "pay * C(ward) + debt + bs(age, df=4)", "strata": "job"}, "exact"),
        ("CoxPHFitter", {}, {"formula": "pay + debt", "strata": ["job", "ward"]}, "general"),
        ("WeibullAFTFitter", {}, {}, "general"),
        ("AalenAdditiveFitter", {"coef_penalizer": 1}, {}, "general"),
    ],
)
def test_lifelines(name, arguments, options, search, tmp_path):
    fitter, data = fitted(name, arguments, **options)
    explainer = explain(fitter, data, **GOAL)
    plans = check_plans(explainer, fitter_is_low(fitter), data, search)
    if "bs(" in options.get("formula", ""):
        check_kept(explainer, plans, tmp_path)
        assert explainer.features.kind["ward"] != "integer"


def test_mistakes_with_lifelines():
    cox, _ = fitted("CoxPHFitter", {})
    lifelines = pytest.importorskip("lifelines")
    for model, background, options, match in [
        (cox, X, {"horizon": None}, "Give Explainer a horizon"),
        (cox, X, {"horizon": 16}, "past the model's follow-up"),
        (cox, X, {"horizon": 0.5}, "before the model's follow-up"),
        (cox, X.assign(T=TIMES), {}, "'T', which the model predicts"),
        (cox, X[["pay", "debt"]], {}, "the background lacks.*age"),
        (lifelines.CoxPHFitter(), X, {}, "not fitted"),
        (lifelines.KaplanMeierFitter().fit(TIMES), X, {}, "no survival function for each row"),
    ]:
        with pytest.raises((TypeError, ValueError), match=match):
            explain(model, background, **GOAL | options)
    with pytest.raises(TypeError, match="Fit your own variants"):
        make_challengers(cox, X, TIMES)

    explainer = explain(cox, **GOAL)
    plans = explainer.prescribe_many(X[:5])
    cox.fit(X.assign(T=OUTCOMES["time"], E=OUTCOMES["event"])[:150], "T", "E")
    check_plans(explainer, fitter_is_low(cox), people=1)
    assert explainer.verify(plans).model_changed.all()
    across, data = fitted("CoxPHFitter", {}, formula="debt + I(pay - pay.mean())")
    with pytest.raises(ValueError, match="reads other rows"):
        explain(across, data, **GOAL)


@pytest.mark.parametrize(("short", "arguments"), [(0, {}), (1, {}), (1, SPLINES)])
def test_a_stratum_that_was_not_followed_to_the_horizon(short, arguments):
    data = JOBS.drop(columns="job")
    times = np.minimum(TIMES, np.where(data.ward == short, 4, 15))
    cox = pytest.importorskip("lifelines").CoxPHFitter(**arguments)
    cox.fit(data.assign(T=times, E=times == TIMES), "T", "E", strata=["ward"])
    explainer = explain(cox, data, **GOAL)
    plans = explainer.prescribe_many(data[:8]).to_frame()
    assert (plans.status == "invalid_row").equals(data.ward[:8] == short)
    with pytest.raises(ValueError, match="follow-up of its stratum ends before"):
        explainer.prescribe(data.iloc[short])
    check_plans(explainer, fitter_is_low(cox), data[data.ward != short], people=1)


def test_a_formula_does_not_take_a_new_label_for_an_old_one(recwarn):
    data = JOBS.astype({"job": str})
    cox = pytest.importorskip("lifelines").CoxPHFitter()
    cox.fit(data.assign(T=OUTCOMES["time"], E=OUTCOMES["event"]), "T", "E", formula="pay + debt + job")
    explainer = explain(cox, data, **GOAL)
    recwarn.clear()
    with pytest.raises(ValueError, match="'job' is 'Cook', which the background never had"):
        explainer.prescribe(data[:1].assign(job="Cook"))
    assert len(recwarn) == 1  # our own, which suggests the label that was meant
    assert "Explainer for CoxPHFitter" in repr(explainer)
