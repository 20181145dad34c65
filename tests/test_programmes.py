"""`what_if_many` and `common_actions`, against brute force and against known effects."""

import os
import pickle
from dataclasses import replace
from itertools import combinations, product
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from families import FAMILIES
from joblib import parallel_config
from sklearn.linear_model import LinearRegression, LogisticRegression
from test_exactness import GRADES, make_world
from test_rules import add_rules, as_stored

from acbfi import Domain, Explainer, Label, Lever, Plans

SEEDS = range(int(os.environ.get("ACBFI_SEEDS", 4)))
# Each action, and the same in Python. `None` leaves the lever alone.
ACTIONS = {
    "a": [
        (4, lambda row: 4),
        ("a + 2", lambda row: row.a + 2),
        ("min(a, c)", lambda row: row.c if row.c < row.a else None),
    ],
    "b": [(0.7, lambda row: 0.7), ("b - 0.2", lambda row: round(row.b - 0.2, 1))],
    "c": [
        (5, lambda row: 5),
        ("c", lambda row: row.c),
        ("c + 1 if flag else c", lambda row: row.c + 1 if row.flag else None),
    ],
    "d": [(1.5, lambda row: 1.5)],
    "flag": [(1, lambda row: 1), ("1 - flag", lambda row: 1 - row.flag)],
    "spare": [("spare + 1", lambda row: row.spare + 1)],
    "job": [("y", lambda row: "y")],
    "grade": [("'top' if a > 3 else grade", lambda row: "top" if row.a > 3 and row.grade != "top" else None)],
}


def make_case(seed, **settings):
    rng = np.random.default_rng([seed, 26])
    family, categories = rng.choice(sorted(FAMILIES)), rng.random() < 0.5
    world, domain, y = make_world(rng, categories)
    domain, policy = add_rules(rng, world, domain)
    domain = replace(domain, mechanisms={child: "linear" for _, child in domain.edges})
    X = as_stored(world.X)
    model, goal, meets = FAMILIES[family](rng, X, y, ["job", "grade"] if categories else [])
    explainer = Explainer(model, X, domain, **goal, policy=policy, safeguards=False, **settings)
    return rng, world, explainer, lambda row, rows: meets(as_stored(rows)) & world.passes_policy(row, rows)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_what_if_many_equals_the_oracle(seed):
    rng, world, explainer, meets = make_case(seed)
    names = rng.permutation([name for name in ACTIONS if name in world.allowed])[:2].tolist()
    chosen = {name: ACTIONS[name][rng.integers(len(ACTIONS[name]))] for name in names}
    actions, rows = {name: action for name, (action, _) in chosen.items()}, world.X.head(16)
    plans = explainer.what_if_many(as_stored(rows), actions, chunk_size=7)
    for i, plan in enumerate(plans):
        row = rows.iloc[[i]]
        person = row.iloc[0]
        own = {name: new for name, (_, rule) in chosen.items() if (new := rule(person)) is not None}
        is_open = all(
            new == person[name] or new in world.options(name, person[name]) for name, new in own.items()
        )
        after, cost = world.play(row, [own if is_open else {}])
        if not is_open or np.isinf(cost[0]):
            assert np.isnan(plan.cost) and not plan.actions and plan.success == meets(row, row)[0]
            with pytest.raises(ValueError, match="can't be|break|may only go|has no value") as error:
                explainer.what_if(as_stored(row), actions)
            assert str(error.value).split()[0] in plan.message and "nan" not in plan.message
            continue
        assert plan.success == meets(row, after)[0] and plan.cost == pytest.approx(cost[0])
        pd.testing.assert_frame_equal(plan.counterfactual.reset_index(drop=True), as_stored(after))
        assert plan == explainer.what_if(as_stored(row), actions)


