"""What a reader sees of a page, and what they have installed. `python tests/pages.py PAGE` prints its open code."""

import json
import re
import sys
from configparser import ConfigParser, ExtendedInterpolation
from enum import IntEnum
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

NBS = Path(__file__).parent.parent / "nbs"
PAGES = sorted(
    path for folder in (".", "guides", "case_studies", "reference") for path in (NBS / folder).glob("*.ipynb")
)


class Depth(IntEnum):
    "How far out of sight a cell is. It may use only the names that cells no deeper than itself have set."

    OPEN = 0
    FOLDED = 1
    UNSEEN = 2  # hidden, or the library's own source


def depth_of(source):
    directives = re.match(r"(#\|.*\n?)*", source)[0]
    if re.search(r"\| *(export|hide|default_exp|echo: false|include: false)", directives):
        return Depth.UNSEEN
    return Depth.FOLDED if "code-fold" in directives else Depth.OPEN


def sources(path, kind):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == kind]


def script(path, depth=Depth.OPEN):
    "The page's code down to `depth`, as a reader would copy it."
    return "\n\n".join(source for source in sources(path, "code") if depth_of(source) <= depth)


@cache
def _settings():
    settings = ConfigParser(interpolation=ExtendedInterpolation())
    settings.read(NBS.parent / "settings.ini", encoding="utf-8")
    return settings


def requirements(path):
    "What the reader has: acbfi's own requirements, and whatever the page's prose says to `pip install`."
    listed = _settings()["requirements"]["core"].split()
    for command in re.findall(r"`pip install ([^`\n]*)`", "\n".join(sources(path, "markdown"))):
        for word in command.replace('"', "").split():
            if extras := re.fullmatch(r"\.\[(.*)]", word):
                listed += [
                    each for name in extras[1].split(",") for each in _settings()["extras"][name].split()
                ]
            elif word[0].isalpha():
                listed.append(word)
    return listed


def _with_dependencies(listed):
    "The names of these distributions, and of all that pip installs with them."
    pending, seen = [Requirement(each) for each in listed], set()
    while pending:
        wanted = pending.pop()
        for extra in {"", *wanted.extras}:
            if (key := (canonicalize_name(wanted.name), extra)) not in seen:
                seen.add(key)
                pending += [n for n in _needs(key[0]) if not n.marker or n.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


@cache
def _needs(name):
    try:
        return [Requirement(each) for each in metadata.requires(name) or ()]
    except metadata.PackageNotFoundError:
        return []


_providers = cache(metadata.packages_distributions)


def lacking(path):
    "The top-level modules that are installed here, but not for someone who follows the page."
    installed = _with_dependencies(requirements(path)) | {"acbfi"}
    return {
        module
        for module, providers in _providers().items()
        if installed.isdisjoint(map(canonicalize_name, providers)) and module not in sys.stdlib_module_names
    }


if __name__ == "__main__":
    print(script(Path(sys.argv[1])))
