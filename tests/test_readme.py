"""Each of the README's results is the figure that its benchmark saved, in one table cell or one place in a sentence."""

import json
import re
from pathlib import Path

import pytest

NBS = Path(__file__).parent.parent / "nbs"
NUMBER = r"\d(?:[\d,.]*\d)?%?"
IN_WORDS = {"Every": "100.0%"}


def cells(page):
    return json.loads((NBS / page).read_text(encoding="utf-8"))["cells"]


def figures_at(phrase, text):
    """What stands at each `#` of `phrase`, which must be in `text` exactly once. A `*` is any figure."""
    pattern = re.escape(phrase).replace(r"\#", f"({NUMBER}|{'|'.join(IN_WORDS)})").replace(r"\*", NUMBER)
    found = list(re.finditer(pattern, text))
    assert len(found) == 1, f"{phrase!r} is there {len(found)} times"
    return found[0]


class Benchmark:
    """A page's saved outputs."""

    def __init__(self, page):
        outputs = [output for cell in cells(page) for output in cell.get("outputs", [])]
        self.text = "".join("".join(output.get("text", "")) for output in outputs)
        self.tables = [
            [re.findall(r"<t[hd]\b.*?>(.*?)</t[hd]>", row) for row in html.split("</tr>")[:-1]]
            for output in outputs
            if "<table" in (html := "".join(output.get("data", {}).get("text/html", "")))
        ]

    def printed(self, phrase):
        return list(figures_at(phrase, self.text).groups())

    def count_rows(self, column):
        (table,) = (table for table in self.tables if column in table[0])
        return sum(any(line[1:]) for line in table[1:])

    def cell(self, row, column):
        (value,) = (
            line[header.index(column)]
            for header, *lines in self.tables
            for line in lines
            if column in header and line[0] == row
        )
        return value


def validity(page):
    return {
        "# of default plans work when carried out, at # times": page.printed(
            "# of plans are valid, at # times"
        ),
        "no safeguards, # do": page.printed("no safeguards, # are"),
    }


def safeguards(page):
    harm = page.printed("# of actions are harmful, against # of the bare")
    fails = page.printed("# of plans fail an overshoot without saying so, against #.")
    return {
        "# of the bare optimum's actions raise it, and # of the default's": harm[::-1],
        "# of bare plans fail if overshot a little, and # by default": fails[::-1],
        "takes # times the cost and # times as long": page.printed("cost # times as much, and take # times"),
    }


def speed(page):
    waits = sorted(re.findall(r"and (\d+) s more the first time", page.text), key=int)
    return {
        "median of # cases, # times the rows per second": page.printed(
            "median of # cases, acbfi answers # times"
        ),
        "at # lower cost": page.printed("have # lower cost"),
        "safeguards the median is #": page.printed("safeguards it is # times"),
        "least is #": page.printed("The least is #, and"),
        "about # ms in a batch": page.printed("# ms a person"),
        "takes # to # seconds": [waits[0], waits[-1]],
    }


def models(page):
    return {
        "across # families": [str(page.count_rows("beaten"))],
        "# of # answers are proved": page.printed("# of # answers are proved"),
    }


def rules(page):
    stated, unstated, broken = "with the formula and rules", "with the formula", "that break a rule"
    return {
        "# of # plans break a rule": [page.cell(stated, broken), page.cell(stated, "plans")],
        "against # when the rules aren't stated": [page.cell(unstated, broken)],
        "# answer is proved": page.printed("With the formula and rules, # of * answers are proved"),
    }


def cost(page):
    return {
        "plans cost # of": page.cell("Mean cost over igbs's", "max_levers=5").split()[:1],
        "# of answers are proved": [page.cell("Proved", "max_levers=5")],
    }


def durability(page):
    return {
        "# survive refitting": page.printed("survive a refit, against # without"),
        "# with challengers, at # times the cost": page.printed(
            "With challengers, # of plans survive a refit, against * without, at # times the cost"
        ),
    }


def schedules(page):
    return {"takes # times as long to find": page.printed("takes # times as long as one plan at the median")}


def scale(page):
    return {
        "# declined loans": page.printed("# plans: "),
        "in # seconds": page.printed("One worker: # s"),
        "# with two workers": page.printed("Two workers, on * cores: # s"),
        "takes # without safeguards": page.printed("without safeguards: # s"),
    }


# For each claim, the phrases that hold its figures, and where its page gives them.
SOURCES = {
    "True validity": validity,
    "Safeguards": safeguards,
    "Speed": speed,
    "Models": models,
    "Rules": rules,
    "Cost": cost,
    "Plans that hold up": durability,
    "Schedules": schedules,
    "Scale": scale,
}


def claims():
    """The linked page and the words of each point under Results, by its title."""
    index = "\n".join("".join(cell["source"]) for cell in cells("index.ipynb"))
    results = index.split("## Results")[1].split("\n## ")[0]
    points = [" ".join(point.split()) for point in re.findall(r"(?ms)^- (.*?)(?=^- |^$)", results)]
    parts = [re.search(r"\[(.*?)\]\((.*?)\)(.*)", point).groups() for point in points]
    return {title: (page, words) for title, page, words in parts}


def test_every_claim_has_a_source():
    assert claims().keys() == SOURCES.keys()


@pytest.mark.parametrize("title", SOURCES)
def test_each_figure_is_the_one_that_was_measured(title):
    page, words = claims()[title]
    for phrase, measured in SOURCES[title](Benchmark(page)).items():
        found = figures_at(phrase, words)
        claimed = [IN_WORDS.get(figure, figure).replace(",", "") for figure in found.groups()]
        assert claimed == [figure.replace(",", "") for figure in measured], phrase
        words = words.replace(found[0], phrase)
    assert not re.findall(NUMBER, words), "a figure has no source"
