"""Each setting of `Domain` and `Lever`, on each kind of column, changes the answer as documented or is an error."""

from dataclasses import fields, replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostRegressor
from lightgbm import LGBMRegressor
from sklearn.base import BaseEstimator, clone
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

from acbfi import SCM, Domain, Explainer, Label, Lever

N, WORDS = 400, ["a", "b", "c", "d"]
LEVELS = {  # The values of the column "x", lowest first
    "float": [k / 2 for k in range(21)],
    "integer": list(range(21)),
    "few": [0, 2, 4, 6],
    "pair": [12, 20],
    "flag": [0, 1],
    "encoded": [0, 2, 4, 6],
    "boolean": [False, True],
    "ordered": WORDS,
    "text": WORDS,
    "text pair": WORDS[:2],
    "one_hot": WORDS,
    "thermometer": ["(none)", *WORDS[1:]],
}
STEPS = {"float": 0.1, "integer": 1, "few": 1, "pair": 1, "flag": 1}  # Of those that are amounts, or can be
NUMBERS = [*STEPS, "encoded"]
UNORDERED = ["text", "text pair", "one_hot"]
LABELS = [kind for kind in LEVELS if kind not in NUMBERS]
GROUPS = {"one_hot": [f"x_{word}" for word in WORDS], "thermometer": [f"x_{word}" for word in WORDS[1:]]}


def cells(kind, ranks):
    values = np.array(LEVELS[kind])[ranks]
    if kind in GROUPS:
        hot = np.equal if kind == "one_hot" else np.greater_equal
        return {name: hot(ranks, WORDS.index(name[-1])) * 1 for name in GROUPS[kind]}
    return {"x": pd.Categorical(values, WORDS, ordered=True) if kind == "ordered" else values}


def number(kind, rows):
    """A number's value or a label's rank, from the user's own frame."""
    if kind in GROUPS:
        return rows[GROUPS[kind]].to_numpy() @ (range(4) if kind == "one_hot" else [1, 1, 1])
    return rows.x.to_numpy(float) if kind in NUMBERS else np.array([LEVELS[kind].index(v) for v in rows.x])


@cache
def table(kind):
    """A table in which "cause" raises "x" and "x" raises "effect", and a model that scores "x" by `number`."""
    rng = np.random.default_rng(0)
    cause = rng.uniform(0, 10, N).round(1)
    ranks = pd.qcut(cause + rng.normal(0, 5, N), len(LEVELS[kind]), labels=False)
    X = pd.DataFrame({"cause": cause, **cells(kind, ranks)})
    X["effect"] = 3 * number(kind, X) + rng.normal(0, 0.1, N)
    if kind == "encoded":
        encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["x"]))
        return X, make_pipeline(encoder, LinearRegression()).fit(X, X.x)
    return X, lambda rows: number(kind, rows)


class Case:
    """One kind of column, with the lever given in the domain or on the call."""

    def __init__(self, kind, per_call=False):
        self.kind, self.per_call, self.levels = kind, per_call, LEVELS[kind]
        self.X, self.model = table(kind)
        self.places = [float(v) if kind in NUMBERS else float(k) for k, v in enumerate(self.levels)]

    def row(self, rank):
        effect = 3 * self.places[rank]
        return pd.DataFrame({"cause": 0.0, **cells(self.kind, np.array([rank])), "effect": effect})

    def explainer(self, goal=0.0, **said):
        groups = {self.kind: {"x": GROUPS[self.kind]}} if self.kind in GROUPS else {}
        domain = Domain(**{"mutable": ["x"], **groups, **said})
        return Explainer(self.model, self.X, domain, desired=(goal - 1e-6, None), tolerance=0)

    def plan(self, goal, lever=None, start=0, **said):
        levers = {"levers": {"x": lever}} if lever else {}
        explainer = self.explainer(goal, **said, **({} if self.per_call else levers))
        return explainer.prescribe(self.row(start), **(levers if self.per_call else {}))

    def reaches(self, *arguments, **options):
        plan = self.plan(*arguments, **options)
        return pytest.approx(number(self.kind, plan.counterfactual)[0]) if plan.success else None

    @property
    def top(self):
        return self.places[-1]

    @property
    def next(self):
        """A goal just above the lowest value."""
        return self.places[0] + 0.05


def direction(case):
    assert case.reaches(case.top, Lever("down")) is None and case.reaches(case.top, Lever("up")) == case.top


def low(case):
    assert case.reaches(case.next, Lever(low=case.levels[-1])) == case.top
    if case.kind in STEPS and case.kind != "flag":  # any amount from there up, seen or not
        assert case.reaches(case.next, Lever(low=case.levels[0] + 1)) == case.places[0] + 1


