"""Models whose columns mix or bend the features: overshoots, descendants, knots and poles, and a model as text."""

import itertools
import math
import os
import pickle
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from families import FAMILIES
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, PowerTransformer, SplineTransformer
from statsmodels.api import families
from test_forgiving import box_holds, holding, make_case, overshoots

from acbfi import Domain, Explainer, Lever, Plans, suggest_domain

pytestmark = pytest.mark.filterwarnings("ignore")
SEEDS = range(int(os.environ.get("ACBFI_SEEDS", 3)))


def exactly(explainer, rows):
    """The exact search's plans, with no help from the others."""
    assert "Search: exact" in repr(explainer), repr(explainer)
    with patch("acbfi.search.solve._search"), patch("acbfi.search.solve._enumerate"):
        return explainer.prescribe_many(rows)


def as_text(rng, X, y, text):
    weights = rng.normal(size=4).round(2)
    model = "{} * log(a + 1) + {} * abs(e) / 50 + {} * (c if b > 10 else flag) + {} * (b - 9) ** 2 / 60"

    def predict(rows):
        parts = (
            np.log(rows.a + 1),
            rows.e.abs() / 50,
            np.where(rows.b > 10, rows.c, rows.flag),
            (rows.b - 9) ** 2 / 60,
        )
        return weights @ np.array(parts)

    low = np.quantile(predict(X), 0.7) + 1e-4
    return model.format(*weights), {"desired": (low, None)}, lambda rows: predict(rows) >= low


def as_formula(rng, X, y, text):
    results = smf.ols("y ~ bs(a, df=5) + cr(c, df=3):flag + np.log(b + 1) * e", X.assign(y=y)).fit()
    low = results.predict(X).quantile(0.7) + 1e-4
    return results, {"desired": (low, None)}, lambda rows: (results.predict(rows) >= low).to_numpy()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "make",
    [as_text, as_formula, FAMILIES["linear_behind_terms"], FAMILIES["network_behind_terms"]],
    ids=["text", "formula", "linear", "network"],
)
def test_overshoots_between_steps_equal_brute_force(make, seed):
    world, _, domain, _, _ = make_case(seed)
    rng, X, tolerance = np.random.default_rng(seed), world.X, [0.4, 1, math.inf, 0.7][seed % 4]
    y = (X - X.mean()) / X.std() @ rng.normal(size=5) + 2 * np.sin(X.a / 3) + rng.normal(size=len(X)) / 2
    model, goal, meets = make(rng, X, y, [])
    rows = X[~meets(X)].head(3)
    plans = exactly(Explainer(model, X, domain, **goal, tolerance=tolerance, safeguards=False), rows)
    for i, plan in enumerate(plans):
        row = rows.iloc[[i]]
        holds = holding(world, row, meets)
        options = [
            each
            for each in world.plans(row, 3)
            if box_holds(holds, row, overshoots(world, row, each, tolerance))
        ]
        best = min(world.play(row, options)[1] + [0.5 * len(each) for each in options]) if options else np.inf
        assert (plan.status, plan.bound) == ("optimal" if options else "infeasible", pytest.approx(best)), i
        assert box_holds(holds, row, plan.ranges) == plan.success


rng = np.random.default_rng(0)
PEOPLE = pd.DataFrame({"weight": rng.integers(50, 121, 300), "height": rng.uniform(1.5, 2, 300).round(2)})
PEOPLE["bmi"], PEOPLE["sex"] = PEOPLE.weight / PEOPLE.height**2, rng.choice(["f", "m"], 300)
RISK = np.log(PEOPLE.bmi) + np.sin(PEOPLE.bmi / 3) / 5 + rng.normal(0, 0.05, 300)
BMI = Domain(
    mutable=["weight"], formulas={"bmi": "weight / height ** 2"}, levers={"weight": Lever(low=30, step=1)}
)


def assert_the_least_change(model, predict, X, high, domain=BMI, weights=range(30, 121)):
    """Each plan sets the nearest weight that the model itself accepts."""

    def accepts(row):
        try:
            return np.ravel(predict(row))[0] <= high
        except Exception:  # beyond a spline's knots
            return False

    rows = X[np.asarray(predict(X)) > high].head(2)
    for i, plan in enumerate(
        exactly(Explainer(model, X, domain, desired=(None, high), safeguards=False), rows)
    ):
        row, every = rows.iloc[[i]], sorted(weights, key=lambda weight: abs(weight - rows.weight.iloc[i]))
        changed = (
            row.assign(weight=w, bmi=w / row.height.astype(float) ** 2).astype(X.dtypes) for w in every
        )
        best = next((each.weight.item() for each in changed if accepts(each)), None)
        assert (plan.status, plan.actions.get("weight")) == (
            "infeasible" if best is None else "optimal",
            best,
        )


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    "step", [FunctionTransformer(np.log), PowerTransformer("box-cox"), SplineTransformer()]
)
def test_a_formula_follows_into_a_step(step, dtype):
    X = PEOPLE.drop(columns="sex").astype({"bmi": dtype})
    model = make_pipeline(step, LinearRegression()).fit(X, RISK)
    assert_the_least_change(model, model.predict, X, 3.2)


