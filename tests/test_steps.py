"""Proofs behind preprocessing steps, against the real model on every value of a wide grid."""

import itertools
import warnings

import category_encoders as ce
import numpy as np
import pandas as pd
import pytest
from feature_engine import creation, discretisation, encoding, imputation, outliers, selection, transformation
from feature_engine.wrappers import SklearnTransformerWrapper
from optbinning import BinningProcess
from sklearn import preprocessing as sk
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA, IncrementalPCA, TruncatedSVD
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

from acbfi import Domain, Explainer, Lever
from acbfi.models.compiled.parsed import NotCovered
from acbfi.models.compiled.smooth import column_inputs
from acbfi.models.preprocessing.pipeline import preprocessing_of

pytestmark = pytest.mark.filterwarnings("ignore")

rng = np.random.default_rng(0)
N, PENALTY, CONTINUOUS = 300, 0.25, np.empty(0)
DATA = pd.DataFrame(
    {
        "pay": rng.uniform(1, 40, N).round(1),
        "hours": rng.choice(np.setdiff1d(np.arange(1, 30), [7, 13, 14]), N),
        "job": rng.choice(["cook", "nurse", "pilot", "clerk"], N, p=[0.5, 0.3, 0.17, 0.03]),
    }
)
SCORE = np.sin(DATA.pay / 6) + DATA.pay / 20 + np.cos(DATA.hours / 3) + (DATA.job == "nurse")
GOOD = (SCORE + rng.normal(0, 0.5, N) > SCORE.median()).astype(int)
NUMBERS = ["pay", "hours"]
FINALS = {"tree": DecisionTreeRegressor(max_depth=6, random_state=0), "linear": LinearRegression()}


def on_numbers(*steps, **options):
    labels = sk.OneHotEncoder(handle_unknown="ignore")
    return [make_column_transformer((make_pipeline(*steps), NUMBERS), (labels, ["job"]), **options)]


def engine(*steps):
    return [*steps, encoding.OneHotEncoder(variables=["job"])]


def binned(metric, **options):
    each = {
        name: {"metric": metric, "metric_special": "empirical", "metric_missing": "empirical"}
        for name in DATA
    }
    codes = {"none": 5, "odd": [-9, 20.5]}
    return BinningProcess(
        list(DATA), max_n_prebins=6, special_codes=codes, binning_transform_params=each, **options
    )


def bins(**options):
    return sk.KBinsDiscretizer(4, strategy="uniform", **options)