def every_move(world, name):
    "Each shift and value, as a function from a person's value to their new one, or to `None` for no action."
    values, direction = list(world.allowed[name]), world.direction.get(name)
    place = GRADES.index if name == "grade" else lambda value: value
    moves = [] if direction else [lambda now, value=value: value for value in values]
    for way in [] if name == "job" else [direction] if direction else [-1, 1]:
        if name == "flag":
            moves += [lambda now, way=way: int(way > 0)]
            continue
        moves += [lambda now, v=v, way=way: v if way * (place(v) - place(now)) > 0 else None for v in values]
        stop, step = values[-1 if way > 0 else 0], 0.1 if name == "b" else 1
        sizes = [] if name == "grade" else step * np.arange(1, world.X[name].nunique())
        for size in sizes:
            if world.min_change.get(name, 0) <= size <= world.max_change.get(name, np.inf) + 1e-9:
                ahead = min if way > 0 else max
                moves += [
                    lambda now, way=way, size=size, stop=stop, ahead=ahead: (
                        ahead(round(now + way * size, 1), stop) if way * (stop - now) > 0 else None
                    )
                ]
    return moves


def most_served(world, rows, meets, budget):
    "By the best two offers of up to two moves each."
    moves = {name: every_move(world, name) for name in world.allowed}
    sets = [names for size in (1, 2) for names in combinations(moves, size)]
    serves = []
    for i in range(len(rows)):
        row, person = rows.iloc[[i]], rows.iloc[i]
        plans = world.plans(row, 2)
        after, cost = world.play(row, plans)
        good = (cost <= budget + 1e-9) & meets(row, after)
        works = {tuple(plan.items()) for plan, flag in zip(plans, good, strict=True) if flag}
        options = {}
        for name, now in person[list(moves)].items():
            idle = [None] if pd.isna(now) or now in world.options(name, now) else [None, now]
            new = ["closed" if pd.isna(now) else move(now) for move in moves[name]]
            options[name] = [() if value in idle else ((name, value),) for value in new]
        serves.append(
            [sum(each, ()) in works for names in sets for each in product(*map(options.get, names))]
        )
    patterns = np.unique(np.array(serves).T, axis=0).astype(int)
    sizes = patterns.sum(axis=1)
    return (sizes + sizes[:, None] - patterns @ patterns.T).max()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
def test_common_actions_equal_brute_force(seed):
    rng, world, explainer, meets = make_case(seed, max_levers=2)
    # The oracle lists plans on the steps, which a shift of `d` would leave.
    exclude = [name for name in ("d", "tenure") if world.allowed.pop(name, None) is not None]
    budget = float(rng.choice([1.5, 3, 6]))
    rows = world.X.head(30)
    rows = rows[[not meets(rows.iloc[[i]], rows.iloc[[i]])[0] for i in range(len(rows))]].head(12)
    best = most_served(world, rows, meets, budget) if len(rows) else 0
    with patch("acbfi.search.offers.candidates.Candidates.everything", return_value=None):
        searched = explainer.common_actions(as_stored(rows), 2, budget, exclude=exclude)
    listed = explainer.common_actions(as_stored(rows), 2, budget, exclude=exclude)
    assert (listed.people, listed.served, searched.served) == (len(rows), best, best)

    tried = [explainer.what_if_many(as_stored(rows), actions).to_frame() for actions in searched.actions]
    assert len(tried) <= 2 and all(len(actions) <= 2 for actions in searched.actions)
    for i, plan in enumerate(searched.plans):
        costs = [
            each.cost.iloc[i] for each in tried if each.success.iloc[i] and each.cost.iloc[i] <= budget + 1e-9
        ]
        assert plan.success == bool(costs) == pd.notna(searched.given.iloc[i])
        if plan.success:
            row = rows.iloc[[i]]
            after, cost = world.play(row, [plan.actions])
            assert plan.status == "found" and meets(row, after)[0]
            assert (
                plan.cost
                == pytest.approx(cost[0])
                == min(costs)
                == tried[searched.given.iloc[i]].cost.iloc[i]
            )
            assert all(value in world.options(name, row[name].item()) for name, value in plan.actions.items())