@pytest.mark.parametrize("engine", ["patsy", "formulaic"])
@pytest.mark.parametrize("formula", ["bs(bmi, df=6) * sex", "cr(np.log(bmi), df=5) + I(bmi > 30):height"])
def test_a_formula_follows_into_a_spline(formula, engine):
    with patch("statsmodels.formula.options._formula_engine", engine):
        results = smf.ols(f"risk ~ {formula}", PEOPLE.assign(risk=RISK)).fit()
        assert type(results.model.data.model_spec).__module__.startswith(engine)
        assert_the_least_change(results, results.predict, PEOPLE, 3.2)


def test_a_spline_is_followed_to_its_last_knot_and_no_further():
    results = smf.ols("y ~ bs(weight, df=4)", PEOPLE.assign(y=PEOPLE.weight / 7)).fit()
    for high, expected in [(50.5 / 7, ("optimal", {"weight": 50})), (49.5 / 7, ("infeasible", {}))]:
        (plan,) = exactly(Explainer(results, PEOPLE, BMI, desired=(None, high), safeguards=False), PEOPLE[:1])
        assert (plan.status, plan.actions) == expected


def test_an_overshoot_past_the_last_knot_fails():
    results = smf.ols("y ~ bs(weight, df=4)", PEOPLE.assign(y=PEOPLE.weight / 7)).fit()
    for high, status in [(52.5 / 7, "infeasible"), (80.5 / 7, "optimal")]:
        explainer = Explainer(results, PEOPLE, BMI, desired=(None, high), tolerance=0.5, safeguards=False)
        assert exactly(explainer, PEOPLE[PEOPLE.weight > 100][:1])[0].status == status


def test_the_logarithm_of_zero_is_the_models_own():
    """statsmodels goes on with minus infinity, and scikit-learn refuses it."""
    X, domain = PEOPLE[["weight"]], Domain(mutable=["weight"], levers={"weight": Lever(low=0, step=1)})
    y = rng.poisson(X.weight / 10)
    results = smf.poisson("y ~ np.log(weight)", X.assign(y=y)).fit(disp=0)
    model = make_pipeline(FunctionTransformer(np.log), LinearRegression()).fit(X, y)
    assert exactly(Explainer(results, X, domain, desired=(None, 1e-9), safeguards=False), X[:1])[
        0
    ].actions == {"weight": 0}
    assert (
        exactly(Explainer(model, X, domain, desired=(None, -1e3), safeguards=False), X[:1])[0].status
        == "infeasible"
    )


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        ("np.sin(weight * height)", "mixes columns in a way that can't be read"),
        ("np.sin(bmi)", "every value that 'bmi' can take"),
        ("bs(bmi, df=4, degree=0)", "every value that 'bmi' can take"),
        ("te(cr(weight, df=3), cr(bmi, df=3))", "isn't known to treat each row on its own"),
    ],
)
def test_formulas_that_are_not_read_say_why(formula, reason):
    results = smf.ols(f"risk ~ {formula}", PEOPLE.assign(risk=RISK)).fit()
    assert reason in repr(
        Explainer(results, PEOPLE, Domain(mutable=["weight"], formulas=BMI.formulas), desired=(None, 3.2))
    )


@pytest.mark.parametrize(
    "term",
    [
        "I(bmi - bmi.mean())",
        "I(bmi / bmi.max())",
        "pd.qcut(bmi, 3, labels=False)",
        "np.minimum(bmi, bmi.quantile(0.9))",
    ],
)
def test_a_formula_that_reads_other_rows_is_refused(term):
    results = smf.ols(f"risk ~ {term} + height", PEOPLE.assign(risk=RISK)).fit()
    with pytest.raises(ValueError, match=r"reads other rows.*center\(x\)"):
        Explainer(results, PEOPLE, BMI, desired=(None, 3.2))


ILL = RISK + np.random.default_rng(0).normal(0, np.std(RISK), len(RISK)) > np.median(RISK)
WEIGHT, HEAVIEST = Domain(mutable=["weight"]), PEOPLE[["weight"]].nlargest(1, "weight")


