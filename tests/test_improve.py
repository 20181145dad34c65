"""`improve`, `tradeoff` and a threshold for each row, against the level of every allowed plan by the real model."""

import os
from unittest.mock import patch

import families
import numpy as np
import pandas as pd
import pytest
import test_versions
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from test_exactness import make_world
from test_rules import add_rules, as_stored
from test_safeguards import random_trends, toward

from acbfi import Domain, Explainer, Label, Lever, Plans, plots
from acbfi.table.cost import CLEAR, UNCLEAR
from acbfi.trends import Trends

pytestmark = pytest.mark.filterwarnings("ignore")
SEEDS = int(os.environ.get("ACBFI_SEEDS", 1))


def scorer(model, desired):
    """The documented score, straight from the model; or `None` for one that has its own way of being called."""
    if isinstance(desired, tuple):
        known = hasattr(model, "get_params")
        return (lambda rows: np.ravel(model.predict(rows)).astype(float)) if known else None
    if not hasattr(model, "classes_"):
        return None
    wanted = np.isin(model.classes_, list(desired) if isinstance(desired, set) else [desired])
    if hasattr(model, "predict_proba"):
        return lambda rows: np.asarray(model.predict_proba(rows), float)[:, wanted].sum(axis=1)

    def squashed_lead(rows):
        margins = model.decision_function(rows)
        margins = np.column_stack([0 * margins, margins]) if margins.ndim == 1 else margins
        return expit(margins[:, wanted].max(axis=1) - margins[:, ~wanted].max(axis=1))

    return squashed_lead if hasattr(model, "decision_function") else None


def with_score(family, *arguments):
    """A family's model, goal and verdict, and its score by whatever way of calling the model the family has."""
    with (
        patch("families.class_goal", wraps=families.class_goal) as by_class,
        patch("families.number_goal", wraps=families.number_goal) as by_number,
    ):
        model, goal, meets = families.FAMILIES[family](*arguments)
    desired, score = goal["desired"], scorer(model, goal["desired"])
    if by_number.called and (predict := by_number.call_args.args[3:4]):
        score = lambda rows: np.asarray(predict[0](rows), float)  # noqa: E731
    elif by_class.called and (probabilities := by_class.call_args.args[5:6]):
        labels = list(desired) if isinstance(desired, set) else [desired]
        score = probabilities[0] and (
            lambda rows: np.asarray(probabilities[0](rows), float)[:, labels].sum(axis=1)
        )
    return model, goal, meets, score


def level_of(scores, desired):
    low, high = desired if isinstance(desired, tuple) else (0, None)
    ends = [
        sign * (scores - end) for sign, end in ((1, low), (-1, high)) if end is not None and np.isfinite(end)
    ]
    return np.min(ends + [0 * scores] * (len(ends) == 2), axis=0)


def precision_of(explainer):
    return 1e-3 * (explainer._problem.models[0].spread if explainer._problem.goal.numeric else 1)


def affordable(world, row, plans, trends, budget):
    """Each plan's row and cost, which is infinite if it is over the budget or goes against a trend."""
    rows, cost = world.play(row, plans)
    binding = {name: (way, "clear") for name, (way, clarity) in trends.items() if clarity != "unclear"}
    against = world.play(row, plans, binding, 1)[1] > cost
    return rows, np.where(against | (cost > (np.inf if budget is None else budget + 1e-9)), np.inf, cost)


def check(answer, plans, levels, cost, penalty, precision, mends=False):
    """`levels` is minus infinity for a plan that isn't allowed, but for the first, which is doing nothing."""
    own, levels = levels[0], np.where(np.isfinite(cost), levels, -np.inf)
    best, rounding = levels[1:].max(initial=-np.inf), precision / 100
    if not answer.actions:
        assert answer.status == "infeasible" and best < own + precision * (not mends) + rounding
        return None
    chosen = plans.index(
        {
            name: ["(none)", *"123"].index(value) if name == "tenure" else value
            for name, value in answer.actions.items()
        }
    )
    assert answer.status == "best" and levels[chosen] >= best - precision - rounding
    assert mends or levels[chosen] > own
    objective = cost + penalty * np.array(list(map(len, plans)))
    assert objective[chosen] <= objective[1:][levels[1:] >= levels[chosen] + 1e-12].min(initial=np.inf) + 1e-7
    assert objective[chosen] <= objective[1:][levels[1:] == levels[chosen]].min() + 1e-7
    assert answer.cost == pytest.approx(cost[chosen]) and answer.surcharge == 0
    return chosen


