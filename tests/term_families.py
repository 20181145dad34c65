"""The families whose columns mix or bend the features. `families` imports this, which adds them to its own."""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from families import class_goal, classes_of, either, family, logistic, number_goal, pick, prepared
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    OneHotEncoder,
    PolynomialFeatures,
    PowerTransformer,
    SplineTransformer,
    StandardScaler,
)


def splines(rng):
    beyond = pick(rng, "constant", "linear", "continue", "periodic")
    return SplineTransformer(pick(rng, 4, 5), pick(rng, 2, 3), extrapolation=beyond)


def behind(rng, text):
    """A function that puts some steps in front of a model: on the numbers alone, or on all the columns."""
    on_numbers = pick(rng, [splines(rng)], [PowerTransformer()], [PCA(3), PolynomialFeatures()], [])
    on_all = [] if on_numbers else pick(rng, [PCA(4, whiten=True)], [PolynomialFeatures(), StandardScaler()])
    if not on_numbers:
        return lambda final: prepared(make_pipeline(*on_all, final), text)
    numbers = make_pipeline(SimpleImputer(), StandardScaler(), *on_numbers)
    steps = make_column_transformer((OneHotEncoder(), text), remainder=numbers, sparse_threshold=0)
    return lambda final: make_pipeline(steps, final)


@family
def linear_behind_terms(rng, X, y, text):
    steps = behind(rng, text)
    return either(rng, steps(logistic()), steps(Ridge()), X, y)


@family
def network_behind_terms(rng, X, y, text):
    steps = behind(rng, text)
    options = {"hidden_layer_sizes": (4,), "solver": "lbfgs", "max_iter": 20, "alpha": 1, "random_state": 0}
    options["activation"] = pick(rng, "relu", "tanh")
    return either(rng, steps(MLPClassifier(**options)), steps(MLPRegressor(**options)), X, y)


# In the worlds, `a` and `c` are whole numbers from 0 up, and `b` and `d` may have gaps.
TERMS = [
    "a * c",
    "bs(a, df=4)",
    "bs(c, knots=[4], degree=2, lower_bound=0, upper_bound=10):flag",
    "cr(d, df=3, constraints='center')",
    "cc(b, df=3, constraints='center')",
    "np.log(c + 1) * flag",
    "I(d ** 2) + d",
    "center(a):standardize(d)",
    "I(a > 4):b",
    "I(c >= a)",
    "np.sqrt(b):np.sin(a)",
    "np.maximum(d - 1, 0)",
    "I(b / (c + 1))",
    "np.where(c < 5, a, 2 * b)",
    "cr(e, df=3, constraints='center')",
    "job * a",
    "C(grade, Sum):np.log1p(c)",
]


def usable(rng, parts, X, count):
    """Some of `parts` that read only columns which `X` has in full."""
    lacking = {"b", "d", "e", "job", "grade"} - set(X.columns[X.notna().all()])
    open_ = [part for part in parts if lacking.isdisjoint(pd.Series([part]).str.findall(r"\w+")[0])]
    return rng.choice(open_, count, replace=False)


@family
def statsmodels_terms(rng, X, y, text):
    formula = "target ~ flag + " + " + ".join(usable(rng, TERMS, X, 3))
    if rng.random() < 0.4:
        return number_goal(rng, smf.ols(formula, X.assign(target=y)).fit(), X)
    results = smf.logit(formula, X.assign(target=classes_of(y, 2))).fit(method="bfgs", disp=0)

    def probabilities(rows):
        return np.column_stack([1 - (second := results.predict(rows)), second])

    return class_goal(rng, results, X, 2, lambda rows: probabilities(rows).argmax(axis=1), probabilities)


# Each as text, and as pandas works it out.
PARTS = {
    "a * c / 9": lambda X: X.a * X.c / 9,
    "log(c + 1)": lambda X: np.log(X.c + 1),
    "(d - 1) ** 2 / 2": lambda X: (X.d - 1) ** 2 / 2,
    "min(b / 0.7, 1) ** (0.3 if flag else 2)": lambda X: np.minimum(X.b / 0.7, 1) ** np.where(X.flag, 0.3, 2),
    "(a / 4 if c > 4 else -flag)": lambda X: np.where(X.c > 4, X.a / 4, -X.flag),
    "abs(a - c) / 3": lambda X: (X.a - X.c).abs() / 3,
    "(a >= 5)": lambda X: 1.0 * (X.a >= 5),
    "sqrt(b) * exp(-a / 8)": lambda X: np.sqrt(X.b) * np.exp(-X.a / 8),
    "a / 4": lambda X: X.a / 4,
    "max(e, 0) / (1 + abs(e))": lambda X: X.e.clip(lower=0) / (1 + X.e.abs()),
    "(job == 'y') * c / 5": lambda X: (X.job == "y") * X.c / 5,
    "(grade in ['low', 'top'])": lambda X: 1.0 * X.grade.isin(["low", "top"]),
}
LINKS = {
    "{}": lambda m: m,
    "1 - 0.9 ** exp(({}) / 3)": lambda m: 1 - 0.9 ** np.exp(m / 3),
    "100 / (1 + exp(-({})))": lambda m: 100 / (1 + np.exp(-m)),
    "exp({0}) / (1 + exp({0}))": lambda m: np.exp(m) / (1 + np.exp(m)),
    "log(1 + exp({}))": lambda m: np.log(1 + np.exp(m)),
}


@family
def equation(rng, X, y, text):
    weights = dict(zip(usable(rng, PARTS, X, 4), rng.normal(size=4).round(3), strict=True))
    link = pick(rng, *LINKS)

    def predict(rows):
        return np.asarray(LINKS[link](sum(weight * PARTS[part](rows) for part, weight in weights.items())))

    return number_goal(
        rng, link.format(" + ".join(f"{weight} * {part}" for part, weight in weights.items())), X, predict
    )