@pytest.mark.parametrize("engine", ["patsy", "formulaic"])
@pytest.mark.parametrize(
    ("side", "outcome", "well"),
    [
        ("out", ILL, False),
        ("out", ILL, 0),
        ("out", ILL * 1, 0),
        ("C(out)", ILL * 1, 0),
        ("out", np.where(ILL, "ill", "healthy"), "healthy"),
        ("out", np.where(ILL, "ill", "well"), "well"),
        ("out", np.where(ILL, "1", "0"), "0"),
        ("out", np.where(ILL, "[5, 9]", "[0, 5)"), "[0, 5)"),
        ("out + I(1 - out)", ILL * 1, 0),
    ],
)
def test_a_binomial_outcome_is_read_by_its_labels(side, outcome, well, engine):
    X = PEOPLE[["weight"]]
    risk = smf.logit("ill ~ weight", X.assign(ill=ILL * 1)).fit(disp=0).predict
    with patch("statsmodels.formula.options._formula_engine", engine):
        results = smf.glm(f"{side} ~ weight", X.assign(out=outcome), family=families.Binomial()).fit()
        (plan,) = exactly(Explainer(results, X, WEIGHT, desired=well), HEAVIEST)
    assert plan.status == "optimal" and plan.actions["weight"] < HEAVIEST.weight.item()
    assert plan.score_after == pytest.approx(1 - risk(plan.counterfactual).item()) and plan.score_after >= 0.5


@pytest.mark.parametrize(
    ("outcome", "desired", "match"),
    [(np.where(ILL, "ill", "healthy"), 0, "Known: 'ill', 'healthy'"), (ILL, (None, 0.1), "add a threshold")],
)
def test_a_labelled_outcome_takes_no_goal_that_could_be_backwards(outcome, desired, match):
    results = smf.glm("out ~ weight", PEOPLE.assign(out=outcome), family=families.Binomial()).fit()
    with pytest.raises(ValueError, match=match):
        Explainer(results, PEOPLE[["weight"]], WEIGHT, desired=desired)


@pytest.mark.parametrize("family", [smf.glm, smf.poisson])
def test_an_offset_is_refused_and_an_exposure_gives_a_rate(family):
    X, years = PEOPLE[["weight"]], 1.0 + np.arange(len(PEOPLE)) % 5
    data = X.assign(y=np.random.default_rng(0).poisson(years * X.weight / 50))

    def explainer(**extra):
        model = family(
            "y ~ weight", data, **extra, **({"family": families.Poisson()} if family == smf.glm else {})
        )
        return Explainer(model.fit(disp=0), X, WEIGHT, desired=(None, 1.5))

    with pytest.raises(ValueError, match="offset.*Wrap it in a function"):
        explainer(offset=np.log(years))
    assert explainer(offset=0 * years).prescribe(X.iloc[0]).score_before > 0
    rates = explainer(exposure=years)
    assert "per unit of exposure" in repr(rates) and "exposure" not in repr(explainer())
    plan = rates.prescribe(HEAVIEST)
    assert plan.score_after == pytest.approx(rates.model.predict(plan.counterfactual, exposure=1).item())


def test_a_row_beyond_the_knots_is_told_so():
    results = smf.ols("risk ~ bs(weight, df=4)", PEOPLE.assign(risk=RISK)).fit()
    with pytest.raises(ValueError, match=r"bs\(weight, df=4\).*outside the outermost knots\)"):
        Explainer(results, PEOPLE[["weight"]], WEIGHT, desired=(None, 3.2)).prescribe({"weight": 500})


@pytest.mark.parametrize(
    "text",
    [
        "1 / (1 + exp(-40 * (weight - 80.5)))",
        "exp(40 * (weight - 80.5)) / (1 + exp(40 * (weight - 80.5)))",
        "3 / (3 + 2 * exp(-40 * (weight - 80.5)))",
        "weight / 10000 + weight / 100 / (1 + exp(-40 * (weight - 80.5)))",
    ],
)
def test_a_steep_logistic_does_not_overflow(text):
    explainer = Explainer(text, PEOPLE[["weight"]], WEIGHT, desired=(None, 0.1), safeguards=False)
    light, heavy = exactly(explainer, [{"weight": 50}, {"weight": 110}])
    assert (light.status, heavy.status, heavy.actions) == ("already_met", "optimal", {"weight": 80})
    between = explainer.what_if({"weight": 80.51}, {}).score_before
    assert between == pytest.approx(eval(text, {"exp": math.exp, "weight": 80.51}))


def test_the_name_of_a_file_is_no_model():
    with pytest.raises(ValueError, match="Load the file with onnx.load"):
        Explainer("models/risk.onnx", PEOPLE, desired=0)


TEXT = "1 - 0.95 ** exp(2.5 * log(bmi) + (0.4 if sex == 'm' else 0) - 8)"


def by_pandas(rows):
    return 1 - 0.95 ** np.exp(2.5 * np.log(rows.bmi) + 0.4 * (rows.sex == "m") - 8)


