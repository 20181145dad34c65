"""Inputs for which a recourse tool can quietly give a wrong plan. The real model checks every answer."""

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from plans_check import methods, prescribe, same
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Lever

pytestmark = methods
rng = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "pay": rng.normal(50, 12, 300).round(1),
        "debt": rng.integers(0, 40, 300),
        "age": rng.uniform(20, 70, 300),
    }
)
merit = (X.pay - 50) / 12 - (X.debt - 20) / 12 + rng.normal(0, 0.3, 300)
y, low, high = (merit > 0).astype(int), X.loc[merit.sort_values().index[30]], X.loc[merit.idxmax()]
job = pd.Series(rng.choice(["clerk", "cook", "nurse", "pilot"], 300))


def forest():
    return RandomForestClassifier(10, max_depth=5, random_state=0)


SPLITTERS = [
    DecisionTreeClassifier(),
    XGBClassifier(n_estimators=5),
    LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1),
    HistGradientBoostingClassifier(max_iter=5),
    make_pipeline(StandardScaler(), XGBClassifier(n_estimators=5)),
    make_pipeline(MinMaxScaler(), DecisionTreeClassifier()),
]


@pytest.mark.parametrize("model", SPLITTERS)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("sides", [(0.12, 0.1268), (0.11, 0.13), (0.29, 0.3)])
def test_steps_on_and_near_a_split(method, model, dtype, sides):
    data = pd.DataFrame({"dti": [0, *sides, 0.5] * 30}, dtype=dtype)
    model.fit(data, [0, 0, 1, 1] * 30)
    grid = pd.DataFrame({"dti": np.arange(51) / 100}, dtype=dtype)
    for desired, start in [(1, 0), (0, 0.5)]:
        explainer = Explainer(
            model, data, Domain(immutable=[], levers={"dti": Lever(step=0.01)}), desired=desired
        )
        plan = prescribe(explainer, {"dti": start}, method, desired)
        printed = float(str(plan.actions["dti"]))
        assert str(printed).removesuffix(".0") in str(plan)
        assert model.predict(pd.DataFrame({"dti": [printed]}, dtype=dtype)) == desired
        nearest = np.flatnonzero(model.predict(grid) == desired)[desired - 1] / 100
        assert printed == nearest if method == "auto" else abs(printed - start) >= abs(nearest - start)


@pytest.mark.parametrize("options", [{"early_stopping_rounds": 2}, {"base_score": 0.9}])
def test_xgboost_rounds_and_offset(method, options):
    model = XGBClassifier(n_estimators=20, learning_rate=1, **options)
    model.fit(X[:200], y[:200], eval_set=[(X[200:], y[200:])], verbose=False)
    assert "base_score" in options or model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    plan = prescribe(Explainer(model, X, Domain(immutable=[]), desired=1), low, method)
    assert plan.score_after == model.predict_proba(plan.counterfactual)[0, 1]


def test_sparse_output_in_front_of_xgboost(method):
    data = X.assign(job=job, debt=X.debt % 5 - 2)
    prepare = make_column_transformer((OneHotEncoder(), ["job"]), remainder="passthrough", sparse_threshold=1)
    model = make_pipeline(prepare, XGBClassifier(n_estimators=10)).fit(data, data.debt == 0)
    assert prepare.sparse_output_
    plan = prescribe(
        Explainer(model, data, Domain(immutable=[]), desired=1), data[data.debt == -2].head(1), method
    )
    assert plan.actions == {"debt": 0}


@pytest.mark.parametrize("desired", [0, 1])
def test_a_tied_vote(method, desired):
    data = pd.DataFrame({"x": [0, 1, 2] * 4})
    model = RandomForestClassifier(2, bootstrap=False).fit(data, [0, 0, 1, 0, 1, 1] * 2)
    assert model.predict_proba(data)[1, 1] == 0.5 and model.predict(data)[1] == 0
    explainer = Explainer(model, data, Domain(immutable=[]), desired=desired)
    assert prescribe(explainer, {"x": 2 - 2 * desired}, method, desired).actions == {"x": 1 + desired}
    assert (explainer.prescribe({"x": 1}, method).status == "already_met") == (desired == 0)


@pytest.mark.parametrize("threshold", [0.3, 0.7])
@pytest.mark.parametrize("desired", [0, 1])
@pytest.mark.parametrize("wrapped", [False, True])
def test_cut_offs(method, threshold, desired, wrapped):
    model = (CalibratedClassifierCV(forest(), cv=2) if wrapped else LogisticRegression()).fit(X, y)
    explainer = Explainer(model, X, Domain(immutable=[]), desired=desired, threshold=threshold)
    plan = explainer.prescribe(low if desired else high, method)
    assert plan.status == ("optimal" if method == "auto" else "found")
    assert plan.score_after == pytest.approx(model.predict_proba(plan.counterfactual)[0, desired])
    assert plan.score_before < threshold <= plan.score_after


@pytest.mark.parametrize("threshold", [0.1, 0.9])
def test_a_wrapper_with_its_own_cut_off(method, threshold):
    model = FixedThresholdClassifier(LogisticRegression(), threshold=threshold).fit(X, y)
    plan = prescribe(Explainer(model, X, Domain(immutable=[]), desired=1), low, method)
    assert plan.score_after >= threshold


