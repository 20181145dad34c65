"""Mistakes get an error that names the cause, and limits refuse before they use much."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier
from plans_check import methods, prescribe, same
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Label, Lever

rng = np.random.default_rng(0)
X = pd.DataFrame({"pay": rng.normal(50, 12, 1000).round(1), "debt": rng.integers(0, 40, 1000)})
y = np.where(X.pay - X.debt > 20, "good", "bad")
model = RandomForestClassifier(5, max_depth=4, random_state=0).fit(X, y)
row = {"pay": 30, "debt": 35}


@pytest.mark.parametrize(
    "match, domain",
    [
        ("Did you mean 'debt'", lambda: Domain(immutable=["dept"])),
        ("Did you mean 'debt'", lambda: Domain(immutable=[], indirect=["Debt"])),
        ("Did you mean 'pay'", lambda: Domain([("pai", "debt")], immutable=[])),
        ("Did you mean 'pay'", lambda: Domain(immutable=[], levers={"pays": Lever()})),
        ("Did you mean 'pay'", lambda: Domain(immutable=[], one_hot={"group": ["pays"]})),
        (
            r"low \(5\) is greater than high \(1\)",
            lambda: Domain(immutable=[], levers={"pay": Lever(low=5, high=1)}),
        ),
        ("'pay', low .* is above high", lambda: Domain(immutable=[], levers={"pay": Lever(low=500)})),
        (
            "cycle: (pay → debt → pay|debt → pay → debt)",
            lambda: Domain([("pay", "debt"), ("debt", "pay")], immutable=[]),
        ),
        ("cycle: pay → pay", lambda: Domain([("pay", "pay")], immutable=[])),
        ("immutable must be a list", lambda: Domain(immutable="pay")),
        ("values must be a list", lambda: Domain(immutable=[], levers={"pay": Lever(values="12")})),
        ("Did you mean 'pay'", lambda: Domain(mutable=["pays"])),
        ("'debt' is not listed as mutable", lambda: Domain(mutable=["pay"], levers={"debt": Lever("down")})),
        ("not a Series", lambda: Domain(immutable=[], levers={"pay": Lever(low=X.pay / 2)})),
        ("must be 0 or 1", lambda: Domain(immutable=[], thermometer={"band": ["pay", "debt"]})),
        ("pairs", lambda: Domain(("pay", "debt"), immutable=[])),
    ],
)
def test_mistakes_in_the_domain(match, domain):
    with pytest.raises((ValueError, TypeError), match=match):
        Explainer(model, X, domain(), desired="good")


def test_only_what_is_listed_as_mutable_moves():
    with pytest.raises(ValueError, match="mutable"):
        Explainer(model, X, desired="good").prescribe(row)
    assert set(Explainer(model, X, Domain(mutable=["pay"]), desired="good").prescribe(row).actions) == {"pay"}


def test_a_version_1_domain_file_keeps_its_meaning(tmp_path):
    domain = Domain.load(Path(__file__).parent / "fixtures" / "domain_v1.toml")
    assert "age" in domain.immutable and domain.mutable is None
    assert domain.edges == (("age", "existing_credits"), ("credit_amount", "duration"))
    assert domain.levers["duration"] == Lever(low=6, high=60)
    domain.save(tmp_path / "domain.toml")
    assert Domain.load(tmp_path / "domain.toml") == domain


def test_a_version_2_domain_file_keeps_its_meaning():
    assert Domain.load(Path(__file__).parent / "fixtures" / "domain_v2.toml") == Domain(
        [("income", "savings")],
        mutable=["income", "savings", "amount", "tenure"],
        levers={"savings": Lever("up", per_period=100, min_change=50), "income": Lever(codes=[-9])},
        mechanisms={"savings": "linear"},
        formulas={"ratio": "amount / income"},
        rules=["amount >= 0.5 * before(amount)"],
        thermometer={"tenure": ["over_1", "over_5"]},
        labels={"amount": Label("loan amount", unit="$", code="A1")},
        drift={"age": 0.25},
    )


def test_a_version_3_domain_file_keeps_its_meaning():
    assert Domain.load(Path(__file__).parent / "fixtures" / "domain_v3.toml") == Domain(
        mutable=["backup", "role"], untied=["role"], levers={"role": Lever(weight=2)}
    )


def test_a_word_in_a_column_of_numbers():
    with pytest.raises(ValueError, match="'pay' holds numbers, but also 'n/a'"):
        Explainer(model, X.assign(pay=X.pay.astype(str).mask(X.index == 5, "n/a")), desired="good")


@pytest.mark.parametrize("desired", ["Good", 1, None, (0.5, None)])
def test_an_unknown_label(desired):
    with pytest.raises(ValueError, match="'bad', 'good'"):
        Explainer(model, X, Domain(immutable=[]), desired=desired)


ESTIMATORS = [
    RandomForestClassifier(2),
    XGBClassifier(n_estimators=2),
    LGBMClassifier(n_estimators=2, verbose=-1, n_jobs=1),
    make_pipeline(StandardScaler(), LogisticRegression()),
]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_an_unfitted_model_and_a_target_left_in(estimator):
    with pytest.raises(ValueError, match="not fitted"):
        Explainer(estimator, X, Domain(immutable=[]), desired=1)
    for trained_on in (X.to_numpy(), X):
        with pytest.raises(ValueError, match="'outcome'.*target"):
            Explainer(
                estimator.fit(trained_on, y == "good"), X.assign(outcome=y), Domain(immutable=[]), desired=1
            )


@methods
@pytest.mark.parametrize(
    "stuck, goal, exact",
    [
        (DummyClassifier().fit(X, y), {"desired": "bad"}, False),
        (lambda rows: np.zeros(len(rows)), {"desired": (1, None)}, False),
        (DecisionTreeClassifier(min_samples_split=9999).fit(X, y), {"desired": "bad"}, True),
        (XGBClassifier(n_estimators=3, gamma=1e9).fit(X, y == "bad"), {"desired": 1}, True),
        (LGBMClassifier(min_child_samples=9999, verbose=-1, n_jobs=1).fit(X, y), {"desired": "bad"}, True),
        (XGBClassifier(n_estimators=3).fit(X, y == "good"), {"desired": 1, "threshold": 0.999}, True),
        (LinearRegression().fit(X, X.pay), {"desired": (1000, None)}, True),
    ],
)
def test_an_unreachable_goal(method, stuck, goal, exact):
    plan = Explainer(stuck, X, Domain(immutable=[]), **goal).prescribe(row, method)
    assert plan.status == ("infeasible" if exact and method == "auto" else "not_found")
    assert not plan.success and not plan.actions


@methods
@pytest.mark.parametrize("cell", ["n/a", np.inf, [1, 2], 1e300, np.datetime64(5, "ns")])
def test_one_unreadable_row_among_a_thousand(method, cell):
    explainer, rows = Explainer(model, X, Domain(immutable=[]), desired="good"), X.astype(object)
    rows.iat[500, 0] = cell
    with np.errstate(over="ignore"):
        plans = explainer.prescribe_many(rows, method)
    assert [i for i, plan in enumerate(plans) if not plan.success] == [500]
    assert plans[500].status == "invalid_row" and ("'pay'" in plans[500].message or cell == 1e300)
    after = 501 + int(np.argmax(model.predict(X[501:]) == "bad"))
    assert same(plans[after], prescribe(explainer, X.iloc[after], method, "good"))


PAST_THE_LIMITS = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
import numpy as np, pandas as pd
from acbfi import Domain, Explainer, Lever

numbers = pd.DataFrame(np.random.default_rng(0).random((50, 20))).add_prefix("x")
ids = pd.DataFrame({"id": np.arange(300_000).astype(str), "x": np.arange(300_000.0)})
for background, domain in [
    (pd.DataFrame(np.zeros((5, 1001))), Domain()),
    (pd.DataFrame(np.zeros((5, 200_000))).add_prefix("x_"), Domain()),
    (ids, Domain()),
    (ids.astype({"id": "category"}), Domain()),
    (ids, Domain([("id", "x")], immutable=["id"])),
    (numbers, Domain(levers={"x0": Lever(step=1e-15)})),
    (numbers, Domain(levers={"x0": Lever(high=1e300)})),
    (numbers, Domain(levers=dict.fromkeys(numbers, Lever(step=2.5e-7)))),
]:
    try:
        Explainer(lambda rows: np.zeros(len(rows)), background, domain, desired=(1, None))
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_limits_refuse_within_a_cap_on_memory_and_time():
    run = subprocess.run([sys.executable, "-c", PAST_THE_LIMITS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    expected = [
        "1,001 features; the limit is 1,000",
        "200,000 columns; the limit is 10,000",
        *["'id' has more than 1,000 distinct values, too many to be a lever. List it as immutable"] * 2,
        "too many for the graph",
        *["the limit is 5,000,000. Give it a larger step"] * 2,
        "the limit is 50,000,000",
    ]
    for message, part in zip(run.stdout.splitlines(), expected, strict=True):
        assert part in message and len(message) < 250
