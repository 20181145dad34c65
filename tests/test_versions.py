"""Curves, spreads, stated effects and the graph's versions, against brute force through the real model.

The oracle takes each mechanism's fitted mean and spread as given, and follows them with pandas by the documented rules.
"""

import itertools
import os
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from oracle import World
from scipy.special import expit
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.tree import DecisionTreeRegressor
from test_forgiving import MODELS
from test_safeguards import random_trends, toward

from acbfi import SCM, Domain, Explainer, Lever, Plans, datasets
from acbfi._util.kernels import by_reference, kernel
from acbfi.scm.intervals import child_range

pytestmark = pytest.mark.filterwarnings("ignore")
SEEDS = range(int(os.environ.get("ACBFI_SEEDS", 1)) * 10)
TOP = 24


def follower(graph, name, version, effects):
    """A child's new value in one version, from the rows before and after."""
    schema = graph.features.schema
    j = schema.position(name)
    mechanism = graph.refits(j)[version - 1] if version else graph.mechanisms[j]
    stated = {
        parent: effect for (parent, child), effect in effects.items() if child == name and effect != "up"
    }

    def follow(old, new):
        fitted = new.assign(**{parent: old[parent] for parent in stated})
        before, after = (rows[list(schema.names)].to_numpy(float) for rows in (old, fitted))
        was, now = (mechanism.predict(schema, rows) for rows in (before, after))
        if was.ndim == 2:
            share = graph.drawn_noise(np.array([version]), np.array([0]))[0, j] if version else 0.5
            quantile = was[:, 0] * share if old[name].iloc[0] == 0 else was[:, 0] + was[:, 1] * share
            return pd.Series(1 * (quantile >= now[:, 0]))
        least = 5 * mechanism.floor * np.exp(mechanism.growth(before))
        noise = np.clip((old[name] - was) / np.maximum(mechanism.size(before), least), -3, 3)
        value = old[name] + now - was + noise * (mechanism.size(after) - mechanism.size(before))
        for parent, effect in sorted(stated.items(), key=lambda each: isinstance(each[1], str)):
            change = (new[parent] - old[parent]).fillna(0)
            value = (
                value * (1 + float(effect[:-1]) / 100) ** change
                if isinstance(effect, str)
                else value + effect * change
            )
        return value

    return follow


def make_case(seed):
    rng, n = np.random.default_rng([seed, 26]), 300
    X = pd.DataFrame(
        {"a": rng.integers(0, TOP + 1, n), "dose": rng.integers(0, 2, n), "age": rng.normal(size=n)}
    )
    bend, widening = rng.integers(2, size=2)
    mean = 12 + rng.choice([-1, 1]) * (0.4 * (X.a - 12) + bend * (0.06 * (X.a - 12) ** 2 - 3))
    X["b"] = np.clip(np.rint(mean + rng.normal(size=n) * (1 + 0.2 * X.a if widening else 4)), 0, TOP).astype(
        int
    )
    X["c"] = 20 + 0.3 * X.b + rng.integers(2) * 0.4 * X.age * (X.b - 12) + X.dose + rng.normal(size=n)
    X["flag"] = 1 * (rng.random(n) < expit(0.5 * (X.a - 12)))
    X["d"] = np.where(X.c > 24, X.c - 24, 0) + rng.normal(size=n) / 4
    parents = {"b": ["a"], "c": ["b", "age", "dose"], "flag": ["a"], "d": ["c"]}
    parents = {child: own for child, own in parents.items() if child == "c" or rng.random() < 0.7}
    effects = [
        {},
        {("dose", "c"): -1.5},
        {("dose", "c"): "-10%"},
        {("dose", "c"): "-10%", ("b", "c"): 0.4},
        {("b", "c"): "up"},
    ]
    effects = effects[rng.integers(len(effects))]
    signal = (X - X.mean()) / X.std() @ rng.normal(size=7) + np.sin(X.a / 2) + rng.normal(size=n) / 2
    if seed % 5 == 4:  # a goal with two ends
        models = [GradientBoostingRegressor(n_estimators=20, random_state=0).fit(X, signal)]
        low, high = np.quantile(models[0].predict(X), [0.55, 0.85]) + 1e-6
        goal, holds = (low, high), lambda m, rows: (m.predict(rows) >= low) & (m.predict(rows) <= high)
    else:
        parts = [slice(300), slice(200)][: 1 + (rng.random() < 0.3)]
        models = [MODELS[seed % 5]().fit(X[part], (signal > signal.median())[part]) for part in parts]
        goal = bool(rng.integers(2))
        holds = lambda m, rows: m.predict(rows) == goal  # noqa: E731
    steps, direction = range(0, TOP + 1, 3), {"b": 1} if rng.random() < 0.3 else {}
    rules = [("c <= before(c) + 2.5", [])] * (rng.random() < 0.4)
    allowed = {"a": steps, "b": steps, "dose": [0, 1]}
    bounds = {"b": (0, TOP), "c": (X.c.min(), X.c.max())}
    world = World(X, parents, allowed, direction, {}, bounds, dict.fromkeys(X, 1), {}, [], rules=rules)
    levers = {name: Lever("up" if name in direction else None, step=3, low=0, high=TOP) for name in "ab"}
    domain = Domain(
        [(parent, child) for child, own in parents.items() for parent in own],
        mutable=list(allowed),
        levers=levers,
        mechanisms={"d": "c - 24 if c > 24 else 0"} if "d" in parents else {},
        effects=effects,
        rules=[text for text, _ in rules],
    )
    return rng, world, models, domain, goal, lambda rows: np.all([holds(m, rows) for m in models], axis=0)