def check_with_what_gives_way(answer, default, budget, trends, plans, versions, cost, *others):
    """`check`, for one of the searches that this person is due. `versions` has each plan's level and whether it
    meets the goal: with the safeguards, and then with them given way."""
    (_, precision, *_), own = others, versions[0][0][0]

    def without(closed):
        return np.where([bool(closed & plan.keys()) for plan in plans], np.inf, cost)

    unclear = {name for name, (way, clarity) in trends.items() if way and clarity == "unclear"}
    noise = unclear | {name for name, (way, clarity) in trends.items() if way and clarity == "weak"}
    in_budget = default.success and default.cost <= (np.inf if budget is None else budget + 1e-9)
    unneeded = noise - default.actions.keys() if in_budget else noise
    for_goal = [(versions[0], without(noise)), *((each, without(unneeded)) for each in versions)]
    for_help = [(each, without(closed)) for closed in (noise, unclear, set()) for each in versions]
    reaches = [(met & np.isfinite(costs)).any() for (_, met), costs in for_goal]
    helps = [
        (levels[1:][np.isfinite(costs[1:])] > own + 1.01 * precision).any() for (levels, _), costs in for_help
    ]
    assert answer.success or not any(reaches)
    due = for_help[: [*helps, True].index(True) + 1] if answer.actions else for_help[-1:]
    due += for_goal[: [*reaches, True].index(True) + 1] if answer.success and answer.actions else []
    for (levels, _), costs in due:
        try:
            return check(answer, plans, levels, costs, *others)
        except AssertionError as error:
            failure = error
    raise failure


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("family", families.FAMILIES)
def test_with_rules_policies_and_trends_it_equals_brute_force(family, seed):
    rng = np.random.default_rng([seed, 261, *family.encode()])
    categories = rng.random() < 0.5
    world, domain, y = make_world(rng, categories)
    domain, policy = add_rules(rng, world, domain)
    X = as_stored(world.X)
    model, goal, meets, score = with_score(family, rng, X, y, ["job", "grade"] if categories else [])
    penalty, budget = float(rng.choice([0, 0.2, 0.5])), [None, 0.0, 1.0, 2.5, 4.0][rng.integers(5)]
    explainer = Explainer(
        model, X, domain, **goal, max_levers=2, lever_penalty=penalty, policy=policy, tolerance=0
    )
    ordered = [name for name in world.allowed if name not in ("job", "tenure")]
    patched, own = random_trends(rng, explainer, ordered, 1)
    # The versions have a test of their own, below.
    with patched, patch("acbfi.problem.Problem.safeguarded", lambda problem, _: problem.with_trends()):
        answers, defaults = explainer.improve_many(X.head(3), budget), explainer.prescribe_many(X.head(3))
    for i, answer in enumerate(answers):
        row = world.X.iloc[[i]]
        if score is None or not explainer._problem.goal.is_probability and hasattr(model, "predict_proba"):
            assert answer.status in ("best", "infeasible")
            continue
        sign, plans = toward(explainer, as_stored(row)), world.plans(row, 2)
        trends = {name: (sign * way, clarity) for name, (way, clarity) in own(row).items()}
        rows, cost = affordable(world, row, plans, trends, budget)
        passes, levels = world.passes_policy(row, rows), level_of(score(as_stored(rows)), goal["desired"])
        met = meets(as_stored(rows)) & passes
        mends = not passes[0] and meets(as_stored(row))[0]
        by_level = "threshold" in goal or isinstance(
            goal["desired"], tuple
        )  # a vote may be lost at any level
        if answer.status == "better":
            assert not by_level and answer.success and answer.actions == defaults[i].actions
            continue
        case = trends, plans, [(levels, met & by_level)], np.where(passes, cost, np.inf)
        chosen = check_with_what_gives_way(
            answer, defaults[i], budget, *case, penalty, precision_of(explainer), mends
        )
        assert answer.success == met[chosen or 0]