def test_a_model_as_text_is_the_function_that_it_spells():
    assert_the_least_change(TEXT, by_pandas, PEOPLE, 0.06)
    text, function = (Explainer(model, PEOPLE, BMI, desired=(None, 0.06)) for model in (TEXT, by_pandas))
    rows = PEOPLE[by_pandas(PEOPLE) > 0.06][:5]
    plans = text.prescribe_many(rows)
    assert [plan.actions for plan in plans] == [plan.actions for plan in function.prescribe_many(rows)]
    assert np.allclose([plan.score_after for plan in plans], by_pandas(plans.counterfactuals))
    assert "a model given as text" in repr(text) and text.model == TEXT
    assert pickle.loads(pickle.dumps(text)).prescribe(rows.iloc[0]).actions == plans[0].actions
    assert str(text.diagnose(rows.iloc[0])) == str(function.diagnose(rows.iloc[0]))
    assert (
        suggest_domain(PEOPLE, TEXT, (None, 0.06)).formulas.keys() == suggest_domain(PEOPLE).formulas.keys()
    )


def test_a_model_as_text_has_a_fingerprint_in_its_records(tmp_path):
    same, again, other = (
        Explainer(model, PEOPLE, BMI, desired=(None, 0.06))
        for model in (TEXT, TEXT, TEXT.replace("- 8", "- 7"))
    )
    same.prescribe_many(PEOPLE[by_pandas(PEOPLE) > 0.06][:3]).save(tmp_path / "plans.jsonl")
    plans = Plans.load(tmp_path / "plans.jsonl")
    assert again.verify(plans).holds.all() and not other.verify(plans).holds.any()
    assert not again.verify(plans).model_changed.any() and other.verify(plans).model_changed.all()


@pytest.mark.parametrize("model", ["weight / log(2) + sqrt(4)", "exp(weight / 50 - log(3)) * 2 ** 3"])
def test_arithmetic_on_numbers_alone(model):
    high = PEOPLE.assign(weight=80.5).eval(model)[0]
    assert_the_least_change(model, lambda rows: rows.eval(model), PEOPLE, high)


def test_a_model_as_text_behind_a_treatment_that_the_background_lacks():
    domain = Domain(
        mutable=["dose"], effects={("dose", "weight"): -4}, levers={"dose": Lever(values=range(9))}
    )
    explainer = Explainer("log(weight) * height", PEOPLE, domain, desired=(None, 9), safeguards=False)
    plan = explainer.prescribe(PEOPLE.iloc[0].to_dict() | {"weight": 100, "height": 2})
    assert (plan.status, plan.actions) == ("optimal", {"dose": 3})  # as log(90) is just under 4.5


def test_points_that_land_on_the_cut_off_are_proved():
    model = "2 * (weight > 90) + (weight > 70) + (sex == 'm') + (1 if bmi >= 25 else 0)"
    for safeguards, high in itertools.product([False, True], [1, 2]):
        explainer = Explainer(model, PEOPLE, BMI, desired=(None, high), safeguards=safeguards)
        plan = explainer.prescribe({"weight": 110, "height": 1.8, "bmi": 110 / 1.8**2, "sex": "m"})
        assert (plan.status, plan.actions) == ("optimal", {"weight": 70 if high == 1 else 80})


def test_a_gap_or_a_new_label_in_a_model_as_text():
    X = PEOPLE.assign(height=PEOPLE.height.mask(PEOPLE.index % 7 == 0))
    model, domain = "weight / (height if sex == 'm' else 1.6) ** 2", Domain(mutable=["weight"])
    explainer, row = (
        Explainer(model, X, domain, desired=(None, 25), safeguards=False),
        {"weight": 99, "bmi": 30},
    )
    for sex in ("f", "x"):
        plan = explainer.prescribe(row | {"height": None, "sex": sex})
        assert (plan.status, plan.actions) == ("optimal", {"weight": 64})
    with pytest.raises(ValueError, match="couldn't score this row, where 'height' is missing"):
        explainer.prescribe(row | {"height": None, "sex": "m"})


@pytest.mark.parametrize(
    ("model", "desired", "complaint"),
    [
        ("2 * wieght", (0, 1), "(?s)The model is text.*Did you mean 'weight'.*\\^"),
        ("weight ^ 2", (0, 1), r"Write '\*\*'"),
        ("sex * 2", (0, 1), "holds labels"),
        ("weight - before(weight)", (0, 1), "can't use before"),
        ("log(-weight)", (0, 1), "has no value"),
        ("model.pkl", (0, 1), "Load the file"),
        ("weight > 70", 1, r"desired=\(low, high\)"),
    ],
)
def test_mistakes_in_a_model_as_text(model, desired, complaint):
    with pytest.raises(ValueError, match=complaint):
        Explainer(model, PEOPLE, desired=desired)
