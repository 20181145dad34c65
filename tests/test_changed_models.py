"""A model that changes is noticed, and one that is merely used is not."""

import io
from types import SimpleNamespace

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from acbfi.models.fingerprint import watch

X = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=list("abc"))
X["job"] = np.arange(200) % 4
y, other = (X.a + X.b > 0) * 1, (X.c > 0) * 1
library = pytest.importorskip


def scorecard():
    optbinning = library("optbinning")
    return optbinning.Scorecard(optbinning.BinningProcess(list(X)), LogisticRegression())


BOOSTERS = {
    "xgboost": lambda: library("xgboost").XGBClassifier(n_estimators=5, n_jobs=1),
    "catboost": lambda: library("catboost").CatBoostClassifier(5, verbose=0, allow_writing_files=False),
}
MODELS = BOOSTERS | {
    "forest": lambda: make_pipeline(
        make_column_transformer((StandardScaler(), ["a"])), RandomForestClassifier(5)
    ),
    "boosting": lambda: GradientBoostingClassifier(n_estimators=5),
    "histogram": lambda: HistGradientBoostingClassifier(max_iter=5),
    "calibrated": lambda: CalibratedClassifierCV(LogisticRegression(), method="isotonic", cv=2),
    "lightgbm": lambda: library("lightgbm").LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1),
    "ebm": lambda: library("interpret.glassbox").ExplainableBoostingClassifier(
        max_rounds=5, outer_bags=1, interactions=1, n_jobs=1
    ),
    "scorecard": scorecard,
    "encoders": lambda: make_pipeline(
        library("category_encoders").WOEEncoder(cols=["job"]), LogisticRegression()
    ),
    "feature-engine": lambda: make_pipeline(
        library("feature_engine.encoding").MeanEncoder(variables=["job"], ignore_format=True),
        LogisticRegression(),
    ),
}


def round_trip(value):
    file = io.BytesIO()
    joblib.dump(value, file)
    return joblib.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_a_refit_is_noticed_and_use_is_not(name):
    model = MODELS[name]().fit(X, y)
    first = model, watch(model)
    for model, watching in (round_trip(first), first):
        model.predict(X), model.predict_proba(X)
        assert not watching.changed()
        model.fit(X, other)
        assert watching.changed() and round_trip(watching).changed()


@pytest.mark.parametrize("name", BOOSTERS)
def test_trees_loaded_in_place_are_noticed(name, tmp_path):
    model, path = BOOSTERS[name]().fit(X, y), str(tmp_path / "model.json")
    BOOSTERS[name]().fit(X, other).save_model(path)
    watching = watch(model)
    (model.get_booster() if name == "xgboost" else model).load_model(path)
    assert watching.changed()


@pytest.mark.parametrize(
    "change",
    [
        lambda inner: inner.set_params(standardscaler__with_mean=False),
        lambda inner: inner[-1].partial_fit(X.to_numpy(), other),
        lambda inner: inner[-1].coef_.fill(0),
        lambda inner: setattr(inner[0], "transform", np.asarray),
        lambda inner: inner.steps.pop(0),
    ],
)
def test_a_change_deep_inside_is_noticed(change):
    inner = make_pipeline(StandardScaler(), SGDClassifier()).fit(X, y)
    outer = CalibratedClassifierCV(FrozenEstimator(inner)).fit(X, y)
    watches = [watch(outer), watch(SimpleNamespace(predict=outer.predict)), watch(outer.predict_proba)]
    change(inner)
    assert all(watching.changed() for watching in watches)


def test_statsmodels_results_are_watched():
    results = library("statsmodels.formula.api").logit("y ~ a + C(job)", X.assign(y=y)).fit(disp=0)
    watching = watch(results)
    assert len(results.predict(X)) and len(results.bse) and not watching.changed()
    results._results.params[0] += 1
    assert watching.changed()


def test_an_object_that_keeps_a_log_has_not_changed():
    class Logged:
        def __init__(self):
            self.calls, self.log, self.itself = 0, [], self

        def predict(self, rows):
            self.calls += 1
            self.log.append(rows)

    model = Logged()
    watches = [watch(thing) for thing in (model, len, lambda rows: 0, None, "model.pkl", Logged, np)]
    model.predict(X)
    assert not any(watching.changed() for watching in watches)


def test_a_large_array_that_is_rescaled_in_place_is_noticed():
    model = LogisticRegression().fit(np.random.default_rng(0).normal(size=(10, 5000)), [0, 1] * 5)
    watches = [watch(model), watch(lambda rows: model.predict(rows))]
    model.coef_ *= 2
    assert all(watching.changed() for watching in watches)
