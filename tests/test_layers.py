"The package's imports, read from its source, go one way: down the layers."

import ast
import subprocess
import sys
from pathlib import Path

import networkx as nx

import acbfi

# Lowest first. A module may import from its own layer and from earlier ones.
LAYERS = [
    *("_util", "expressions", "domain", "table", "models", "scm"),
    *("cbfi", "conditions", "trends", "problem", "provenance", "diagnosis", "search"),
    *("plans", "schedule", "report", "widget", "suggest", "explainer"),
    *("datasets", "evaluation", "plots", "__init__", "__main__", "_website"),
]


def import_graph(package):
    "An edge from each module to each that it imports, even inside a function or for type checking alone."
    files = {path.relative_to(package.parent): path for path in package.rglob("*.py")}
    names = {file: ".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in files}
    graph = nx.DiGraph()
    graph.add_nodes_from(name for file, name in names.items() if file.stem != "_modidx")
    for file, path in files.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            imported = []
            if isinstance(node, ast.Import):
                imported = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = file.parts[: -node.level] if node.level else ()
                source = ".".join([*base, *filter(None, [node.module])])
                members = [f"{source}.{alias.name}" for alias in node.names]
                imported = [member if member in graph else source for member in members]
            graph.add_edges_from((names[file], other) for other in imported if other in graph)
    return graph


def layer_of(module):
    return module.split(".")[1] if "." in module else "__init__"


GRAPH = import_graph(Path(acbfi.__file__).parent)


def test_every_kind_of_import_is_seen(tmp_path):
    sources = {
        "__init__.py": "",
        "a.py": "def f():\n    from .sub import b",
        "sub/__init__.py": "import numpy, pack.a",
        "sub/b.py": "if TYPE_CHECKING:\n    from ..a import f\nfrom pack.sub import g",
    }
    (tmp_path / "pack/sub").mkdir(parents=True)
    for name, source in sources.items():
        (tmp_path / "pack" / name).write_text(source)
    assert set(import_graph(tmp_path / "pack").edges) == {
        ("pack.a", "pack.sub.b"),
        ("pack.sub", "pack.a"),
        ("pack.sub.b", "pack.a"),
        ("pack.sub.b", "pack.sub"),
    }


def test_there_is_no_cycle():
    assert not nx.is_empty(GRAPH)
    assert nx.is_directed_acyclic_graph(GRAPH), nx.find_cycle(GRAPH)


def test_imports_go_down_the_layers():
    assert set(map(layer_of, GRAPH)) == set(LAYERS), "Give each package or top module a place in LAYERS."
    upward = [(a, b) for a, b in GRAPH.edges if LAYERS.index(layer_of(a)) < LAYERS.index(layer_of(b))]
    assert not upward


def test_suggest_needs_only_domain_and_loads_networkx_on_use():
    program = """
import sys
from acbfi import Domain
assert "networkx" not in sys.modules
import pandas as pd
draft = Domain.suggest(pd.DataFrame({"colour_red": [0, 1] * 50, "colour_blue": [1, 0] * 50}))
assert isinstance(draft, Domain) and list(draft.one_hot) == ["colour"]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
