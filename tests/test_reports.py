"""Every declined person's report, checked against the user's own model and read as they would read it."""

import itertools
import os
import re
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest
from jinja2 import TemplateNotFound
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Label, Lever, datasets

EVERYONE = "ACBFI_SEEDS" in os.environ
LIMITS = {"exclude": ["duration", "other_parties"], "levers": {"credit_amount": Lever(max_change=500)}}
UNREADABLE = [
    r"[.%][A-Z]",  # a lost space
    r"anything from [^.]*–",
    r"(?: or [^.]*){4}",
    r": [^.\d]+\. This is too",  # a label that is too high or too low
    r": (?:(?:yes|no|True|False)\.|0 [a-zµ])",
    r"from (\S+) to \1[ .,]|it is ([^,]+) now, and would be \2 by then",
    r"closest|nearest|\bbest\b",  # `improve` leaves out some levers, so its plan needn't be
    r"refus|declin|reject|requirements|optimal|infeasible|\blever|\bnan\b|None\b(?! of)",
]


def lines_of(page):
    page = re.sub(r"(?s)<(style|title).*?</\1>", "", page)
    page = re.sub(r"</(p|li|h\d|tr)>", "\0", re.sub("</t[dh]>", "|", page))
    lines = (" ".join(line.split()) for line in unescape(re.sub("<[^>]*>", "", page)).split("\0"))
    return list(filter(None, lines))


def read(report):
    lines = lines_of(report.html)
    for line, pattern in itertools.product(lines, UNREADABLE):
        assert not re.search(pattern, line), line
    numbers = re.findall(r"<h3>Plan (\d)", report.html)
    assert numbers in ([], ["1", "2"], ["1", "2", "3"]) and report.html.count('<div class="plan') <= 1
    assert all(line[0].isupper() for line in lines)
    return "\n".join(lines)


def declined_by(name):
    data = datasets.load(name)
    X = data.X.astype(dict.fromkeys(data.X.select_dtypes(exclude="number"), "category"))
    train, test, y, _ = train_test_split(X, data.y, random_state=0)
    model = XGBClassifier(n_estimators=100, max_depth=3, learning_rate=0.05, enable_categorical=True)
    explainer = Explainer(model.fit(train, y), train, data.domain, desired=0, threshold=0.7)
    return explainer, test[model.predict_proba(test)[:, 0] < 0.7]


@pytest.fixture(scope="module")
def bank():
    return declined_by("german_credit")


def check_offered_values(explainer, schedule, ranks):
    """Each corner of the ranges is within its levers' paces, and meets the goal on the day."""
    plan, rates = schedule.plan, explainer.features.per_period.dropna()
    for corner in itertools.product(*map(set, plan.ranges.values())):
        actions = dict(zip(plan.ranges, corner, strict=True))
        after = explainer.what_if(plan.row, actions).counterfactual
        assert explainer.model.predict_proba(after)[0, 0] >= 0.7
        for name in rates.index.intersection(list(actions)):
            others = {other: value for other, value in actions.items() if other != name}
            start = explainer.what_if(plan.row, others).counterfactual[name].item()
            rank = ranks[name].index if name in ranks else float
            assert abs(rank(actions[name]) - rank(start)) <= rates[name] * schedule.periods + 1e-6


