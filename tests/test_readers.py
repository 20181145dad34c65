"""Each family's fast copy is the real model, its requirements are sound, and its plans are the best."""

import os
import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from catboost import CatBoostClassifier
from families import FAMILIES
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, SGDClassifier
from test_exactness import check_against_brute_force, make_world

from acbfi import Domain, Explainer
from acbfi.expressions.programs import bounds, compile_terms
from acbfi.expressions.terms import reading

SEEDS = range(int(os.environ.get("ACBFI_SEEDS", 3)))


def surely(copy, X):
    """Which rows the copy's requirements surely accept, and which they surely refuse."""
    accepted, refused = np.ones(len(X), bool), np.zeros(len(X), bool)
    for requirement in copy.requirements:
        margins = requirement.term.inputs()
        program = compile_terms([requirement.term.substituted(lambda key: reading(margins.index(key)))])  # noqa: B023
        centres = np.column_stack([margin(X) for margin in margins])
        tolerances = np.array([margin.tolerance for margin in margins])
        least, most = bounds(program, centres - tolerances, centres + tolerances)
        accepted &= least[:, 0] >= requirement.accept_from
        refused |= most[:, 0] < requirement.reject_below
    return accepted, refused


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, seed):
    rng = np.random.default_rng([seed, *family.encode()])
    world, domain, y = make_world(rng, seed % 2 == 0)[:3]
    text = [name for name in world.X if not pd.api.types.is_numeric_dtype(world.X[name])]
    model, goal, meets = FAMILIES[family](rng, world.X, y, text)
    explainer = Explainer(model, world.X, domain, **goal, max_levers=2, lever_penalty=0.1, safeguards=False)
    assert "Search: exact" in repr(explainer), repr(explainer)

    problem = explainer._problem
    (copy,), X = problem.copies, rng.permuted(np.tile(problem.sample, (4, 1)), axis=0)
    met, (accepted, refused) = meets(problem.schema.frame(X)), surely(copy, X)
    assert copy.knows(problem.schema, X).all() and met[accepted].all() and not met[refused].any()
    assert (accepted | refused).mean() > 0.4  # the rest are ties
    assert np.allclose(copy.judge(X).score, problem.judge(X).score, atol=1e-4)
    if not family.startswith("statsmodels"):  # patsy's formulas can't be pickled
        assert np.array_equal(pickle.loads(pickle.dumps(copy)).judge(X).met, copy.judge(X).met)
    check_against_brute_force(world, explainer, meets, 2, 0.1, people=3)


@pytest.mark.parametrize("threshold", [None, 0.5, 1])
@pytest.mark.parametrize("desired", [0, 1])
def test_a_plateau_is_decided(desired, threshold):
    """The calibrator is 0, then exactly 0.5, then 1. No row on those stretches is left as a near tie."""
    X = pd.DataFrame({"pay": np.repeat(np.arange(30), 2)})
    y = np.r_[[0] * 20, [0, 1] * 10, [1] * 20]
    model = CalibratedClassifierCV(FrozenEstimator(LogisticRegression().fit(X, y)), method="isotonic").fit(
        X, y
    )
    assert (model.predict_proba(X)[20:40] == 0.5).all()
    explainer = Explainer(model, X, Domain(immutable=[]), desired=desired, threshold=threshold)
    met = model.predict_proba(X)[:, desired] >= threshold if threshold else model.predict(X) == desired
    accepted, refused = surely(explainer._problem.copies[0], X.to_numpy(float))
    inside = ~X.pay.isin([9, 10, 19, 20])
    assert np.array_equal(accepted[inside], met[inside]) and np.array_equal(refused[inside], ~met[inside])
    plan = explainer.prescribe({"pay": 0 if desired else 29})
    assert (plan.status, plan.actions) == ("optimal", {"pay": X.pay[met].iloc[desired - 1]})


