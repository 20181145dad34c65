"""When the exact search runs out of work or room, it claims no false proof and loses no plan."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Lever
from acbfi.search import solve as solving
from acbfi.search.exact import box_bounds, proof

X = pd.DataFrame(np.random.default_rng(0).integers(0, 60, (600, 6)), columns=list("abcdef"))
y = X @ [1, -1, 1, 0.5, 0.5, -1] + 15 * np.sin(X.a * X.b) > 45


@pytest.fixture(scope="module", params=["boosted", "forest"])
def case(request):
    model = (
        XGBClassifier(n_estimators=20)
        if request.param == "boosted"
        else RandomForestClassifier(10, random_state=0)
    )
    explainer = Explainer(model.fit(X, y), X, Domain(immutable=[]), desired=1, lever_penalty=0.1)
    rows = X[model.predict(X) == 0].head(8)
    best = explainer.prescribe_many(rows).to_frame()
    assert (best.status == "optimal").all()
    return explainer, rows, best.bound


def unproved(case, monkeypatch):
    """The plans that have no proof under the present limits, having checked every claim."""
    explainer, rows, optimum = case
    monkeypatch.setattr(solving, "_enumerate", lambda *_, most: None)
    plans = explainer.prescribe_many(rows)
    table = plans.to_frame()
    objective = table.cost + 0.1 * table.n_actions + table.surcharge
    assert table.success.all() and (explainer.model.predict(plans.counterfactuals) == 1).all()
    assert (table.bound <= optimum + 1e-9).all() and (objective >= optimum - 1e-9).all()
    assert np.allclose(objective[table.status == "optimal"], optimum[table.status == "optimal"])
    return table[table.status == "found"]


@pytest.mark.parametrize("work", [1, 3000, 20_000])
def test_the_work_limit(case, work, monkeypatch):
    monkeypatch.setattr(proof, "WORK_LIMIT", work)
    table = unproved(case, monkeypatch)
    assert len(table) == 8 and (table.bound == 0.1).all() if work == 1 else (table.bound > 0.1).any()


def test_no_room_for_leaves(case, monkeypatch):
    monkeypatch.setattr(proof, "LEAVES", 4)
    retried = unproved(case, monkeypatch)
    monkeypatch.setattr(solving, "_ROOMS", (1,))
    assert len(retried) < len(unproved(case, monkeypatch))


def test_no_room_for_boxes(case, monkeypatch):
    def cramped(arrays, size, leaves):
        boxes = box_bounds.box_workspace(arrays, size, leaves)
        return boxes._replace(spans=boxes.spans[:2])

    monkeypatch.setattr(proof, "box_workspace", cramped)
    assert len(unproved(case, monkeypatch))


def test_no_room_for_near_ties(monkeypatch):
    """Leaves that aren't whole votes make many different ties at one half, and `predict` refuses them all."""
    grid = pd.DataFrame({"x": np.arange(40).repeat(2)})
    labels = np.where(grid.x < 5, 0, np.where(grid.x < 35, np.arange(80) % 2, 1))
    model = RandomForestClassifier(2, bootstrap=False).fit(grid, labels)
    for tree, sign in zip(model.estimators_, (1, -1), strict=True):
        tied = np.flatnonzero((tree.tree_.children_left < 0) & (tree.tree_.value[:, 0, 1] == 0.5))
        tree.tree_.value[tied, 0] += sign * np.outer(np.arange(len(tied)) / 64, [1, -1])
    explainer = Explainer(model, grid, Domain(immutable=[]), desired=1)
    monkeypatch.setattr(solving, "_enumerate", lambda *_, most: None)
    plan = explainer.prescribe({"x": 0})
    assert (plan.status, plan.actions) == ("optimal", {"x": 35})
    monkeypatch.setattr(solving, "_ROOMS", (1,))
    plan = explainer.prescribe({"x": 0})
    assert (plan.status, plan.actions) == ("found", {"x": 35}) and 0 < plan.bound < plan.cost


@pytest.mark.parametrize("weight", [1e-12, 1e9])
def test_weights_of_any_size_keep_the_proof(weight):
    model = XGBClassifier(n_estimators=20).fit(X, y)
    rows, plans = X[model.predict(X) == 0].head(8), []
    for each in (1, weight):
        domain = Domain(immutable=[], levers=dict.fromkeys(X, Lever(weight=each)))
        plans.append(Explainer(model, X, domain, desired=1, lever_penalty=0).prescribe_many(rows).to_frame())
    assert (plans[1].status == "optimal").all() and np.allclose(plans[1].cost / weight, plans[0].cost)


def test_rows_that_the_model_fails_to_score_prove_nothing():
    def service(rows):
        if (rows.a >= 10).any() and service.down:
            raise TimeoutError
        return rows.a

    service.down = False
    explainer = Explainer(service, pd.DataFrame({"a": range(20)}), Domain(immutable=[]), desired=(10, None))
    assert explainer.prescribe({"a": 0}).status == "optimal"
    service.down = True
    assert explainer.prescribe({"a": 0}).status == "not_found"


def test_a_formula_with_no_bound_behind_a_linear_edge():
    """The ratio can be any size, so a gain that is out by one rounding is out by a great deal."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {name: rng.integers(*ends, 300) for name, ends in {"a": (1, 20), "b": (1, 9), "e": (0, 20)}.items()}
    )
    data = data.eval("ratio = a / b").assign(c=lambda rows: rows.ratio + rng.normal(size=300))
    model = LinearRegression().fit(data, 0.401 * (0.2 * data.e + data.c))
    model.coef_, model.intercept_ = np.array([0, 0, 0.2 * 0.401, 0, 0.401]), 0.0
    levers = {"b": Lever(low=0, step=1), "c": Lever(weight=0.023), "e": Lever(weight=2)}
    domain = Domain([("ratio", "c")], ["a"], ["c"], levers, {"c": "linear"}, formulas={"ratio": "a / b"})
    plan = Explainer(model, data, domain, desired=(5.5 * 0.401, None)).prescribe(
        {"a": 6, "b": 2, "e": 0, "ratio": 3, "c": 3}
    )
    assert (plan.status, plan.actions) == ("optimal", {"b": 1})


@pytest.mark.filterwarnings("ignore")
def test_a_value_that_a_childs_mechanism_has_never_seen():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"k": rng.choice([1, 2, 4, 5, 9], 500)}).assign(
        c=lambda rows: 30 * (rows.k == 9) + rng.normal(size=500)
    )
    encode = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["k"]), remainder="passthrough")
    model = make_pipeline(encode, LinearRegression()).fit(data, data.c)
    explainer = Explainer(model, data, Domain([("k", "c")], [], ["c"]), desired=(3, None))
    assert explainer.prescribe({"k": 1, "c": 0}, levers={"k": Lever(values=[2, 3, 4])}).actions == {"k": 3}