# Constant or straight between edges, so that a linear model too is understood at any number.
EVERYWHERE = {
    "scaled": on_numbers(sk.RobustScaler()),
    "bins": on_numbers(bins()),
    "float32 bins": on_numbers(bins(dtype=np.float32)),
    "bins behind a scaler": on_numbers(sk.StandardScaler(), bins()),
    "bins behind a power": on_numbers(sk.PowerTransformer(), bins(encode="ordinal"), sk.OneHotEncoder()),
    "sentinel": on_numbers(SimpleImputer(missing_values=5, add_indicator=True), sk.StandardScaler()),
    "line and threshold": on_numbers(make_union(sk.MaxAbsScaler(), sk.Binarizer(threshold=12.3))),
    "woe": [binned("woe")],
    "event rates, selected": [
        binned("event_rate", selection_criteria={"iv": {"strategy": "highest", "top": 2}})
    ],
    "bin indices": [binned("indices"), sk.StandardScaler()],
    "bin names": [binned("bins"), sk.OneHotEncoder(handle_unknown="ignore")],
    "equal widths, encoded": [
        discretisation.EqualWidthDiscretiser(bins=4, return_object=True),
        encoding.MeanEncoder(unseen="encode"),
    ],
    "tree bins": engine(
        discretisation.DecisionTreeDiscretiser(regression=False, cv=2, param_grid={"max_depth": [2]})
    ),
    "wrapped, dropped": engine(
        imputation.MeanMedianImputer(),
        SklearnTransformerWrapper(sk.StandardScaler(), NUMBERS),
        selection.DropFeatures(["hours"]),
    ),
    "rare labels": [encoding.RareLabelEncoder(n_categories=2), encoding.WoEEncoder()],
    **{
        name: [getattr(ce, f"{name}Encoder")(cols=["job"])]
        for name in ("OneHot", "Helmert", "Count", "CatBoost", "WOE", "RankHot", "Summary", "MultiHot")
    },
}
# Curved or clipped, or defined only for some numbers.
IN_PART = {
    "clipped": on_numbers(sk.MinMaxScaler(clip=True)),
    "logs": on_numbers(sk.FunctionTransformer(np.log), sk.StandardScaler()),
    "sparse quantiles": [
        *on_numbers("passthrough", sparse_threshold=1),
        sk.QuantileTransformer(n_quantiles=20, output_distribution="normal"),
    ],
    "ordinal numbers": [sk.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)],
    "capped": engine(outliers.Winsorizer("quantiles", "both", 0.1, add_indicators=True)),
    "capped logs": engine(
        transformation.LogCpTransformer(C=3), outliers.Winsorizer("quantiles", "both", 0.1)
    ),
    "squares": engine(transformation.PowerTransformer(exp=2)),
    "reciprocals": engine(transformation.ReciprocalTransformer()),
    "box-cox": engine(transformation.BoxCoxTransformer()),
    "binary numbers": [ce.BinaryEncoder(cols=["hours", "job"])],
    "target numbers": [ce.TargetEncoder(cols=["hours", "job"])],
}


def explained(steps, final, X=DATA, among=None, **levers):
    """An explainer whose goal is a high score for `X`, or `among` other rows, with the steps fitted to two classes."""
    steps, columns = [clone(step) for step in steps], X
    for step in steps:
        columns = step.fit(columns, GOOD).transform(columns)
    model = make_pipeline(*steps, clone(final).fit(columns, SCORE))
    levers = {"pay": Lever(step=1), "hours": Lever(step=1)} | levers
    desired = (float(np.quantile(model.predict(X if among is None else among), 0.7)) - 1e-4, None)
    return Explainer(
        model,
        X,
        Domain(immutable=[], levers=levers),
        desired=desired,
        lever_penalty=PENALTY,
        safeguards=False,
    )


def copy_in(explainer):
    assert "Search: exact" in repr(explainer)
    return explainer._problem.copies[0]


