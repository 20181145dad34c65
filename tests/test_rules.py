"""Rules, policy, formulas, thermometers, the graph and each model family together, against brute force."""

import os
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from families import FAMILIES
from oracle import evaluate
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from test_exactness import check_against_brute_force, make_world
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Lever, datasets

SEEDS = range(int(os.environ.get("ACBFI_SEEDS", 3)))
# Among them are formulas that aren't monotone, that cross zero, and that have no value in part of a box.
FORMULAS = [
    "a * c - 3 * flag",
    "(a - 4) ** 2 - c",
    "c / (a - 3)",
    "sqrt(a - 2) + flag",
    "abs(a - c) * b",
    "log(c) - a",
    "log(a - 3) if a > 3 else c - 2 * flag",
    "c / (a - 3) if flag == 1 else 2 if c < 4 else -a",
]
CONDITIONS = [
    ("a <= c + 2", []),
    ("a >= 0.5 * before(a)", []),
    ("abs(a - before(a)) + abs(c - before(c)) <= 3", []),
    ("a + c != 9", []),
    ("flag == 0 or b >= 0.7", []),
    ("a / (c - 5) <= 1.5", ["a / (c - 5)"]),
    ("e <= 2.25", []),
    ("e >= 0.4 * before(e) - 0.01", []),
    ("a in [1, 3, 4, 7, 8]", []),
    ("not (d > 1.505 and a < 5)", []),
    ("a <= 4 * b + 2", []),
    ("a + d <= 6.005", []),
    ("a >= 2 and c <= 7", []),
    ("a <= (c + 1 if c > 4 else 7)", []),
    ("a >= 4 if flag == 1 else c <= 6", []),
    ("spare + flag >= a - 3", []),  # no model needs `spare`
    ("2 <= tenure_1 + tenure_2 + tenure_3 + flag", []),
]
TENURE = ["tenure_1", "tenure_2", "tenure_3"]


def add_rules(rng, world, domain):
    """The world and the domain with a formula, a thermometer, a lever that only rules read, and a policy."""
    X, formula = world.X, FORMULAS[rng.integers(len(FORMULAS))]
    with np.errstate(all="ignore"):
        X["e"] = evaluate(formula, X, X).fillna(0.0) + 0.25 * (rng.random() < 0.3)
    X["spare"], X["tenure"] = rng.integers(0, 5, len(X)), rng.integers(0, 4, len(X))
    world.parents["e"], world.formulas["e"] = list(set(re.findall(r"\w+", formula)) & set(X)), formula
    world.allowed |= {"spare": range(5), "tenure": range(4)}
    world.weight |= {"spare": 1, "tenure": 1}
    world.ranks["tenure"], world.min_change["spare"] = [0, 1, 2, 3], int(rng.integers(1, 3))
    chosen = [CONDITIONS[i] for i in rng.choice(len(CONDITIONS), 4, replace=False)]
    count = rng.integers(0, 3)
    policy = {f"policy {i}": text for i, (text, _) in enumerate(chosen[:count])}
    spelt_out = [(text.replace(" + ".join(TENURE), "tenure"), numbers) for text, numbers in chosen]
    world.policy, world.rules = spelt_out[:count], spelt_out[count:]
    bound = {}
    if rng.random() < 0.5:  # a bound on a formula is a rule
        end, sign, share = [("low", ">=", 0.3), ("high", "<=", 0.7)][rng.integers(2)]
        bound = {end: round(X.e.quantile(share), 2) + 0.0013 * (1 if end == "high" else -1)}
        world.rules.append((f"e {sign} {bound[end]}", []))
    domain = replace(
        domain,
        formulas={"e": formula},
        rules=[text for text, _ in chosen[count:]],
        thermometer={"tenure": TENURE},
        levers={**domain.levers, "spare": Lever(min_change=world.min_change["spare"]), "e": Lever(**bound)},
    )
    return domain, policy


def as_stored(rows):
    """The oracle keeps tenure as one number, and the model has it as nested dummies."""
    dummies = {name: (rows.tenure > k).astype(int) for k, name in enumerate(TENURE)}
    return rows.drop(columns="tenure").assign(**dummies) if "tenure" in rows else rows


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_everything_together_equals_brute_force(family, seed):
    rng = np.random.default_rng([seed, *family.encode()])
    categories = rng.random() < 0.5
    world, domain, y = make_world(rng, categories)
    domain, policy = add_rules(rng, world, domain)
    y = y + rng.normal() * world.X.e / world.X.e.std() + 0.3 * world.X.tenure
    X = as_stored(world.X)
    model, goal, meets = FAMILIES[family](rng, X, y, ["job", "grade"] if categories else [])
    settings = {"max_levers": int(rng.integers(1, 4)), "lever_penalty": float(rng.choice([0, 0.1, 0.5]))}
    explainer = Explainer(model, X, domain, **goal, **settings, policy=policy, safeguards=False)
    check_against_brute_force(world, explainer, meets, *settings.values(), people=3, as_stored=as_stored)


