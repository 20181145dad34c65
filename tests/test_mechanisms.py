"""Proofs through every form of mechanism, against an oracle that fits and follows them on its own."""

import numpy as np
import pandas as pd
import pytest
from oracle import World
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from test_exactness import GRADES, SEEDS, check_against_brute_force
from xgboost import XGBClassifier, XGBRegressor

from acbfi import SCM, Domain, Explainer, Lever, datasets


def design(X, parents):
    """A function from rows to their parents, as standardised numbers and indicators."""
    dummies = pd.get_dummies(X[parents], dtype=float)
    mean, spread = dummies.mean(), dummies.std(ddof=0)
    return lambda rows: (
        (pd.get_dummies(rows[parents], dtype=float).reindex(columns=dummies.columns, fill_value=0.0) - mean)
        / spread
    ).to_numpy()


def ordered_logit(X, child, parents, levels):
    """The person keeps the quantile in the middle of their level."""
    inputs, ranks = design(X, parents), X[child].astype(object).map(levels.index).to_numpy(int)
    D = inputs(X)

    def below(theta, D):
        cumulative = expit(np.sort(theta[D.shape[1] :]) - (D @ theta[: D.shape[1]])[:, None])
        return np.pad(cumulative, ((0, 0), (1, 1)), constant_values=(0, 1))

    def loss(theta):
        chances = np.diff(below(theta, D))[np.arange(len(D)), ranks]
        return 0.05 * (theta[: D.shape[1]] ** 2).sum() - np.log(chances).sum()

    theta = minimize(loss, np.append(np.zeros(D.shape[1]), range(len(levels) - 1))).x

    def follow(old, new):
        own = levels.index(old[child].iloc[0])
        quantile = below(theta, inputs(old))[0, own : own + 2].mean()
        return pd.Series(np.array(levels)[(below(theta, inputs(new))[:, 1:-1] < quantile).sum(axis=1)])

    return follow


def race(X, child, parents):
    inputs = design(X, parents)
    model = LogisticRegression(max_iter=1000).fit(inputs(X), X[child])

    def follow(old, new):
        noise = model.predict_proba(inputs(old)) + (model.classes_ != old[child].iloc[0])
        return pd.Series(model.classes_[(noise / model.predict_proba(inputs(new))).argmin(axis=1)])

    return follow


def product(X, child, parents):
    powers = np.linalg.lstsq(np.log(X[parents]).assign(one=1), np.log(X[child]), rcond=None)[0][:-1]
    return lambda old, new: old[child] * ((new[parents] / old[parents]) ** powers).prod(axis=1)


def regressor(X, child, parents, estimator):
    def dummies(rows):
        return pd.get_dummies(rows.astype({"job": pd.CategoricalDtype([*"xyz"])})[parents], dtype=float)

    fitted = clone(estimator).fit(dummies(X), X[child])
    return lambda old, new: (
        old[child] + fitted.predict(dummies(new)).astype(float) - fitted.predict(dummies(old))
    )


