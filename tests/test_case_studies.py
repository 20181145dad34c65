"""The published figures for loan #21. The diabetes notebook asserts its own."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from acbfi import Explainer, datasets
from acbfi.datasets.loan_records import local_file


@pytest.mark.skipif(local_file() is None, reason="financial_loan.csv is not cached or in ACBFI_DATA")
def test_loan_21_is_as_published():
    data = datasets.load("loan")
    codes = {name: pd.factorize(data.X[name], sort=True)[0] for name in ("emp_length", "home_ownership")}
    X = data.X.assign(**codes).astype(float)
    model = make_pipeline(StandardScaler(), RandomForestClassifier(100, random_state=42)).fit(X, data.y)
    explainer = Explainer(model, X, data.paper_domain, desired=0, max_levers=5)
    plan = explainer.prescribe(X.iloc[21], "igbs")

    assert plan.actions == pytest.approx({"dti": 0.0696})
    assert plan.downstream == pytest.approx({"int_rate": 0.0739}, abs=5e-5)
    assert plan.cost == pytest.approx(0.151, abs=5e-4)
    assert (1 - plan.score_before, 1 - plan.score_after) == pytest.approx((0.68, 0.43))
    levers = explainer.features.query("role == 'lever'").index
    pairs = plan.diagnosis.pairs.loc[levers, levers].to_numpy()[np.triu_indices(len(levers), 1)]
    assert np.mean(pairs < 0) > 0.5
