"""A bound that is tight must not lose the plan that only just meets the goal."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from acbfi import Domain, Explainer


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("activation", ["identity", "relu", "tanh"])
def test_a_networks_best_score_can_be_the_goal(activation):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"job": rng.choice(list("abcd"), 200), "town": rng.choice(list("xyz"), 200)})
    X["flag"] = rng.integers(0, 2, 200)
    steps = make_column_transformer(
        (OneHotEncoder(), ["job", "town"]), remainder="passthrough", sparse_threshold=0
    )
    network = MLPRegressor(hidden_layer_sizes=(3,), activation=activation, max_iter=20, random_state=0)
    model, every = make_pipeline(steps, network).fit(X, rng.normal(size=200)), X.drop_duplicates()
    scores = model.predict(every)
    goal = scores.max() - 5e-15  # the model's own last digit depends on its batch
    explainer = Explainer(model, X, Domain(immutable=[]), desired=(goal, None), safeguards=False)
    plans = explainer.prescribe_many(every[scores < goal]).to_frame()
    changes = (every[scores < goal].to_numpy()[:, None] != every[scores >= goal].to_numpy()).sum(axis=2)
    assert (plans.status == "optimal").all() and np.allclose(plans.cost, changes.min(axis=1))
