"""Features that the model doesn't take: a treatment that is in the background, or absent from it."""

from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from acbfi import Domain, Explainer, Lever, Plans, durability

rng = np.random.default_rng(0)
X = pd.DataFrame({"age": rng.integers(40, 70, 400), "ldl": rng.integers(80, 220, 400) * 1.0})
y = (X.ldl + 2 * X.age + rng.normal(0, 12, 400) > 255).astype(int)
COHORT = X.assign(statin=rng.integers(0, 2, 400))[["statin", "age", "ldl"]]
DOMAIN = Domain(
    mutable=["statin"],
    mechanisms={"ldl": "-40 * statin"},
    levers={"statin": Lever(values=[0, 1]), "ldl": Lever(low=0)},
)
PATIENT = {"age": 55, "ldl": 170.0}
LINE = LogisticRegression().fit(X, y)
backgrounds = pytest.mark.parametrize("background", [X, COHORT], ids=["absent", "present"])


def on_arrays():
    model = LogisticRegression().fit(X.to_numpy(), y)
    return make_pipeline(make_column_transformer(("passthrough", list(X))).fit(X), model)


MODELS = {
    "line": lambda: LINE,
    "tree": lambda: DecisionTreeClassifier(max_depth=4, random_state=0).fit(X[["ldl", "age"]], y),
    "pipeline": lambda: make_pipeline(StandardScaler(), LogisticRegression()).fit(X, y),
    "lightgbm": lambda: LGBMClassifier(n_estimators=15, verbose=-1, n_jobs=1).fit(X, y),
    "arrays": on_arrays,
}


@backgrounds
@pytest.mark.parametrize("family", MODELS)
def test_plans_agree_with_brute_force(family, background):
    model, people = MODELS[family](), COHORT[:40].assign(statin=0)
    domain = replace(DOMAIN, mutable=["statin", "ldl"], levers={**DOMAIN.levers, "ldl": Lever(low=0, step=5)})
    explainer = Explainer(model, background, domain, desired=0, safeguards=False)
    scale, columns = (X.ldl - X.ldl.median()).abs().median(), list(model.feature_names_in_)
    for plan, (_, person) in zip(
        explainer.prescribe_many(people[list(background)]), people.iterrows(), strict=True
    ):
        options = []
        for statin in (0, 1):
            left = person.ldl - 40 * statin
            for ldl in [left, *range(0, 220, 5), *[person.ldl] * statin]:
                cost = statin + (40 * statin + abs(ldl - left)) / scale
                options.append((person.age, ldl, cost + 0.5 * (statin + (ldl != left))))
        options = pd.DataFrame(options, columns=["age", "ldl", "objective"])
        best = options.objective[model.predict(options[columns]) == 0].min()
        assert plan.status in ("optimal", "already_met")
        assert plan.cost + 0.5 * len(plan.actions) == pytest.approx(best)
        assert list(plan.counterfactual) == list(background)


@backgrounds
def test_everything_that_takes_a_plan(background, tmp_path):
    explainer, row = Explainer(LINE, background, DOMAIN, desired=0), PATIENT | {"statin": 0}
    plan = explainer.prescribe(row)
    assert (plan.status, plan.actions, plan.downstream) == ("optimal", {"statin": 1}, {"ldl": 130})
    assert LINE.predict(plan.counterfactual[list(X)]) == 0 and plan.ranges == {"statin": (1, 1)}
    assert explainer.what_if(row, {"statin": 1}).cost == plan.cost
    assert explainer.prescribe(row | {"statin": 1}).status == "infeasible"
    plan.save(tmp_path / "plan.jsonl")
    stored = Plans.load(tmp_path / "plan.jsonl")
    assert stored[0] == plan and stored[0].counterfactual.equals(plan.counterfactual)
    for today in (X, COHORT):
        check = Explainer(LINE, today, DOMAIN, desired=0).verify(stored).iloc[0]
        assert check.holds and not check.mismatch
    assert "no longer a feature" in Explainer(LINE, X, desired=0).verify(stored).reason.iloc[0]
    assert durability(stored, [LINE]) == durability(plan, [LINE]) == 1
    assert explainer.schedule(row).steps.statin.iloc[-1] == 1
    features = explainer.features
    assert features.in_model.to_dict() == {"age": True, "ldl": True, "statin": False}
    assert features.loc["statin", ["kind", "trend"]].tolist() == ["binary", "up"]
    assert explainer.diagnose(row).reason_table().feature.tolist()[0] == "ldl"
    assert "statin" not in explainer.diagnose(row).reason_table().feature.tolist()
    widget = explainer.explore(row)
    widget.best.click()
    assert widget.actions == {"statin": 1} and "statin" in explainer.report(row).html


def test_everyone_starts_at_the_first_value_unless_the_row_says_otherwise():
    domain = Domain(
        mutable=["drug"],
        mechanisms={"ldl": "-10 * (drug == 'mild') - 50 * (drug == 'strong')"},
        levers={"drug": Lever(values=["none", "strong", "mild"], order=["none", "mild", "strong"])},
    )
    explainer = Explainer(LINE, X, domain, desired=0)
    plans = explainer.prescribe_many([PATIENT, PATIENT | {"drug": "mild"}, pd.Series(PATIENT)])
    assert [plan.row["drug"] for plan in plans] == ["none", "mild", "none"]
    assert [plan.downstream["ldl"] for plan in plans] == [120, 130, 120]
    assert pd.isna(explainer.prescribe(PATIENT | {"drug": None}).row["drug"])
    assert explainer.prescribe(np.array([55, 170.0])).row == PATIENT | {"drug": "none"}
    assert explainer.features.starts_at.tolist() == [None, None, "none"]