def in_version(world, explainer, version):
    graph, effects = explainer.scm.propagator, explainer.domain.effects
    mechanisms = {name: follower(graph, name, version, effects) for name in world.parents if name != "d"}
    mechanisms["d"] = lambda old, new: old.d + (new.c - 24).clip(0) - (old.c - 24).clip(0)
    return replace(world, mechanisms=mechanisms)


def worst_overshoots(world, row, plans, level, tolerance, only_allowed):
    left = world.play(row, [{"a": plan["a"]} if "a" in plan else {} for plan in plans])[0]
    tried, owners = [], []
    for k, plan in enumerate(plans):
        spans = []
        for name, value in plan.items():
            way = np.sign(value - (left.b[k] if name == "b" else row[name].item())) * (name != "dose")
            further = np.clip(value + way * np.arange(int(tolerance * world.scale(name)) + 1), 0, TOP)
            spans.append([v for v in set(further) if v == value or not (only_allowed and v % 3)])
        own = [dict(zip(plan, values, strict=True)) for values in itertools.product(*spans)]
        tried, owners = tried + own, owners + [k] * len(own)
    rows, cost = world.play(row, tried)
    return pd.Series(np.where(np.isfinite(cost), level(rows), -np.inf)).groupby(owners).min().to_numpy()


def overshoots_hold(world, row, plans, meets, tolerance, only_allowed):
    return worst_overshoots(world, row, plans, meets, tolerance, only_allowed) > 0


@pytest.mark.parametrize("seed", SEEDS)
def test_all_three_safeguards_equal_brute_force(seed):
    rng, world, models, domain, goal, meets = make_case(seed)
    opaque, size = seed % 4 == 3, int(rng.integers(2, 4))
    tolerance = [None, None, 0, 0.4][rng.integers(3 if opaque else 4)]
    if opaque:
        models, goal = [lambda rows: meets(rows) * 1], (1, None)
    explainer = Explainer(
        models[0], world.X, domain, desired=goal, max_levers=size, challengers=models[1:], tolerance=tolerance
    )
    assert ("Search: exact" in repr(explainer)) != opaque
    patched, own = random_trends(rng, explainer, world.allowed, 12)
    rows = world.X[~meets(world.X)].head(2)
    with patched:
        answers = explainer.prescribe_many(rows)
    fitted, *others = (in_version(world, explainer, version) for version in range(20))
    for i, answer in enumerate(answers):
        row = rows.iloc[[i]]
        plans = world.plans(row, size)
        played = [each.play(row, plans) for each in (fitted, *others)]
        holds = meets(pd.concat([new for new, _ in played])).reshape(20, -1) & np.isfinite(
            [c for _, c in played]
        )
        forgives = overshoots_hold(
            fitted, row, plans, meets, 0.25 if tolerance is None else tolerance, opaque
        )
        valid, keeps = forgives if tolerance else holds[0], forgives & holds.all(axis=0)
        trends = {name: (toward(explainer, row) * way, clarity) for name, (way, clarity) in own(row).items()}
        objective = fitted.play(row, plans, trends, 0.5)[1] + [0.5 * len(plan) for plan in plans]
        best = objective[keeps if keeps.any() else valid].min(initial=np.inf)
        assert (answer.status, answer.bound) == (
            "optimal" if valid.any() else "infeasible",
            pytest.approx(best),
        )
        if answer.success:
            chosen = plans.index(answer.actions)
            assert objective[chosen] == pytest.approx(best) and keeps[chosen] == keeps.any()
            assert answer.confidence == pytest.approx(holds[:, chosen].mean())
            assert any("in doubt" in caution for caution in answer.cautions) == (answer.confidence < 1)
            for name, interval in answer.intervals.items():
                values = [new[name][chosen] for new, _ in played]
                assert interval == pytest.approx((min(values), max(values)))