@pytest.mark.parametrize("named", [True, False])
def test_statsmodels_without_a_formula(named):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"pay": rng.integers(0, 40, 200), "age": rng.integers(20, 60, 200)})
    y, design = (X.pay + rng.logistic(0, 4, 200) > 25) * 1, sm.add_constant(X if named else X.to_numpy())
    results = sm.Logit(y, design).fit(disp=0)
    explainer = Explainer(results, X, Domain(mutable=["pay"]), desired=1, threshold=0.8)
    least = next(pay for pay in range(40) if np.ravel(results.predict([[1, pay, 30]]))[0] >= 0.8)
    assert "Search: exact" in repr(explainer)
    assert explainer.prescribe({"pay": 3, "age": 30}).actions == {"pay": least}


def loans(seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"pay": rng.integers(0, 40, 300), "term": rng.choice([12, 24, 60], 300)})
    X["debt"] = rng.normal(size=300)
    return X, (X.pay + 12 * (X.term == 24) + X.debt + rng.logistic(0, 4, 300) > 28) * 1


def check_least_pay(explainer, row, chance):
    """The plan is proved, and is the least pay at which the model's own `chance` is over a half."""
    rows = row.loc[row.index.repeat(40)].assign(pay=range(40)).reset_index(drop=True)
    plan = explainer.prescribe(row.assign(pay=0))
    assert "Search: exact" in repr(explainer), repr(explainer)
    assert (plan.status, plan.actions) == ("optimal", {"pay": np.argmax(np.asarray(chance(rows)) > 0.5)})


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize(
    "terms", ["C(term) + debt", "C(Q('term'), Helmert) + np.tanh(debt)", "term + np.where(debt > 0, debt, 0)"]
)
def test_formulas_with_levels_and_gaps(terms, gaps):
    X, y = loans()
    X.loc[:: 10 if gaps else 1000, "debt"] = np.nan if gaps else 0
    results = smf.logit(f"y ~ pay + {terms}", X.assign(y=y)).fit(disp=0)
    check_least_pay(Explainer(results, X, Domain(mutable=["pay"]), desired=1), X[1:2], results.predict)
    explainer = Explainer(results, X, Domain(mutable=["term"]), desired=1)
    plan = explainer.prescribe({"pay": 22, "term": 60, "debt": 0.0})
    assert "Search: exact" in repr(explainer) and ("C(" not in terms or plan.actions == {"term": 24})


@pytest.mark.parametrize("dtype", [bool, object, "category", "boolean"])
def test_catboost_with_a_flag_as_a_category(dtype):
    X, y = loans()
    X["term"] = (X.term == 24).astype(dtype)
    model = CatBoostClassifier(20, cat_features=["term"], verbose=0, allow_writing_files=False).fit(X, y)
    explainer = Explainer(model, X, Domain(mutable=["pay"]), desired=1)
    for _, row in X.groupby("term", observed=True):
        check_least_pay(explainer, row[:1], lambda rows: model.predict_proba(rows)[:, 1])


@pytest.mark.parametrize("removed", ["", "before use", "after use"])
@pytest.mark.parametrize("named", [True, False])
def test_statsmodels_columns_keep_their_places(named, removed):
    X, y = loans()
    X = X.rename(columns={"term": "x1", "debt": "x3"})[["x3", "pay", "x1"]]
    results = sm.Logit(y, sm.add_constant(X if named else X.to_numpy())).fit(disp=0)
    if removed == "after use":
        results.summary()
    if removed:
        results.remove_data()
    explainer = Explainer(results, X, Domain(mutable=["pay"]), desired=1)
    check_least_pay(explainer, X[:1], lambda rows: results.predict(np.c_[np.ones(len(rows)), rows]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("loss", ["log_loss", "modified_huber"])
def test_shares_that_all_vanish(loss, dtype):
    X, y = loans()
    X, y = (X * [1, 30, 30]).astype(dtype), y + (X.debt > 0)
    model = SGDClassifier(loss, random_state=0).fit(X, y)
    model.intercept_ -= np.median(model.decision_function(X).max(axis=1))
    assert (model.decision_function(X).max(axis=1) < -1000).any()
    explainer = Explainer(model, X, Domain(mutable=["pay"]), desired=2, threshold=0.3)
    (copy,), met = explainer._problem.copies, model.predict_proba(X)[:, 2] >= 0.3
    accepted, refused = surely(copy, X.to_numpy(float))
    assert met[accepted].all() and not met[refused].any() and (accepted | refused).any()