@pytest.mark.parametrize("seed", range(6 * SEEDS))
def test_with_every_safeguard_and_challengers_it_equals_brute_force(seed):
    rng, world, models, domain, goal, meets = test_versions.make_case(seed)
    if isinstance(goal, tuple):  # a challenger that may be outside the interval while the model is inside
        models.append(Ridge().fit(world.X, models[0].predict(world.X)))
        meets = lambda rows: np.all([level_of(m.predict(rows), goal) == 0 for m in models], axis=0)  # noqa: E731
    tolerance = [None, None, 0, 0.4][rng.integers(2 if seed % 3 == 2 else 4)]
    scores, opaque, budget = (
        [scorer(model, goal) for model in models],
        seed % 3 == 2,
        [None, 2.0, 4.0][rng.integers(3)],
    )
    desired = goal if isinstance(goal, tuple) or not opaque else (0.5, None)
    first, *others = scores if opaque else models
    explainer = Explainer(
        first, world.X, domain, desired=desired, challengers=others, max_levers=2, tolerance=tolerance
    )
    patched, own = random_trends(rng, explainer, world.allowed, 12)
    with patched:
        answers = explainer.improve_many(world.X.head(2), budget)
        frontier = explainer.tradeoff(world.X.head(1), 4, budget=budget)
        defaults = explainer.prescribe_many(world.X.head(2))
        thresholds = rng.uniform(0.4, 0.9, 2)
        advice = (
            [] if isinstance(goal, tuple) else explainer.prescribe_many(world.X.head(2), threshold=thresholds)
        )

    def level(rows):
        return np.min([level_of(score(rows), desired) for score in scores], axis=0)

    versions = [test_versions.in_version(world, explainer, version) for version in range(20)]
    for i, answer in enumerate(answers):
        row = world.X.iloc[[i]]
        plans, sign = world.plans(row, 2), toward(explainer, row)
        trends = {name: (sign * way, clarity) for name, (way, clarity) in own(row).items()}
        rows, cost = affordable(versions[0], row, plans, trends, budget)
        played, costs = zip(*(version.play(row, plans) for version in versions), strict=True)

        def levels_by(level):
            """Each plan's level in each version of the graph, and at its worst overshoot."""
            room = 0.25 if tolerance is None else tolerance
            return (
                np.where(np.isfinite(costs), level(pd.concat(played)).reshape(20, -1), -np.inf),  # noqa: B023
                test_versions.worst_overshoots(versions[0], row, plans, level, room, opaque),  # noqa: B023
            )

        def kept_and_given_way(in_versions, overshot):
            return np.minimum(overshot, in_versions.min(axis=0)), overshot if tolerance else in_versions[0]

        in_versions, overshot = levels_by(level)
        levels, _ = both = kept_and_given_way(in_versions, overshot)
        mains = (
            kept_and_given_way(*levels_by(lambda rows: level_of(scores[0](rows), desired)))
            if others
            else both
        )
        enough = 0 if isinstance(desired, tuple) else 0.5
        case = (
            trends,
            plans,
            [
                (
                    np.where((each >= enough) | (main >= main[0] - 1e-12), each, -np.inf),
                    each > enough - 1e-12 * (not enough),
                )
                for each, main in zip(both, mains, strict=True)
            ],
        )
        chosen = check_with_what_gives_way(
            answer, defaults[i], budget, *case, cost, 0.5, precision_of(explainer)
        )
        assert opaque or tolerance or answer.success == meets(rows)[chosen or 0]
        for plan in frontier[1:] if i == 0 else ():
            within = np.where(cost <= plan.cost + 1e-9, cost, np.inf)
            check_with_what_gives_way(
                plan, defaults[i], plan.cost, *case, within, 0.5, precision_of(explainer)
            )
        if advice:  # a threshold for each row, with the trends as a charge
            needed = thresholds[i] - (0.5 if opaque else 0)
            valid, keeps = (overshot if tolerance else in_versions[0]) >= needed, levels >= needed
            objective = versions[0].play(row, plans, trends, 0.5)[1] + [0.5 * len(plan) for plan in plans]
            status = "already_met" if valid[0] else "optimal" if valid.any() else "infeasible"
            best = objective[keeps if keeps.any() else valid].min(initial=np.inf)
            assert (advice[i].status, advice[i].bound) == (status, pytest.approx(best))


RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.integers(0, 40, (500, 3)), columns=[*"abc"])
Y = ((X - 20) @ [0.1, -0.08, 0.04] + RNG.logistic(size=500) > 0) * 1
ROW = {"a": 5, "b": 35, "c": 10}
DOMAIN = Domain(
    immutable=[],
    levers=dict.fromkeys("abc", Lever(max_change=8)),
    labels={Label.SCORE: Label("your risk", format=".0%", complement=True)},
)


@pytest.fixture(scope="module")
def explainer():
    return Explainer(LogisticRegression().fit(X, Y), X, DOMAIN, desired=1, threshold=0.6)


