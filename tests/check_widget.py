"""Fails if the widget, or a stored report, misbehaves in JupyterLab: `python tests/check_widget.py`.

It needs `pip install playwright`, the `notebooks` extra, and Chromium on the PATH.
"""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from check_browser import FLAGS
from playwright.sync_api import expect, sync_playwright

# The sign of work is only there while the search runs, so the first search waits until it has been seen.
NOTEBOOK = """
import dataclasses, pathlib, time
import nbformat
from sklearn.model_selection import train_test_split
from xgboost import XGBClassifier

import acbfi.widget
from acbfi import Explainer, Label, datasets

data = datasets.load("german_credit")
X = data.X.astype(dict.fromkeys(data.X.select_dtypes(exclude="number"), "category"))
train, test, y, _ = train_test_split(X, data.y, random_state=0)
model = XGBClassifier(n_estimators=100, max_depth=3, learning_rate=0.05, enable_categorical=True, n_jobs=1)
bank, applicant = Explainer(model.fit(train, y), train, data.domain, desired=0, threshold=0.7), test.loc[[496]]

shown = get_ipython().display_formatter.format(bank.report(applicant))[0]
cell = nbformat.v4.new_code_cell("report", outputs=[nbformat.v4.new_output("display_data", shown)])
nbformat.write(nbformat.v4.new_notebook(cells=[cell]), "stored.ipynb")

def search_once_seen(*arguments, search=acbfi.widget.best_with_locks):
    while not pathlib.Path("seen").exists():
        time.sleep(0.05)
    return search(*arguments)

acbfi.widget.best_with_locks = search_once_seen
display(bank.explore(applicant))

patients = datasets.load("diabetes")
labels = patients.domain.labels | {"bloodpressure": Label("<b>from $1 to $2</b>")}
domain = dataclasses.replace(patients.domain, labels=labels)
Explainer(lambda rows: rows.glucose, patients.X, domain, desired=(None, 120)).explore(patients.X.iloc[40])
"""
KERNEL = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
PATIENCE = 300_000  # Milliseconds. With no cache, the search has to be compiled

COLOURS = """chart => {
    let box = chart;
    while (getComputedStyle(box).backgroundColor === "rgba(0, 0, 0, 0)") box = box.parentElement;
    const opaque = [...chart.querySelectorAll("rect")].filter(each => each.getBBox().height > 30);
    const back = opaque.length ? getComputedStyle(opaque[0]).fill : getComputedStyle(box).backgroundColor;
    return [getComputedStyle(chart.querySelector("text")).fill, back];
}"""
STICKS_OUT = """widget => [...widget.querySelectorAll(".widget-readout, input, select, button, svg")].some(
    each => each.getBoundingClientRect().right > widget.getBoundingClientRect().right + 1)"""


@contextmanager
def jupyterlab(folder, source):
    "A server for `folder`, with `source` as live.ipynb and none of the user's settings. Gives that notebook's address."
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source.strip())], metadata=KERNEL)
    nbformat.write(notebook, folder / "live.ipynb")
    own = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, token = free.getsockname()[1], secrets.token_hex()
    quiet = (
        folder / ".jupyter/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
    )
    quiet.parent.mkdir(parents=True)
    quiet.write_text(json.dumps({"fetchNews": "false", "checkForUpdates": False}))
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", f"--port={port}"),
        *("--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"),
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    ]
    env = os.environ | dict.fromkeys(own, str(folder / ".jupyter")) | {"JUPYTER_TOKEN": token}
    command, log = [sys.executable, "-m", "jupyterlab", *options], folder / ".jupyter" / "log"
    with log.open("w") as file:
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=file, stderr=file)
    try:
        record = folder / ".jupyter" / f"jpserver-{server.pid}.json"
        while not (record.exists() and record.read_text().endswith("}")):
            assert server.poll() is None, log.read_text()
            time.sleep(0.1)
        yield f"{json.loads(record.read_text())['url']}lab/tree/live.ipynb?token={token}"
    finally:
        server.terminate()
        server.wait()


