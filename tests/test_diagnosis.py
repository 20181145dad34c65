"""Reasons are steady, and leave special codes and refused rows out."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from acbfi import Domain, Explainer, Lever, datasets


@pytest.mark.parametrize("rows", [800, 12_000])
def test_reasons_depend_on_neither_the_order_of_the_background_nor_the_seed(rows):
    data = datasets.make_loans(rows)
    X = data.X.select_dtypes("number")
    model = HistGradientBoostingClassifier(max_iter=10, random_state=0).fit(X, data.y)
    first = Explainer(model, X, desired=0)
    second = Explainer(model, X[::-1], desired=0, random_state=1)
    for _, row in X[data.y == 1].head(10).iterrows():
        one, other = first.diagnose(row), second.diagnose(row)
        assert np.allclose(one.effects.c_g1, other.effects.c_g1, rtol=0, atol=1e-12)
        swapped = model.predict_proba(X.assign(**row.drop("dti")))[:, 0].mean()
        assert abs(one.effects.c_g1["dti"] - (swapped - one.score)) < 0.003
        assert len(one.reasons(top=2)) <= 2


def test_special_codes_are_neither_swapped_in_nor_out():
    X = pd.DataFrame({"a": [1.0, 2, 3, -9], "b": [0.0, 1, 2, 5]})
    domain = Domain(levers={"a": Lever(codes=[-9])})
    explainer = Explainer(lambda rows: rows.a + rows.b, X, domain, desired=(99, None))
    for reference in (50, X, pl.from_pandas(X)):
        assert explainer.diagnose(X.iloc[0], reference).effects.c_g1.tolist() == [1, 2]
        coded = explainer.diagnose(X.iloc[3], reference)
        assert coded.effects.c_g1.tolist() == [0, -3] and coded.targets == ["b"]


def test_a_failed_policy_comes_first_and_a_derived_column_follows_its_inputs():
    X = pd.DataFrame({"amount": [0.0, 2, 4], "income": [4.0, 2, 4], "ratio": [0.0, 1, 1]})
    domain, policy = Domain(formulas={"ratio": "amount / income"}), {"earner": "income >= 3"}
    explainer = Explainer(lambda rows: rows.ratio, X, domain, desired=(None, 0.5), policy=policy)
    declined = explainer.diagnose(X.iloc[1])
    assert declined.effects.c_g1.tolist() == pytest.approx([0, 1 / 3, 0])
    assert [reason.split()[:3] for reason in declined.reasons(2)] == [
        ["The", "policy", "'earner'"],
        ["Income", "(2)", "counts"],
    ]
    knocked_out = explainer.diagnose({"amount": 0, "income": 2, "ratio": 0})
    assert not knocked_out.met and knocked_out.reasons() == declined.reasons(1)


def test_a_row_that_the_model_refuses_has_no_diagnosis():
    X = pd.DataFrame({"a": [1.0, 2, 3]})
    with pytest.raises(ValueError, match="'a' is missing"):
        Explainer(lambda rows: rows.a.astype(int), X, desired=(9, None)).diagnose({"a": np.nan})


def test_a_portfolios_reasons_are_each_persons_and_point_the_way_of_the_coefficients():
    data = datasets.make_loans(300)
    numbers = ["annual_income", "dti", "loan_amount", "total_acc"]
    X, labels = data.X[numbers], {name: data.domain.labels[name] for name in numbers}
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(X, data.y)
    domain, policy = Domain(mutable=["dti", "loan_amount"], labels=labels), {"small": "loan_amount <= 20000"}
    explainer = Explainer(model, X, domain, desired=0, threshold=0.9, policy=policy)
    rows = pd.concat([X.nlargest(2, "loan_amount"), X.head(8)]).drop_duplicates()
    table = pickle.loads(pickle.dumps(explainer.diagnose_many(rows))).reason_table(3)
    for label, row in rows.iterrows():
        own = table[table.index.get_level_values(0) == label].droplevel(0)
        pd.testing.assert_frame_equal(own, explainer.diagnose(row).reason_table(3))
    assert table.iloc[0][["code", "reason", "direction"]].tolist() == ["small", "loan amount", "too high"]
    adverse = table[table.direction.str.startswith("too") & table.effect.notna()]
    raises_risk = pd.Series(model[-1].coef_[0] > 0, numbers)
    assert len(adverse) and ((adverse.direction == "too high") == adverse.feature.map(raises_risk)).all()
    assert (adverse.actionable == adverse.feature.isin(domain.mutable)).all()