def test_the_mean_change_in_an_all_binary_network_is_the_true_effect():
    rng = np.random.default_rng(0)
    old = rng.random(20_000) < 0.5
    treated = rng.random(len(old)) < 0.3 + 0.4 * old  # the old are treated more, and recover less
    X = pd.DataFrame(
        {"old": old, "treated": treated, "well": rng.random(len(old)) < 0.4 - 0.1 * old + 0.3 * treated}
    )
    domain = Domain([("old", "treated"), ("old", "well"), ("treated", "well")], mutable=["treated"])
    explainer = Explainer(lambda rows: rows.well * 1.0, X * 1, domain, desired=(1, None))
    rows = (X * 1)[~treated][:3000]
    plans = explainer.what_if_many(rows, {"treated": 1})
    table = plans.summary()
    assert table.estimate["change"] == pytest.approx(0.3, abs=0.02)
    assert table.low["change"] < 0.3 < table.high["change"] < table.low["change"] + 0.08
    assert table.estimate["reached"] == pytest.approx(900, abs=60) and table.estimate["lost"] == 0
    assert table.estimate["met_after"] == pytest.approx(rows.well.sum() + table.estimate["reached"])
    audit = plans.audit("old")
    assert audit.with_plan.tolist() == pytest.approx([0.3 / 0.6, 0.3 / 0.7], abs=0.04)
    assert (audit.with_plan * audit.people).sum() == pytest.approx(table.estimate["reached"])
    pd.testing.assert_frame_equal(plans[::-1].summary(n_jobs=2), table, check_frame_type=False)


def test_the_interval_is_as_wide_as_the_doubt_about_the_slope():
    rng = np.random.default_rng(1)
    X = pd.DataFrame({"dose": rng.uniform(0, 10, 200)})
    X["level"] = 2 * X.dose + rng.normal(0, 5, 200)
    domain = Domain([("dose", "level")], mutable=["dose"], levers={"level": Lever(low=-99, high=99)})
    explainer = Explainer(lambda rows: rows.level, X, domain, desired=(15, None))
    _, low, high = explainer.what_if_many(X[X.dose < 8], {"dose": "dose + 1"}).summary().loc["change"]
    error = 5 / X.dose.std() / np.sqrt(200)
    assert low < 2 < high and 2.5 * error < high - low < 6.5 * error


PEOPLE = pd.DataFrame({"x": np.arange(21), "group": ["a", "b", "b"] * 7})
LINE = Explainer(
    lambda rows: rows.x, PEOPLE, Domain(mutable=["x"], levers={"x": Lever(step=1)}), desired=(15, None)
)


def test_the_summary_and_the_audit_count_by_hand():
    rows = pd.concat([PEOPLE, pd.DataFrame([{"x": "n/a", "group": "a"}, {"x": None, "group": "a"}])])
    plans = LINE.what_if_many(rows, {"x": "x + 4 if x != 16 else 2"})
    counts = {"people": 21, "invalid_row": 2, "open": 17, "acting": 17, "met_before": 6, "met_after": 9}
    expected = counts | {
        "reached": 4,
        "lost": 1,
        "change": 50 / 21,
        "change_acting": 50 / 17,
        "cost": 78 / 17 / 5,
    }
    table = plans.summary()
    assert table.estimate.to_dict() == pytest.approx(expected) and table.low.equals(table.high)
    assert "reach the goal" in repr(table) and "4 can't take part" in repr(plans)
    assert plans[:21] == LINE.what_if_many(PEOPLE, {"x": "x + 4 if x != 16 else 2"})

    audit = LINE.what_if_many(PEOPLE, {"x": "3 * x"}).audit("group")
    assert audit.people.tolist() == [5, 10] and audit.already_met.tolist() == [2, 4]
    shares = audit[["with_plan", "not_open", "falls_short", "change"]].to_numpy()
    assert np.allclose(shares, [[0.2, 0.4, 0.4, 18 / 5], [0.1, 0.6, 0.3, 24 / 10]])
    assert "share who reach the goal" in repr(audit) and "proved" not in audit._repr_html_()


def test_a_summary_reads_as_a_risk_and_needs_the_model(tmp_path):
    labels = {Label.SCORE: Label("risk", format=".0%", complement=True)}
    explainer = Explainer(
        lambda rows: rows.x / 20, PEOPLE, Domain(mutable=["x"], labels=labels), desired=(0.7, None)
    )
    plans = explainer.what_if_many(PEOPLE[:10], {"x": "x + 1"})
    assert plans.summary().estimate["change"] == pytest.approx(0.05)
    assert any(
        "change in risk, in points" in line and "-5" in line for line in repr(plans.summary()).splitlines()
    )
    closed = explainer.what_if_many(PEOPLE, {"x": "x + 9"})
    closed.save(tmp_path / "plans.jsonl")
    for stored in (Plans.load(tmp_path / "plans.jsonl"), pickle.loads(pickle.dumps(closed))):
        assert stored == closed and "its bounds are 0 and 20" in stored[12].message
        with pytest.raises(RuntimeError, match="what_if_many"):
            stored.summary()
    assert explainer.prescribe_many(PEOPLE).summary().estimate["reached"] == 14


