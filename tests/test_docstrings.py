"""Every public name has a docstring that matches its code, since `help()` and the site show nothing else."""

import dataclasses
import doctest
import inspect

import pytest

import acbfi
from acbfi._website.reference import INTERNAL, PUBLIC, RESULTS, TOP_LEVEL, parameters, parsed

DOCUMENTED = {name: thing for name, thing in PUBLIC.items() if not isinstance(thing, str)}


def faults(thing):
    doc = parsed(thing)
    if not doc.short_description or doc.short_description.startswith(f"{getattr(thing, '__name__', '')}("):
        yield "no summary"  # a dataclass with no docstring gets its signature
    if doc.long_description and not doc.blank_after_short_description:
        yield "the summary takes more than a line"
    described = [each.arg_name for each in doc.params if each.args[0] == "param"]
    expected = [each.name for each in parameters(thing) or []]
    if described != expected:
        yield f"describes {described}, but takes {expected}"
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        returns = inspect.signature(thing).return_annotation not in (None, "None")
        if returns != bool(doc.many_returns):
            yield "no Returns section" if returns else "a Returns section, but no result"
    for each in (*doc.params, *doc.many_returns, *doc.raises):
        if not each.description:
            yield f"no text for {each.args[-1]}"


@pytest.mark.parametrize("name", DOCUMENTED)
def test_docstring_matches_signature(name):
    assert not list(faults(DOCUMENTED[name]))


def test_faults_are_noticed():
    def scale(x, factor) -> float:
        """Multiply.

        Parameters
        ----------
        x
        by
            The factor.
        """

    assert list(faults(scale)) == [
        "describes ['x', 'by'], but takes ['x', 'factor']",
        "no Returns section",
        "no text for x",
    ]
    assert list(faults(dataclasses.make_dataclass("Bare", []))) == ["no summary"]


@pytest.mark.parametrize("cls", list(filter(dataclasses.is_dataclass, RESULTS)), ids=lambda cls: cls.__name__)
def test_a_results_fields_are_its_attributes(cls):
    fields = {field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")}
    described = {each.arg_name for each in parsed(cls).params if each.args[0] == "attribute"}
    assert described == fields - set(INTERNAL.get(cls.__name__, []))


def test_no_public_member_is_inherited_unseen():
    for cls in filter(inspect.isclass, TOP_LEVEL.values()):
        assert not [base for base in cls.__mro__[1:] if base.__module__.startswith("acbfi")], cls


# Registering a backend would outlast the test.
WITH_EXAMPLES = [
    name
    for name, thing in DOCUMENTED.items()
    if ">>>" in (thing.__doc__ or "") and name != "register_backend"
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_examples_run(name):
    names = {each: getattr(acbfi, each) for each in acbfi.__all__}
    examples = doctest.DocTestParser().get_doctest(inspect.getdoc(DOCUMENTED[name]), names, name, None, 0)
    assert not doctest.DocTestRunner().run(examples).failed
