"""Labels that always go together in the background stay together in plans."""

import datetime
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from acbfi import Domain, Explainer, datasets

EXTRAS = ["security", "backup"]
ROLES = {"sales": ["rep", "executive"], "lab": ["chemist", "technician", "director"], "hr": ["recruiter"]}


def customers(seed=0, n=900):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"internet": rng.choice(["none", "dsl", "fibre"], n)})
    for name in EXTRAS:
        X[name] = np.where(X.internet == "none", "n/a", rng.choice(["no", "yes"], n))
    X["contract"] = rng.choice(["monthly", "yearly"], n)
    risk = X.internet.map({"none": -2.5, "dsl": 0, "fibre": 1}) - 0.7 * (X[EXTRAS] == "yes").sum(axis=1)
    return X, (risk + 1.2 * (X.contract == "monthly") + rng.logistic(size=n) > 0) * 1


def logistic(X, y):
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), list(X)))
    return make_pipeline(encoder, LogisticRegression()).fit(X, y)


def ties(X, domain=None):
    table = Explainer(lambda rows: np.zeros(len(rows)), X, domain or Domain(), desired=(0, None)).features
    return {frozenset((name, other)) for name, others in table.get("tied_to", {}).items() for other in others}


def possible(rows):
    return ((rows[EXTRAS] == "n/a").eq(rows.internet == "none", axis=0)).all(axis=1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mutable", [EXTRAS, [*EXTRAS, "internet"], ["internet", "contract"]])
@pytest.mark.parametrize("readable", [True, False])
def test_plans_are_the_cheapest_of_the_rows_that_can_exist(seed, mutable, readable):
    X, y = customers(seed)
    model, goal = logistic(X, y), [0.3, 0.5, 0.6][seed]

    def risk(rows):
        return model.predict_proba(rows)[:, 1]

    options = {"desired": 0, "threshold": 1 - goal} if readable else {"desired": (None, goal)}
    explainer = Explainer(model if readable else risk, X, Domain(mutable=mutable), **options)
    everyone = pd.DataFrame(product(*(X[name].unique() for name in X)), columns=X.columns)
    approved = everyone[possible(everyone) & (risk(everyone) <= goal)]
    people = X.drop_duplicates()
    for (_, row), plan in zip(people.iterrows(), explainer.prescribe_many(people), strict=True):
        changed = approved != row
        costs = changed[~changed.drop(columns=mutable).any(axis=1)].sum(axis=1)
        if costs.empty:
            assert plan.status == "infeasible"
        else:
            assert plan.status in ("optimal", "already_met") and plan.cost == costs.min()
            assert possible(plan.counterfactual).all()


@pytest.mark.parametrize("form", ["dummies", "dropped first", "codes", "flags"])
def test_ties_hold_however_the_labels_are_stored(form):
    raw, y = customers()
    X = {
        "dummies": lambda: pd.get_dummies(raw, dtype=int),
        "dropped first": lambda: pd.get_dummies(raw, drop_first=True),
        "codes": lambda: raw.apply(lambda cells: cells.astype("category").cat.codes * 10),
        "flags": lambda: pd.DataFrame(
            {"online": raw.internet != "none", "safe": (raw.security == "yes") * 1}
        ),
    }[form]()
    for model in (LogisticRegression().fit(X, y), DecisionTreeClassifier(random_state=0).fit(X, y)):
        plans = Explainer(model, X, Domain(immutable=[]), desired=0).prescribe_many(X.drop_duplicates())
        after = pd.concat([plan.counterfactual for plan in plans if plan.success and plan.actions])
        assert len(after.merge(X.drop_duplicates())) == len(after)


def test_a_tie_is_shown_named_and_overridden():
    X, y = customers()
    model, domain = logistic(X, y), Domain(mutable=["internet"])
    explainer = Explainer(model, X, domain, desired=0, threshold=0.3)
    assert explainer.features.tied_to.to_dict() == {
        "internet": EXTRAS,
        "security": ["internet"],
        "backup": ["internet"],
        "contract": [],
    }
    assert "ties from the data" in explainer.features.assumed["internet"]
    row = {"internet": "fibre", "security": "no", "backup": "no", "contract": "monthly"}
    plan = explainer.prescribe(row)
    assert plan.status == "infeasible" and "Domain(untied=['internet'])" in plan.message
    with pytest.raises(ValueError, match="tie between 'internet' and 'security'"):
        explainer.what_if(row, {"internet": "none"})
    freed = Explainer(model, X, replace(domain, untied=["internet"]), desired=0, threshold=0.3)
    assert freed.prescribe(row).actions == {"internet": "none"} and "tied_to" not in freed.features
    with pytest.raises(ValueError, match="Did you mean 'internet'"):
        Explainer(model, X, replace(domain, untied=["internt"]), desired=0)


def test_the_override_that_a_message_names_is_enough():
    X, _ = customers()
    row = {"internet": "dsl", "security": "no", "backup": "no", "contract": "monthly"}

    def plan(**said):
        domain = Domain(immutable=[], **said)
        explainer = Explainer(
            lambda rows: (rows.backup == "n/a") * 1.0, X, domain, desired=(1, None), max_levers=1
        )
        return explainer.prescribe(row)

    assert "Domain(untied=['internet', 'backup'])" in plan().message
    assert plan(untied=["internet", "backup"]).actions == {"backup": "n/a"}


@pytest.mark.parametrize("internet", ["satellite", None])
def test_a_new_label_or_a_gap_freezes_nobody(internet):
    X, _ = customers()
    X.loc[::50, "internet"] = None

    def score(rows):
        return (rows.backup == "yes") * 1.0

    row = {"internet": internet, "security": "no", "backup": "no", "contract": "monthly"}
    explainer = Explainer(score, X, Domain(mutable=EXTRAS), desired=(1, None))
    assert explainer.prescribe(row).actions == {"backup": "yes"}
    if internet is None:  # their backup shows that they have one
        with pytest.raises(ValueError, match="tie between"):
            explainer.what_if(row, dict.fromkeys(EXTRAS, "n/a"))


@pytest.mark.parametrize("seed", range(3))
def test_a_gap_allows_just_what_its_true_label_would(seed):
    full, y = customers(seed)
    X = full.assign(internet=full.internet.mask(full.index % 3 == 0))
    model = logistic(X, y)
    explainer = Explainer(model, X, Domain(mutable=EXTRAS), desired=0)
    people = X[X.internet.isna()].drop_duplicates()
    for (i, row), plan in zip(people.iterrows(), explainer.prescribe_many(people), strict=True):
        labels = ["n/a"] if full.internet[i] == "none" else ["no", "yes"]
        rows = pd.DataFrame(product(labels, labels), columns=EXTRAS).assign(**row.drop(EXTRAS))
        rows = rows[list(X)].astype(object)
        costs = (rows[EXTRAS] != row[EXTRAS]).sum(axis=1)[model.predict(rows) == 0]
        assert plan.status == "infeasible" if costs.empty else plan.success and plan.cost == costs.min()


def test_a_label_that_only_rows_with_a_gap_have_is_tied():
    X = customers()[0].replace("n/a", None)  # as pandas reads it from a file
    assert ties(X) == {frozenset(["internet", name]) for name in EXTRAS}


def staff(n=1500):
    rng = np.random.default_rng(0)
    department = rng.choice(list(ROLES), n, p=[0.3, 0.62, 0.08])
    roles = [rng.choice([*ROLES[name], "manager"]) for name in department]
    return pd.DataFrame({"department": department, "job role": roles, "shift": rng.choice(list("xyz"), n)})


def test_a_role_keeps_to_its_department_and_both_may_move():
    X = staff()

    def score(rows):
        return (rows["job role"] == "director") * 1.0

    row = {"department": "sales", "job role": "rep", "shift": "x"}
    assert not Explainer(score, X, Domain(mutable=["job role"]), desired=(1, None)).prescribe(row).success
    explainer = Explainer(score, X, Domain(immutable=[]), desired=(1, None))
    assert explainer.prescribe(row).actions == {"department": "lab", "job role": "director"}
    assert explainer.what_if(row, {"job role": "manager"}).actions == {"job role": "manager"}


def test_only_ties_that_a_plan_could_break_are_kept():
    X = staff()
    assert not ties(X, Domain(mutable=["shift"]))
    assert ties(X, Domain([("shift", "department")], mutable=["shift"])) == {frozenset(X.columns[:2])}


def test_ties_are_found_among_gaps_and_between_labels_that_no_rule_can_spell():
    X = staff()
    days = {name: datetime.date(2020, 1, k + 1) for k, name in enumerate(ROLES)}
    X = X.assign(department=X.department.map(days).where(X.index % 3 == 0)).rename(
        columns={"job role": "a`b"}
    )
    assert ties(X) == ties(X[::-1]) == {frozenset(X.columns[:2])}


@pytest.mark.parametrize("n", [30, 200, 3000])
def test_no_tie_is_invented_on_independent_columns_or_rare_labels(n):
    rng = np.random.default_rng(n)
    for _ in range(3):
        X = pd.DataFrame(
            {f"c{k}": rng.zipf(rng.uniform(1.3, 4), n).clip(max=60).astype(str) for k in range(25)}
        )
        X = X.map("v{}".format).mask(rng.random(X.shape) < 0.05)
        X = X.assign(**{f"f{k}": rng.random(n) < 0.5 ** (1 + k) for k in range(8)})
        assert not ties(X)


def test_labels_that_only_often_go_together_are_not_tied():
    rng = np.random.default_rng(0)
    one = rng.integers(0, 4, 2000)
    other = np.where(rng.random(2000) < 0.9, one, rng.integers(0, 4, 2000))
    assert not ties(pd.DataFrame({"one": one, "other": other}).astype("category"))


def test_suggest_drafts_ties_as_rules_that_hold(tmp_path):
    for X in (staff(), customers()[0], pd.get_dummies(staff()), customers()[0].astype("category")):
        draft = Domain.suggest(X)
        assert (
            draft.rules
            and draft.evidence.evidence[draft.evidence.kind == "rule"].str.contains("No row").all()
        )
        if not draft.one_hot:
            assert all(X.eval(rule, engine="python").all() for rule in draft.rules)
        draft.save(tmp_path / "draft.toml")
        assert not ties(X, Domain.load(tmp_path / "draft.toml"))  # they are the user's rules by then


@pytest.mark.parametrize("name", ["adult", "german_credit", "insurance", "diabetes"])
def test_the_papers_domains_keep_no_ties(name):
    data = datasets.load(name)
    assert not ties(data.X, data.paper_domain)
    assert ties(data.X, data.domain) == (
        {frozenset(["workclass", "occupation"])} if name == "adult" else set()
    )