LOANS = pd.DataFrame(np.random.default_rng(0).integers(1, 21, (400, 3)), columns=["amount", "income", "idle"])
LOANS["ratio"] = LOANS.amount / LOANS.income
DOMAIN = Domain(mutable=["amount", "income", "idle"], formulas={"ratio": "amount / income"})
TREE = DecisionTreeClassifier().fit(LOANS, LOANS.amount <= 8)
ROW = {"amount": 12, "income": 10, "idle": 3, "ratio": 1.2}
METHODS = ["auto", "igbs", "untargeted", "wachter", "shap"]


# With the safeguards, the rule must also hold if the amount is overshot to 7.
@pytest.mark.parametrize(("safeguards", "idle"), [(False, 6), (True, 7)])
@pytest.mark.parametrize("opaque", [False, True])
def test_a_move_that_only_a_rule_needs(opaque, safeguards, idle):
    model, desired = (TREE.predict, (1, None)) if opaque else (TREE, True)
    domain = replace(DOMAIN, rules=["amount + idle >= 14"])
    plan = Explainer(model, LOANS, domain, desired=desired, safeguards=safeguards).prescribe(ROW)
    assert (plan.status, plan.actions, plan.downstream) == (
        "optimal",
        {"amount": 8, "idle": idle},
        {"ratio": 0.8},
    )


@pytest.mark.parametrize("method", METHODS)
def test_every_method_keeps_to_rules_policy_and_formulas(method):
    model = XGBClassifier(n_estimators=10).fit(LOANS, LOANS.income - LOANS.amount > 2)
    domain = replace(DOMAIN, rules=["amount >= 0.5 * before(amount)"])
    explainer, rows = (
        Explainer(model, LOANS, domain, desired=1, policy={"affordable": "ratio <= 0.5"}),
        LOANS[:30],
    )
    plans = explainer.prescribe_many(rows, method)
    table, after = plans.to_frame(), plans.counterfactuals
    assert (table.status == "already_met").equals((model.predict(rows) == 1) & (rows.ratio <= 0.5))
    assert (
        table.success.equals((model.predict(after) == 1) & (after.ratio <= 0.5)) and table.n_actions.sum() > 5
    )
    assert (after.amount >= rows.amount / 2).all() and after.ratio.equals(after.amount / after.income)


def test_what_if_verify_ranges_and_alternatives_keep_to_them():
    domain, policy = replace(DOMAIN, rules=["amount >= 0.5 * before(amount)"]), {"affordable": "ratio <= 0.7"}
    free, ruled = (
        Explainer(TREE, LOANS, DOMAIN, desired=True),
        Explainer(TREE, LOANS, domain, desired=True, policy=policy),
    )
    with pytest.raises(ValueError, match=r"break the rule 'amount >= 0.5 \* before"):
        ruled.what_if(ROW, {"amount": 5})
    with pytest.raises(ValueError, match="derived"):
        ruled.what_if(ROW, {"ratio": 0.5})
    short = ruled.what_if(ROW, {"amount": 8})
    assert short.status == "not_found" and "fails the policy 'affordable'" in short.message
    for amount, reason in [(8, "policy 'affordable'"), (5, "rule"), (7, "")]:
        (found,) = ruled.verify(free.what_if(ROW, {"amount": amount})).reason
        assert reason in found and bool(reason) == bool(found)
    assert ruled.prescribe(ROW).ranges == {"amount": (6, 7)}
    for plan in ruled.alternatives(ROW):
        assert plan.counterfactual.eval("6 <= amount <= 8 and ratio <= 0.7").item()


