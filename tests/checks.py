"""What the tests of PyTorch, ONNX and survival models share."""

import pickle

import numpy as np
import pandas as pd

from acbfi import Domain, Explainer, Lever, Plans

rng = np.random.default_rng(0)
X = pd.DataFrame({"pay": rng.integers(0, 41, 300), "debt": rng.integers(0, 31, 300) / 10})
X["age"] = rng.integers(20, 70, 300)
SIGNAL = X.pay / 10 - X.debt + np.sin(X.age / 9) + rng.normal(size=300) / 2
Y = (np.median(SIGNAL) < SIGNAL) * 1
DOMAIN = Domain(mutable=["pay", "debt"], levers={"pay": Lever(step=1), "debt": Lever(step=0.1)})
_GRID = pd.DataFrame([(pay, debt / 10) for pay in range(41) for debt in range(31)], columns=["pay", "debt"])


def explain(model, background=X, **options):
    return Explainer(model, background, DOMAIN, safeguards=False, **options)


def check_plans(explainer, meets, background=X, search="exact", people=3):
    """The plans are the cheapest of all the rows that `meets`, which asks the model itself, accepts."""
    assert f"Search: {search}" in repr(explainer), repr(explainer)
    rows = background[~np.asarray(meets(background))][:people]
    plans, scales = explainer.prescribe_many(rows), explainer.features.scale[["pay", "debt"]].astype(float)
    assert len(rows) == people
    for i, plan in enumerate(plans):
        every = rows.iloc[[i] * len(_GRID)].reset_index(drop=True).assign(**_GRID).astype(background.dtypes)
        moves = (every[["pay", "debt"]] - rows[["pay", "debt"]].iloc[i]).abs().astype(float)
        totals = (moves / scales + 0.5 * (moves > 0)).sum(axis=1)[np.asarray(meets(every))]
        assert plan.status == ("optimal" if len(totals) else "infeasible")
        if len(totals):
            assert np.isclose(plan.cost + 0.5 * len(plan.actions), totals.min())
            assert np.asarray(meets(plan.counterfactual)).all()
    return plans


def check_kept(explainer, plans, folder):
    """Stored plans verify against an explainer that has been through a pickle, as a worker's has."""
    plans.save(folder / "plans.jsonl")
    stored, other = Plans.load(folder / "plans.jsonl"), pickle.loads(pickle.dumps(explainer))
    table = other.verify(stored)
    assert table.holds.equals(table.held) and table.held.any() and (table.mismatch == "").all()
    assert table.model_changed.eq(False).all(skipna=False)
    return stored
