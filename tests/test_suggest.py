"""`Domain.suggest` finds what was planted, and nothing in unrelated columns."""

from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from acbfi import Domain, Explainer, Lever, datasets


def unrelated(width, rows=1000):
    "Independent columns of the kinds that hold relations by accident: sparse, coarse and nearly constant."
    rng = np.random.default_rng(0)
    kinds = [
        lambda: rng.lognormal(rng.uniform(2, 9), 1, rows).round(2),
        lambda: rng.poisson(rng.uniform(0.05, 4), rows),
        lambda: rng.normal(size=rows),
        lambda: rng.integers(1, 4, rows),
        lambda: rng.integers(0, 99, rows) * (rng.random(rows) < 0.05),
        lambda: rng.normal(100, 1, rows).round(),
        lambda: rng.uniform(0, 0.3, rows).round(1),
        lambda: rng.random(rows) < rng.uniform(0.02, 0.98),
    ]
    return pd.DataFrame({f"x{j}": kinds[j % len(kinds)]() for j in range(width)}).astype(float)


def test_unrelated_columns_are_left_alone():
    assert Domain.suggest(unrelated(120)) == Domain()


@pytest.mark.parametrize("name", ["diabetes", "german_credit", "adult", "insurance", "breast_cancer"])
def test_the_bundled_data_has_no_formulas_and_no_rule_but_one_tie(name):
    draft = Domain.suggest(datasets.load(name).X)
    assert not (draft.formulas or draft.thermometer)
    ties = [rule for rule in draft.rules if "workclass" in rule and "occupation" in rule]
    assert len(draft.rules) == len(ties) and bool(ties) == (name == "adult")


@pytest.mark.parametrize(
    ("formula", "decimals", "dtype"),
    [
        ("x0 / x8", 4, "float64"),
        ("x0 / x8", None, "float32"),
        ("x0 / x8", 3, "float32"),
        ("100 * x0 / x8", 0, "float64"),
        ("x0 / x3 / 12", 2, "float64"),
        ("12 * x0 * x3", 2, "float64"),
        ("x0 / 12", 2, "float64"),
        ("2.54 * x0", None, "float64"),
        ("x1 + x9", None, "float64"),
        ("x0 - x8", 2, "float64"),
        ("x0 + x1 + x16 - x8", 2, "float64"),
    ],
)
def test_a_planted_formula_is_found_among_gaps_and_exceptions(formula, decimals, dtype):
    X = unrelated(20)
    X["planted"] = (X.eval(formula) if decimals is None else X.eval(formula).round(decimals)).astype(dtype)
    X = X.mask(np.random.default_rng(1).random(X.shape) < 0.03)
    if formula.count("x") < 3:
        X.loc[:2, "planted"] += 7
    expected = formula if decimals is None else f"round({formula}, {decimals})"
    assert Domain.suggest(X).formulas == {"planted": expected}


def test_plans_hold_once_a_rounded_ratio_is_recomputed():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"amount": rng.integers(10, 300, 600), "income": rng.integers(200, 1200, 600)})
    X["ratio"] = (X.amount / X.income).round(2)
    domain = replace(Domain.suggest(X), mutable=["amount"])
    explainer = Explainer(lambda rows: rows.ratio, X, domain, desired=(None, 0.155))
    after = explainer.prescribe_many(X[X.ratio > 0.155].head(40)).counterfactuals
    assert (after.ratio == 0.15).all() and after.ratio.equals((after.amount / after.income).round(2))


def test_a_ratio_of_inputs_that_were_rounded_afterwards_is_not_called_exact():
    X = pd.DataFrame(np.random.default_rng(0).uniform(200, 900, (500, 2)), columns=["a", "b"])
    draft = Domain.suggest(X.round().assign(ratio=(X.a / X.b).round(5)))
    assert draft.formulas == {"ratio": "a / b"} and "to rounding" in draft.evidence.evidence[0]