def test_a_batch_gives_what_each_row_gets_and_a_bad_row_spoils_only_itself(tmp_path):
    model = RandomForestClassifier(20, min_samples_leaf=5, random_state=0).fit(X, Y)
    explainer, rows = Explainer(model, X, DOMAIN, desired=1), X.iloc[[0, 1, 2, 3, 4, 0]].astype(object)
    rows.iloc[2, 0], thresholds = "many", [0.3, 0.5, 0.5, 0.9, np.nan, 0.99]
    plans = explainer.improve_many(rows, 1.5, threshold=thresholds, n_jobs=2, chunk_size=2)
    assert plans == explainer.improve_many(rows, 1.5, threshold=thresholds)
    assert [plan.status == "invalid_row" for plan in plans] == [False, False, True, False, True, False]
    for i in (0, 1, 3, 5):
        assert plans[i] == explainer.improve(X.loc[[rows.index[i]]], 1.5, threshold=thresholds[i])
        assert plans[i].success == (plans[i].score_after >= thresholds[i])
    plans.save(tmp_path / "plans.jsonl")
    loaded = Plans.load(tmp_path / "plans.jsonl")
    assert loaded == plans and loaded[5].message == plans[5].message
    assert explainer.verify(loaded).holds.tolist() == [plan.success for plan in plans]


def test_levers_of_pure_noise_are_left_out_unless_they_are_all_that_helps():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(1500, 3)).round(1), columns=["real", "n1", "n2"])
    model = RandomForestClassifier(20, max_depth=6, random_state=0).fit(
        X, rng.logistic(size=1500) < 1.5 * X.real
    )
    explainer, rows = Explainer(model, X, Domain(mutable=list(X)), desired=True), X[X.real < -0.7][:5]
    for plan in [*explainer.improve_many(rows, 3), *explainer.tradeoff(rows[:1], 4)[1:]]:
        assert list(plan.actions) == ["real"] and plan.status == "best" and "were left out" in plan.message
    helped = [plan for plan in explainer.improve_many(rows, 3, exclude=["real"]) if plan.actions]
    assert helped and all(plan.status == "best" and "This counts on" in plan.message for plan in helped)


def test_an_unclear_lever_opens_if_the_goal_needs_it():
    model = LogisticRegression().fit(X, Y)
    trends = Trends(np.empty((3, 0)), np.array([[CLEAR], [UNCLEAR], [UNCLEAR]], float))
    with patch("acbfi.problem.fit_trends", return_value=trends):
        explainer = Explainer(model, X, Domain(immutable=[], levers={"a": Lever(max_change=8)}), desired=1)
        default, best, cheap = explainer.prescribe(ROW), explainer.improve(ROW), explainer.improve(ROW, 1)
    assert default.success and not default.cautions and "c" not in default.actions
    assert (best.status, best.success, best.actions) == ("best", True, {"a": 13, "b": 0})
    assert (cheap.status, cheap.success, cheap.actions) == ("best", False, {"a": 13})


def test_the_safeguards_give_way_for_a_benefit_through_a_discrete_child():
    rng, n = np.random.default_rng(0), 3000
    X = pd.DataFrame({"age": rng.normal(55, 8, n).round(), "bmi": rng.normal(30, 4, n).round()})
    X["high"] = 1 * (rng.logistic(size=n) < (X.bmi - 29) / 3)
    domain = Domain([("bmi", "high")], mutable=["bmi"], levers={"bmi": Lever(max_change=5)})
    explainer = Explainer(lambda rows: 3.0 * rows.high, X, domain, desired=(None, 1))
    rows = X[X.high == 1][:12]
    defaults, plans = explainer.prescribe_many(rows), explainer.improve_many(rows)
    short = explainer.improve_many(rows, threshold=-1)
    assert any(plan.cautions for plan in plans)
    for default, plan, partway in zip(defaults, plans, short, strict=True):
        assert plan.success == default.success == bool(partway.actions) and not partway.success
        if plan.success:
            assert plan.confidence == partway.confidence == default.confidence
            assert plan.cautions == partway.cautions == default.cautions


@pytest.mark.parametrize("safeguards", [True, False])
def test_a_plan_that_falls_short_never_lowers_the_main_score(safeguards):
    main, challenger = Ridge(1e-9).fit(X, 50 - X.a / 4 + X.b / 2), Ridge(1e-9).fit(X, X.a)
    domain, row = Domain(mutable=["a", "b"]), {"a": 0, "b": 0, "c": 0}
    explainer = Explainer(
        main, X, domain, desired=(30, None), challengers=[challenger], safeguards=safeguards
    )
    assert explainer.improve(row, 1, exclude=["b"]).status == "infeasible"
    for plan in explainer.improve_many(X[:8].assign(a=0, b=range(8)), 1, threshold=[30, 60] * 4):
        assert not plan.success and plan.score_after >= plan.score_before - 1e-9
        assert safeguards or plan.actions["a"] > 0
    if not safeguards:  # the goal excuses it, though no lower level does
        plan = explainer.improve(row, exclude=["b"])
        assert plan.success and plan.score_after < plan.score_before and plan.status == "best"


