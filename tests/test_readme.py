"""The README's figures are those in the benchmarks' saved results."""

import json
import re
from pathlib import Path

import pytest

NBS = Path(__file__).parent.parent / "nbs"
NUMBER = re.compile(r"\d(?:[\d,.]*\d)?%?")


def cells(path):
    return json.loads(path.read_text(encoding="utf-8"))["cells"]


def claims():
    (results,) = (
        text for cell in cells(NBS / "index.ipynb") if "## Results" in (text := "".join(cell["source"]))
    )
    return re.findall(r"(?ms)^- (.*?)(?=^- |^$)", results.split("## Results")[1].split("\n## ")[0])


@pytest.mark.parametrize("claim", claims(), ids=lambda claim: re.search(r"\[(.*?)\]", claim)[1])
def test_each_figure_is_in_the_page_that_it_links_to(claim):
    page, words = re.search(r"(?s)\]\((.*?)\)(.*)", claim).groups()
    outputs = [output for cell in cells(NBS / page) for output in cell.get("outputs", [])]
    saved = " ".join("".join(each.get("text") or each["data"].get("text/plain", "")) for each in outputs)
    figures = set(NUMBER.findall(words))
    assert figures and not figures - set(NUMBER.findall(saved))
