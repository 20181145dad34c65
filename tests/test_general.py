"""The general search against brute force through the real model, and on the cases that make it hard."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, SVR
from test_exactness import make_world

from acbfi import Domain, Explainer, Lever, datasets
from acbfi.models.model import Caller
from acbfi.scm.propagation import Actions
from acbfi.search.infeasibility import hints
from acbfi.search.local_search.search import General

KINDS = ["binary", "multiclass", "interval", "flat", "challenged"]
SQUARE = pd.DataFrame(np.random.default_rng(0).integers(0, 101, (400, 4)), columns=list("abcd"))
ORIGIN = dict.fromkeys("abcd", 10)
BARE = {"max_levers": 2, "safeguards": False}  # as the brute force has it


def make_case(kind, seed):
    world, domain, y = make_world(np.random.default_rng([seed, KINDS.index(kind)]), categories=seed % 2)
    X, labels = world.X, (y > y.median()).astype(int)

    def fit(estimator, target):
        text, numbers = ["job", "grade"] * (seed % 2), make_pipeline(SimpleImputer(), StandardScaler())
        encode = make_column_transformer((OneHotEncoder(), text), remainder=numbers, sparse_threshold=0)
        return make_pipeline(encode, estimator).fit(X, target)

    if kind == "interval":
        model = fit(SVR(), y)
        low, high = np.quantile(model.predict(X), [0.65, 0.75])
        explainer = Explainer(model, X, domain, desired=(low, high), **BARE)
        return world, explainer, lambda rows: pd.Series(model.predict(rows)).between(low, high).to_numpy()
    models = [fit(SVC(), pd.qcut(y, 3, labels=False) if kind == "multiclass" else labels)]
    models += [fit(SVC(gamma=0.5), labels)] if kind == "challenged" else []
    if kind == "flat":
        explainer = Explainer(models[0].predict, X, domain, desired=(1, None), **BARE)
    else:
        explainer = Explainer(models[0], X, domain, desired=1, **BARE, challengers=models[1:])
    return world, explainer, lambda rows: np.all([model.predict(rows) == 1 for model in models], axis=0)


@pytest.mark.parametrize("kind", KINDS)
def test_plans_follow_the_rules_and_come_close_to_brute_force(kind):
    gaps = []
    for seed in range(4):
        world, explainer, meets = make_case(kind, seed)
        rows = world.X[~meets(world.X)].head(2)
        for i, plan in enumerate(explainer.prescribe_many(rows, General())):
            row = rows.iloc[[i]]
            best, proved = world.best(row, meets, 2, 0.5), explainer.prescribe(row)
            assert proved.status in ("optimal", "infeasible") and proved.bound == pytest.approx(best)
            assert plan.success == (best < np.inf) and plan.status != "optimal" and plan.evaluations <= 1500
            if plan.success:
                after, cost = world.play(row, [plan.actions])
                assert meets(after)[0] and plan.cost == pytest.approx(cost[0]) and len(plan.actions) <= 2
                assert all(
                    value in world.options(name, row[name].iloc[0]) for name, value in plan.actions.items()
                )
                gaps.append((plan.cost + 0.5 * len(plan.actions)) / best - 1)
    assert len(gaps) >= 3 and min(gaps) > -1e-9 and np.mean(gaps) < 0.02


@pytest.fixture(scope="module")
def diabetes():
    data = datasets.load("diabetes")
    X, y = data.X[:250], data.y[:250]
    model = make_pipeline(StandardScaler(), SVC()).fit(X, y)
    return model, X, data.paper_domain, X[model.predict(X) == 1].head(8)


@pytest.mark.parametrize("safeguards", [False, True])
def test_a_row_gets_the_same_plan_in_any_batch_and_rounds_are_shared(diabetes, safeguards):
    model, X, domain, rows = diabetes
    calls = []
    explainer = Explainer(
        lambda f: calls.append(1) or model.decision_function(f),
        X,
        domain,
        desired=(None, 0),
        safeguards=safeguards,
    )
    alone, counts = [], []
    for i in range(len(rows)):
        calls.clear()
        alone.append(explainer.prescribe(rows.iloc[[i]]))
        counts.append(len(calls))
    calls.clear()
    assert list(explainer.prescribe_many(rows[::-1])) == alone[::-1]
    # Each round checks its safeguards in as many waves as anybody in it needs.
    assert len(calls) <= (1.5 * max(counts) if safeguards else max(counts) + 5)


def test_it_never_does_worse_than_the_beam_on_allowed_values(diabetes):
    model, X, domain, rows = diabetes
    steps = Explainer(model, X, domain, desired=0).features.query("role == 'lever'").step
    levers = {name: Lever(step=step) for name, step in steps.items()}  # a given step binds the beam too
    explainer = Explainer(model, X, Domain(domain.edges, domain.immutable, levers=levers), desired=0)
    ours, beam = (explainer.prescribe_many(rows, method).to_frame() for method in ("auto", "igbs"))
    assert beam.success.all() and (ours.cost + ours.n_actions / 2 <= beam.cost + beam.n_actions / 2).all()


def test_it_hits_a_narrow_interval_on_a_fine_grid():
    domain = Domain(immutable=list("bcd"), levers={"a": Lever(step=0.001)})
    explainer = Explainer(lambda rows: rows.a**2, SQUARE.astype(float), domain, desired=(2000, 2000.5))
    assert explainer.prescribe(ORIGIN).actions == {"a": 44.722}


def test_it_climbs_to_a_goal_that_the_beam_misses():
    distance = lambda rows: (rows.a - 31) ** 2 + (rows.b - 69) ** 2 + (rows.c - 51) ** 2  # noqa: E731
    explainer = Explainer(distance, SQUARE, Domain(immutable=[]), desired=(None, 0))
    assert not explainer.prescribe(ORIGIN, "igbs").success
    assert explainer.prescribe(ORIGIN).actions == {"a": 31, "b": 69, "c": 51}


def test_a_flat_score_that_needs_three_levers_at_once():
    rule = lambda rows: (rows.a >= 63) & (rows.c >= 47) & (rows.d >= 55)  # noqa: E731
    assert Explainer(rule, SQUARE, Domain(immutable=[]), desired=(1, None)).prescribe(ORIGIN).actions == {
        "a": 63,
        "c": 47,
        "d": 55,
    }


def test_it_uses_a_cheap_lever_outside_the_target_set():
    score = lambda rows: rows.a + rows.b + rows.c + rows.d / 5  # noqa: E731
    explainer = Explainer(
        score, SQUARE, Domain(immutable=[], levers={"d": Lever(weight=0.01)}), desired=(45, None)
    )
    assert "d" not in explainer.diagnose(ORIGIN).targets
    assert explainer.prescribe(ORIGIN).actions == {"d": 75}


def test_alternatives_avoid_the_levers_of_earlier_plans():
    score = lambda rows: 3 * rows.a + 2 * rows.b + np.minimum(rows.c, 50) + np.minimum(rows.d, 50)  # noqa: E731
    plans = Explainer(score, SQUARE, Domain(immutable=[]), desired=(130, None)).alternatives(ORIGIN, n=5)
    assert [set(plan.actions) for plan in plans] == [{"a"}, {"b"}, {"c", "d"}]
    assert plans[1].actions == {"b": 40} and sum(plans[2].actions.values()) == 80


def test_one_category_among_hundreds():
    X = pd.DataFrame({"town": [f"town {i % 300}" for i in range(900)], "a": np.arange(900)})
    explainer = Explainer(
        lambda rows: (rows.town == "town 277") | (rows.a > 880), X, Domain(immutable=[]), desired=(1, None)
    )
    assert explainer.prescribe(X.iloc[0]).actions == {"town": "town 277"}


def test_an_unreachable_goal_stops_within_the_limit():
    plan = Explainer(
        lambda rows: np.sin(rows).sum(axis=1), SQUARE, Domain(immutable=[]), desired=(5, None)
    ).prescribe(ORIGIN)
    assert plan.status == "not_found" and 0 < plan.evaluations <= 1500


def test_two_hundred_levers():
    X = pd.DataFrame(np.random.default_rng(0).integers(0, 21, (300, 200))).add_prefix("x")
    score = lambda rows: np.minimum(rows.x17, 9) + np.minimum(rows.x150, 12) + rows.x3 / 100  # noqa: E731
    plan = Explainer(score, X, Domain(immutable=[]), desired=(21, None)).prescribe(dict.fromkeys(X, 0))
    assert plan.actions == {"x17": 9, "x150": 12} and plan.evaluations <= 1500


@pytest.mark.parametrize("faults", [2, 3])
def test_it_mends_several_faulty_sensors_together(faults):
    rng = np.random.default_rng(faults)
    readings = rng.normal(size=(1000, 3)) @ rng.normal(size=(3, 8)) + rng.normal(0, 0.05, (1000, 8))
    X = pd.DataFrame(readings.round(2)).add_prefix("sensor ")
    pca = PCA(3).fit(X)

    def error(rows):
        return ((rows.to_numpy() - pca.inverse_transform(pca.transform(rows))) ** 2).sum(axis=1)

    limit = np.quantile(error(X), 0.95)
    broken = rng.permuted(np.tile(np.arange(8) < faults, (20, 1)), axis=1)
    rows = X[error(X) < limit].head(20) + broken * rng.choice([-1.5, 1.5], (20, 8))
    domain = Domain(immutable=[], levers=dict.fromkeys(X, Lever(step=0.01)))
    plans = Explainer(error, X, domain, desired=(None, limit)).prescribe_many(rows)
    assert sum(plan.success and error(plan.counterfactual)[0] <= limit for plan in plans) >= 18
    assert not any("steps" in plan.message for plan in plans)


def test_the_steps_are_blamed_only_if_no_value_on_them_will_do():
    def advice(low, high):
        domain = Domain(mutable=["a"], levers={"a": Lever(step=7)})
        data = pd.DataFrame({"a": np.arange(71.0)})
        return hints(
            Explainer(lambda rows: rows.a, data, domain, desired=(low, high))._problem, np.ones((1, 1))
        )

    assert "finer steps" in advice(29, 31)[2][0]
    actions, verdict, words = advice(27, 31)
    assert actions[0, 0] == 28 and verdict.met[0] and words == [""]


def test_rules_policies_codes_and_least_changes_hold():
    X = SQUARE.assign(d=SQUARE.d.where(SQUARE.index % 10 > 0, -9))
    levers = {"b": Lever(min_change=30), "d": Lever(codes=[-9])}
    explainer = Explainer(
        lambda rows: 3 * rows.a + 2 * rows.b + rows.c + 9 * rows.d,
        X,
        Domain(immutable=[], levers=levers, rules=["a <= before(a) + 20"]),
        desired=(60, None),
        policy={"floor": "c >= before(c) + 5"},
    )
    plan = explainer.prescribe(ORIGIN | {"d": -9}, General())
    a, b, c = np.meshgrid(range(10, 31), [10, *range(40, 101)], range(15, 101))
    scale = explainer.features.scale
    cost = (
        (a - 10) / scale.a + (b - 10) / scale.b + (c - 10) / scale.c + 0.5 * (a > 10) + 0.5 * (b > 10) + 0.5
    )
    assert plan.cost + 0.5 * len(plan.actions) == pytest.approx(cost[3 * a + 2 * b + c - 81 >= 60].min())


def test_a_fast_copy_spares_the_real_model(diabetes, monkeypatch):
    _, X, domain, rows = diabetes
    model = GradientBoostingClassifier(n_estimators=10).fit(X, X.index.isin(rows.index))
    explainer, scored, ask = Explainer(model, X, domain, desired=False), [], Caller.ask
    monkeypatch.setattr(Caller, "ask", lambda *call: scored.append(len(call[2])) or ask(*call))
    plan = explainer.prescribe(X[model.predict(X)].iloc[0], General())
    assert plan.status == "found" and 0 < sum(scored) < 10 < plan.evaluations


# The safeguards add a call to fit the trends, one to choose among overshoots, and one to confirm them.
@pytest.mark.parametrize(("safeguards", "most_calls"), [(False, 4), (True, 7)])
def test_a_person_with_few_plans_needs_no_search(safeguards, most_calls):
    calls = []
    X = pd.DataFrame(np.random.default_rng(0).integers(0, 5, (200, 3)), columns=list("abc"))
    model = lambda rows: calls.append(1) or rows.a * rows.b * rows.c  # noqa: E731
    explainer = Explainer(model, X, Domain(immutable=[]), desired=(27, None), safeguards=safeguards)
    calls.clear()
    plan = explainer.prescribe(dict.fromkeys("abc", 1))
    assert plan.status == "optimal" and sum(plan.actions.values()) == 9 and len(calls) <= most_calls


def test_three_hundred_features_take_few_rows_and_any_batch():
    rng = np.random.default_rng(0)
    X, weights = pd.DataFrame(rng.normal(size=(300, 300))).add_prefix("x"), rng.normal(size=(300, 4)) / 10
    scored = []
    model = lambda rows: scored.append(len(rows)) or np.tanh(rows.to_numpy() @ weights).sum(axis=1)  # noqa: E731
    explainer, rows = Explainer(model, X, Domain(immutable=[]), desired=(0.5, None)), X[model(X) < 0].head(9)
    scored.clear()
    plans = explainer.prescribe_many(rows, General())
    assert sum(scored) < 4000 * len(rows) and sum(plan.success for plan in plans) >= 6
    assert [plan.actions for plan in explainer.prescribe_many(rows[::-1], General())][::-1] == [
        plan.actions for plan in plans
    ]


def test_listed_actions_go_through_mechanisms_codes_and_rules_as_worked_out_by_hand():
    domain = Domain(
        [("a", "b"), ("b", "c")],
        immutable=[],
        mechanisms={"b": lambda parents: parents.a, "c": lambda parents: 2 * parents.b},
        levers={"c": Lever(codes=[30]), "d": Lever(codes=[-9])},
        rules=["a <= 20"],
    )
    explainer = Explainer(lambda rows: rows.a, SQUARE, domain, desired=(50, None))
    problem, unit_costs = explainer._problem, 1 / explainer.features.scale.to_numpy(float)
    X, nan = np.array([[10.0, 10, 10, -9], [1, 2, 3, 4]]), np.nan
    plans = [(0, [0, 0], [12, nan]), (0, [1, 0], [11, 12]), (1, [0, 3], [nan, 7]), (1, [0, 0], [21, nan])]
    actions = Actions(
        *map(np.array, zip(*plans, (0, [0, 0], [20, nan]), strict=True))
    )  # the last lands on c's code
    Y, cost = problem.apply(X, actions)
    assert Y[:3].tolist() == [[12, 12, 14, -9], [12, 11, 12, -9], [1, 2, 3, 7]]
    moved = np.array([[2, 2, 4, 0], [2, 3, 2, 0], [0, 0, 0, 3]])
    assert np.allclose(cost[:3], moved @ unit_costs) and np.isinf(cost[3:]).all()
    as_matrix = problem.apply(X[actions.who], actions.matrix(4))
    assert np.array_equal(as_matrix[0], Y) and np.allclose(as_matrix[1], cost)
