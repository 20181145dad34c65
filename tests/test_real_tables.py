"""Real tables, types and models, checked against the user's own model on the user's own frame."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from catboost import CatBoost, CatBoostClassifier
from imblearn.ensemble import BalancedRandomForestClassifier
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import RFE, RFECV
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Label, Lever, datasets

QUIET = {"iterations": 20, "depth": 3, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
GLUCOSE = Domain(mutable=["glucose"], levers={"glucose": Lever("down", low=60, step=1)})


@pytest.fixture(scope="module")
def patients():
    data = datasets.load("diabetes")
    return data.X[["glucose", "bmi", "age", "pregnancies"]], data.y


def assert_cheapest(model, X, meets, desired):
    explainer = Explainer(model, X, GLUCOSE, desired=desired, safeguards=False)
    assert "Search: exact" in repr(explainer)
    people = X[~meets(X)][:12]
    plans = explainer.prescribe_many(people)
    assert any(plan.success for plan in plans)
    for (i, row), plan in zip(people.iterrows(), plans, strict=True):
        lower = np.arange(60, int(row.glucose))
        enough = lower[meets(X.loc[[i] * len(lower)].assign(glucose=lower))]
        assert plan.status == ("optimal" if len(enough) else "infeasible")
        assert plan.actions == ({"glucose": enough.max()} if len(enough) else {})


@pytest.mark.parametrize(
    "model",
    [
        BalancedRandomForestClassifier(5, max_depth=4, random_state=0),
        RFE(LogisticRegression(max_iter=500), n_features_to_select=3),
        RFECV(DecisionTreeClassifier(max_depth=3, random_state=0), cv=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_forests_and_selectors_have_proofs(patients, model):
    X, y = patients
    assert_cheapest(model.fit(X, y), X, lambda rows: model.predict(rows) == 0, 0)


def test_two_classes_under_xgboosts_softprob(patients):
    X, y = patients
    model = XGBClassifier(n_estimators=8, max_depth=3, n_jobs=1, objective="multi:softprob", num_class=2)
    assert_cheapest(model.fit(X, y), X, lambda rows: model.predict_proba(rows)[:, 0] > 0.5, 0)


def test_several_targets_are_not_taken_for_classes(patients):
    X, y = patients
    model = XGBClassifier(n_estimators=5, n_jobs=1).fit(X, np.c_[y, X.age > 30])
    with pytest.raises(ValueError, match="several outputs"):
        Explainer(model, X, GLUCOSE, desired=0)


@pytest.mark.parametrize("loss", ["Logloss", "MultiClass"])
def test_plain_catboost_is_asked_for_its_labels(patients, loss):
    X, y = patients
    model = CatBoost(QUIET | {"loss_function": loss}).fit(X, y.map({0: "well", 1: "ill"}))
    assert_cheapest(model, X, lambda rows: model.predict(rows, "Class").ravel() == "well", "well")


def test_plain_catboost_keeps_a_saved_threshold(patients, tmp_path):
    X, y = patients
    saved = CatBoostClassifier(**QUIET).fit(X, y)
    saved.set_probability_threshold(0.3)
    saved.save_model(path := str(tmp_path / "model.cbm"))
    assert_cheapest(CatBoost().load_model(path), X, lambda rows: saved.predict(rows) == 0, 0)


@pytest.mark.parametrize("loss", ["RMSE", "Poisson"])
def test_plain_catboost_as_a_regressor(patients, loss):
    X, y = patients
    model = CatBoost(QUIET | {"loss_function": loss}).fit(X, y)
    limit = float(np.quantile(model.predict(X), 0.6)) + 1e-4
    assert_cheapest(model, X, lambda rows: model.predict(rows) <= limit, (None, limit))


def test_a_predict_that_gives_no_labels_is_refused(patients):
    class Scoring(Pipeline):
        def predict(self, X):
            return self.decision_function(X)

    X, y = patients
    with pytest.raises(ValueError, match="none of its labels"):
        Explainer(Scoring([("last", LogisticRegression(max_iter=500))]).fit(X, y), X, GLUCOSE, desired=0)


@pytest.mark.parametrize("form", ["nb2", "geometric", "P"])
def test_negative_binomial_counts(patients, form):
    X, _ = patients
    data = X.assign(visits=np.random.default_rng(0).negative_binomial(3, 3 / (3 + np.exp(X.glucose / 100))))
    if form == "P":
        fit = sm.NegativeBinomialP.from_formula("visits ~ glucose + age", data).fit(disp=0, maxiter=200)
    else:
        fit = smf.negativebinomial("visits ~ glucose + age", data, loglike_method=form).fit(disp=0)
    assert_cheapest(fit, X, lambda rows: fit.predict(rows).to_numpy() <= 3, (None, 3))


def test_one_person_with_a_null_in_a_polars_categorical(patients):
    X, y = patients
    clinic = pl.Series([["north", "south", None][i % 3] for i in range(len(X))], dtype=pl.Categorical)
    X = pl.from_pandas(X).with_columns(clinic=clinic)
    model = XGBClassifier(n_estimators=8, n_jobs=1, enable_categorical=True).fit(X, y | (y.index % 6 == 2))
    explainer = Explainer(model, X, GLUCOSE, desired=0)
    lowered = model.predict_proba(X.with_columns(glucose=pl.lit(90, X["glucose"].dtype)))
    assert explainer.what_if(X[2], {"glucose": 90}).score_after == pytest.approx(lowered[2, 0])
    assert explainer.prescribe(X[2]).score_before == pytest.approx(model.predict_proba(X)[2, 0])


@pytest.mark.filterwarnings("ignore:.*unknown categories")
@pytest.mark.parametrize("known", [[None], [np.nan], [None, np.nan]])
def test_three_kinds_of_gap_in_one_column(patients, known):
    X, y = patients
    labels = np.array(["north", "south", *known], dtype=object)
    X = X.assign(clinic=pd.Series(labels[X.index % len(labels)], dtype=object))
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["clinic"]), remainder="passthrough"
    )
    model = make_pipeline(encoder, LogisticRegression(max_iter=2000))
    model.fit(X, y | (X.clinic.isna() & (X.age > 40)))
    kinds = np.array([None, np.nan, pd.NaT, "north"], dtype=object)
    X = X.assign(clinic=pd.Series(kinds[X.index % 4], dtype=object))
    people = X[model.predict(X) == 1][:16]
    plans = Explainer(model, X, GLUCOSE, desired=0, safeguards=False).prescribe_many(people)
    assert [plan.score_before for plan in plans] == pytest.approx(model.predict_proba(people)[:, 0])
    for i, plan in zip(people.index, plans, strict=True):
        lower = np.arange(60, X.glucose[i])
        enough = lower[model.predict(X.loc[[i] * len(lower)].assign(glucose=lower)) == 0]
        assert plan.actions == ({"glucose": enough.max()} if len(enough) else {})


def tied(X):
    table = Explainer(lambda rows: np.zeros(len(rows)), X, Domain(), desired=(0, None)).features
    return {name for name, others in table.get("tied_to", {}).items() if others}


def test_label_encoded_roles_keep_to_their_departments():
    rng = np.random.default_rng(0)
    role = rng.integers(0, 9, 1500)
    home = np.array([1, 0, 1, -1, 1, 1, 1, 2, 2])[role]  # managers are everywhere
    X = pd.DataFrame({"role": role, "department": np.where(home < 0, rng.integers(0, 3, 1500), home)})
    model = DecisionTreeClassifier(random_state=0).fit(X, role == 8)
    plans = Explainer(model, X, Domain(immutable=[]), desired=True).prescribe_many(X.drop_duplicates())
    assert all(plan.counterfactual.to_numpy().tolist() == [[8, 2]] for plan in plans)
    grades = rng.integers(0, 35, 1500)
    assert tied(pd.DataFrame({"sub_grade": grades, "grade": grades // 5})) == {"sub_grade", "grade"}


def test_counts_that_rise_together_are_not_tied():
    rng = np.random.default_rng(0)
    years = rng.integers(0, 30, 3000)
    X = pd.DataFrame({"years": years, "visits": rng.poisson(3, 3000)})
    assert not tied(X.assign(senior=years + rng.normal(size=3000) > 15))
    assert not tied(X.assign(retired=(years > 26) & (rng.random(3000) < 0.5)))
    assert not tied(sm.datasets.anes96.load_pandas().data)


def test_a_misspelt_label_in_a_closed_set_is_refused():
    X = pd.DataFrame({"home": pd.Categorical(["rent", "own", "mortgage"] * 5), "income": range(15)})

    def explainer(rows, categories):
        domain = Domain(labels={"home": Label(categories=categories)})
        return Explainer(lambda rows: rows.income, rows, domain, desired=(20, None))

    for rows in (X, pd.get_dummies(X)):
        with pytest.raises(ValueError, match="Did you mean 'mortgage'"):
            explainer(rows, {"Morgage": "mortgaged"})
        assert "home" in explainer(rows, {"council": "social housing"}).features.index  # a sample may lack it


def test_a_function_that_says_yes_or_no_is_asked_about_whole_batches():
    X, sizes = pd.DataFrame({"a": range(100), "b": range(100, 0, -1)}), []

    def approves(rows):
        sizes.append(len(rows))
        return (rows.a + rows.b >= 130).astype(float)

    plan = Explainer(approves, X, Domain(immutable=[]), desired=(1, None)).prescribe(X.iloc[50])
    assert plan.status == "optimal" and len(sizes) < 100


def test_a_classifier_with_no_predict_is_refused():
    class OnlyChances:
        classes_ = np.array([0, 1])

        def predict_proba(self, rows):
            return np.column_stack([1 - rows.a / 100, rows.a / 100])

    with pytest.raises(TypeError, match="has predict_proba but no predict"):
        Explainer(OnlyChances(), pd.DataFrame({"a": range(100)}), desired=1)