def check_scheduled_reports(explainer, rows, periods, **limits):
    ranks = {name: lever.order for name, lever in explainer.domain.levers.items() if lever.order}
    schedules, plans = (
        explainer.schedule_many(rows, periods, **limits),
        explainer.prescribe_many(rows, **limits),
    )
    seen = set()
    for label, schedule, plan in zip(rows.index, schedules, plans, strict=True):
        text = read(explainer.report(rows.loc[[label]], periods=periods, period_name="month", **limits))
        advice = text.partition("What you can do")[2].partition("Other ways")[0]
        waits = [int(months) for months in re.findall(r"(?:target|would help) in (\d+) months?, by \d", text)]
        assert waits == sorted(waits) and all(months <= periods for months in waits)
        if schedule.success:
            assert waits[:1] == [schedule.periods] if schedule.periods else "no waiting" in advice
            assert all(step.replace("period", "month") in advice for step in schedule.instructions)
            check_offered_values(explainer, schedule, ranks)
        else:
            assert "would meet the target" not in advice and "Other ways" not in text
            assert ("Some changes would be enough" in advice) == plan.success
            assert ("however quickly" in advice) == (plan.status == "infeasible")
        if spans := re.findall(r"After (?:(\d+) to )?(\d+) months?\|", advice):
            months = [month for first, last in spans for month in range(int(first or last), int(last) + 1)]
            assert months == list(range(1, waits[0] + 1))
        seen.add((schedule.success, plan.success, bool(spans)))
    return seen


def test_every_patients_schedule_leads_with_its_date():
    clinic, patients = declined_by("diabetes")
    seen = check_scheduled_reports(clinic, patients, 14)
    assert {(True, True, True), (False, True, True)} <= seen
    measured = ["glucose", "bloodpressure", "skinthickness", "insulin", "bmi"]
    reasons = clinic.diagnose_many(patients[patients.insulin == 0]).reason_table(8)
    reasons = reasons[reasons.feature.isin(measured)]
    assert len(reasons) and all(patients[name][label] for (label, _), name in reasons.feature.items())


def test_a_borrower_is_told_the_true_reason_for_no_schedule(bank):
    explainer, applicants = bank
    chosen = EVERYONE | applicants.index.isin([672, 558, *applicants.index[::8]])
    seen = check_scheduled_reports(explainer, applicants[chosen], 24, **LIMITS)
    assert (True, True, True) in seen and any(not has_plan for _, has_plan, _ in seen)


def test_every_borrowers_reasons_and_ranges_can_be_read(bank):
    explainer, applicants = bank
    texts = [read(explainer.report(applicants.loc[[label]])) for label in applicants.index]
    for text, (_, row) in zip(texts, applicants.iterrows(), strict=True):
        assert "Property and backing" not in text
        assert re.findall(r"Property: ([^.]+)\.", text) in ([], [row.property_magnitude])
    for phrase in (
        "to 500 DM or more.",
        ". Backing for the loan: none.",
        "Checking account: overdrawn. (reason",
    ):
        assert any(phrase in text for text in texts)


def test_every_patient_reads_of_a_risk_and_of_the_limit_that_they_miss():
    world, inputs = datasets.make_world("clinic", 2120), ["age", "male", "smoker", "bmi", "sbp", "ldl"]
    cohort, new = world.X[:2000], world.X[2000:]
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(cohort[inputs], world.y[:2000])
    labels = {**world.domain.labels, Label.SCORE: Label("the 10-year risk", complement=True)}
    domain, policy = replace(world.domain, labels=labels), {"pressure": "sbp < 150"}
    explainer = Explainer(model, cohort, domain, desired=0, threshold=0.9, policy=policy)
    risk = pd.Series(model.predict_proba(new[inputs])[:, 1], new.index)
    for label in new.index[(risk > 0.1) | (new.sbp >= 150)]:
        text = read(explainer.report(new.loc[[label]], reference=f"<{label}>"))
        check = (
            f"Blood pressure: {new.sbp[label]} mmHg. This check needs blood pressure to be below 150 mmHg."
        )
        assert (check in text) == (new.sbp[label] >= 150) and f"Reference: <{label}>" in text
        assert ("Your risk is above the target" in text) == ("raise your risk" in text) == (risk[label] > 0.1)
        assert not re.search(r"tablets from \d to \d or more", text)


GRID = pd.DataFrame(itertools.product(range(0, 1000, 50), range(38, 46)), columns=["savings", "age"])


