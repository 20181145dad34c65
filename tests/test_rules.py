"""Rules, policy, formulas, thermometers, the graph and each model family together, against brute force."""

import os
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from families import FAMILIES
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
    ("spare + flag >= a - 3", []),  # no model needs `spare`
    ("2 <= tenure_1 + tenure_2 + tenure_3 + flag", []),
]
TENURE = ["tenure_1", "tenure_2", "tenure_3"]


def add_rules(rng, world, domain):
    """The world and the domain with a formula, a thermometer, a lever that only rules read, and a policy."""
    X, formula = world.X, FORMULAS[rng.integers(len(FORMULAS))]
    with np.errstate(all="ignore"):
        X["e"] = X.eval(formula).replace([np.inf, -np.inf], np.nan).fillna(0.0) + 0.25 * (rng.random() < 0.3)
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
    domain = replace(
        domain,
        formulas={"e": formula},
        rules=[text for text, _ in chosen[count:]],
        thermometer={"tenure": TENURE},
        levers={**domain.levers, "spare": Lever(min_change=world.min_change["spare"])},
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
    explainer = Explainer(model, X, domain, **goal, **settings, policy=policy)
    check_against_brute_force(world, explainer, meets, *settings.values(), people=3, as_stored=as_stored)


LOANS = pd.DataFrame(np.random.default_rng(0).integers(1, 21, (400, 3)), columns=["amount", "income", "idle"])
LOANS["ratio"] = LOANS.amount / LOANS.income
DOMAIN = Domain(mutable=["amount", "income", "idle"], formulas={"ratio": "amount / income"})
TREE = DecisionTreeClassifier().fit(LOANS, LOANS.amount <= 8)
ROW = {"amount": 12, "income": 10, "idle": 3, "ratio": 1.2}
METHODS = ["auto", "igbs", "untargeted", "wachter", "shap"]


@pytest.mark.parametrize("opaque", [False, True])
def test_a_move_that_only_a_rule_needs(opaque):
    model, desired = (TREE.predict, (1, None)) if opaque else (TREE, True)
    domain = replace(DOMAIN, rules=["amount + idle >= 14"])
    plan = Explainer(model, LOANS, domain, desired=desired).prescribe(ROW)
    assert (plan.status, plan.actions, plan.downstream) == (
        "optimal",
        {"amount": 8, "idle": 6},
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


def test_a_rule_is_waived_for_a_row_that_breaks_it_or_has_a_gap_or_a_code():
    domain = replace(
        DOMAIN, mutable=["amount"], rules=["amount >= idle"], levers={"idle": Lever(codes=[999])}
    )
    rows = pd.DataFrame([ROW | {"idle": idle} for idle in (10, 13, None, 999)])
    plans = Explainer(TREE, LOANS, domain, desired=True).prescribe_many(rows)
    assert [plan.actions for plan in plans] == [{}, *[{"amount": 8}] * 3]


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