def execute(page, name, **arguments):
    page.evaluate(
        "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
    )


def run_notebook(page, address):
    "Run it, and wait for its first widget."
    page.goto(address)
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'",
        timeout=PATIENCE,
    )
    execute(page, "application:toggle-left-area")
    execute(page, "notebook:run-all-cells")
    widget, error = (
        page.locator(".acbfi-explore").first,
        page.locator(".jp-OutputArea").get_by_text("Traceback"),
    )
    expect(widget.or_(error).first).to_be_visible(timeout=PATIENCE)
    assert not error.count(), page.locator(".jp-Notebook").inner_text()
    return widget


def lever(widget, name):
    return widget.locator(".acbfi-lever").filter(has=widget.page.locator(".widget-label", has_text=name))


def press(row, key):
    "Move a slider, once the widgets have finished answering."
    expect(row.page.locator(".acbfi-working")).to_have_count(0)
    expect(row.locator(".slider[disabled]")).to_have_count(0)
    row.get_by_role("slider").press(key)


def start_again(widget):
    widget.get_by_role("button", name="Start again").click()
    expect(widget.get_by_role("checkbox", checked=True)).to_have_count(0)
    expect(widget).to_contain_text("isn't met yet")
    expect(widget.get_by_role("status")).to_have_count(0)


def expect_verdict(widget, mark):
    expect(widget.locator(".acbfi-verdict")).to_contain_text(mark)
    expect(widget.get_by_role("status")).to_have_count(0)
    assert re.findall("[✓✗]", widget.inner_text()) == [mark]


def ask_for_the_best(widget, notice):
    widget.get_by_role("button", name="Best plan").click()
    expect(widget).to_contain_text(notice, timeout=PATIENCE)


def check_a_plan(widget, folder):
    expect_verdict(widget, "✗")
    ask_for_the_best(widget, re.compile("Searching|compiling"))
    expect(widget.get_by_role("status")).to_be_visible()
    expect(widget.get_by_role("button", name="Best plan")).to_be_disabled()
    (folder / "seen").touch()
    expect(widget).to_contain_text("This is the cheapest plan", timeout=PATIENCE)
    expect_verdict(widget, "✓")
    steps = widget.locator("section").filter(has_text="The changes")
    assert widget.locator(".acbfi-acted").count() > 0
    for row in widget.locator(".acbfi-acted").all():
        expect(steps).to_contain_text(row.locator(".widget-label").first.inner_text(), ignore_case=True)
    expect(widget).to_contain_text("Cost is effort")


def check_a_lock(widget):
    "The graph shortens the term of a smaller loan, unless it is locked."
    amount, term = lever(widget, "loan amount"), lever(widget, "loan term")
    months = term.locator(".widget-readout")
    start_again(widget)
    press(amount, "Home")
    expect(term).to_contain_text("from 36 months · side effect")
    expect(widget.locator("section").filter(has_text="side effects")).to_contain_text(months.inner_text())
    start_again(widget)
    expect(months).to_have_text("36 months")
    term.get_by_role("checkbox").check()
    press(amount, "Home")
    expect(term).to_contain_text("now 36 months · held")
    ask_for_the_best(widget, "keeps the locks")
    expect(months).to_have_text("36 months")
    expect(widget).not_to_contain_text("Expected side effects")
    term.get_by_role("checkbox").uncheck()
    expect(widget).not_to_contain_text("keeps the locks")


def check_an_unlock(widget):
    start_again(widget)
    for lock in widget.get_by_role("checkbox").all():
        lock.check()
    ask_for_the_best(widget, "No allowed plan")
    expect_verdict(widget, "✗")
    lever(widget, "savings").get_by_role("checkbox").uncheck()
    expect(widget).not_to_contain_text("No allowed plan")


