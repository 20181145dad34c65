"""A backend of the user's own gives proofs, and each library is known in one place."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from joblib import Parallel, delayed, parallel_config
from sklearn.base import BaseEstimator, RegressorMixin, TransformerMixin
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import acbfi
from acbfi import Domain, Explainer, Lever, register_backend
from acbfi.models.backends import Action, Backend, NotCovered, Shape, linear_model, regression
from acbfi.models.fingerprint import content_digests

X = pd.DataFrame(np.random.default_rng(0).integers(0, 41, (200, 3)), columns=["pay", "debt", "savings"])
y = 2 * X.pay - 3 * X.debt + X.savings
DOMAIN = Domain(mutable=list(X), levers={name: Lever(low=0, high=40, step=1) for name in X})
EVERY = pd.DataFrame(np.indices([41] * 3).reshape(3, -1).T, columns=X.columns)
PEOPLE, LEVEL = X[y < 0][:6], 60.5


def own_model():
    """New classes for each test, as a registration lasts."""

    class Line(RegressorMixin, BaseEstimator):
        def fit(self, rows, y):
            fitted = LinearRegression().fit(np.asarray(rows), y)
            self.terms = {"weights": fitted.coef_, "base": fitted.intercept_}
            return self

        def __sklearn_is_fitted__(self):
            return True

        def predict(self, rows):
            return np.asarray(rows, float) @ self.terms["weights"] + self.terms["base"]

    class LineBackend(Backend):
        classes = [Line]

        def read(self, model, source):
            return regression(linear_model(**model.terms), source)

    return Line, LineBackend


def explain(model):
    return Explainer(model, X, DOMAIN, desired=(LEVEL, None))


def check_proofs(explainer, model, plans):
    assert "Search: exact" in repr(explainer)
    good, scales = EVERY[model.predict(EVERY) >= LEVEL].to_numpy(), explainer.features.scale.to_numpy(float)
    for person, plan in zip(PEOPLE.to_numpy(), plans, strict=True):
        moves = np.abs(good - person)
        least = (moves @ (1 / scales) + 0.5 * (moves > 0).sum(axis=1)).min()
        assert plan.status == "optimal" and plan.cost + 0.5 * len(plan.actions) == pytest.approx(least)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_backend_counts_after_the_first_explainer(scaled):
    Line, LineBackend = own_model()
    model = (make_pipeline(StandardScaler(), Line()) if scaled else Line()).fit(X, y)
    assert "Line isn't one of the models that can be read" in repr(explain(model))
    register_backend(LineBackend())
    explainer = explain(model)
    check_proofs(explainer, model, explainer.prescribe_many(PEOPLE))


def test_a_backend_goes_to_worker_processes():
    Line, LineBackend = own_model()
    register_backend(LineBackend())
    model = Line().fit(X, y)
    explainer = explain(model)

    def refitted(explainer, rows, target, people):
        explainer.model.fit(rows, target)  # so the worker has to read it again
        return explainer.prescribe_many(people)

    with parallel_config(backend="loky", n_jobs=2):
        check_proofs(explainer, model, explainer.prescribe_many(PEOPLE, chunk_size=3))
        (plans,) = Parallel()([delayed(refitted)(explainer, X, y + 20, PEOPLE)])
    check_proofs(explainer, Line().fit(X, y + 20), plans)


def test_an_edit_to_a_model_with_a_backend_is_noticed():
    Line, LineBackend = own_model()
    register_backend(LineBackend())
    model = Line().fit(X, y)
    explainer = explain(model)
    model.terms["base"] += 30
    check_proofs(explainer, model, explainer.prescribe_many(PEOPLE))


def test_registering_leaves_a_record_valid():
    Line, LineBackend = own_model()
    model = Line().fit(X, y)
    before = content_digests(model)
    register_backend(LineBackend())
    assert content_digests(model) == before and not before[1]


def test_a_subclass_or_a_wrong_reading_gets_the_general_search():
    Line, LineBackend = own_model()

    class Shifted(Line):
        pass

    class Wrong(LineBackend):
        def read(self, model, source):
            return regression(linear_model(model.terms["weights"], 7.0), source)

    class Declining(LineBackend):
        def read(self, model, source):
            raise NotCovered("it is Tuesday")

    register_backend(LineBackend())
    assert "Shifted isn't one of the models" in repr(explain(Shifted().fit(X, y)))
    for backend, why in [(Wrong(), "disagreed with the model"), (Declining(), "it is Tuesday")]:
        register_backend(backend)
        assert why in repr(explain(Line().fit(X, y)))


def test_a_step_of_the_users_own():
    class Capped(TransformerMixin, BaseEstimator):
        def fit(self, rows, y=None):
            return self

        def transform(self, rows):
            return np.minimum(np.asarray(rows, float), 30)

    class CappedBackend(Backend):
        classes = [Capped]

        def actions(self, step, route, width):
            return [Action(j, Shape.STRAIGHT, edges=np.array([30.0])) for j in range(width)]

    model = make_pipeline(Capped(), LinearRegression()).fit(X, y)
    assert "Search: general" in repr(explain(model))
    register_backend(CappedBackend())
    explainer = explain(model)
    check_proofs(explainer, model, explainer.prescribe_many(PEOPLE))


@pytest.mark.parametrize(
    ("settings", "error", "match"),
    [
        ({}, ValueError, "speaks for no model"),
        ({"classes": LinearRegression}, TypeError, "list of classes"),
        ({"classes": ["LinearRegression"]}, TypeError, "list of classes"),
        ({"packages": "mine"}, TypeError, "top-level packages"),
        ({"packages": ["mine.models"]}, TypeError, "top-level packages"),
        ({"packages": ["sklearn"]}, ValueError, "list them in classes"),
    ],
)
def test_a_backend_must_say_whom_it_speaks_for(settings, error, match):
    kind = type("Mine", (Backend,), settings)
    with pytest.raises(error, match=match):
        register_backend(kind())
    with pytest.raises(TypeError, match="an instance"):
        register_backend(kind)


def test_finding_the_backends_loads_no_library():
    code = (
        "import sys, acbfi; from acbfi.models.registry import _built_in;"
        "assert len(_built_in()) > 9; print(sorted(set(_built_in()) & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    "library",
    [
        "xgboost",
        "lightgbm",
        "catboost",
        "statsmodels",
        "optbinning",
        "interpret",
        "category_encoders",
        "feature_engine",
        "imblearn",
        "sksurv",
        "lifelines",
        "skorch",
    ],
)
def test_a_library_is_named_only_in_its_backend(library):
    pattern = re.compile(rf"{library.replace('_', '.')}(?!e)", re.IGNORECASE)  # not "interpreter"
    files = (Path(acbfi.__file__).parent / "models").rglob("*.py")
    naming = {file.stem for file in files if pattern.search(file.read_text(encoding="utf-8"))}
    # category_encoders has an encoder that is named after CatBoost.
    assert naming == ({library, "category_encoders"} if library == "catboost" else {library})