@kernel
def ranges(arrays, j, x, lows, highs):
    return child_range(by_reference(arrays), j, x, lows, highs, np.nan)


@pytest.mark.parametrize("seed", range(3))
def test_a_box_holds_every_point_of_it_in_every_version(seed):
    rng, n = np.random.default_rng(seed), 3000
    X = pd.DataFrame({"a": rng.normal(size=n), "b": rng.exponential(size=n), "job": rng.choice([*"xyz"], n)})
    X["dose"], wave = rng.integers(3, size=n), np.sin(2 * X.a) + X.a * X.b + X.a * (X.job == "y")
    X["level"] = 10 + wave + rng.normal(size=n) * (0.2 + np.abs(X.a))
    X["flag"] = rng.random(n) < expit(2 * wave)
    X["kind"] = np.array([*"pqr"])[(np.outer(wave, [-1, 0, 1]) + rng.gumbel(size=(n, 3))).argmax(axis=1)]
    edges = list(itertools.product(["a", "b", "job"], ["level", "flag", "kind"]))
    domain = Domain(edges, [], effects={("dose", "level"): "-20%"})
    graph = Explainer(lambda rows: rows.level, X, domain, desired=(0, 1)).scm.propagator
    assert all("curve" in each.form for each in graph.mechanisms.values()) and graph.mechanisms[4].spread
    arrays, sample = (
        graph.version_arrays.copy(),
        X.assign(job=X.job.map([*"xyz"].index), kind=0).to_numpy(float),
    )
    for x in sample[:100]:
        version = rng.integers(20)
        lows, highs = np.sort(x + rng.normal(size=(2, 7)) * rng.choice([0.1, 3]), axis=0)
        lows[2:4], highs[2:4] = np.sort(rng.integers(3, size=(2, 2)), axis=0)
        A = rng.uniform(lows, highs, (50, 7))
        A[:, 2:4], A[:, 4:] = A[:, 2:4].round(), np.nan
        Y = graph.apply(np.tile(x, (50, 1)), A, versions=np.full(50, version))[0]
        arrays.children[:] = arrays.versions[version]
        for j in (4, 5, 6):
            low, high, _ = ranges(arrays, j, x, lows, highs)
            assert low <= Y[:, j].min() and Y[:, j].max() <= high


def test_a_line_stays_a_line_and_curves_and_spreads_are_found():
    forms = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        X = pd.DataFrame(rng.normal(size=(250, 2)), columns=["a", "b"])
        noise = rng.standard_t(5, (4, 250))
        X["line"], X["bent"] = X.a - X.b + noise[0], 2 * np.abs(X.a) + X.b + noise[1] / 2
        X["crossed"], X["fan"] = X.a * X.b + noise[2] / 2, X.a + noise[3] * np.exp(X.b) / 2
        fitted = SCM(list(itertools.product("ab", X.columns[2:]))).fit(X).propagator.mechanisms
        forms.append([(fitted[j].form == "curve", fitted[j].spread is not None) for j in range(2, 6)])
    curved, spread = np.mean(forms, axis=0).T
    assert max(curved[0], spread[0]) <= 0.05 and min(curved[1:3]) >= 0.95 and spread[3] >= 0.6


def test_a_curve_goes_straight_on_beyond_the_data():
    X = pd.DataFrame({"a": np.linspace(-1, 1, 400)})
    scm = SCM([("a", "b")]).fit(X.assign(b=X.a**2 + np.random.default_rng(0).normal(0, 0.01, 400)))
    person = pd.DataFrame({"a": [0.0] * 3, "b": 0.0})
    after = scm.counterfactual(person, {"a": [0.5, 10, 20]}).b
    assert after[0] == pytest.approx(0.25, abs=0.01) and (after[2] - after[1]) / 10 == pytest.approx(
        2, abs=0.2
    )