def check_too_many_actions(widget):
    start_again(widget)
    for name, key in {
        "checking": "End",
        "savings": "End",
        "loan amount": "Home",
        "loan term": "Home",
    }.items():
        press(lever(widget, name), key)
        expect(lever(widget, name)).to_contain_text("changed")
    expect(widget).to_contain_text("That is 4 actions")
    expect_verdict(widget, "✗")


def check_the_ranges(widget):
    "Glucose may only be lowered, and falls with BMI. So each narrows the other's slider, whose ends must follow."
    glucose, bmi = lever(widget, "blood glucose"), lever(widget, "BMI")
    press(bmi, "Home")
    expect(glucose).to_contain_text("side effect")
    followed = glucose.locator(".widget-readout").inner_text()
    press(glucose, "Home")
    expect(widget).to_contain_text("to 70 mg/dL")
    press(glucose, "End")
    expect(glucose).to_contain_text("side effect")
    expect(glucose.locator(".widget-readout")).to_have_text(followed)
    start_again(widget)
    expect(glucose.locator(".widget-readout")).to_have_text("180 mg/dL")
    glucose.get_by_role("checkbox").check()
    expect(bmi).to_contain_text("limited by the lock on blood glucose")
    glucose.get_by_role("checkbox").uncheck()
    expect(bmi).not_to_contain_text("limited")
    expect(bmi.locator(".widget-readout")).to_have_text("34.0")
    press(bmi, "Home")
    expect(widget).to_contain_text("Lower BMI from 34.0 to 18.5.")


def check_that_text_stays_text(widget):
    "Neither HTML nor a formula, in a control, the side effects or the cost."
    expect(widget.get_by_text("<b>from $1 to $2</b>")).to_have_count(3)
    expect(widget.locator("b, mjx-container")).to_have_count(0)


def check_a_stored_report(page):
    "Its notebook isn't signed, so JupyterLab strips whatever it doesn't trust."
    execute(page, "docmanager:open", path="stored.ipynb", kernelPreference={"shouldStart": False})
    stored = page.locator(".jp-NotebookPanel").filter(has_not=page.locator(".acbfi-explore"))
    output = stored.locator(".jp-OutputArea").first
    expect(output.get_by_text("guarantor").first).to_be_visible()
    expect(output).to_contain_text("loan term", ignore_case=True)
    assert not page.evaluate("jupyterapp.shell.currentWidget.model.cells.get(0).trusted")


def check_the_looks(page, widget):
    for theme, dark in (("JupyterLab Light", False), ("JupyterLab Dark", True)):
        execute(page, "apputils:change-theme", theme=theme)
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", theme)
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        colours = widget.locator("svg").evaluate(COLOURS)
        ink, paper = (sum(map(int, re.findall(r"\d+", colour)[:3])) / 3 for colour in colours)
        assert (ink - paper) * (1 if dark else -1) > 128, f"the chart has {colours} in {theme}"
    page.set_viewport_size({"width": 480, "height": 900})
    page.wait_for_function("document.querySelector('.acbfi-explore').offsetWidth < 480")
    assert not widget.evaluate(STICKS_OUT), "the widget doesn't fit a narrow pane"


def main():
    expect.set_options(timeout=30_000)
    with (
        TemporaryDirectory() as name,
        jupyterlab(Path(name), NOTEBOOK) as address,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        page = browser.new_page(viewport={"width": 1200, "height": 1600})
        widget = run_notebook(page, address)
        check_a_plan(widget, Path(name))
        check_a_lock(widget)
        check_an_unlock(widget)
        check_too_many_actions(widget)
        check_the_ranges(page.locator(".acbfi-explore").nth(1))
        check_that_text_stays_text(page.locator(".acbfi-explore").nth(1))
        check_the_looks(page, widget)
        check_a_stored_report(page)
        browser.close()


if __name__ == "__main__":
    main()