@pytest.mark.parametrize("gap", [None, np.nan])
def test_nobody_who_may_be_on_the_treatment_is_told_to_start_it(gap, tmp_path):
    explainer, unknown = Explainer(LINE, X, DOMAIN, desired=0), PATIENT | {"statin": gap}
    plans = explainer.prescribe_many([PATIENT, unknown, PATIENT | {"statin": 1}])
    assert [plan.actions for plan in plans] == [{"statin": 1}, {}, {}] and pd.isna(plans[1].row["statin"])
    assert (
        not explainer.prescribe(unknown).actions and not explainer.prescribe(pd.DataFrame([unknown])).actions
    )
    plans.save(tmp_path / "plans.jsonl")
    assert Plans.load(tmp_path / "plans.jsonl") == plans
    for name in ("Statin", "statins"):
        misspelt = PATIENT | {name: 1}
        for rows in ([misspelt], pd.DataFrame([misspelt] * 2), [PATIENT | {"statin": 0}, misspelt]):
            with pytest.raises(ValueError, match=f"has '{name}' and lacks 'statin'"):
                explainer.prescribe_many(rows)
        assert (
            explainer.prescribe_many([misspelt | {"statin": 0}, PATIENT | {"id": 3}]).to_frame().success.all()
        )


@pytest.mark.parametrize("table", [pd.DataFrame, pl.from_pandas])
def test_no_model_is_handed_a_feature_that_the_background_lacks(table):
    seen = set()

    def risk(rows):
        seen.add(tuple(rows.columns))
        return rows.to_numpy().sum(axis=1)

    assert Explainer(risk, table(X), DOMAIN, desired=(None, 200)).prescribe(PATIENT).actions == {"statin": 1}
    assert seen == {("age", "ldl")}
    on_array = LogisticRegression().fit(X.to_numpy(), y)
    assert Explainer(on_array, table(X), DOMAIN, desired=0).prescribe(PATIENT).status == "optimal"
    assert Explainer(LINE, table(COHORT), DOMAIN, desired=0).prescribe(PATIENT | {"statin": 0}).success


def test_a_formula_and_a_challenger_take_their_own_columns():
    formula, row = smf.logit("y ~ age + ldl", X.assign(y=y)).fit(disp=0), PATIENT | {"statin": 0}
    for background in (X, COHORT):
        assert Explainer(formula, background, DOMAIN, desired=0).prescribe(row).status == "optimal"
        written = Explainer("ldl + 2 * age", background, DOMAIN, desired=(None, 250))
        assert written.prescribe(row).status == "optimal" and not written.features.in_model["statin"]
    wider = LogisticRegression().fit(COHORT, y)
    assert Explainer(LINE, COHORT, DOMAIN, desired=0, challengers=[wider]).prescribe(row).status == "optimal"


def test_a_models_categories_are_found_among_its_own_columns():
    own = X.assign(site=rng.integers(0, 9, 400))
    model = CatBoostClassifier(3, cat_features=["site"], verbose=0, allow_writing_files=False, thread_count=1)
    background = own.assign(statin=COHORT.statin)[["statin", *own]]
    kinds = Explainer(model.fit(own, y), background, DOMAIN, desired=0).features.kind
    assert kinds.tolist() == ["binary", "integer", "number", "category"]


def test_what_a_model_takes_is_never_guessed():
    with pytest.raises(ValueError, match="trained on 2 columns.*make_column_transformer"):
        Explainer(LogisticRegression().fit(X.to_numpy(), y), COHORT, DOMAIN, desired=0)
    with pytest.raises(ValueError, match="handed every column"):
        Explainer(lambda rows: LINE.predict(rows), COHORT, DOMAIN, desired=(None, 0.5))
    with pytest.raises(ValueError, match="has 'y', which the model wasn't trained on"):
        Explainer(LINE, COHORT.assign(y=y), DOMAIN, desired=0)
    with pytest.raises(ValueError, match="trained on 'statin', which the background lacks"):
        Explainer(LogisticRegression().fit(COHORT, y), X, DOMAIN, desired=0)


two = Lever(values=[0, 1])


@pytest.mark.parametrize(
    "match, settings",
    [
        ("Did you mean 'ldl'", {"levers": {"ldll": two}}),
        ("Did you mean 'ldl'", {"effects": {("statin", "ldll"): -1}, "levers": {"statin": two}}),
        ("Did you mean 'age'", {"effects": {("Age", "ldl"): 1}, "levers": {"Age": two}}),
        (
            "Did you mean 'statin'",
            {"effects": {("statin", "ldl"): 1}, "levers": {"statin": two, "statn": two}},
        ),
        (r"Unknown column 'statin'.*Lever\(values", {"effects": {("statin", "ldl"): -1}}),
        ("Give its size", {"effects": {("statin", "ldl"): "down"}, "levers": {"statin": two}}),
        ("Give its size", {"edges": [("statin", "ldl")], "levers": {"statin": two}}),
        (
            "from 'age' to 'statin'",
            {"edges": [("age", "statin")], "effects": {("statin", "ldl"): 1}, "levers": {"statin": two}},
        ),
    ],
)
def test_mistakes(match, settings):
    with pytest.raises(ValueError, match=match):
        Explainer(LINE, X, Domain(immutable=[], **settings), desired=0)