def test_each_row_has_its_own_threshold():
    rows, goals = PEOPLE.iloc[[3, 3, 3, 8, 8]], [2, 5, 9, 10, np.nan]
    plans = LINE.what_if_many(rows, {"x": "x + 2"}, threshold=goals)
    assert [plan.status for plan in plans] == ["found", "found", "not_found", "found", "invalid_row"]
    assert plans.summary().estimate[["met_before", "reached"]].tolist() == [1, 2]
    offers = LINE.common_actions(rows, n=1, budget=0.5, threshold=goals)
    assert [plan.status for plan in offers.plans] == [
        "already_met",
        "found",
        "not_found",
        "found",
        "invalid_row",
    ]
    assert offers.to_frame().offer.tolist() == ["Raise x by 2"]
    assert LINE.common_actions(rows, threshold=9).plans.counterfactuals.x.tolist() == [9] * 5


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: LINE.what_if_many(PEOPLE, {"x": "0.9 * weight"}), "Unknown column 'weight'"),
        (lambda: LINE.what_if_many(PEOPLE, {"x": "2 + 2"}), "reads no column"),
        (lambda: LINE.what_if_many(PEOPLE, {"y": 1}), "Unknown column 'y'"),
        (lambda: LINE.what_if_many(PEOPLE, {"group": "a"}), "immutable"),
        (lambda: LINE.what_if_many(PEOPLE, [("x", 1)]), "must be a dict"),
        (lambda: LINE.what_if_many(PEOPLE, {"x": 1}, threshold=[1, 2]), "2 numbers, but there are 21 rows"),
        (lambda: LINE.what_if_many(PEOPLE, {"x": 1}, chunk_size=0), "chunk_size"),
        (lambda: LINE.what_if_many(PEOPLE, {"x": 1}).summary(n_jobs=0), "n_jobs"),
        (lambda: LINE.common_actions(PEOPLE, budget=-1), "budget must be"),
        (lambda: LINE.common_actions(PEOPLE, n=0), "n must be"),
        (lambda: LINE.common_actions(PEOPLE, n_jobs=0), "n_jobs"),
    ],
)
def test_mistakes_get_clear_errors(call, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        call()


def test_nobody_to_serve_and_nothing_to_offer():
    assert LINE.what_if_many(PEOPLE[:0], {"x": 1}).summary().estimate["people"] == 0
    assert (
        repr(LINE.common_actions(PEOPLE[15:]))
        == repr(LINE.common_actions(PEOPLE[:0]))
        == "Nobody needs an offer."
    )
    for offers in (LINE.common_actions(PEOPLE, budget=0), LINE.common_actions(PEOPLE, exclude=["x"])):
        assert not offers.actions and offers.to_frame().empty and "No offer was found" in offers._repr_html_()
        assert offers.plans.to_frame().status.value_counts().to_dict() == {"not_found": 15, "already_met": 6}


def test_offers_do_not_depend_on_the_order_or_the_workers():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(1600, 3)).round(2), columns=list("abc"))
    X["d"] = (X.a + rng.normal(size=len(X))).round(2)
    model = LogisticRegression().fit(X, X.sum(axis=1) + rng.normal(size=len(X)) > 0)
    explainer = Explainer(model, X, Domain([("a", "d")], mutable=list("abc")), desired=True)
    with patch("acbfi.search.offers.search._WORK", 60_000):
        offers = explainer.common_actions(X, budget=2)
        with parallel_config(backend="threading"):
            again = explainer.common_actions(X[::-1], budget=2, n_jobs=2)
    assert offers.people > 640 and offers.actions == again.actions and offers.plans == again.plans[::-1]
    table = offers.to_frame()
    assert (
        table.given.sum() == offers.served > 300
        and explainer.verify(offers.plans[offers.given.notna()]).holds.any()
    )


def test_what_if_many_in_other_processes():
    with parallel_config(backend="loky"):
        plans = LINE.what_if_many(PEOPLE, {"x": "x + 3"}, n_jobs=2, chunk_size=5)
    assert plans == LINE.what_if_many(PEOPLE, {"x": "x + 3"})


