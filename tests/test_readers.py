"""Each family's fast copy is the real model, its requirements are sound, and its plans are the best."""

import os
import pickle

import numpy as np
import pandas as pd
import pytest
from families import FAMILIES
from test_exactness import check_against_brute_force, make_world

from acbfi import Explainer
from acbfi._util.programs import bounds, compile_terms
from acbfi._util.terms import reading

SEEDS = range(int(os.environ.get("ACBFI_SEEDS", 3)))


def surely(copy, X):
    """Which rows the copy's requirements surely accept, and which they surely refuse."""
    accepted, refused = np.ones(len(X), bool), np.zeros(len(X), bool)
    for requirement in copy.requirements:
        margins = requirement.term.inputs()
        program = compile_terms([requirement.term.substituted(lambda key: reading(margins.index(key)))])  # noqa: B023
        centres = np.column_stack([margin(X) for margin in margins])
        tolerances = np.array([margin.tolerance for margin in margins])
        least, most = bounds(program, centres - tolerances, centres + tolerances)
        accepted &= least[:, 0] >= requirement.accept_from
        refused |= most[:, 0] < requirement.reject_below
    return accepted, refused


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, seed):
    rng = np.random.default_rng([seed, *family.encode()])
    world, domain, y = make_world(rng, seed % 2 == 0)[:3]
    text = [name for name in world.X if not pd.api.types.is_numeric_dtype(world.X[name])]
    model, goal, meets = FAMILIES[family](rng, world.X, y, text)
    explainer = Explainer(model, world.X, domain, **goal, max_levers=2, lever_penalty=0.1)
    assert "Search: exact" in repr(explainer), repr(explainer)

    problem = explainer._problem
    (copy,), X = problem.copies, rng.permuted(np.tile(problem.sample, (4, 1)), axis=0)
    met, (accepted, refused) = meets(problem.schema.frame(X)), surely(copy, X)
    assert copy.knows(problem.schema, X).all() and met[accepted].all() and not met[refused].any()
    assert (accepted | refused).mean() > (0.95 if family == "isotonic_plateau" else 0.4)  # the rest are ties
    assert np.allclose(copy.judge(X).score, problem.judge(X).score, atol=1e-4)
    if family != "statsmodels_formula":  # patsy's formulas can't be pickled
        assert np.array_equal(pickle.loads(pickle.dumps(copy)).judge(X).met, copy.judge(X).met)
    check_against_brute_force(world, explainer, meets, 2, 0.1, people=3)