def test_an_infeasible_names_what_stands_in_the_way():
    domain = replace(DOMAIN, rules=["idle <= 20", "amount >= 0.9 * before(amount)"])
    plan = Explainer(TREE, LOANS, domain, desired=True).prescribe(ROW)
    assert (
        plan.status == "infeasible" and "but for the rule 'amount >= 0.9 * before(amount)'." in plan.message
    )
    explainer = Explainer(
        TREE, LOANS, DOMAIN, desired=True, policy={"large": "amount >= 10", "known": "idle > 0"}
    )
    assert "but for the policy 'large'" in explainer.prescribe(ROW).message
    plan = explainer.prescribe(ROW | {"amount": 5, "idle": None})
    assert plan.status == "infeasible" and "the policy 'known' (idle > 0)" in plan.message


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize(
    ("rule", "allowed"),  # For an `idle` of 3, of 13, unrecorded, and coded as unknown
    [
        ("amount >= idle", [True, False, False, False]),
        ("amount <= 0.5 * idle", [True, True, True, True]),
        ("amount / idle <= 0.5", [True, True, False, False]),
        ("amount == idle", [True, False, False, False]),
        ("amount > 10 or idle < 5", [True, False, False, False]),
        ("amount < 10 or idle < 5", [True, True, True, True]),
        ("amount > 15 or idle < 5", [True, False, False, False]),
        ("not (amount < 10 and idle > 5)", [True, False, False, False]),
        ("amount <= 9 and idle <= 5", [True, True, True, True]),
        ("amount > 10 if idle > 5 else amount > 5", [True, False, False, False]),
        ("amount < 10 if idle > 5 else amount < 9", [True, True, True, True]),
        ("amount > 5 if amount < 10 else idle < 5", [True, True, True, True]),
        ("amount <= (5 if idle > 5 else 6)", [True, True, True, True]),
        ("amount >= (10 if idle > 5 else 6)", [True, False, False, False]),
    ],
)
def test_a_rule_that_is_broken_or_reads_a_gap_or_a_code_is_made_no_worse(rule, allowed, opaque):
    model, desired = (TREE.predict, (1, None)) if opaque else (TREE, True)
    domain = replace(DOMAIN, mutable=["amount"], rules=[rule], levers={"idle": Lever(codes=[999])})
    explainer = Explainer(model, LOANS, domain, desired=desired)
    rows = pd.DataFrame([ROW | {"idle": idle} for idle in (3, 13, None, 999)])
    plans = explainer.prescribe_many(rows)
    assert [plan.status for plan in plans] == ["optimal" if each else "infeasible" for each in allowed]
    unruled = Explainer(model, LOANS, replace(domain, rules=[]), desired=desired).prescribe_many(rows)
    assert explainer.verify(unruled).holds.tolist() == allowed
    assert all(repr(rule) in plan.message for plan in plans if not plan.success)


def patients():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"weight": rng.integers(40, 120, 300), "height": rng.choice([1.6, 1.7, 1.8], 300)})
    return X.assign(bmi=X.weight / X.height**2)


@pytest.mark.parametrize("method", METHODS[:4])
@pytest.mark.parametrize("per_call", [False, True])
@pytest.mark.parametrize(
    "graph",
    [
        {"formulas": {"bmi": "weight / height ** 2"}},
        {"edges": [("weight", "bmi"), ("height", "bmi")], "indirect": ["bmi"]},  # an exact fit
    ],
)
def test_a_bound_on_an_identity_limits_the_plan(graph, per_call, method):
    X, levers = patients(), {"bmi": Lever(low=18.5)}
    if "edges" in graph and method == "wachter":
        pytest.skip("It has no graph")
    domain = Domain(mutable=["weight"], **graph, levers={} if per_call else levers)
    explainer = Explainer(DecisionTreeClassifier().fit(X, X.weight <= 55), X, domain, desired=True)
    rows = X[X.weight > 55][:40]
    plans = explainer.prescribe_many(rows, method, levers=levers if per_call else None)
    after, success = plans.counterfactuals, plans.to_frame().success
    assert np.allclose(after.bmi, after.weight / after.height**2) and (after.bmi[success] >= 18.5).all()
    if method == "auto":
        assert success.equals(rows.height < 1.75)
        assert all("the lower bound on 'bmi' (18.5)" in plan.message for plan in plans if not plan.success)


def test_a_gap_that_a_plan_would_move_unseen_keeps_its_bound():
    X = patients()
    domain = Domain(mutable=["weight"], formulas={"bmi": "weight / height ** 2"}, rules=["bmi >= 18.5"])
    explainer = Explainer(DecisionTreeClassifier().fit(X, X.weight <= 55), X, domain, desired=True)
    rows = [{"weight": 90, "height": height, "bmi": None} for height in (1.6, 1.8, None)]
    assert [plan.actions for plan in explainer.prescribe_many(rows)] == [{"weight": 55}, {}, {}]


def test_an_infeasible_names_the_tolerance_or_a_rule_that_an_overshoot_breaks():
    band = DecisionTreeClassifier().fit(LOANS, LOANS.amount.between(7, 8))
    assert (
        "but for the tolerance"
        in Explainer(band, LOANS, DOMAIN, desired=True, tolerance=1).prescribe(ROW).message
    )
    domain = replace(DOMAIN, rules=["amount >= 0.5 * before(amount)"])
    plan = Explainer(TREE, LOANS, domain, desired=True, tolerance=1).prescribe(ROW)
    assert (
        plan.status == "infeasible" and "(amount)', which an overshoot within the tolerance" in plan.message
    )


