"""What the pitfall tests ask of every plan."""

import pytest

methods = pytest.mark.parametrize("method", ["auto", "igbs"])


def prescribe(explainer, row, method, desired=1, exact=True):
    """A plan that the real model accepts, proved cheapest wherever the exact search should apply."""
    plan = explainer.prescribe(row, method)
    assert plan.status == ("optimal" if exact and method == "auto" else "found"), f"{explainer!r}\n{plan}"
    assert explainer.model.predict(plan.counterfactual)[0] == desired
    return plan


def same(a, b):
    return (a.status, a.actions, a.downstream, repr(a.cost)) == (
        b.status,
        b.actions,
        b.downstream,
        repr(b.cost),
    )