def high(case):
    assert case.reaches(case.top, Lever(high=case.levels[-2])) is None
    if case.kind in NUMBERS:
        beyond = case.reaches(case.top + 3, Lever(high=case.levels[-1] + 5))
        assert beyond == (None if case.kind == "encoded" else case.top + 3)


def bound_on_a_child(case):
    levers = {"cause": Lever(high=99), "x": Lever(high=case.levels[-2])}
    explainer = case.explainer(edges=[("cause", "x")], mutable=["cause"], levers=levers)
    after = explainer.what_if(case.row(0), {"cause": 99}).counterfactual
    assert number(case.kind, after)[0] == case.places[-2]


def step(case):
    lever = Lever(step=1)
    if case.kind == "encoded":  # the model scores a value that it never saw as the average
        assert case.plan(2.5, lever).actions == {"x": 1}
        return
    near, far = case.plan(case.next, lever), case.plan(case.top, lever)
    assert near.actions == {"x": case.levels[0] + 1}
    assert far.cost == pytest.approx(near.cost * (case.top - case.places[0]))


def values(case):
    assert case.reaches(case.next, Lever(values=case.levels[-1:])) == case.top
    assert case.reaches(case.next, Lever(values=case.levels[:1])) is None
    if case.kind in STEPS:
        lever = Lever(values=[case.levels[0] + 2, case.levels[0] + 6])
        near, far = (case.plan(value, lever) for value in lever.values)
        assert far.cost == pytest.approx(3 * near.cost)


def order(case):
    backward = case.levels[::-1]
    assert case.reaches(case.top, Lever("up", order=backward)) is None
    assert case.reaches(case.top, Lever("down", order=backward)) == case.top


def max_change(case):
    distance = case.top - case.places[0]
    assert case.reaches(case.top, Lever(max_change=distance)) == case.top
    assert case.reaches(case.top, Lever(max_change=distance - 0.5)) is None


def min_change(case):
    distance = case.top - case.places[0]
    assert case.reaches(case.next, Lever(min_change=distance)) == case.top
    assert case.reaches(case.next, Lever(min_change=distance + 0.5)) is None


def weight(case):
    assert case.plan(case.top, Lever(weight=3)).cost == pytest.approx(3 * case.plan(case.top).cost)


def codes(case):
    assert not case.plan(case.top, Lever(codes=case.levels[:1])).success
    assert not case.plan(case.top, Lever(codes=case.levels[-1:])).success


def per_period(case):
    levers = {"levers": {"x": Lever(per_period=(case.top - case.places[0]) / 4)}}
    explainer = case.explainer(case.top, **({} if case.per_call else levers))
    assert explainer.schedule(case.row(0), **(levers if case.per_call else {})).periods == 4


def mutable(case):
    assert case.reaches(case.top) == case.top and case.reaches(case.top, mutable=["effect"]) is None


def immutable(case):
    assert case.reaches(case.top, mutable=None, immutable=["cause"]) == case.top
    assert case.reaches(case.top, mutable=None, immutable=["x"]) is None
    assert case.reaches(case.next, edges=[("cause", "x")], mutable=["cause"], immutable=["x"]) is None


def follows(case, **said):
    said = {"edges": [("cause", "x")], "mutable": ["cause"], "levers": {"cause": Lever(high=99)}, **said}
    return case.explainer(**said).what_if(case.row(0), {"cause": 99})


def indirect(case):
    assert "x" in follows(case, indirect=["x"]).downstream
    assert case.reaches(case.top, mutable=None, immutable=[], indirect=["x"]) is None


def edges(case):
    plan = case.explainer(edges=[("x", "effect")]).what_if(case.row(0), {"x": case.levels[-1]})
    assert plan.downstream["effect"] == pytest.approx(3 * case.top, abs=0.2)
    chain = [("cause", "x"), ("x", "effect")]
    assert set(follows(case, edges=chain).downstream) == {"x", "effect"}
    assert not follows(case, edges=chain, immutable=["x"]).downstream
    costs = [
        follows(case, levers={"cause": Lever(high=99, weight=0), "x": Lever(weight=w)}).cost for w in (1, 2)
    ]
    assert costs[1] == pytest.approx(2 * costs[0]) and costs[0] > 0


def mechanisms(case):
    def jump(parents):
        return np.array(case.levels, dtype=object)[np.where(parents.cause > 50, 1, 0)]

    assert follows(case, mechanisms={"x": jump}).downstream == {"x": case.levels[1]}


def formulas(case):
    low, high = case.places[0], case.top
    text = "cause > 50" if case.kind in LABELS else f"{low} + {high - low} * (cause > 50)"
    assert follows(case, edges=[], formulas={"x": text}).downstream == {"x": case.levels[-1]}


def rules(case):
    assert case.reaches(case.top, rules=[f"x != {case.levels[-1]!r}"]) is None


def labels(case):
    label = Label("the thing", categories={case.levels[-1]: "the most"})
    message = case.plan(case.top, labels={"x": label}).message
    assert "the thing" in message.lower() and "the most" in message