def test_safeguards_keep_an_offer_out_of_a_pocket_that_goes_against_the_trend():
    X = pd.DataFrame({"sugar": np.arange(101)})
    risk = lambda rows: rows.sugar.where(rows.sugar != 77, 0)  # noqa: E731
    domain, rows = Domain(mutable=["sugar"], levers={"sugar": Lever(step=1)}), X[60:77]
    bare, guarded = (
        Explainer(risk, X, domain, desired=(None, 40), safeguards=flag).common_actions(rows, n=1, budget=1)
        for flag in (False, True)
    )
    assert bare.plans.counterfactuals.sugar.max() == 77 and bare.served == 17
    assert guarded.to_frame().offer.tolist() == ["Lower sugar to at most 40"] and guarded.served == 6
    wider = Explainer(risk, X, domain, desired=(None, 40)).common_actions(X[41:], budget=1)
    assert wider.served == 25 and not wider.to_frame().worse.any()


def test_an_offer_stops_where_the_trend_turns_even_for_new_people():
    X = pd.DataFrame({"weight": np.arange(40, 101), "age": np.arange(61) % 7})
    score = lambda rows: -((rows.weight - 70) ** 2)  # noqa: E731
    explainer = Explainer(
        score, X, Domain(mutable=["weight"], levers={"weight": Lever(step=1)}), desired=(-100, None)
    )
    (actions,) = explainer.common_actions(X[X.weight > 80], n=1, budget=1).actions
    table = explainer.what_if_many(X, actions).to_frame()
    assert (table.score_after >= table.score_before - 9).all() and not table.n_actions[X.weight < 67].any()


def test_offers_leave_a_margin_for_doubt_about_the_graph():
    rng = np.random.default_rng(3)
    X = pd.DataFrame({"dose": rng.uniform(0, 10, 40).round(1)})
    X["level"] = X.dose + rng.normal(0, 3, 40)
    model = LinearRegression().fit(X, X.level)
    levers = {"dose": Lever(step=0.1, high=30), "level": Lever(high=99)}
    domain, rows = (
        Domain([("dose", "level")], mutable=["dose"], levers=levers),
        X.iloc[[0] * 38].assign(level=5.0),
    )
    reached = []
    for flag in (False, True):
        offers = Explainer(model, X, domain, desired=(10, None), safeguards=flag).common_actions(rows, n=1)
        reached.append(offers.plans.summary().estimate["reached"])
    assert reached[0] < 30 and reached[1] == 38


def test_a_lever_that_is_only_noise_is_offered_only_if_a_policy_needs_it(tmp_path):
    X = pd.DataFrame(np.random.default_rng(0).integers(0, 21, (300, 2)), columns=["x", "noise"])
    score = lambda rows: rows.x + 0.3 * (rows.noise % 2)  # noqa: E731
    domain = Domain(mutable=list(X), levers={"x": Lever(step=1), "noise": Lever(step=1, weight=0.1)})

    def offered(**settings):
        explainer = Explainer(score, X, domain, desired=(15.2, None), **settings)
        return explainer.common_actions(X[X.x < 15][:40], n=1, budget=1.1)

    assert list(offered(safeguards=False).actions[0]) == ["x", "noise"] and list(offered().actions[0]) == [
        "x"
    ]
    offers = offered(policy={"enough": "noise >= 20"})
    assert list(offers.actions[0]) == ["x", "noise"]
    offers.plans.save(tmp_path / "offers.jsonl")
    assert Plans.load(tmp_path / "offers.jsonl") == offers.plans


def test_a_gap_that_may_be_filled_takes_a_value_but_not_a_shift():
    X = pd.DataFrame({"x": [*range(21), None, None]})
    domain = Domain(mutable=["x"], levers={"x": Lever(step=1, fill=1)})
    explainer = Explainer(lambda rows: rows.x.fillna(0), X, domain, desired=(15, None))
    filled, shifted = (explainer.what_if_many(X[19:], {"x": action}) for action in (16, "x + 1"))
    assert filled[2].actions == {"x": 16} and filled[2] == explainer.what_if(X.iloc[21], {"x": 16})
    assert (
        shifted.to_frame().cost.isna().tolist() == [False, True, True, True]
        and "no value" in shifted[3].message
    )