def test_what_is_struck_out_loses_its_evidence(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.get_dummies(pd.DataFrame({"total": rng.poisson(20, 900), "job": rng.choice(list("abc"), 900)}))
    X["open"], X["pay"] = rng.binomial(X.total, 0.8), rng.uniform(100, 900, 900).round(2)
    X["monthly"] = (X.pay / 12).round(2)
    X["searches"] = np.where(rng.random(900) < 0.05, -9.0, rng.poisson(2, 900))
    draft = Domain.suggest(X)
    kinds = {"formula", "rule", "one_hot", "codes"}
    assert set(draft.evidence.kind) == kinds | {"unordered"}
    assert replace(draft, levers={"searches": Lever(codes=[-9])}).evidence.equals(draft.evidence)
    for kind, change in {
        "formula": {"formulas": {"monthly": "pay / 13"}},
        "rule": {"rules": []},
        "one_hot": {"one_hot": {}},
        "codes": {"levers": {"searches": Lever(codes=[])}},
    }.items():
        reviewed = replace(draft, mutable=["pay"], **change)
        reviewed.save(tmp_path / "domain.toml")
        text = (tmp_path / "domain.toml").read_text()
        assert {each for each in kinds if f"# {each} for" in text} == kinds - {kind}
        assert "to review" not in text


def test_codes_and_odd_names_survive_a_file(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"<b>all\naccounts": rng.poisson(20, 900), "in": rng.integers(10, 99, 900) * 1.0})
    X["open"] = rng.binomial(X.iloc[:, 0], 0.8)
    X["per account"] = (X["in"] / X.open).round(3)
    X.loc[:40, X.columns[0]] = -9
    draft = Domain.suggest(X)
    assert draft.formulas == {"per account": "round(`in` / open, 3)"} and draft.levers[X.columns[0]] == Lever(
        codes=[-9]
    )
    assert "<b>" not in draft._repr_html_() and draft == Domain.suggest(X[::-1])
    draft.save(tmp_path / "draft.toml")
    assert Domain.load(tmp_path / "draft.toml") == draft


def test_dummies_are_grouped_and_an_implication_is_a_rule():
    rng = np.random.default_rng(0)
    X = pd.get_dummies(pd.DataFrame({"job": rng.choice(list("abc"), 600)})).assign(
        owner=rng.random(600) < 0.5
    )
    draft = Domain.suggest(X.assign(mortgage=X.owner & (rng.random(600) < 0.6)))
    assert draft == Domain(one_hot={"job": ["job_a", "job_b", "job_c"]}, rules=["mortgage <= owner"])


def test_a_direction_needs_to_know_what_is_desired():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 3)), columns=["pay", "debt", "noise"])
    model = LogisticRegression().fit(X, np.where(X.pay > X.debt, "good", "bad"))
    assert Domain.suggest(X, model, desired="good").levers == {"pay": Lever("up"), "debt": Lever("down")}
    assert Domain.suggest(X, model, desired="bad").levers == {"pay": Lever("down"), "debt": Lever("up")}
    undirected = Domain.suggest(X, model)
    assert not undirected.levers and "the chance of 'good' rises" in undirected.evidence.evidence[0]
    with pytest.raises(ValueError, match="pass the model"):
        Domain.suggest(X, desired="good")


@pytest.mark.parametrize("X", [unrelated(9, rows=1), unrelated(3) * np.nan, pd.DataFrame({"a": list("xyz")})])
def test_too_little_data_suggests_nothing(X):
    assert Domain.suggest(X) == Domain()


def test_a_direction_must_be_right_for_everybody():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 6)), columns=list("abcdef"))

    def score(rows):
        "U-shaped in c, wavy in e and flat in f. Raising d helps on average, and harms those with a low a."
        mixed = rows.d * np.where(rows.a > 0, 3, -1)
        return 3 * rows.a - rows.b + (rows.c - 0.2) ** 2 + mixed + 0.4 * np.sin(9 * rows.e) + 0.15 * rows.e

    assert Domain.suggest(X, score, desired=(5, None)).levers == {"a": Lever("up"), "b": Lever("down")}
    assert Domain.suggest(X, score, desired=(None, -5)).levers == {"a": Lever("down"), "b": Lever("up")}
    assert not Domain.suggest(X, score, desired=(0, 1)).levers  # some are above it, and some below
    assert Domain.suggest(X, score, desired=(90, 99)).levers == {"a": Lever("up"), "b": Lever("down")}


