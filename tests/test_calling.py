"""Every kind of model is asked as its user would ask it, and a row's verdict doesn't depend on its batch."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.covariance import EllipticEnvelope
from sklearn.ensemble import IsolationForest, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import LinearSVC, OneClassSVM

from acbfi import Domain, Explainer
from acbfi.models.goal import goal_of
from acbfi.models.model import judge_rows
from acbfi.models.validation import labels_of, model_of
from acbfi.table.schema import read_rows, schema_of

library = pytest.importorskip
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.integers(0, 20, (300, 3)).astype(float), columns=["a", "b", "c"])
MERIT = X.a - X.b + RNG.logistic(0, 2, len(X))
Y, GRADE = (MERIT > 0) * 1, pd.Series(np.digitize(MERIT, [-4, 4]))
JOBS = X.assign(job=pd.Categorical(np.where(MERIT + RNG.normal(0, 5, len(X)) > 0, "clerk", "nurse")))
TURNED = X[["c", "b", "a"]]


def judged(estimator, desired, threshold=None, rows=X):
    model = pickle.loads(pickle.dumps(model_of(estimator, goal_of(desired, threshold), rows)))
    return model.judge(rows)


def check(verdict, score, met):
    assert np.allclose(verdict.score, score, atol=1e-6) and np.array_equal(verdict.met, met)
    assert 0 < verdict.met.mean() < 1


def judge_frame(estimator, goal, background, rows):
    read = read_rows(schema_of(background, Domain()), rows)
    return judge_rows([model_of(estimator, goal, background)], read.schema, read.X)[0]


def test_anything_with_predict_proba_is_a_classifier():
    inner = LogisticRegression().fit(X, np.where(Y, "yes", "no"))
    p = inner.predict_proba(X)[:, 1]
    for methods in ({}, {"predict": inner.predict}):
        model = SimpleNamespace(predict_proba=inner.predict_proba, **methods)
        check(judged(model, 0), 1 - p, p <= 0.5)
        check(judged(model, 1, 0.8), p, p >= 0.8)
        assert labels_of(model, X) == [0, 1]
        with pytest.raises(ValueError, match="desired=0, threshold="):
            judged(model, (None, 0.3))
    strict = SimpleNamespace(predict_proba=lambda F: inner.predict_proba(F)[:, 1], predict=lambda F: F.a > 15)
    check(model_of(strict, goal_of(1), X).judge(X), p, X.a > 15)


@pytest.mark.filterwarnings("ignore")
def test_scorecards_and_ebms():
    optbinning, glassbox = library("optbinning"), library("interpret.glassbox")
    card = optbinning.Scorecard(optbinning.BinningProcess(list(X)), LogisticRegression())
    ebm = glassbox.ExplainableBoostingClassifier(max_rounds=20, outer_bags=1, interactions=0, n_jobs=1)
    for model, rows in [(card, X), (ebm, X.to_numpy())]:
        with pytest.raises(ValueError, match="not fitted"):
            judged(model, 0)
        model.fit(rows, Y)
        check(judged(model, 0), model.predict_proba(rows)[:, 0], model.predict(rows) == 0)
    card = optbinning.Scorecard(optbinning.BinningProcess(list(X)), LinearRegression()).fit(X, MERIT)
    check(judged(card, (1, None)), card.predict(X), card.predict(X) >= 1)


def test_any_of_several_classes_with_ties():
    forest = RandomForestClassifier(2, random_state=0).fit(X, np.array(list("ABC"))[GRADE])
    p = forest.predict_proba(X)
    assert ((p[:, 1] == p[:, 2]) & (p[:, 1] > 0)).any()
    check(judged(forest, "B"), p[:, 1], forest.predict(X) == "B")
    check(judged(forest, {"C", "A"}), p[:, 0] + p[:, 2], forest.predict(X) != "B")
    check(judged(forest, {"C", "B"}, 0.9), 1 - p[:, 0], p[:, 0] <= 0.1)
    for desired, match in [(set(), "one or more"), (set("ABC"), "every one"), ({"A", "D"}, "Unknown label")]:
        with pytest.raises(ValueError, match=match):
            judged(forest, desired)


def test_a_function_may_give_a_matrix_of_probabilities():
    inner = LogisticRegression().fit(X, GRADE)
    p = inner.predict_proba(X)
    check(judged(inner.predict_proba, 2), p[:, 2], inner.predict(X) == 2)

    def named(rows):
        return pd.DataFrame(inner.predict_proba(rows), columns=["low", "mid", "high"])

    row = X[p[:, 0] > 0.9].iloc[0]
    plan = Explainer(named, X, Domain(immutable=["c"]), desired={"mid", "high"}, threshold=0.8).prescribe(row)
    assert named(plan.counterfactual).low.item() <= 0.2 and "chance of 'high' or 'mid'" in str(plan)
    assert labels_of(named, X) == ["low", "mid", "high"] and labels_of(lambda rows: rows.a, X) == []


@pytest.mark.parametrize(
    "detector",
    [
        IsolationForest(n_estimators=10),
        OneClassSVM(),
        LocalOutlierFactor(novelty=True, contamination=0.2),
        EllipticEnvelope(),
    ],
)
def test_outlier_detectors(detector):
    model = make_pipeline(StandardScaler(), detector).fit(X)
    check(judged(model, 1, rows=TURNED), 1 / (1 + np.exp(-model.decision_function(X))), model.predict(X) == 1)
    check(judged(model, (1, None)), model.predict(X), model.predict(X) == 1)


@pytest.mark.parametrize(
    "objective", ["binary:logistic", "binary:logitraw", "multi:softmax", "reg:squarederror"]
)
def test_native_xgboost_from_a_file(objective, tmp_path):
    xgboost = library("xgboost")
    kind = xgboost.XGBRegressor if objective.startswith("reg") else xgboost.XGBClassifier
    target = GRADE if objective.startswith("multi") else Y
    fitted = kind(n_estimators=5, objective=objective, enable_categorical=True, n_jobs=1).fit(JOBS, target)
    fitted.get_booster().save_model(tmp_path / "model.json")
    booster, rows = xgboost.Booster(model_file=tmp_path / "model.json"), JOBS.iloc[:, ::-1]
    if kind is xgboost.XGBRegressor:
        check(judged(booster, (0.5, None), rows=rows), fitted.predict(JOBS), fitted.predict(JOBS) >= 0.5)
    elif objective.endswith("raw"):
        margin = fitted.predict(JOBS, output_margin=True)
        check(judged(booster, 1, rows=rows), 1 / (1 + np.exp(-margin)), margin > 0)
    else:
        check(judged(booster, 1, rows=rows), fitted.predict_proba(JOBS)[:, 1], fitted.predict(JOBS) == 1)


@pytest.mark.parametrize("target", [Y, GRADE, MERIT])
def test_native_lightgbm_from_a_file(target):
    lightgbm = library("lightgbm")
    kind = lightgbm.LGBMRegressor if target is MERIT else lightgbm.LGBMClassifier
    for trained, rows in [(JOBS, JOBS.iloc[:, ::-1]), (X.to_numpy(), X)]:
        fitted = kind(n_estimators=10, verbose=-1, n_jobs=1).fit(trained, target)
        booster = lightgbm.Booster(model_str=fitted.booster_.model_to_string())
        output = fitted.booster_.predict(trained)
        if target is MERIT:
            check(judged(booster, (0, None), rows=rows), output, output >= 0)
        else:
            p = np.column_stack([1 - output, output]) if target is Y else output
            check(judged(booster, 1, rows=rows), p[:, 1], p.argmax(axis=1) == 1)


def test_statsmodels_results():
    sm, formulas = library("statsmodels.api"), library("statsmodels.formula.api")
    design = sm.add_constant(X)
    for results, trained, rows in [
        (sm.Logit(Y, design).fit(disp=0), design, TURNED),
        (sm.Logit(Y, design).fit(disp=0), design, design),
        (sm.Probit(Y.to_numpy(), design.to_numpy()).fit(disp=0), design.to_numpy(), X),
        (sm.GLM(Y, X, sm.families.Binomial()).fit(), X, TURNED),
        (formulas.logit("y ~ a + np.log1p(b) + job", JOBS.assign(y=Y)).fit(disp=0), JOBS, JOBS),
    ]:
        p = results.predict(trained)
        check(judged(results, 0, 0.7, rows), 1 - p, p <= 0.3)
        check(judged(results, (None, 0.3), rows=rows), p, p <= 0.3)
    line = sm.OLS(MERIT, design).fit()
    check(judged(line, (2, None)), line.fittedvalues, line.fittedvalues >= 2)
    for model, match in [(line, r"desired=\(low, high\)"), (line.model, "not fitted")]:
        with pytest.raises(ValueError, match=match):
            judged(model, 1)


def test_a_margin_is_not_called_a_probability():
    raw = library("xgboost").XGBClassifier(n_estimators=10, objective="binary:logitraw", n_jobs=1)
    for model in (raw.fit(X, Y), LinearSVC().fit(X, Y)):
        plan = Explainer(model, X, Domain(immutable=[]), desired=1).prescribe({"a": 2, "b": 15, "c": 3})
        assert (
            model.predict(plan.counterfactual)[0] == 1 and 0 < plan.score_before < 0.5 < plan.score_after < 1
        )
        assert "chance" not in str(plan) and "score for outcome 1" in str(plan)
        with pytest.raises(ValueError, match="A threshold needs"):
            judged(model, 1, 0.7)


@pytest.mark.parametrize("level", [lambda model: model, lambda model: model[-1]])
def test_predict_replaced_at_any_level_has_the_last_word(level):
    model = make_pipeline(FunctionTransformer(), LogisticRegression()).fit(X, Y)
    usual = level(model).predict
    level(model).predict = lambda rows: np.where(rows.c == 99, 0, usual(rows))
    known, rows = model_of(model, goal_of(1), X), pd.DataFrame({"a": 19.0, "b": 0.0, "c": [9.0, 99.0]})
    assert known.overridden and not known.argmax_guaranteed
    assert known.judge(rows, final=False).met.tolist() == known.judge(rows).met.tolist() == [True, False]


def test_a_score_on_the_cut_off_is_settled_alone_and_a_forests_is_not(monkeypatch):
    def wobbly(rows):
        return rows.a + (1e-14 if len(rows) > 1 else -1e-14)

    assert np.array_equal(judge_frame(wobbly, goal_of((7, None)), X, X).met, X.a > 7)
    model = model_of(RandomForestClassifier(2, random_state=0).fit(X, Y), goal_of(1, 0.5), X)
    calls, usual = [], RandomForestClassifier.predict_proba
    monkeypatch.setattr(
        RandomForestClassifier, "predict_proba", lambda *args: calls.append(1) or usual(*args)
    )
    assert (model.judge(X).score == 0.5).sum() > 5 and len(calls) == 1


def test_each_row_is_scored_in_the_dtypes_that_it_would_have_alone():
    background = pd.DataFrame(
        {
            "n": np.int8([1, 2, 3]),
            "flag": [True, False, True],
            "job": pd.Categorical(list("aba")),
            "x": [0.5, 1, 2],
        }
    )
    odd = [
        {},
        {"n": None},
        {"n": 0.1},
        {"n": 2.5},
        {"flag": None},
        {"job": "y"},
        {"job": "z"},
        {"job": None},
        {},
    ]
    rows = pd.DataFrame([background.iloc[0].to_dict() | change for change in odd])

    def dtypes(frame):
        return np.full(len(frame), hash(repr(frame.dtypes.tolist())) % 10**6)

    alone = [
        judge_frame(dtypes, goal_of((0, None)), background, rows[i : i + 1]).score[0] for i in rows.index
    ]
    assert judge_frame(dtypes, goal_of((0, None)), background, rows).score.tolist() == alone
    assert len(set(alone)) >= 5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("traceable", "most_calls"), [(True, 6), (False, 400)])
def test_many_refusals_cost_a_bounded_number_of_calls(traceable, most_calls):
    calls = []

    def slack(rows):
        calls.append(len(rows))
        if not traceable and (rows.a <= rows.b).any():
            raise ArithmeticError
        return np.log(rows.a - rows.b).to_frame("slack")

    fine = X.a > X.b
    model = make_pipeline(FunctionTransformer(slack), StandardScaler(), LinearRegression()).fit(
        X[fine], MERIT[fine]
    )
    expected = model.predict(X[fine])
    calls.clear()
    score = judge_frame(model, goal_of((5, None)), X[fine], X).score
    assert np.isnan(score[~fine]).all() and np.allclose(score[fine], expected) and len(calls) <= most_calls


def test_an_explainer_takes_native_models():
    xgboost, lightgbm, sm = library("xgboost"), library("lightgbm"), library("statsmodels.api")
    first = xgboost.train({"objective": "binary:logistic", "nthread": 1}, xgboost.DMatrix(X, Y), 5)
    second = lightgbm.train(
        {"objective": "binary", "verbose": -1, "num_threads": 1}, lightgbm.Dataset(X, Y), 10
    )
    third = sm.Logit(Y, sm.add_constant(X)).fit(disp=0)
    for model, probability in [
        (first, lambda rows: first.predict(xgboost.DMatrix(rows))),
        (second, second.predict),
        (third, lambda rows: third.predict(sm.add_constant(rows, has_constant="add"))),
    ]:
        plan = Explainer(model, X, Domain(immutable=["c"]), desired=1, threshold=0.7).prescribe(
            {"a": 2, "b": 15, "c": 3}
        )
        assert plan.actions and probability(plan.counterfactual).item() >= 0.7
