"""Challengers are honest refits of the same model."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier

from acbfi import make_challengers

library = pytest.importorskip
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(600, 3)), columns=["a", "b", "c"])
Y = (X.a + RNG.logistic(0, 0.7, len(X)) > 0) * 1


class Recorder(BaseEstimator):
    def fit(self, X, y, **options):
        self.given_ = X, y, options
        return self


@pytest.mark.parametrize("kind", ["pandas", "polars", "arrow"])
def test_no_row_comes_twice_and_its_arguments_follow_it(kind):
    ids = np.arange(100)
    table = {
        "pandas": pd.DataFrame,
        "polars": library("polars").DataFrame,
        "arrow": library("pyarrow").table,
    }[kind]
    rows = table({"id": ids, "job": ["rare"] + ["usual"] * 99})
    options = {"groups": list(ids), "base_margin": np.c_[ids, ids], "weights": pd.Series(ids, ids[::-1])}
    for refit in make_challengers(Recorder(), rows, ids * 2, 3, X_val=ids, verbose=0, **options):
        kept, y, given = refit.given_
        kept_ids = np.asarray(kept["id"])
        assert (
            type(kept) is type(rows) and kept_ids[0] == 0 and len(set(kept_ids)) == len(kept_ids) in (50, 51)
        )
        for descendant in (y / 2, given["groups"], given["base_margin"][:, 1], given["weights"]):
            assert np.array_equal(descendant, kept_ids)
        assert given["X_val"] is ids


@pytest.mark.parametrize("cv", [3, PredefinedSplit(np.arange(600) % 3), list(KFold(3).split(X))])
def test_a_search_is_not_fooled_into_memorising(cv):
    search = GridSearchCV(DecisionTreeClassifier(), {"max_depth": [2, None]}, scoring="roc_auc", cv=cv)
    assert [refit.best_params_["max_depth"] for refit in make_challengers(search, X, Y, 3)] == [2, 2, 2]


def test_callbacks_start_afresh():
    xgboost, lightgbm = library("xgboost"), library("lightgbm")
    stopping = xgboost.callback.EarlyStopping(rounds=3, data_name="validation_0", min_delta=1e-6)
    model = xgboost.XGBClassifier(learning_rate=0.1, max_depth=1, n_jobs=1, callbacks=[stopping])
    fit = {"eval_set": [(X[400:], Y[400:])], "verbose": False}
    model.fit(X[:400], Y[:400], **fit)
    assert all(
        10 < refit.best_iteration < 99 for refit in make_challengers(model, X[:400], Y[:400], 2, **fit)
    )

    history = {}
    model = lightgbm.LGBMClassifier(max_depth=1, verbose=-1, n_jobs=1)
    callbacks = [lightgbm.early_stopping(3, verbose=False), lightgbm.record_evaluation(history)]
    fit = {"eval_set": [(X[400:], Y[400:])], "callbacks": callbacks}
    model.fit(X[:400], Y[:400], **fit)
    before = repr(history)
    assert all(
        10 < refit.best_iteration_ < 99 for refit in make_challengers(model, X[:400], Y[:400], 2, **fit)
    )
    assert repr(history) == before


def test_catboost_keeps_its_categories():
    rows = X.assign(job=np.where(Y, "clerk", "nurse"))

    def catboost(**options):
        return library("catboost").CatBoostClassifier(
            5, verbose=0, allow_writing_files=False, thread_count=1, **options
        )

    for model in (
        catboost(cat_features=["job"], random_seed=3).fit(rows, Y),
        catboost().fit(rows, Y, cat_features=["job"]),
        make_pipeline(FunctionTransformer(), catboost(cat_features=["job"])).fit(rows, Y),
    ):
        first, second = (refit.predict_proba(rows)[:, 1] for refit in make_challengers(model, rows, Y, 2))
        assert np.array_equal(first > 0.5, Y) and not np.array_equal(first, second)


def test_a_frozen_model_is_an_error_but_a_frozen_step_is_not():
    frozen = FrozenEstimator(LogisticRegression().fit(X, Y))
    calibrated = CalibratedClassifierCV(frozen)
    for model in (
        len,
        frozen,
        calibrated,
        make_pipeline(StandardScaler(), calibrated),
        VotingClassifier([("a", frozen)]),
    ):
        with pytest.raises(TypeError, match="can't be refitted"):
            make_challengers(model, X, Y)
    model = make_pipeline(FrozenEstimator(StandardScaler().fit(X)), LogisticRegression())
    first, second = make_challengers(model, X, Y, 2)
    assert not np.array_equal(first[-1].coef_, second[-1].coef_)


@pytest.mark.parametrize("in_pipeline", [False, True])
def test_catboosts_cut_off_is_kept(in_pipeline):
    rows = np.random.default_rng(0).normal(size=(60, 2))
    final = pytest.importorskip("catboost").CatBoostClassifier(3, verbose=0, allow_writing_files=False)
    model = (make_pipeline(final) if in_pipeline else final).fit(rows, (rows[:, 0] > 0) * 1)
    final.set_probability_threshold(0.8)
    (challenger,) = make_challengers(model, rows, (rows[:, 0] > 0) * 1, n=1)
    assert (challenger[-1] if in_pipeline else challenger).get_probability_threshold() == pytest.approx(0.8)