SMOKING = ["smokes", "formerly smoked", "never smoked"]


@pytest.fixture(scope="module")
def strokes():
    "Weight truly raises the risk. But the frail are thin, and the table doesn't record frailty."
    rng, n = np.random.default_rng(0), 3000
    frailty = rng.normal(size=n)
    X = pd.DataFrame(
        {
            "bmi": (28 - 4 * frailty + rng.normal(0, 2, n)).round(1),
            "glucose": rng.integers(60, 240, n),
            "smoking": rng.choice(SMOKING, n),
            "sex": rng.choice(["female", "male"], n),
            "hypertension": rng.random(n) < 0.2,
        }
    )
    smoke = X.smoking.map(dict(zip(SMOKING, [2, 1, 0], strict=True)))
    risk = 2 * frailty + 0.05 * X.bmi + 0.01 * X.glucose + smoke + rng.logistic(size=n)
    prepare = make_column_transformer((OneHotEncoder(), ["smoking", "sex"]), remainder=StandardScaler())
    model = make_pipeline(prepare, LogisticRegression()).fit(X, risk > 5.5)
    return X, model, Domain.suggest(X, model, desired=False)


def openings(draft, folder):
    "What comes before the evidence when a draft is printed, displayed and saved."
    draft.save(folder / "draft.toml")
    assert Domain.load(folder / "draft.toml") == draft
    saved = (folder / "draft.toml").read_text().split("\n\n")[0].rpartition("\n#\n")[0].replace("\n# ", " ")
    return str(draft).split("\n- ")[0], unescape(draft._repr_html_().split("<table")[0]), saved


def test_a_trend_is_said_to_be_only_the_models(strokes, tmp_path):
    X, model, draft = strokes
    assert draft.levers == {"bmi": Lever("up"), "glucose": Lever("down")}
    warning = "a trend is the model's, and not the world's"
    for each in (draft, replace(draft, mutable=["bmi"]), Domain.suggest(X, model)):
        assert all(warning in text for text in openings(each, tmp_path))
    for each in (replace(draft, levers={"bmi": Lever("down")}), Domain.suggest(X)):
        assert not any(warning in text for text in openings(each, tmp_path))


def unordered(draft):
    return draft.evidence.feature[draft.evidence.kind == "unordered"].tolist()


def test_unordered_levers_are_pointed_out(strokes, tmp_path):
    X, _, draft = strokes
    assert unordered(draft) == unordered(Domain.suggest(X)) == ["smoking", "sex"]
    dummies = Domain.suggest(pd.get_dummies(X))
    assert unordered(replace(dummies, immutable=["sex_male"])) == ["smoking"]
    assert unordered(Domain.suggest(X.astype({"smoking": pd.CategoricalDtype(SMOKING, True)}))) == ["sex"]
    assert unordered(replace(draft, mutable=["smoking"], levers={"smoking": Lever(order=SMOKING)}))
    for text in openings(replace(draft, mutable=["smoking"]), tmp_path):
        assert all(part in text for part in ("can move anywhere", "values=", "order=", "before(smoking)"))
    assert not any("unordered" in text for text in openings(replace(draft, mutable=["bmi"]), tmp_path))


@pytest.mark.parametrize(
    "limit",
    [
        {"levers": {"smoking": Lever(values=["formerly smoked"])}},
        {"levers": {"smoking": Lever("up", order=["never smoked", "smokes", "formerly smoked"])}},
        {"rules": ["smoking != 'never smoked' or before(smoking) == 'never smoked'"]},
    ],
)
def test_each_advised_limit_stops_a_smoker_from_never_having_smoked(strokes, limit):
    X, model, draft = strokes
    smokers = X[model.predict(X) & (X.smoking == "smokes")].head(30)

    def advised(domain):
        plans = Explainer(model, X, domain, desired=False).prescribe_many(smokers)
        return {plan.actions["smoking"] for plan in plans if plan.success}

    free = replace(draft, mutable=["smoking"])
    assert unordered(free) == ["smoking"] and "never smoked" in advised(free)
    assert not unordered(limited := replace(free, **limit)) and advised(limited) == {"formerly smoked"}