TREES = [
    RandomForestRegressor(3, max_depth=3, bootstrap=False),
    HistGradientBoostingRegressor(max_iter=5),
    XGBRegressor(n_estimators=4, max_depth=2),
]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_form_of_mechanism_keeps_the_proof(seed):
    rng, n = np.random.default_rng(seed), 300
    X = pd.DataFrame({"a": rng.integers(1, 9, n), "b": rng.integers(2, 10, n)})
    X["job"] = np.array([*"xyz"])[
        (np.outer(X.a - 4, [-0.8, 0, 0.8]) + rng.gumbel(size=(n, 3))).argmax(axis=1)
    ]
    X["flag"] = (X.b + 2 * (X.job == "y") + rng.logistic(size=n) > 6).astype(int)
    X["grade"] = pd.qcut(X.b - X.a + 3 * X.flag + rng.logistic(size=n), 4, labels=GRADES).astype(str)
    X["ratio"] = X.a**1.5 / X.b * rng.lognormal(0, 0.03, n)
    X["bump"] = np.rint(3 * np.sin(X.b) + 2 * (X.job == "z") + rng.normal(size=n)).astype(int)
    parents = {"job": ["a"], "flag": ["b", "job"], "grade": ["a", "b", "flag"], "ratio": ["a", "b"]}
    parents["bump"], trees = ["b", "job"][: 1 + seed % 2], TREES[seed % 3]
    mechanisms = {
        "job": race(X, "job", parents["job"]),
        "flag": ordered_logit(X, "flag", parents["flag"], [0, 1]),
        "grade": ordered_logit(X, "grade", parents["grade"], GRADES),
        "ratio": product(X, "ratio", parents["ratio"]),
        "bump": regressor(X, "bump", parents["bump"], trees),
    }
    allowed = {"a": range(1, 9), "b": range(2, 10), "job": [*"xyz"], "grade": GRADES, "flag": [0, 1]}
    allowed = {name: values for name, values in allowed.items() if name in "ab" or rng.random() < 0.5}
    bounds = {name: (X[name].min(), X[name].max()) for name in ("ratio", "bump")}
    world = World(X, parents, allowed, {}, {}, bounds, dict.fromkeys(X, 1), {"grade": GRADES}, [], mechanisms)

    signal = np.column_stack(
        [X.a / 3, X.job == "z", X.flag, X.grade.map(GRADES.index), X.ratio / 2, X.bump / 2]
    ) @ rng.normal(size=6)
    encode = make_column_transformer(
        (OneHotEncoder(), ["job", "grade"]), remainder=StandardScaler(), sparse_threshold=0
    )
    final = [XGBClassifier(n_estimators=15), LogisticRegression()][seed % 4 == 3]
    model = make_pipeline(encode, final).fit(X, signal + rng.normal(size=n) / 2 > np.median(signal))
    edges = [(parent, child) for child in parents for parent in parents[child]]
    indirect = [name for name in X if name not in allowed]
    domain = Domain(
        edges,
        [],
        indirect,
        {"grade": Lever(order=GRADES)},
        {"bump": trees, "ratio": "multiplicative"} | dict.fromkeys(["job", "flag", "grade"], "linear"),
    )
    explainer = Explainer(model, X, domain, desired=1, max_levers=2, safeguards=False)
    check_against_brute_force(world, explainer, lambda rows: model.predict(rows) == 1, 2, 0.5)


def test_code_that_no_plan_sets_off_keeps_the_proof():
    X = pd.DataFrame({"age": np.arange(20, 60), "pay": np.arange(40) % 10})
    domain = Domain([("age", "pay")], ["age"], mechanisms={"pay": lambda parents: parents.age / 10})
    explainer = Explainer(LogisticRegression().fit(X, X.pay > 6), X, domain, desired=True)
    assert "Search: exact" in repr(explainer) and explainer.prescribe(X.iloc[0]).actions == {"pay": 7}


@pytest.mark.parametrize("given", [{}, {"use": lambda rows: rows.balance / rows.limit}])
def test_an_identity_follows_beyond_the_background_and_from_zero(given):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"limit": rng.integers(20, 200, 500) * 100.0})
    X["balance"] = (X.limit * rng.uniform(0.2, 0.8, 500)).round()
    X["use"] = X.balance / X.limit
    model = LogisticRegression().fit(X[["limit", "balance", "use"]] / [1e4, 1e4, 1], X.use < 0.5)
    domain = Domain([("balance", "use"), ("limit", "use")], [], ["use"], mechanisms=given)
    explainer = Explainer(model, X, domain, desired=True)
    for balance, new in [(7000, 1000), (0, 9500)]:
        row = {"limit": 10_000, "balance": balance, "use": balance / 10_000}
        assert explainer.what_if(row, {"balance": new}).downstream == pytest.approx({"use": new / 10_000})


def test_the_default_instalment_is_close_after_a_large_change():
    loans = datasets.make_loans(2000)
    parents = ["loan_amount", "int_rate", "term"]
    errors = {}
    for form in ("linear", None):
        scm = SCM([(parent, "installment") for parent in parents], {"installment": form} if form else {}).fit(
            loans.X
        )
        after = scm.counterfactual(loans.X.query("loan_amount > 12_000"), {"loan_amount": 2500, "term": 60})
        errors[form] = (after.installment / loans.truth["installment"](after) - 1).abs().median()
    assert errors[None] < 0.05 < 0.5 < errors["linear"]
