"""`Domain.suggest` finds what was planted, and nothing in unrelated columns."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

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
    assert set(draft.evidence.kind) == kinds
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
