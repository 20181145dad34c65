"""A model is trusted for its class, and one that would mislead is refused."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import xgboost
from catboost import CatBoostRegressor
from sklearn.base import BaseEstimator, RegressorMixin, TransformerMixin
from sklearn.ensemble import VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from acbfi import Domain, Explainer

rng = np.random.default_rng(0)
X = pd.DataFrame({"pay": rng.integers(10, 60, 300), "branch": rng.integers(8, 400, 300)})
y, time = (X.pay > 40) * 1, 70.0 - X.pay
PAY, ROW = Domain(mutable=["pay"]), {"pay": 20, "branch": 7}


def excepted(rows):
    """A single value, which only the bare optimum aims for."""
    return (rows.branch == 7) & (rows.pay == 23)


class OwnPipeline(Pipeline):
    def predict(self, rows):
        return np.where(excepted(rows), 1, super().predict(rows))


class OwnSearch(GridSearchCV):
    def predict(self, rows):
        return np.where(excepted(rows), 1, super().predict(rows))


class OwnStep(TransformerMixin, BaseEstimator):
    def fit(self, rows, y=None):
        return self

    def transform(self, rows):
        return rows.assign(pay=np.where(excepted(rows), 59, rows.pay))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "model",
    [OwnPipeline([("last", DecisionTreeClassifier())]), OwnSearch(DecisionTreeClassifier(), {}, cv=2)],
)
def test_a_subclass_keeps_its_own_predict(model, frozen):
    model.fit(X, y)
    plan = Explainer(
        FrozenEstimator(model) if frozen else model, X, PAY, desired=1, safeguards=False
    ).prescribe(ROW)
    assert plan.actions == {"pay": 23}


@pytest.mark.parametrize(
    "name", ["kept_columns", "acts_like", "column_actions", "get_support", "fit_resample"]
)
def test_an_attribute_earns_a_step_no_trust(name):
    model = make_pipeline(OwnStep(), DecisionTreeClassifier()).fit(X, y)
    setattr(model[0], name, StandardScaler().fit(X) if name == "acts_like" else None)
    explainer = Explainer(model, X, PAY, desired=1, safeguards=False)
    assert "Search: general" in repr(explainer) and explainer.prescribe(ROW).actions == {"pay": 23}


def test_a_name_earns_a_function_or_a_link_no_trust():
    def log(cells):
        return (cells - 40) ** 2 / 1000

    class Logit(sm.families.links.Logit):
        pass

    data = X.assign(y=rng.random(300) < X.pay / 70).astype(int)
    own_link = smf.glm("y ~ pay", data, family=sm.families.Binomial(Logit())).fit()
    for results, why in (
        (smf.logit("y ~ log(pay)", data).fit(disp=0), "each row"),
        (own_link, "your own class"),
    ):
        assert why in repr(Explainer(results, X, PAY, desired=1))


def from_library(module, name, *bases, **members):
    """A stand-in for a class of a library that isn't installed."""
    return type(name, bases, {"__module__": module, **members})


Cox = from_library("xgbse.models", "XGBSEKaplanTree", LinearRegression)


class Forwarding(RegressorMixin, BaseEstimator):
    def __init__(self, inner):
        self.inner = inner

    def predict(self, rows):
        return self.inner.predict(rows)


def boosted_cox():
    return xgboost.XGBRegressor(n_estimators=2, objective="survival:cox", n_jobs=1)


SURVIVAL = {
    "bare": lambda: Cox().fit(X, time),
    "pipeline": lambda: make_pipeline(StandardScaler(), Cox()).fit(X, time),
    "frozen search": lambda: FrozenEstimator(GridSearchCV(Cox(), {}, cv=2).fit(X, time)),
    "voting": lambda: VotingRegressor([("cox", boosted_cox())]).fit(X, time),
    "own wrapper": lambda: Forwarding(make_pipeline(StandardScaler(), Cox()).fit(X, time)),
    "no predict": from_library("pycox.models", "DeepHitSingle"),
    "booster": lambda: boosted_cox().fit(X, time).get_booster(),
    "catboost": lambda: CatBoostRegressor(2, loss_function="Cox", verbose=0, allow_writing_files=False).fit(
        X, time
    ),
    "statsmodels": lambda: sm.PHReg(time + 20 * rng.random(300), X).fit(),
}


@pytest.mark.parametrize("name", SURVIVAL)
def test_survival_models_with_no_known_curves_are_refused(name):
    model = SURVIVAL[name]()
    for horizon in None, 5:
        with pytest.raises(TypeError, match="is a survival model.*Pass a function"):
            Explainer(model, X, PAY, desired=(None, 0.1), horizon=horizon)


def test_a_chance_made_from_a_survival_model_is_taken():
    class Chance(Forwarding):
        def predict(self, rows):
            return 1 - np.exp(-0.1 * self.inner.predict(rows))

    model = Chance(boosted_cox().fit(X, time))
    for each in model, lambda rows: model.predict(rows):
        plan = Explainer(each, X, PAY, desired=(None, 0.1)).prescribe({"pay": 59, "branch": 7})
        assert plan.actions and model.predict(plan.counterfactual) <= 0.1


@pytest.mark.parametrize("members", [{}, {"__call__": lambda self, rows: rows.dim()}])
def test_a_model_of_another_library_is_named(members):
    with pytest.raises(
        (TypeError, ValueError), match=r"keras\.models\.Net.* acbfi supports.*Wrap it in a function"
    ):
        Explainer(from_library("keras.models", "Net", **members)(), X, PAY, desired=(0.5, None))


@pytest.mark.parametrize("term", ["branch", "np.log(branch)", "Q('branch')", "C(branch > 99, Treatment)"])
@pytest.mark.parametrize("removed", [False, True])
def test_a_formula_that_reads_an_absent_column(term, removed):
    results = smf.ols(f"time ~ pay + {term}", X.assign(time=time)).fit()
    if removed:
        results.remove_data()
    with pytest.raises(ValueError, match="formula reads 'branch', which the background lacks"):
        Explainer(results, X[["pay"]], PAY, desired=(None, 20))


def test_an_encoder_inside_the_users_own_wrapper_says_nothing_of_the_columns():
    class Wrapper(Forwarding):
        is_categorical_ = np.array([True, True])

    explainer = Explainer(Wrapper(LogisticRegression().fit(X, y)), X, PAY, desired=(1, None))
    assert "category" not in set(explainer.features.kind)