def wide_rows(explainer, copy):
    """Rows far beyond the background, and on and beside each of the copy's cuts and each tenth."""
    problem, rng = explainer._problem, np.random.default_rng(1)
    X, nodes = problem.sample[rng.integers(len(problem.sample), size=1500)], copy.inputs[0].nodes
    for j in (0, 1):
        cuts = nodes["cut"][(nodes["feature"] == j) & (np.abs(nodes["cut"]) < 1e9)]
        marks = np.concatenate(
            [cuts, copy.coverages[0].mappings[j].highs.clip(-1e9, 1e9)[:200], [0, 5, 20.5]]
        )
        pools = [
            marks,
            np.nextafter(marks, np.inf),
            marks + 1,
            np.arange(-200, 900) / 10,
            [-1e6, 1e6],
            X[:, j],
        ]
        values = np.concatenate([rng.choice(pool, len(X) // len(pools)) for pool in pools])
        X[:, j] = rng.permutation(problem.schema.columns[j].nearest(values))
    return X


def assert_same(explainer, copy, X):
    real = explainer.model.predict(explainer._problem.schema.frame(X))
    np.testing.assert_allclose(copy.judge(X).score, real, rtol=1e-5, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("final", FINALS)
@pytest.mark.parametrize("name", EVERYWHERE | IN_PART)
def test_the_copy_is_the_model_wherever_it_claims_to_be(name, final):
    explainer = explained((EVERYWHERE | IN_PART)[name], FINALS[final])
    copy, problem = copy_in(explainer), explainer._problem
    X = wide_rows(explainer, copy)
    known = copy.knows(problem.schema, X)
    known &= ~np.isnan(copy.judge(X).score)  # as for the logarithm of zero
    assert known.all() if name in EVERYWHERE else known.sum() > 100
    assert copy.knows(problem.schema, problem.sample).all()
    assert_same(explainer, copy, X[known])
    if name in EVERYWHERE:
        copy.coverages[0].check_reach(problem.features, {0: CONTINUOUS, 1: CONTINUOUS}, unbounded=[0, 1])


def logs():
    return sk.FunctionTransformer(np.log1p)


# These have formulas, so a linear model or a network is understood wherever the steps give a number.
TERMS = {
    "products": on_numbers(sk.RobustScaler(), sk.PolynomialFeatures(3), sk.StandardScaler()),
    "products with labels": [
        *on_numbers(sk.MinMaxScaler(), sparse_threshold=1),
        sk.PolynomialFeatures((2, 2)),
    ],
    "wrapped products": engine(SklearnTransformerWrapper(sk.PolynomialFeatures(), NUMBERS)),
    "rotated": [*on_numbers(SimpleImputer(), sparse_threshold=0), PCA(4, whiten=True)],
    "rotated products": on_numbers(
        IncrementalPCA(), sk.PolynomialFeatures(), TruncatedSVD(3), sk.MaxAbsScaler(clip=True)
    ),
    "roots, filled": on_numbers(
        sk.FunctionTransformer(np.sqrt), SimpleImputer(), sk.StandardScaler(with_mean=False)
    ),
    "powers": on_numbers(sk.PowerTransformer()),
    "box-cox": on_numbers(sk.PowerTransformer("box-cox", standardize=False)),
    "curves of Feature-engine": engine(
        transformation.LogCpTransformer(["pay"], C=3, base="10"),
        transformation.YeoJohnsonTransformer(),
        transformation.PowerTransformer(["hours"], exp=3),
    ),
    "splines of logs": on_numbers(logs(), sk.SplineTransformer(knots="quantile", include_bias=False)),
    "splines with gaps": on_numbers(sk.SplineTransformer(handle_missing="zeros", sparse_output=True)),
    **{
        f"splines, {beyond}": on_numbers(sk.SplineTransformer(4, degree, extrapolation=beyond))
        for beyond, degree in [("linear", 3), ("continue", 2), ("periodic", 3), ("error", 1)]
    },
}
NETWORK = MLPRegressor(
    hidden_layer_sizes=(4,), activation="tanh", solver="lbfgs", max_iter=20, random_state=0
)


@pytest.mark.parametrize("final", ["linear", "network"])
@pytest.mark.parametrize("name", TERMS)
def test_terms_are_the_steps_at_any_number(name, final):
    explainer = explained(TERMS[name], NETWORK if final == "network" else FINALS[final])
    copy, problem = copy_in(explainer), explainer._problem
    copy.check_reach(problem.features, {0: CONTINUOUS, 1: CONTINUOUS}, unbounded=[0, 1])
    X = wide_rows(explainer, copy)
    X = X[(np.abs(X[:, :2]) < 100).all(axis=1)]
    knots = np.linspace(DATA.pay.min(), DATA.pay.max(), 4)
    X[:12, 0] = np.concatenate(
        [knots, np.nextafter(knots[1:], 0), np.nextafter(knots[:-1], 99), knots[1:3] + 1e-9]
    )
    known = ~np.isnan(copy.judge(X).score)
    assert copy.knows(problem.schema, X).all() and known.sum() > 100
    assert copy.agrees(X[known], explainer.model.predict(problem.schema.frame(X[known]))).all()
    for row in X[~known][:5]:
        with pytest.raises(ValueError):
            explainer.model.predict(problem.schema.frame(row[None]))


def test_trees_follow_splines_value_by_value_but_not_products():
    assert_cheapest(
        explained(TERMS["splines, periodic"], FINALS["tree"], **WIDE_LEVERS), DATA[DATA.pay % 1 == 0]
    )
    assert "PolynomialFeatures mixes columns" in repr(explained(TERMS["products"], FINALS["tree"]))


WIDE_LEVERS = {"pay": Lever(low=-5, high=60, step=1), "hours": Lever(low=-5, high=40, step=1)}


def assert_cheapest(explainer, rows):
    """The first three of `rows` that the model declines get the plan that brute force finds with `WIDE_LEVERS`."""
    model, scale, goal = explainer.model, explainer.features.scale, explainer._problem.goal.interval[0]
    declined = rows[model.predict(rows) < goal].head(3)
    assert len(declined) == 3
    for _, row in declined.iterrows():
        values = [[row.pay, *range(-5, 61)], range(-5, 41), sorted({row.job, *DATA.job})]
        every = pd.DataFrame(itertools.product(*values), columns=DATA.columns).astype(DATA.dtypes)
        moves = (every != row).sum(axis=1)
        cost = ((every[NUMBERS] - row[NUMBERS]).abs() / scale[NUMBERS]).sum(axis=1) + (every.job != row.job)
        plan = explainer.prescribe(row)
        assert plan.status == "optimal" and model.predict(plan.counterfactual)[0] >= goal
        least = (cost + PENALTY * moves)[model.predict(every) >= goal].min()
        assert plan.cost + PENALTY * len(plan.actions) == pytest.approx(least)


@pytest.mark.parametrize("name", ["bins behind a scaler", "sentinel", "woe", "capped", "ordinal numbers"])
@pytest.mark.parametrize("final", FINALS)
def test_plans_cost_what_brute_force_finds(name, final):
    assert_cheapest(explained((EVERYWHERE | IN_PART)[name], FINALS[final], **WIDE_LEVERS), DATA)


@pytest.mark.parametrize(
    "dtypes", [{"pay": "float32", "hours": "int8"}, {"pay": "Float64", "hours": "Int64"}]
)
@pytest.mark.parametrize("name", ["bins behind a scaler", "line and threshold"])
def test_edges_in_other_dtypes(name, dtypes):
    explainer = explained(EVERYWHERE[name], FINALS["tree"], DATA.astype(dtypes))
    copy = copy_in(explainer)
    X = wide_rows(explainer, copy)
    assert copy.knows(explainer._problem.schema, X).all()
    assert_same(explainer, copy, X)


GAPPY = DATA.assign(pay=DATA.pay.mask(rng.random(N) < 0.15), job=DATA.job.mask(rng.random(N) < 0.1))
WITH_GAPS = {
    "optbinning": [binned("woe")],
    "category_encoders": [ce.OrdinalEncoder(), SimpleImputer()],
    "feature-engine": engine(
        imputation.AddMissingIndicator(), imputation.EndTailImputer(), imputation.CategoricalImputer()
    ),
}


@pytest.mark.parametrize("final", FINALS)
@pytest.mark.parametrize("name", WITH_GAPS)
def test_gaps_and_new_labels(name, final):
    strangers = GAPPY.dropna().assign(job="diver")
    explainer = explained(WITH_GAPS[name], FINALS[final], GAPPY, strangers, **WIDE_LEVERS)
    copy, problem = copy_in(explainer), explainer._problem
    assert copy.knows(problem.schema, problem.sample).all()
    assert_same(explainer, copy, problem.sample)
    assert_cheapest(explainer, strangers)


@pytest.mark.parametrize("final", ["linear", "network"])
@pytest.mark.parametrize("name", ["roots, filled", "splines with gaps"])
def test_a_gap_in_a_term(name, final):
    X = DATA.assign(pay=GAPPY.pay)
    explainer = explained(TERMS[name], NETWORK if final == "network" else FINALS[final], X)
    rows, goal = X[X.pay.isna()], explainer._problem.goal.interval[0]
    for _, row in rows[explainer.model.predict(rows) < goal].head(3).iterrows():
        every = pd.DataFrame(itertools.product([np.nan], range(1, 30), set(X.job)), columns=X.columns)
        moves = 1 * (every.hours != row.hours) + (every.job != row.job)
        cost = (every.hours - row.hours).abs() / explainer.features.scale.hours + (every.job != row.job)
        least = np.min(
            np.array(cost + PENALTY * moves), where=explainer.model.predict(every) >= goal, initial=np.inf
        )
        plan = explainer.prescribe(row)
        assert plan.status in ("optimal", "infeasible") and plan.bound == pytest.approx(least)


def test_stored_zeros_are_not_missing_to_xgboost():
    X = DATA.assign(pay=np.where(DATA.pay < 25, 0, DATA.pay))
    steps = [*on_numbers("passthrough", sparse_threshold=1), SimpleImputer(strategy="median")]
    explainer = explained(steps, XGBRegressor(n_estimators=10), X)
    rows = explainer._problem.sample.copy()
    rows[::2, 0] = np.nan
    assert_same(explainer, copy_in(explainer), rows)


def test_a_follower_is_refused_where_the_steps_have_no_answer():
    def reach(name, final, unbounded, **levers):
        explainer = explained(IN_PART[name], FINALS[final], **levers)
        copy_in(explainer).check_reach(explainer._problem.features, {0: CONTINUOUS}, unbounded)

    reach("logs", "tree", [])
    reach("logs", "tree", [0], pay=Lever(low=0.5))
    reach("clipped", "tree", [0])
    reach("logs", "linear", [0])
    for name, final, unbounded in [
        ("logs", "tree", [0]),
        ("sparse quantiles", "linear", []),
        ("reciprocals", "tree", []),
    ]:
        with pytest.raises(NotCovered, match="'pay'"):
            reach(name, final, unbounded)


@pytest.mark.parametrize("name", ["scaled", "sentinel", "woe", "capped", "logs", "wrapped, dropped"])
def test_column_inputs_are_what_the_estimator_gets(name):
    explainer = explained((EVERYWHERE | IN_PART)[name], FINALS["tree"])
    problem = explainer._problem
    inputs, coverage = column_inputs(preprocessing_of(problem.models[0]), problem.features, problem.sample)
    X = np.vstack([problem.sample, wide_rows(explainer, copy_in(explainer))])
    known = coverage.knows(problem.schema, X)
    assert known[: len(problem.sample)].all()
    assert known[len(problem.sample) :].sum() > 100 if name in ("woe", "capped", "logs") else known.all()
    real = problem.schema.frame(X[known])
    for _, step in explainer.model.steps[:-1]:
        real = step.transform(real)
    np.testing.assert_allclose(
        inputs(X[known]), np.asarray(real, dtype=float), rtol=1e-9, atol=1e-9, equal_nan=False
    )


class Doubled(sk.StandardScaler):
    def transform(self, X):
        return 2 * super().transform(X)


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (on_numbers(Doubled()), "Doubled isn't known"),
        (engine(imputation.RandomSampleImputer(random_state=0)), "at random"),
        (engine(creation.MathFeatures(NUMBERS, "sum")), "MathFeatures isn't known"),
        (on_numbers(sk.PolynomialFeatures(), bins()), "can't be followed behind PolynomialFeatures"),
        (
            on_numbers(make_union(PCA()).set_params(transformer_weights={"pca": 2})),
            "a weight on a step that mixes",
        ),
        ([ce.HashingEncoder(cols=["hours", "job"], max_process=1)], "mixes columns"),
    ],
)
def test_steps_that_are_not_covered_say_why(steps, reason):
    with warnings.catch_warnings(action="ignore"):
        assert reason in repr(explained(steps, FINALS["linear"]))