@pytest.mark.parametrize("name", ["nonlinear", "nonadditive"])
def test_default_plans_work_under_the_true_equations(name):
    train, people = (datasets.make_world(name, n, seed) for n, seed in ((5000, 0), (300, 1)))
    model = LogisticRegression().fit(train.X, train.y)
    lines = replace(train.domain, mechanisms=dict.fromkeys(["x2", "x3"], "linear"))
    valid = []
    for domain, safeguards in ((lines, False), (train.domain, True)):
        plans = Explainer(model, train.X, domain, desired=0, safeguards=safeguards).prescribe_many(people.X)
        valid.append((model.predict(people.after(plans).X) == 0)[model.predict(people.X) == 1].mean())
    assert valid[0] < valid[1] and valid[1] >= 0.9


@pytest.fixture(scope="module")
def binary():
    """Training raises the chance of a skill by 0.6, and the skill that of a job by 0.5."""
    rng, n = np.random.default_rng(0), 20_000
    X = pd.DataFrame({"trained": rng.integers(2, size=n)})
    X["skilled"] = 1 * (rng.random(n) < 0.2 + 0.6 * X.trained)
    X["hired"] = 1 * (rng.random(n) < 0.1 + 0.5 * X.skilled)
    domain = Domain([("trained", "skilled"), ("skilled", "hired")], mutable=["trained"])
    return X, Explainer(lambda rows: rows.hired, X, domain, desired=(1, None))


def test_averages_through_discrete_children_are_right(binary):
    X, explainer = binary
    untrained = X[X.trained == 0]
    gain = explainer.scm.counterfactual(untrained, {"trained": 1}, draw=True).hired - untrained.hired
    assert gain.mean() == pytest.approx(0.3, abs=0.02)
    assert explainer.scm.effects.effect.prod() == pytest.approx(0.3, abs=0.02)
    assert explainer.features.trend["trained"] == "up"
    summary = explainer.diagnose_many(untrained[:400]).summary
    assert summary.c_g1["trained"] == pytest.approx(0.3 * X.trained.mean(), abs=0.03)


def test_a_plan_in_doubt_says_so_and_is_stored(binary, tmp_path):
    plan = binary[1].prescribe({"trained": 0, "skilled": 0, "hired": 0})
    assert plan.actions == {"trained": 1} and plan.status == "optimal"
    assert plan.confidence == pytest.approx(0.75 * 5 / 9, abs=0.15) and plan.intervals["hired"] == (0, 1)
    plan.save(tmp_path / "plan.jsonl")
    (loaded,) = Plans.load(tmp_path / "plan.jsonl")
    assert loaded == plan and loaded.cautions == plan.cautions and "in doubt" in plan.cautions[0]
    assert binary[1].what_if(plan.row, plan.actions).confidence == plan.confidence
    assert binary[1].schedule(plan.row, 2).plan.cautions == plan.cautions


@pytest.fixture(scope="module")
def cohort():
    """It is the ill who take tablets, each of which truly lowers the pressure by 9."""
    rng, n = np.random.default_rng(0), 2000
    illness = rng.normal(size=n)
    X = pd.DataFrame(
        {"weight": rng.normal(80, 10, n), "tablets": np.clip(np.rint(1 + illness), 0, 3).astype(int)}
    )
    X["sbp"] = 100 + 0.5 * X.weight + 15 * illness - 9 * X.tablets + rng.normal(0, 3, n)
    return X.assign(site=rng.choice([*"xyz"], n), ill=illness > 0)