def test_an_infeasible_names_assumed_values_and_only_a_score_that_is_nearer():
    X = pd.DataFrame({"term": np.tile([12, 36, 60], 20), "idle": np.arange(60)})
    explainer = Explainer(lambda rows: rows.term, X, Domain(mutable=["term"]), desired=(40, 50))
    near, far = (explainer.prescribe({"term": term, "idle": 0}) for term in (36, 12))
    assert (
        "but for the values of 'term'" in near.message
        and "only among 12, 36 and 60" in near.message.replace(", 60", " and 60")
    )
    assert "can bring the score" not in near.message and "can bring the score to 36," in far.message


@pytest.mark.parametrize("opaque", [False, True])
def test_a_plan_may_keep_a_lever_against_the_graph(opaque):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"hours": rng.integers(0, 1001, 600), "idle": rng.integers(0, 1001, 600)})
    X["grade"] = X.hours + rng.normal(0, 300, 600) < 500
    tree = DecisionTreeClassifier().fit(X, (X.hours >= 900) & X.grade)
    model, desired = (tree.predict, (1, None)) if opaque else (tree, True)
    domain = Domain([("hours", "grade")], immutable=[], levers={"hours": Lever(step=1)})
    plan = Explainer(model, X, domain, desired=desired).prescribe({"hours": 5, "idle": 500, "grade": True})
    assert plan.actions.keys() == {"hours", "grade"} and plan.actions["grade"] and not plan.downstream


def test_seen_keeps_to_combinations_that_exist():
    X = pd.DataFrame(
        [("cook", "school"), ("nurse", "college"), ("cook", "college")] * 5, columns=["job", "study"]
    )
    model = lambda rows: rows.job == "nurse"  # noqa: E731
    plan = Explainer(model, X, Domain(immutable=[], rules=["seen(job, study)"]), desired=(1, None)).prescribe(
        X.iloc[0]
    )
    assert (plan.status, plan.actions) == ("optimal", {"job": "nurse", "study": "college"})


def test_special_codes_are_seen_by_the_model_and_nothing_else():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"debt": rng.integers(0, 20, 500), "pay": rng.integers(0, 20, 500)})
    X["rate"] = X.debt + rng.integers(0, 3, 500)
    X.loc[:20, "rate"], X.loc[15:40, "debt"] = -9, -9
    model = LogisticRegression().fit(X, X.pay - X.rate - X.debt + rng.normal(0, 3, 500) > 0)
    explainer = Explainer(
        model, X, Domain([("debt", "rate")], mutable=["debt", "pay"], indirect=["rate"]), desired=True
    )
    for name, other in [("debt", "rate"), ("rate", "debt")]:
        plan = explainer.prescribe({name: -9, other: 18, "pay": 0})
        assert (
            plan.status == "optimal"
            and plan.counterfactual[name].item() == -9
            and "rate" not in plan.downstream
        )
    assert explainer.what_if({"debt": 10, "rate": 11, "pay": 0}, {"debt": 5}).downstream == {"rate": 6}


@pytest.mark.parametrize(
    ("policy", "complaint"),
    [(["a > 1"], "must be a dict"), ({"p": "amonut > 1"}, "(?s)policy 'p'.*'amount'")],
)
def test_a_bad_policy(policy, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        Explainer(TREE, LOANS, DOMAIN, desired=True, policy=policy)


@pytest.mark.parametrize("name", [name for name in datasets.NAMES if name != "loan"])
def test_the_bundled_domains_fit_their_data(name):
    data = datasets.load(name)
    for domain in (data.domain, data.paper_domain):
        explainer = Explainer(lambda rows: np.zeros(len(rows)), data.X, domain, desired=(0, None))
        assert explainer.prescribe(data.X.iloc[0]).status == "already_met"


def test_an_infeasible_names_a_gap_that_leaves_a_formula_with_no_value():
    plan = Explainer(TREE, LOANS, DOMAIN, desired=True).prescribe(ROW | {"income": None})
    assert (
        plan.status == "infeasible" and "'ratio' is computed from, as this row lacks 'income'" in plan.message
    )


def test_a_formula_needs_no_value_in_the_branch_that_is_not_taken():
    X = LOANS.assign(ratio=LOANS.ratio.where(LOANS.idle > 5, LOANS.amount))
    formulas = {"ratio": "amount / income if idle > 5 else amount"}
    explainer = Explainer(TREE, X, replace(DOMAIN, mutable=["amount"], formulas=formulas), desired=True)
    plan = explainer.prescribe(ROW | {"income": 0, "ratio": 12})
    assert (plan.status, plan.downstream) == ("optimal", {"ratio": 8})
    assert explainer.prescribe(ROW | {"income": 0, "idle": 9}).status == "infeasible"
