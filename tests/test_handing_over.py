"""The report and the widget say what the model says, in the person's words."""

import base64
import re
from dataclasses import replace
from html import unescape
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from jinja2 import Template, UndefinedError

from acbfi import Domain, Explainer, Label, Lever

RNG = np.random.default_rng(0)
X = pd.DataFrame({"sav": RNG.integers(0, 21, 200), "amt": RNG.integers(0, 21, 200), "job": list("abcd") * 50})
X["pay"] = 2 * X.amt
LABELS = {
    "sav": Label("savings", unit="$", code="A01"),
    "amt": Label("loan size"),
    "pay": Label("monthly payment"),
    "job": Label("kind of work", categories={"a": "casual", "d": "permanent"}),
    Label.SCORE: Label("your rating"),
}
DOMAIN = Domain(
    mutable=["sav", "amt", "job"],
    levers={"sav": Lever("up", per_period=2), "amt": Lever("down")},
    formulas={"pay": "2 * amt"},
    rules=["amt >= 0.5 * before(amt)"],
    labels=LABELS,
)
ROW = {"sav": 2, "amt": 16, "job": "a", "pay": 32}
JARGON = r"optimal|infeasible|\bcost|\blever|P\(|\bsav\b|\bamt\b|before\(|complian|<=|>=|A plan exists"


def rating(rows):
    return rows.sav - rows.pay + 3 * (rows.job == "d")


def explainer_for(low=-20, domain=DOMAIN, **options):
    return Explainer(rating, X, domain, desired=(low, None), **options)


def text_of(page):
    return " ".join(unescape(re.sub(r"(?s)<style.*?</style>|<[^>]*>", "", page)).split())


def test_a_report_has_every_part_and_no_jargon(tmp_path):
    explainer = explainer_for()
    report = explainer.report(ROW, exclude=iter(["job"]))
    text = text_of(report.html)
    for part in (
        "your rating is -30. The target is at least -20",
        "Savings: $2. This is too low. (reason A01)",
        "Lower loan size from 16 to between 8 and 11",
        "move monthly payment from 32 to 22",
        "Raise savings from $2 to $12 or more",
    ):
        assert part in text
    assert not re.search(JARGON, text) and "permanent" not in text
    assert re.findall(r'(?:src|href)="(\w+):', report.html) == ["data"] and "<script" not in report.html
    assert "Now: -30. With plan 1: -20" in re.search('alt="(.*?)"', report.html)[1]
    assert "<style" not in report._repr_html_()
    report.save(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text("utf-8") == report.html


def test_reports_with_no_plan_give_no_hints():
    assert "do not need to change anything" in explainer_for(-40).report(ROW).html
    explainer = explainer_for(policy={"a reserve": "sav >= 17"})
    limits = {"exclude": ["job"], "levers": {"sav": Lever(max_change=1)}}
    assert explainer.prescribe(ROW, **limits).status == "infeasible"
    text = text_of(explainer.report(ROW, **limits).html)
    assert (
        "None of the changes" in text
        and "a reserve. Savings: $2. This check needs savings to be at least $17." in text
    )
    assert not re.search(JARGON, text) and "asking you to change kind of work" in text
    wide = pd.DataFrame(RNG.normal(size=(50, 4)))
    hopeless = Explainer(lambda rows: rows.sum(axis=1), wide, Domain(immutable=[]), desired=(99, None))
    assert "there may be some" in hopeless.report(wide.iloc[0]).html


def test_a_report_with_a_schedule():
    explainer, options = explainer_for(), {"exclude": ["amt", "job"], "period_name": "month"}
    text = text_of(explainer.report(ROW, periods=12, **options).html)
    assert "target in 5 months" in text and "After 1 month$4" in text and "After 5 months$12" in text
    assert "within 3 months" in explainer.report(ROW, periods=3, **options).html


def test_text_stays_text(tmp_path):
    odd = '<b>"A" & {{ 1 + 1 }}</b>'
    labels = LABELS | {"amt": Label(odd), "pay": Label(odd), Label.SCORE: Label(odd, unit=odd)}
    explainer = explainer_for(domain=replace(DOMAIN, labels=labels), policy={odd: "sav >= 3"})
    (tmp_path / "own.txt").write_text("{{ score_name }}")
    pages = [
        explainer.report(ROW, template=own).html for own in (None, "{{ score_name }}", tmp_path / "own.txt")
    ]
    for page in (*pages, explainer.explore(ROW).readout.value):
        assert "<b>" not in page and odd in unescape(page)
    picture = ElementTree.fromstring(base64.b64decode(re.search('base64,(.*?)"', pages[0])[1]))
    assert odd in "".join(picture.itertext())


@pytest.mark.parametrize(
    "template, error, complaint",
    [
        ("{{ scor }}", UndefinedError, "scor"),
        ("absent.html", FileNotFoundError, "absent.html"),
        (Template(""), TypeError, "template"),
    ],
)
def test_a_bad_template_is_an_error(template, error, complaint):
    explainer = explainer_for(-40)
    with pytest.raises(error, match=complaint):
        explainer.report(ROW, template=template)