def test_a_stated_effect_replaces_a_confounded_one(cohort):
    edges, person = [("tablets", "sbp"), ("weight", "sbp")], cohort[cohort.tablets == 1][:1]

    def change(effect):
        scm = SCM(edges, effects={} if effect is None else {edges[0]: effect}).fit(cohort)
        assert scm.effects.set_index("parent").effect["weight"] == pytest.approx(0.5, abs=0.1)
        return (scm.counterfactual(person, {"tablets": 3}).sbp - person.sbp).item()

    assert change(None) > 5 and change(-9) == pytest.approx(-18) and change("down") == 0
    assert change("-10%") == pytest.approx(-0.19 * person.sbp.item())
    assert "disagree" in SCM(edges, effects={edges[0]: "down"}).fit(cohort).effects.source[0]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"effects": {("site", "sbp"): 1}}, "'site' is a category"),
        ({"effects": {("weight", "site"): "up"}}, "'site' is a category"),
        ({"effects": {("weight", "ill"): 0.1}}, "only two values"),
        ({"effects": {("weight", "sbp"): "300%"}}, "for one unit"),
        (
            {"effects": {("weight", "sbp"): 1}, "mechanisms": {"sbp": "multiplicative"}},
            "can't be multiplicative",
        ),
        ({"mechanisms": {"site": "weight / 2"}}, "'site' is a category"),
    ],
)
def test_what_cannot_be_is_a_clear_error(cohort, given, message):
    with pytest.raises(ValueError, match=message):
        SCM([], **given).fit(cohort)


def test_an_expression_is_an_ordinary_mechanism(cohort):
    texts = {"sbp": "0.5 * weight - 9 * tablets", "ill": "1 if sbp > 135 else 0"}
    domain = Domain(mutable=["weight", "sbp", "tablets"], mechanisms=texts, untied=["ill"])
    explainer = Explainer(lambda rows: rows.sbp, cohort, domain, desired=(None, 125))
    row = {"weight": 90, "tablets": 0, "sbp": 140, "site": "x", "ill": True}
    for weight in (90, np.nan):
        plan = explainer.what_if(row | {"weight": weight}, {"tablets": 2})
        assert plan.downstream == {"sbp": pytest.approx(122), "ill": False} and plan.confidence == 1
    assert explainer.what_if(row, {"sbp": 120}).success
    assert not explainer.scm.propagator.doubted.any() and "versions" not in repr(explainer)


@pytest.mark.parametrize(
    "estimator", [LinearRegression(), DecisionTreeRegressor(max_depth=3, random_state=0)]
)
def test_an_estimator_varies_only_if_we_fitted_it(cohort, estimator):
    X, row = cohort[["weight", "sbp"]][:200], {"weight": 95, "sbp": 145}
    for varies in (True, False):
        given = estimator if varies else estimator.fit(X[["weight"]], X.sbp)
        domain = Domain([("weight", "sbp")], mutable=["weight"], mechanisms={"sbp": given})
        low, high = (
            Explainer(LinearRegression().fit(X, X.sbp), X, domain, desired=(None, 143))
            .what_if(row, {"weight": 65})
            .intervals["sbp"]
        )
        assert (low < high) == varies


def test_the_answer_does_not_depend_on_order_or_workers():
    data = datasets.load("diabetes")
    model = RandomForestClassifier(10, random_state=0).fit(data.X, data.y)
    plain, shuffled = (Explainer(model, X, data.domain, desired=0) for X in (data.X, data.X[::-1]))
    rows = data.X[:40]
    first, second = plain.prescribe_many(rows), shuffled.prescribe_many(rows[::-1], n_jobs=2, chunk_size=7)
    assert list(first) == list(second)[::-1]


def test_a_range_stops_where_a_rule_fails_in_some_version():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"dose": rng.uniform(0, 10, 60).round(1)})
    X["sbp"] = (170 - 6 * X.dose + rng.normal(0, 12, 60)).round()
    domain = Domain([("dose", "sbp")], mutable=["dose"], rules=["sbp >= 120"])
    explainer = Explainer(LinearRegression().fit(X, X.sbp), X, domain, desired=(None, 145))
    plan = explainer.prescribe({"dose": 0.0, "sbp": 160.0})
    low, high = plan.ranges["dose"]
    assert low == plan.actions["dose"] < high
    assert explainer.what_if(plan.row, {"dose": high}).intervals["sbp"][0] >= 120


def test_a_spread_does_not_multiply_an_outlier():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.uniform(0, 10, 2000)})
    scm = SCM([("a", "b")]).fit(X.assign(b=X.a * rng.normal(size=2000)))
    assert scm.counterfactual({"a": 1.0, "b": 50.0}, {"a": 9}).b.item() < 50 + 3 * 9


def test_a_rare_flag_shows_its_effect():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"drug": np.arange(20_000) < 20})
    X["sbp"] = 140 - 9 * X.drug + rng.normal(size=20_000)
    for stated in (-9, "down"):
        assert SCM([], effects={("drug", "sbp"): stated}).fit(X).effects.effect[0] == pytest.approx(-9, abs=1)