@pytest.mark.parametrize("safeguards", [True, False])
def test_the_confidence_of_a_plan_that_falls_short_is_that_it_helps(safeguards, tmp_path):
    for edges in ([], [("a", "c")]):
        domain = Domain(edges, mutable=["a"])
        explainer = Explainer(LogisticRegression().fit(X, Y), X, domain, desired=1, safeguards=safeguards)
        explainer.improve_many(pd.DataFrame([ROW]), 1).save(tmp_path / "plans.jsonl")
        for plan in (explainer.improve(ROW, 1), Plans.load(tmp_path / "plans.jsonl")[0]):
            assert plan.actions and not plan.success and not plan.cautions
            assert plan.confidence == 1 if safeguards else np.isnan(plan.confidence)


def test_a_threshold_may_be_an_array_with_no_axes(explainer):
    assert explainer.improve(ROW, 1, threshold=np.array(0.5)) == explainer.improve(ROW, 1, threshold=0.5)
    assert explainer.prescribe_many(X[:2], threshold=np.array(0.5))[1].threshold == 0.5
    with pytest.raises(ValueError, match="threshold must be a probability"):
        explainer.prescribe_many(X[:2], threshold=np.array(50))


def test_the_message_says_what_is_proved_and_that_it_falls_short(explainer):
    plan = explainer.improve(ROW, budget=1)
    assert "falls short of the goal" in plan.message and "do better for a cost of at most 1." in plan.message
    nothing = explainer.improve({"a": 39, "b": 0, "c": 39})
    assert (nothing.status, nothing.success) == ("infeasible", True) and "met already" in nothing.message


def test_a_search_that_runs_out_of_work_claims_nothing(explainer):
    proved = explainer.improve(ROW, budget=1)
    with patch("acbfi.search.exact.proof.WORK_LIMIT", 1):
        plan = explainer.improve(ROW, budget=1)
    assert plan.status == "better" and "may exist" in plan.message and plan.cost <= 1
    assert plan.score_after == pytest.approx(proved.score_after, abs=0.01)


def test_the_frontier_runs_from_nothing_to_the_best(explainer):
    plans, best = explainer.tradeoff(ROW, 6), explainer.improve(ROW)
    table = plans.to_frame()
    assert len(plans) == 6 and table.cost.iloc[0] == 0 and plans[-1].actions == best.actions
    assert (table[["cost", "score_after"]].diff().dropna() > 0).all(axis=None)
    for plan in plans[1:]:
        assert plan.score_after >= explainer.improve(ROW, plan.cost).score_after - 1e-3
    assert "Cost 0: do nothing. Your risk is 96%." in repr(plans) and len(repr(plans).splitlines()) == 7
    assert len(explainer.tradeoff(ROW, 2)) == 2 and len(explainer.tradeoff(ROW, budget=0)) == 1
    assert plots.tradeoff(plans).yaxis_inverted() and plots.tradeoff(explainer.tradeoff(ROW, budget=0))
    with pytest.raises(TypeError, match="tradeoff"):
        plots.tradeoff(explainer.alternatives(ROW))


def test_someone_with_no_plan_is_shown_how_far_they_can_get(explainer):
    best, page, widget = explainer.improve(ROW), explainer.report(ROW).html, explainer.explore(ROW)
    assert explainer.prescribe(ROW).status == "infeasible"
    assert all(each in page for each in best.instructions) and "would still not meet" in page
    widget.best.click()
    assert widget.actions == best.actions and "fall short" in widget.notice.value
    widget.controls["a"].value, widget.locks["a"].value = 3, True  # against the trend, but their own choice
    widget.best.click()
    assert widget.actions == best.actions | {"a": 3}


@pytest.mark.parametrize("budget", [-1, np.nan, "2", True, [1, 2]])
def test_a_bad_budget_is_refused(explainer, budget):
    for call in (explainer.improve, explainer.tradeoff):
        with pytest.raises(ValueError, match="budget must be"):
            call(ROW, budget=budget)