def saver(score, rules=(), **options):
    levers = {"savings": Lever("up", step=50, per_period=100)}
    domain = Domain(mutable=["savings"], levers=levers, drift={"age": 0.5}, rules=rules)
    return Explainer(score, GRID, domain, desired=(1, None), **options)


@pytest.mark.parametrize(
    "explainer, periods, phrase",
    [
        (saver(lambda rows: rows.savings / 800), 3, "cannot be made within 3 weeks"),
        (saver(lambda rows: (rows.savings >= 800) * (rows.age < 40.0) * 1.0), 12, "would be enough today"),
        (saver(lambda rows: rows.savings / 400, ["savings < 50 or savings > 250"]), 9, "step by step within"),
        (saver(lambda rows: rows.savings / 5000), 12, "however quickly"),
        (
            saver(lambda rows: rows.savings / 100, policy={"adult": "age > 60"}),
            3,
            "can meet this check: adult",
        ),
        (saver(lambda rows: rows.age / 40), 12, "Wait for 4 weeks."),
    ],
)
def test_each_obstacle_is_named(explainer, periods, phrase):
    assert phrase in read(explainer.report({"savings": 0, "age": 38}, periods=periods, period_name="week"))


def test_a_range_offers_nothing_that_a_rule_bars_the_way_to():
    X = pd.DataFrame(itertools.product(range(11), repeat=2), columns=["a", "b"]).assign(t=0)
    levers = {"a": Lever("up", per_period=2), "b": Lever("up", per_period=1)}
    domain = Domain(mutable=["a", "b"], levers=levers, drift={"t": 1}, rules=["a <= 1 or t >= 4"])
    explainer = Explainer(
        lambda rows: rows.a.clip(upper=1) + rows.b, X, domain, desired=(5, None), tolerance=0
    )
    schedule = explainer.schedule({"a": 0, "b": 0, "t": 0})
    assert (schedule.periods, schedule.plan.ranges) == (4, {"a": (1, 3), "b": (4, 4)})


@pytest.mark.parametrize("seed", range(int(os.environ.get("ACBFI_SEEDS", 8))))
def test_a_checks_limit_is_where_the_policy_starts_to_hold(seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"debt": rng.uniform(0, 900, 50), "pay": rng.uniform(100, 900, 50)})
    X = X.astype({"debt": rng.choice(["float32", "float64", "int64"])})
    share, op = round(rng.uniform(0.05, 0.6), 2), rng.choice(["<", "<="])
    condition = rng.choice(
        [f"debt {op} {share} * pay", f"debt / pay {op} {share}", f"7 * debt {op} 1000 * {share}"]
    )
    explainer = Explainer(
        lambda rows: rows.pay, X, Domain(mutable=["debt"]), desired=(0, None), policy={"ours": str(condition)}
    )
    row = X[~X.eval(condition)].head(1)
    text = explainer.report(row, template="{{ checks[0].text }}").html
    figure, side, limit = re.fullmatch(
        r"Debt: ([\d.]+)\. .*debt to be (below|at most) ([\d.]+)\.", text
    ).groups()
    assert float(figure) == pytest.approx(row.debt.item(), rel=1e-3)
    assert row.assign(debt=float(limit) - 1e-4 * (side == "below") - 1e-9).eval(condition).item()
    assert not row.assign(debt=float(limit) + 1).eval(condition).item()


def test_a_long_list_of_labels_is_counted():
    X = pd.DataFrame({"job": [f"job {k}" for k in range(72)] * 2})
    explainer = Explainer(
        lambda rows: 1.0 * (rows.job != "job 0"), X, Domain(mutable=["job"]), desired=(1, None)
    )
    assert re.search(
        r"to job \d+ \(70 others also work, such as [^)]{,30}\)\.", read(explainer.report(X.head(1)))
    )
    assert len(explainer.prescribe(X.head(1)).ranges["job"]) == 71