def effects(case):
    if case.kind in ("boolean", "flag", "pair"):  # a child with two values takes only a sign
        assert not follows(case, effects={("cause", "x"): "down"}).downstream
    else:
        after = follows(case, effects={("cause", "x"): 2 / 99}).downstream["x"]
        assert after == pytest.approx(case.places[0] + 2)


def fill(case):
    row = case.row(0).assign(**dict.fromkeys(GROUPS.get(case.kind, ["x"]), np.nan))
    limits = {"levers": {"x": Lever(fill=0.25)}}
    case.model = lambda rows, model=case.model: score_or_nothing(model, rows, GROUPS.get(case.kind, ["x"]))
    explainer = case.explainer(case.top, **({} if case.per_call else limits))
    plan = explainer.prescribe(row, **(limits if case.per_call else {}))
    assert plan.actions == {"x": case.levels[-1]} and plan.cost == 0.25


def score_or_nothing(model, rows, columns):
    scores, there = np.full(len(rows), -1.0), rows[columns].notna().all(axis=1).to_numpy()
    if there.any():
        scores[there] = getattr(model, "predict", model)(rows[there])
    return scores


def drift(case):
    explainer = case.explainer(case.top, mutable=[], drift={"x": (case.top - case.places[0])})
    assert explainer.schedule(case.row(0)).periods == 1


def untied(case):
    case.X = case.X.assign(twin=np.where(number(case.kind, case.X) == case.top, "top", "rest"))
    row, tied = case.row(0).assign(twin="rest"), case.kind not in ("float", "integer")
    if case.kind == "encoded":
        case.model = clone(case.model).fit(case.X, case.X.x)
    assert case.explainer(case.top).prescribe(row).success != tied
    assert case.explainer(case.top, untied=["x"]).prescribe(row).success


# Each setting's check, and the kinds of column for which it is an error, with what the error says
NO_ORDER = (UNORDERED, "has no order")
LEVER = {
    direction: NO_ORDER,
    low: NO_ORDER,
    high: NO_ORDER,
    step: (LABELS, "can't have a step"),
    values: ([], ""),
    order: (["thermometer"], "takes no other"),
    max_change: NO_ORDER,
    weight: ([], ""),
    codes: ([], ""),
    min_change: NO_ORDER,
    per_period: NO_ORDER,
    fill: ([], ""),
}
DOMAIN = {
    **dict.fromkeys([edges, immutable, indirect, mechanisms, mutable, rules, labels, untied], ([], "")),
    formulas: ([kind for kind in LABELS if kind != "boolean"], "holds labels"),
    drift: (LABELS, "can't drift"),
    effects: ([kind for kind in LABELS if kind != "boolean"], "is a category"),
}
CELLS = [(setting, False, *refused) for setting, refused in (LEVER | DOMAIN).items()] + [
    (setting, True, *((list(LEVELS), "only be set in the Domain") if setting in (order, codes) else refused))
    for setting, refused in LEVER.items()
]
CELLS += [(bound_on_a_child, False, *NO_ORDER)]


@pytest.mark.parametrize("kind", LEVELS)
@pytest.mark.parametrize(
    "setting, per_call, refused, error", CELLS, ids=[f"{c[0].__name__}{' per call' * c[1]}" for c in CELLS]
)
def test_a_setting_takes_effect_or_is_an_error(setting, per_call, refused, error, kind):
    if kind in refused:
        with pytest.raises(ValueError, match=error):
            setting(Case(kind, per_call))
    else:
        setting(Case(kind, per_call))


def test_the_table_has_every_setting():
    assert {each.__name__ for each in LEVER} == {each.name for each in fields(Lever)}
    others = {"levers", "reasons", *GROUPS}  # the rows above, a note for reviewers, and kinds of column
    assert {each.__name__ for each in DOMAIN} | others == {each.name for each in fields(Domain)}


@pytest.mark.parametrize("kind", ["few", "pair"])
def test_an_amount_with_few_values_is_overshot_and_follows_as_one(kind):
    case = Case(kind)
    domain = Domain(mutable=["x"], levers={"x": Lever(low=0, high=30)})
    goal = (case.top + 0.5, case.top + 1.5)
    assert Explainer(case.model, case.X, domain, desired=goal, tolerance=0).prescribe(case.row(0)).success
    assert not Explainer(case.model, case.X, domain, desired=goal, tolerance=1).prescribe(case.row(0)).success
    levers = {"cause": Lever(high=99), "x": Lever(high=case.levels[-1] + 3)}
    assert follows(case, levers=levers).downstream == {"x": case.levels[-1] + 3}


