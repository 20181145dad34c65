"""Fails if the rendered site has a broken link, anchor or image: `python tests/check_site.py _docs`."""

import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.links, self.ids = [], {""}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.links += [value for name, value in attrs if name in ("href", "src") and value is not None]
        self.ids |= {value for name, value in attrs if name == "id"}


def broken_links(site):
    pages = {path: Page(path) for path in site.rglob("*.html") if "site_libs" not in path.parts}
    assert pages and (site / "search.json").exists(), f"{site} holds no site"
    for path, page in pages.items():
        for link in page.links:
            url = urlsplit(link)
            if url.scheme or url.netloc:
                continue
            start = site if url.path.startswith("/") else path.parent
            target = (start / unquote(url.path).lstrip("/")).resolve() if url.path else path
            if not target.exists() or target in pages and unquote(url.fragment) not in pages[target].ids:
                yield f"{path.relative_to(site)}: {link}"


if __name__ == "__main__":
    sys.exit("\n".join(broken_links(Path(sys.argv[1]).resolve())) or None)