def test_a_template_includes_the_files_beside_it(tmp_path):
    explainer, row = saver(lambda rows: rows.savings / 800), {"savings": 0, "age": 38}
    (tmp_path / "address.html").write_text("Café Bank, {{ reference }}", "utf-8")
    own = '{% extends "report.html" %}{% block footer %}{% include "address.html" %}{% endblock %}'
    (tmp_path / "report.html").write_text(own)
    page = explainer.report(row, reference="<7>", template=tmp_path / "report.html").html
    assert "Café Bank, &lt;7&gt;" in page and "What you can do" in page
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "own.html").write_text('{% include "../address.html" %}')
    with pytest.raises(TemplateNotFound):
        explainer.report(row, template=tmp_path / "inner" / "own.html")


@pytest.mark.parametrize("periods", [None, 3, 12])
def test_a_template_of_release_0_2_still_works(periods):
    template = """{{ date }} {{ id }} {{ status }} {{ met }} {{ score_name }} {{ score }} {{ needed }}
        {{ score_is_enough }} {{ failed_checks|join }} {{ picture.src }} {{ picture.alt }} {{ alternatives }}
        {% for r in reasons %}{{ [r.text, r.code, r.feature, r.value, r.direction, r.actionable] }}{% endfor %}
        {% if plan %}{{ plan.actions[0] }} {{ plan.effects }} {{ plan.score }}{% endif %}
        {% if schedule %}{{ [schedule.periods, schedule.duration, schedule.horizon, schedule.plan.actions] }}
        {{ schedule.columns|join }}{% for when, values in schedule.steps %}{{ when }}{% endfor %}{% endif %}"""
    explainer = saver(lambda rows: rows.savings / 800)
    page = explainer.report({"savings": 0, "age": 38}, periods=periods, template=template).html
    assert ("Raise savings from 0 to 800" in page) == (periods != 3)
    assert ("After 8 periods" in page) == (periods == 12)


def test_a_notebook_that_drops_the_frame_still_shows_the_words():
    report = saver(lambda rows: rows.savings / 800).report({"savings": 0, "age": 38}, reference="<b>$1 & $2")
    shown = re.sub("<iframe.*</iframe>", "", report._repr_html_())
    assert "<b>" not in shown and "font" not in shown
    assert [line.removeprefix("• ") for line in lines_of(shown)] == lines_of(report.html)


def test_an_unlabelled_boolean_reads_as_yes_or_no():
    X = pd.DataFrame({"autopay": [True, False] * 5, "late": [True] * 5 + [False] * 5})
    explainer = Explainer(
        lambda rows: 1.0 * rows.autopay,
        X,
        Domain(mutable=["autopay"]),
        desired=(1, None),
        policy={"ours": "autopay"},
    )
    page = explainer.report({"autopay": False, "late": True}).html
    assert "Change autopay from no to yes." in page and "needs autopay to be yes." in page
    assert not re.search("True|False", page)


def test_a_periods_name_may_be_plural_but_not_blank():
    explainer, row = saver(lambda rows: rows.savings / 800), {"savings": 0, "age": 38}
    assert "in 8 months, by" in explainer.report(row, periods=9, period_name="months").html
    for name in (" ", None):
        with pytest.raises(ValueError, match="period_name must be"):
            explainer.report(row, periods=9, period_name=name)


@pytest.mark.parametrize("gap", [np.nan, -9])
def test_no_plan_names_a_lever_that_has_no_value(gap):
    X = pd.DataFrame({"bmi": [*range(20, 40), gap]})
    domain = Domain(mutable=["bmi"], levers={"bmi": Lever(codes=[-9])})
    explainer = Explainer(lambda rows: 1.0 * rows.bmi.between(20, 25), X, domain, desired=(1, None))
    assert "We have no value for bmi, so" in read(explainer.report({"bmi": gap}))
    for row in ({"bmi": 30}, {"bmi": gap}):
        assert "no value" not in read(explainer.report(row, exclude=["bmi"]))