def test_bounds_that_add_no_value_leave_a_flag_a_flag():
    case = Case("flag")
    case.X = case.X.astype(float)
    assert case.plan(0.4, Lever(low=0, high=1)).cost == 1 and case.reaches(0.4, Lever(low=0, high=1)) == 1
    assert case.reaches(0.4, Lever(step=0.5)) == 0.5


def test_an_edge_from_a_drifting_column_has_effect():
    explainer = Case("integer").explainer(10, edges=[("cause", "x")], mutable=[], drift={"cause": 1})
    assert explainer.features.role.tolist() == ["immutable", "indirect", "immutable"]
    assert explainer.schedule(Case("integer").row(0), periods=30).success


# Mechanisms that come fitted


class Slope(BaseEstimator):
    """Keeps what it learns under a name that scikit-learn wouldn't."""

    def fit(self, X, y):
        self.line = LinearRegression().fit(X, y)
        return self

    def predict(self, X):
        return self.line.predict(X)


@cache
def trial():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.uniform(20, 70, N), "dose": rng.uniform(0, 4, N)})
    return X.assign(arm=rng.choice(["p", "q"], N), level=X.dose + rng.normal(size=N))


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("columns", [["dose", "age"], ["age", "dose"], None])
@pytest.mark.parametrize(
    "estimator",
    [
        LinearRegression(),
        make_pipeline(StandardScaler(), LinearRegression()),
        DecisionTreeRegressor(max_depth=4, random_state=0),
        XGBRegressor(n_estimators=9, n_jobs=1),
        LGBMRegressor(n_estimators=9, n_jobs=1, verbose=-1),
        CatBoostRegressor(9, verbose=0, thread_count=1, allow_writing_files=False),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_a_fitted_mechanism_is_used_as_it_is(estimator, columns, freeze):
    X = trial().drop(columns="arm")

    def inputs(rows):
        return rows[columns] if columns else rows[["age", "dose"]].to_numpy()

    fitted = clone(estimator).fit(inputs(X), 5 * X.dose + X.age / 10)
    given = FrozenEstimator(fitted) if freeze else fitted
    scm = SCM([("age", "level"), ("dose", "level")], {"level": given}).fit(X)
    change = fitted.predict(inputs(X.assign(dose=2.0))) - fitted.predict(inputs(X))
    assert np.allclose(scm.counterfactual(X, {"dose": 2.0}).level, X.level + change, atol=1e-4)


def test_a_fitted_tree_keeps_the_proof():
    X = trial().drop(columns="arm")
    tree = DecisionTreeRegressor(max_depth=3).fit(X[["dose", "age"]], X.dose + X.age / 10)
    domain = Domain([("age", "level"), ("dose", "level")], mutable=["dose"], mechanisms={"level": tree})
    explainer = Explainer(LinearRegression().fit(X, X.level), X, domain, desired=(1, None))
    assert "Search: exact" in repr(explainer)
    assert explainer.prescribe({"age": 40, "dose": 0, "level": 0}).status == "optimal"
    assert explainer.scm.check() is not None and tree.feature_names_in_.tolist() == ["dose", "age"]


def test_fitted_mechanisms_with_categories_and_of_the_users_own_class():
    X = trial()
    own = Slope().fit(X[["dose"]].to_numpy(), 5 * X.dose)
    encoder = make_column_transformer((OneHotEncoder(), ["arm"]), remainder="passthrough")
    by_arm = make_pipeline(encoder, LinearRegression()).fit(X[["arm", "dose"]], 5 * X.dose + (X.arm == "q"))
    for parents, given in [(["dose"], own), (["dose", "arm"], by_arm)]:
        scm = SCM([(parent, "level") for parent in parents], {"level": given}).fit(X)
        assert np.allclose(scm.counterfactual(X, {"dose": X.dose + 1}).level, X.level + 5)

    X = X.assign(arm=pd.Categorical(X.arm, ["q", "p"], ordered=True))  # not the order of its classes
    rule = LogisticRegression().fit(X[["dose"]], np.where(X.dose > 2, "p", "q"))
    scm, middle = SCM([("dose", "arm")], {"arm": rule}).fit(X), X[X.dose.between(1.9, 2.1)]
    assert set(scm.counterfactual(middle, {"dose": 4}).arm) == {"p"}
    assert set(scm.counterfactual(middle, {"dose": 0}).arm) == {"q"}


def test_a_fitted_mechanism_that_does_not_suit_its_edges_is_an_error():
    X = trial()
    domain = Domain([("dose", "level"), ("age", "level")])
    for inputs, match in [
        (X[["dose"]], "fitted on 'dose'"),
        (X[["dose", "age"]].to_numpy(), "another order"),
    ]:
        mechanisms = {"level": LinearRegression().fit(inputs, X.level)}
        with pytest.raises(ValueError, match=f"{match}.*clone"):
            Explainer(lambda rows: rows.level, X, replace(domain, mechanisms=mechanisms), desired=(0, None))
