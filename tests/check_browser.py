"""Fails if the site misbehaves in a browser: `python tests/check_browser.py _docs`.

It needs `pip install playwright`, and Chromium on the PATH.
"""

import json
import shutil
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

from playwright.sync_api import TimeoutError as Timeout
from playwright.sync_api import sync_playwright

PHONE = {"width": 390, "height": 740}
DESKTOP = {"width": 1400, "height": 900}
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PATIENCE = 20_000  # Milliseconds, as the tests may have both cores
LINKS = [  # A page, one of its headings, and one above that
    ("safeguards.html", "doubt-about-the-graph", "the-trend"),
    ("reference/api.html", "Plan.status", "Explainer.prescribe"),
    ("guides/domain_knowledge.html", "is-the-graph-wrong", "known-effects"),
]

COVERED_CODE = """() => [...document.querySelectorAll("main .code-copy-button")].some(button => {
    const code = button.parentElement.querySelector("code"), box = button.getBoundingClientRect();
    return button.checkVisibility() && box.bottom > code.getBoundingClientRect().top + 1;
})"""
# Text that spaces line up in columns, and whose lines the page has broken.
WRAPPED_TABLES = r"""() => [...document.querySelectorAll("main .cell-output pre > code")].filter(code => {
    const lines = code.textContent.trimEnd().split("\n"), range = document.createRange();
    range.selectNodeContents(code);
    const shown = new Set([...range.getClientRects()].map(box => Math.round(box.top))).size;
    return lines.filter(line => /\S {2,}\S/.test(line)).length > 1 && shown > lines.length;
}).map(code => code.textContent.trim().slice(0, 40))"""
# Scrolled to its far end, a table must still show each row's labels, and leave room for a figure.
LOST_LABELS = """() => [...document.querySelectorAll("main table.dataframe")].filter(table => {
    table.scrollLeft = table.scrollWidth;
    const frame = table.getBoundingClientRect();
    return table.scrollLeft > 0 && [...table.querySelectorAll("tbody th")].some(label => {
        const box = label.getBoundingClientRect(), before = label.previousElementSibling?.getBoundingClientRect();
        return label.rowSpan > 1 || box.left < (before?.right ?? frame.left) - 1
            || box.right > frame.left + 0.6 * frame.width;
    });
}).map(table => table.tBodies[0].rows[0].innerText.trim().slice(0, 40))"""
HEADING_SHOWS = """id => {
    const heading = document.getElementById(id).firstElementChild.getBoundingClientRect();
    const bar = document.querySelector("#quarto-header").getBoundingClientRect();
    return heading.top >= Math.max(bar.bottom, 0) - 1 && heading.top < innerHeight / 2;
}"""
FIRST_HIT_IS = """([query, anchor]) => {
    const hit = document.querySelector(".aa-Item a");
    return hit && new URL(hit.href).searchParams.get("q") === query && hit.href.endsWith(anchor);
}"""


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def page_faults(page, site, root):
    "On a phone: errors in the console, sideways scrolling, code under a copy button, and unreadable tables."
    errors = []
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    for path in sorted(site.rglob("*.html")):
        name = path.relative_to(site)
        if name.parts[0] in ("site_libs", "internals"):
            continue
        page.goto(f"{root}/{name.as_posix()}")
        if page.evaluate("document.documentElement.scrollWidth > innerWidth"):
            errors.append("the page scrolls sideways")
        if page.evaluate(COVERED_CODE):
            errors.append("a copy button covers code")
        errors += [f"a printed table wraps: {start!r}" for start in page.evaluate(WRAPPED_TABLES)]
        errors += [
            f"a scrolled table loses its row labels: {start!r}" for start in page.evaluate(LOST_LABELS)
        ]
        yield from (f"{name}: {error}" for error in errors)
        errors.clear()


def heading_shows(page, anchor):
    "Whether the heading is near the top and clear of the bar, and stays so once the bar has stopped sliding."
    try:
        page.wait_for_function(HEADING_SHOWS, arg=anchor, timeout=PATIENCE)
    except Timeout:
        return False
    page.wait_for_timeout(700)
    return page.evaluate(HEADING_SHOWS, anchor)


def link_faults(page, root):
    "A link shows its heading, from another page or from further down its own, which brings the bar back."
    for name, lower, upper in LINKS:
        page.goto(f"{root}/{name}#{lower}")
        if not heading_shows(page, lower):
            yield f"{name}#{lower}: the heading is hidden on arrival, at {page.viewport_size}"
        page.locator(f'[id="{upper}"] .anchorjs-link').first.evaluate("link => link.click()")
        if not heading_shows(page, upper):
            yield f"{name}#{upper}: the heading is hidden after a jump, at {page.viewport_size}"


def search_faults(page, root, entries):
    "Each entry is the first hit for its name, and following the last one shows its heading."
    page.goto(f"{root}/index.html")
    page.click("#quarto-search button")
    for name, anchor in entries.items():
        page.fill(".aa-Input", name)
        try:
            page.wait_for_function(FIRST_HIT_IS, arg=[name, anchor], timeout=PATIENCE)
        except Timeout:
            yield f"search: {name} isn't the first hit for itself"
    page.click(".aa-Item a")
    page.wait_for_url(f"**{anchor}")
    if not heading_shows(page, anchor[1:]):
        yield f"search: the hit for {name} doesn't lead to its heading"


def faults(site):
    index = json.loads((site / "search.json").read_text(encoding="utf-8"))
    prefix = "reference/api.html"
    entries = {e["section"]: e["href"][len(prefix) :] for e in index if e["href"].startswith(f"{prefix}#")}
    assert "Explainer.prescribe" in entries
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=site))
    Thread(target=server.serve_forever, daemon=True).start()
    root = f"http://127.0.0.1:{server.server_port}"
    with server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        yield from page_faults(browser.new_page(viewport=PHONE), site, root)
        for screen in (PHONE, DESKTOP):
            yield from link_faults(browser.new_page(viewport=screen), root)
        yield from search_faults(browser.new_page(viewport=PHONE), root, entries)
        yield from search_faults(browser.new_page(viewport=DESKTOP), root, {"Lever": entries["Lever"]})
        server.shutdown()


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]).resolve())) or None)