@pytest.mark.parametrize(
    "bad, good", [("bad", "good"), ("risky", "fine"), (2, 1), (1, 2), (False, True), (True, False)]
)
def test_labels_are_looked_up(method, bad, good):
    model = forest().fit(X, np.where(y, good, bad))
    plan = prescribe(Explainer(model, X, Domain(immutable=[]), desired=good), low, method, good)
    assert plan.score_after == model.predict_proba(plan.counterfactual)[0, list(model.classes_).index(good)]


def test_three_classes(method):
    model = forest().fit(X, pd.qcut(merit, 3, labels=["poor", "fair", "good"]))
    for desired in ("fair", "good"):
        prescribe(Explainer(model, X, Domain(immutable=[]), desired=desired), low, method, desired)


def test_untouched_cells_come_back_bit_for_bit(method):
    data = X.assign(visits=np.r_[101.33, rng.integers(0, 99, 299)], count=rng.integers(0, 9, 300))
    model = forest().fit(data, y)
    domain = Domain(immutable=["age"], levers={"visits": Lever(weight=99), "count": Lever(weight=99)})
    row = {**low, "age": 41.123456789012345, "visits": 101.33, "count": 2.5}
    plan = prescribe(Explainer(model, data, domain, desired=1), row, method)
    assert set(plan.actions) <= {"pay", "debt"} and not plan.downstream
    assert plan.counterfactual.iloc[0].to_dict() == row | plan.actions


def test_columns_are_matched_by_name(method):
    explainer, rows = Explainer(forest().fit(X, y), X, Domain(immutable=[]), desired=1), X[y == 0].head(3)
    jumbled = rows.assign(id=["a", "b", "c"]).iloc[:, ::-1]
    for i, plan in enumerate(explainer.prescribe_many(jumbled, method)):
        assert same(plan, prescribe(explainer, rows.iloc[i], method))
        assert same(plan, explainer.prescribe(jumbled.iloc[i], method))


def test_a_batch_equals_its_single_calls(method):
    explainer = Explainer(forest().fit(X, y), X, Domain([("debt", "pay")], immutable=[]), desired=1)
    rows = X.loc[[high.name, low.name, low.name, *X.index[:9]]].set_axis([7, 7, 3] * 4)
    plans = explainer.prescribe_many(rows, method)
    assert plans[0].status == "already_met" and plans[1].actions
    assert plans.to_frame().index.equals(rows.index)
    assert all(same(plan, explainer.prescribe(rows.iloc[[i]], method)) for i, plan in enumerate(plans))


@pytest.mark.parametrize("final", [forest(), LogisticRegression()])
def test_limits_hold_in_the_users_units(method, final):
    model = make_pipeline(StandardScaler(), final).fit(X, (X.pay > 52) & (X.debt < 20))
    levers = {"pay": Lever(direction="up", low=45, high=60), "debt": Lever(direction="down", low=5, high=30)}
    explainer = Explainer(model, X, Domain(immutable=["age"], levers=levers), desired=1)
    for pay, debt in [(20, 39), (44, 25), (46, 39), (61, 39), (20, 4)]:
        plan = prescribe(explainer, {"pay": pay, "debt": debt, "age": 40}, method)
        assert "pay" not in plan.actions or max(pay, 45) <= plan.actions["pay"] <= 60
        assert "debt" not in plan.actions or 5 <= plan.actions["debt"] <= min(debt, 30)
        assert not plan.downstream


@pytest.mark.parametrize("model", [forest(), LogisticRegression(max_iter=500), XGBClassifier(n_estimators=5)])
@pytest.mark.parametrize(
    "options", [{}, {"drop_first": True, "dtype": int}, {"prefix": "", "prefix_sep": ""}]
)
@pytest.mark.parametrize("start, best", [("cook", "clerk"), ("clerk", "pilot")])
def test_dummies_act_as_one_feature(method, model, options, start, best):
    data = pd.get_dummies(X.assign(job=job), **options)
    dummies = list(data.columns[3:])
    domain = Domain(immutable=list(X), one_hot={"job": dummies} if "prefix" in options else {})
    explainer = Explainer(model.fit(data, job == best), data, domain, desired=1)
    plan = prescribe(explainer, data[job == start].head(1), method)
    assert list(plan.actions) == ["job"] and plan.cost == 1
    assert plan.counterfactual[dummies].equals(
        data[job == best].head(1)[dummies].set_axis(plan.counterfactual.index)
    )


@pytest.mark.parametrize("model", [LinearRegression(), RandomForestRegressor(10, random_state=0)])
def test_a_small_target_keeps_its_precision(method, model):
    model.fit(X, 0.05 + merit / 1000)
    plan = Explainer(model, X, Domain(immutable=[]), desired=(0.050123, None)).prescribe(low, method)
    assert plan.status == ("optimal" if method == "auto" else "found")
    assert plan.score_before < 0.050123 <= plan.score_after
    assert plan.score_after == pytest.approx(model.predict(plan.counterfactual)[0], rel=1e-14)
