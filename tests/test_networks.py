"""Networks have their sets of moves pruned unopened. That loses no plan, and it proves wide ones."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.datasets import make_classification
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from test_exactness import SEEDS, check_against_brute_force, make_world

from acbfi import Domain, Explainer
from acbfi.search.exact.arrays import search_arrays

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def rough_network(rng, X, y):
    """Its weights are shaken, so that it bends far more than the data does."""
    layers = [(8,), (8,), (6, 4), (5, 4, 3)][rng.integers(4)]
    activation = str(rng.choice(["relu", "relu", "tanh", "logistic"]))
    network = MLPRegressor(
        hidden_layer_sizes=layers, activation=activation, solver="lbfgs", max_iter=15, random_state=0
    )
    text = [name for name in ("job", "grade") if name in X]
    encoder = OneHotEncoder() if rng.random() < 0.7 else OrdinalEncoder()
    numbers = make_pipeline(SimpleImputer(), StandardScaler())
    model = make_pipeline(
        make_column_transformer((encoder, text), remainder=numbers, sparse_threshold=0), network
    ).fit(X, y)
    network.coefs_ = [weights + rng.normal(0, 0.5, weights.shape) for weights in network.coefs_]
    return model


@pytest.mark.parametrize("seed", SEEDS)
def test_rough_networks_equal_brute_force(seed):
    rng = np.random.default_rng([seed, 28])
    world, domain, y = make_world(rng, rng.random() < 0.5)
    model = rough_network(rng, world.X, y)
    low, high = np.quantile(model.predict(world.X), [rng.uniform(0.6, 0.95), 0.99]) + 1e-6
    high = high if rng.random() < 0.3 else np.inf
    penalty = float(rng.choice([0, 0.1, 0.5]))
    goal = {"desired": (low, high if high < np.inf else None), "lever_penalty": penalty}
    explainer = Explainer(model, world.X, domain, **goal, max_levers=3, safeguards=False)
    meets = lambda rows: ((scores := model.predict(rows)) >= low) & (scores <= high)  # noqa: E731
    check_against_brute_force(world, explainer, meets, 3, penalty)


def wide_case(width, layers, seed):
    X, y = make_classification(600, width, n_informative=8, random_state=seed)
    X = pd.DataFrame(X).add_prefix("x")
    model = MLPClassifier(layers, solver="lbfgs", max_iter=30, random_state=0).fit(X, y)
    return model, X, X[model.predict(X) == 1].head(6)


@pytest.mark.parametrize("seed", SEEDS[: max(2, len(SEEDS) // 5)])
def test_pruning_changes_no_answer_under_the_safeguards(seed, monkeypatch):
    """Too many plans to list, so the reference is the search that opens every set."""
    model, X, rows = wide_case(12, [(12,), (10, 6)][seed % 2], seed)
    domain = Domain([("x0", "x1"), ("x1", "x2"), ("x3", "x2")], immutable=[], rules=["x4 <= x5 + 2"])
    explainer = Explainer(model, X, domain, desired=0, lever_penalty=0.2)
    pruned = explainer.prescribe_many(rows).to_frame()

    def with_no_convex_bound(problem):
        arrays = search_arrays(problem)
        parts = arrays.smooth.parts.copy()
        parts["vertex_work"] = 0
        return arrays._replace(smooth=arrays.smooth._replace(parts=parts, has_network=False))

    monkeypatch.setattr("acbfi.search.exact.proof.search_arrays", with_no_convex_bound)
    opened = explainer.prescribe_many(rows).to_frame()
    proved = opened.status.isin(["optimal", "infeasible"])
    assert proved.any() and pruned.status[proved].equals(opened.status[proved])
    assert np.allclose(pruned.bound[proved], opened.bound[proved])


def test_a_network_on_200_columns_is_proved():
    model, X, rows = wide_case(200, (40,), 0)
    plans = Explainer(model, X, Domain(immutable=[]), desired=0).prescribe_many(rows)
    assert {plan.status for plan in plans} == {"optimal"}
