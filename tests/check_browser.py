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

PHONE = {"width": 375, "height": 740}
DESKTOP = {"width": 1400, "height": 900}
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]

COVERED_CODE = """() => [...document.querySelectorAll("main .code-copy-button")].some(button => {
    const code = button.parentElement.querySelector("code"), box = button.getBoundingClientRect();
    return button.checkVisibility() && box.bottom > code.getBoundingClientRect().top + 1;
})"""
FIRST_HIT_IS = """([query, anchor]) => {
    const hit = document.querySelector(".aa-Item a");
    return hit && new URL(hit.href).searchParams.get("q") === query && hit.href.endsWith(anchor);
}"""


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def page_faults(page, site, root):
    "On a phone: errors in the console, sideways scrolling, and code under a copy button."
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
        yield from (f"{name}: {error}" for error in errors)
        errors.clear()


def search_faults(page, root, entries):
    "Each entry is the first hit for its name, and following the last one shows its heading."
    page.goto(f"{root}/index.html")
    page.click("#quarto-search button")
    for name, anchor in entries.items():
        page.fill(".aa-Input", name)
        try:
            page.wait_for_function(FIRST_HIT_IS, arg=[name, anchor], timeout=5000)
        except Timeout:
            yield f"search: {name} isn't the first hit for itself"
    page.click(".aa-Item a")
    page.wait_for_url(f"**{anchor}")
    page.wait_for_timeout(1000)  # for the scroll to end
    if not 0 <= page.locator(f'[id="{anchor[1:]}"] > h2').bounding_box()["y"] < page.viewport_size["height"]:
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
        yield from search_faults(browser.new_page(viewport=PHONE), root, entries)
        yield from search_faults(browser.new_page(viewport=DESKTOP), root, {"Lever": entries["Lever"]})
        server.shutdown()


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]).resolve())) or None)
