"""Fails if the rendered site has a fault that its files show: `python tests/check_site.py _docs`."""

import json
import re
import sys
from collections import defaultdict
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

NBS = Path(__file__).parent.parent / "nbs"
FETCHED = {"script": "src", "link": "href", "img": "src", "iframe": "src"}
READ_AS_TEXT = {"title", "td", "th", "math", "span"}


class Page(HTMLParser):
    "A page's links, ids and title, and the faults that it shows on its own."

    def __init__(self, path):
        super().__init__()
        self.links, self.ids, self.faults, self.title, self.open = [], {""}, [], "", []
        self.html = path.read_text(encoding="utf-8")
        self.feed(self.html)

    def handle_starttag(self, tag, attrs):
        attrs = {name: value or "" for name, value in attrs}
        self.links += [attrs[name] for name in ("href", "src") if name in attrs]
        self.ids.add(attrs.get("id", ""))
        if urlsplit(attrs.get(FETCHED.get(tag), "")).netloc and attrs.get("rel") != "canonical":
            self.faults.append(f"needs another host: {attrs[FETCHED[tag]]}")
        if tag == "img" and not attrs.get("alt", "").strip():
            self.faults.append(f"{attrs['src'][:60]} has no alt text: put `#| fig-alt: ...` in its cell")
        if tag in READ_AS_TEXT:
            self.open.append((tag, attrs.get("class", "").split(), []))

    def handle_data(self, data):
        for _, _, parts in self.open:
            parts.append(data)

    def handle_endtag(self, tag):
        if not self.open or self.open[-1][0] != tag:
            return
        _, classes, parts = self.open.pop()
        text = "".join(parts).strip()
        if tag == "title":
            self.title = self.title or text
        elif tag in ("td", "th") and text.endswith("...") and re.search(r"(^|\w)\W?\.\.\.$", text):
            self.faults.append(f"a table cell is cut off: {text!r}")
        elif tag == "math" and re.search(r"\\(overline|bar)\b", text):
            self.faults.append(
                "a bar in a formula renders as a tick, or not at all: write a mean as E_z[...]"
            )
        elif "math" in classes:
            self.faults.append(f"a formula didn't render: {text[:60]!r}")


def page_faults(site, path, page):
    yield from dict.fromkeys(page.faults)
    name = path.relative_to(site)
    if "cell-output-error" in page.html or "cell-output-stderr" in page.html:
        yield "a saved output holds an error or a warning"
    if page.html.count('class="img-fluid') > page.html.count('class="lightbox"'):
        yield "a figure can't be enlarged"
    if not re.search(rf'href="[./]*{re.escape(name.as_posix())}" class="sidebar-item-text', page.html):
        yield "not in the sidebar: add its folder to nbs/sidebar.yml"


def broken_links(site, path, pages):
    for link in pages[path].links:
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        start = site if url.path.startswith("/") else path.parent
        target = (start / unquote(url.path).lstrip("/")).resolve() if url.path else path
        if not target.exists() or target in pages and unquote(url.fragment) not in pages[target].ids:
            yield f"broken link: {link}"


def shared_titles(site, pages):
    titled = defaultdict(list)
    for path, page in pages.items():
        titled[page.title].append(path.relative_to(site).as_posix())
    return [
        f"{' and '.join(paths)} share the title {title!r}" for title, paths in titled.items() if paths[1:]
    ]


def page_of(site, notebook):
    "nbdev drops the number from a notebook's name."
    return site / notebook.relative_to(NBS).parent / (re.sub(r"^\d+[a-z]?_", "", notebook.stem) + ".html")


def method_faults(site, pages):
    '"Next" leads from the start through the method to the case studies, and exported code is folded.'
    method = sorted(NBS.glob("0*.ipynb"))
    route = [page_of(site, notebook) for notebook in [*method, *sorted(NBS.glob("case_studies/*.ipynb"))]]
    for here, following in zip(route, route[1:], strict=False):
        link = re.search(r'nav-page-next">\s*<a href="([^"]*)"', pages[here].html)
        if not link or (here.parent / link[1]).resolve() != following:
            yield f'{here.name}: "Next" should lead to {following.name}'
    for notebook in method:
        if (
            "#| export" in notebook.read_text("utf-8")
            and "code-fold" not in pages[page_of(site, notebook)].html
        ):
            yield f"{notebook.name}: its exported code isn't folded. Is doc_procs set in pyproject.toml?"


def names_without_entry(site):
    "The public names that search can't lead to."
    import acbfi
    from acbfi import datasets, evaluation, plots

    names = [name for name in acbfi.__all__ if name != "datasets"]
    for module in (datasets, evaluation, plots):
        names += [f"{module.__name__.removeprefix('acbfi.')}.{name}" for name in module.__all__]
    index = json.loads((site / "search.json").read_text(encoding="utf-8"))
    entries = {entry["section"] for entry in index if entry["href"].startswith("reference/api.html#")}
    return [
        f"{name} has no API entry: run reference/01_api and save it" for name in names if name not in entries
    ]


def faults(site):
    pages = {path: Page(path) for path in sorted(site.rglob("*.html")) if "site_libs" not in path.parts}
    assert pages and (site / "search.json").exists(), f"{site} holds no site"
    for path, page in pages.items():
        for fault in [*page_faults(site, path, page), *broken_links(site, path, pages)]:
            yield f"{path.relative_to(site)}: {fault}"
    for sheet in site.rglob("*.css"):
        if re.search(r"""(@import\s*|url\()["']?(https?:)?//""", sheet.read_text(encoding="utf-8")):
            yield f"{sheet.relative_to(site)} needs another host"
    yield from shared_titles(site, pages)
    yield from method_faults(site, pages)
    yield from names_without_entry(site)


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]).resolve())) or None)
