"""Data as people have it: odd dtypes, gaps, new labels, odd names and degenerate problems."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from lightgbm import LGBMClassifier
from plans_check import methods, prescribe, same
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Lever

rng = np.random.default_rng(0)
N = 300
X = pd.DataFrame(
    {"pay": rng.normal(50, 12, N).round(1), "debt": rng.integers(0, 40, N), "age": rng.integers(20, 70, N)}
)
X["savings"] = (X.pay / 2 + rng.normal(0, 3, N)).round(1)
job = pd.Series(rng.choice(["clerk", "cook", "nurse"], N))
merit = (X.pay - 50) / 12 - (X.debt - 20) / 12 + (job == "nurse") - 0.3
y, low = (merit > 0).astype(int), int(merit.sort_values().index[40])


def forest():
    return RandomForestClassifier(10, max_depth=5, random_state=0)


def encoded(final, columns=("job",), **options):
    labels = OneHotEncoder(**{"handle_unknown": "ignore"} | options)
    return make_pipeline(make_column_transformer((labels, list(columns)), remainder=StandardScaler()), final)


DTYPES = {
    "small": {"pay": "float32", "debt": "int8", "age": "uint8", "job": object},
    "nullable": {"pay": "Float64", "debt": "Int64", "age": "Int8", "job": "string", "owner": "boolean"},
    "arrow": {
        "pay": "double[pyarrow]",
        "debt": "int64[pyarrow]",
        "job": "string[pyarrow]",
        "owner": "bool[pyarrow]",
    },
    "category": {"job": pd.CategoricalDtype(["nurse", "unused", "clerk", "cook"]), "debt": "category"},
}


@pytest.mark.parametrize("dtypes", DTYPES)
@methods
def test_the_model_gets_the_backgrounds_dtypes(method, dtypes):
    data = X.assign(job=job, owner=X.age > 40).astype(DTYPES[dtypes])
    model = encoded(forest()).fit(data, y)

    def fussy(rows):
        assert rows.dtypes.map(repr).equals(data.dtypes.map(repr))
        return model.predict_proba(rows)[:, 1]

    explainer = Explainer(model, data, Domain([("pay", "savings")], immutable=[]), desired=1)
    plan = prescribe(explainer, data.iloc[[low]], method)
    assert fussy(plan.counterfactual) > 0.5
    assert same(plan, explainer.prescribe(data.iloc[low], method))
    opaque = Explainer(fussy, data, Domain(immutable=[]), desired=(0.5, None))
    assert fussy(opaque.prescribe(data.iloc[low].to_dict(), method).counterfactual) >= 0.5


@pytest.mark.parametrize(
    "model",
    [
        XGBClassifier(n_estimators=9, enable_categorical=True),
        LGBMClassifier(n_estimators=30, verbose=-1, n_jobs=1),
    ],
)
@pytest.mark.parametrize(
    "labels", [["nurse", "cook", "clerk"], [30, 10, 20], ["看護師", "cuisinière", "clerk"]]
)
@methods
def test_native_categories(method, model, labels):
    names = dict(zip(["nurse", "cook", "clerk"], labels, strict=True))
    data = X.assign(job=pd.Categorical(job.map(names), categories=labels))
    explainer = Explainer(model.fit(data, job == "nurse"), data, Domain(immutable=[]), desired=1)
    plan = prescribe(explainer, {**X.iloc[0], "job": labels[1]}, method)
    assert plan.actions == {"job": labels[0]}
    assert plan.counterfactual.job.cat.categories.tolist() == labels


@pytest.mark.parametrize("data, model", [(X, forest()), (X.assign(job=job, owner=True), encoded(forest()))])
@methods
def test_a_series_equals_its_frame(method, data, model):
    explainer = Explainer(model.fit(data, y), data, Domain(immutable=[]), desired=1)
    plans = [prescribe(explainer, row, method) for row in (data.iloc[low], data.iloc[[low]])]
    assert same(*plans) and plans[0].counterfactual.equals(plans[1].counterfactual)
    assert plans[0].counterfactual.dtypes.equals(data.dtypes)


@pytest.mark.parametrize(
    "model", [XGBClassifier(n_estimators=20), make_pipeline(SimpleImputer(), LogisticRegression())]
)
@pytest.mark.parametrize("gap", ["age", "debt", "pay", "savings"])  # immutable, lever, parent, child
@pytest.mark.parametrize("in_background", [False, True])
@methods
def test_a_gap_stays_and_passes_nothing_on(method, model, gap, in_background):
    data = X.assign(**{gap: X[gap].mask(X.index % 3 == 0)}) if in_background else X
    domain = Domain([("pay", "savings"), ("age", "savings")], immutable=["age"], indirect=["savings"])
    explainer = Explainer(
        model.fit(data, (X.debt < 20) if gap == "pay" else (X.pay > 55)), data, domain, desired=1
    )
    plan = prescribe(explainer, {"pay": 30, "debt": 35, "age": 30, "savings": 15, gap: None}, method)
    assert plan.counterfactual[gap].isna().all() and gap not in plan.actions | plan.downstream
    assert ("savings" in plan.downstream) == ("pay" in plan.actions and gap != "savings")


@methods
def test_gaps_in_a_background_that_the_model_refuses(method):
    gappy = X.assign(pay=X.pay.mask(X.index % 7 == 0))
    explainer = Explainer(LogisticRegression().fit(X, y), gappy, Domain(immutable=[]), desired=1)
    prescribe(explainer, X.iloc[low], method)
    plans = explainer.prescribe_many(gappy.head(3), method)
    assert [plan.status == "invalid_row" for plan in plans] == [True, False, False]
    assert "'pay' is missing" in plans[0].message


@pytest.mark.parametrize("dtype", [object, "string", "category"])
@pytest.mark.parametrize("label", ["astronaut", None])
@methods
def test_a_new_or_missing_label_is_kept(method, dtype, label):
    data = X.assign(job=job.astype(dtype))
    model = encoded(forest()).fit(data, y)
    explainer = Explainer(
        model, data, Domain([("job", "savings")], immutable=[], levers={"job": Lever(weight=99)}), desired=1
    )
    plan = prescribe(explainer, {**X.iloc[low], "job": label}, method)
    assert plan.row["job"] == label and "job" not in plan.actions | plan.downstream
    assert (
        pd.isna(plan.counterfactual.job.iloc[0])
        if label is None
        else plan.counterfactual.job.iloc[0] == label
    )


@methods
def test_a_new_label_that_the_model_refuses(method):
    data = X.assign(job=job)
    explainer = Explainer(
        encoded(forest(), handle_unknown="error").fit(data, y), data, Domain(immutable=[]), desired=1
    )
    plans = explainer.prescribe_many(data.iloc[[low, low]].assign(job=["astronaut", "cook"]), method)
    assert plans[0].status == "invalid_row" and "astronaut" in plans[0].message
    assert same(plans[1], prescribe(explainer, {**X.iloc[low], "job": "cook"}, method))


@methods
def test_a_label_that_only_the_model_knows(method):
    data = pd.DataFrame({"job": ["clerk", "cook", "nurse"] * 20, "pay": [1] * 30 + [2] * 30})
    model = encoded(DecisionTreeClassifier()).fit(data, (data.job == "nurse") & (data.pay == 2))
    explainer = Explainer(model, data[data.job != "nurse"], Domain(immutable=["job"]), desired=True)
    assert prescribe(explainer, {"job": "nurse", "pay": 1}, method).actions == {"pay": 2}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "model", [forest(), XGBClassifier(n_estimators=9), LGBMClassifier(n_estimators=9, verbose=-1, n_jobs=1)]
)
@pytest.mark.parametrize("names", [[0, 1, 2, 3], [7, 3, 1, 0], ["revenu net", "借金", "âge", "épargne"]])
@methods
def test_odd_column_names(method, model, names):
    data = X.set_axis(names, axis=1)
    domain = Domain([(names[0], names[3])], immutable=[names[2]])
    plan = prescribe(Explainer(model.fit(data, y), data, domain, desired=1), data.iloc[low], method)
    assert list(plan.counterfactual) == names and names[2] not in plan.actions


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("background", [X, X.to_numpy()])
@methods
def test_a_model_fitted_on_an_array(method, background):
    model = make_pipeline(StandardScaler(), forest()).fit(X.to_numpy(), y)
    plan = Explainer(model, background, Domain(immutable=[]), desired=1).prescribe(X.to_numpy()[low], method)
    assert plan.status == ("optimal" if method == "auto" else "found")
    assert model.predict(plan.counterfactual.to_numpy()) == 1


@pytest.mark.parametrize("final", [forest(), LogisticRegression()])
@methods
def test_constant_and_empty_columns(method, final):
    data = X.assign(zero=0, same=3.5, nothing=np.nan)
    model = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler(), final).fit(data, y)
    domain = Domain([("zero", "pay"), ("pay", "same")], immutable=[])
    plan = prescribe(Explainer(model, data, domain, desired=1), data.iloc[low], method)
    assert set(plan.actions | plan.downstream) <= set(X)


@methods
def test_only_categories(method):
    data = pd.DataFrame({"job": job, "home": rng.choice(["own", "rent"], N)})
    model = make_pipeline(OneHotEncoder(), forest()).fit(data, (job == "nurse") & (data.home == "own"))
    plan = prescribe(
        Explainer(model, data, Domain(immutable=[]), desired=True), {"job": "cook", "home": "rent"}, method
    )
    assert plan.actions == {"job": "nurse", "home": "own"} and plan.cost == 2


@methods
def test_no_levers(method):
    explainer = Explainer(forest().fit(X, y), X, Domain(immutable=list(X)), desired=1)
    assert explainer.prescribe(X.iloc[low], method).status == "infeasible"


@methods
def test_an_id_is_refused_as_a_lever_but_not_as_an_immutable(method):
    data = X.sample(100_000, replace=True, random_state=0).assign(id=[f"p{i}" for i in range(100_000)])
    model = make_pipeline(make_column_transformer(("drop", ["id"]), remainder="passthrough"), forest())
    model.fit(data[:N], y[data.index[:N]])
    with pytest.raises(ValueError, match="'id'.*immutable"):
        Explainer(model, data, Domain(immutable=[]), desired=1)
    explainer = Explainer(model, data, Domain(immutable=["id"]), desired=1)
    plan = prescribe(explainer, {**X.iloc[low], "id": "p99999"}, method)
    assert plan.counterfactual.id.tolist() == ["p99999"]


hidden = X.pay + rng.logistic(0, 3, N)
GRADES = pd.cut(hidden, [-np.inf, 45, 58, np.inf], labels=["low", "mid", "high"])
CHILDREN = {
    "integer": (hidden > 58).astype(int),
    "float": (hidden > 58) * 2.5,
    "bool": hidden > 58,
    "text": pd.Series(np.where(hidden > 58, "yes", "no")),
    "ordered": GRADES,
    "unordered": GRADES.astype(str),
}


@pytest.mark.parametrize("kind", CHILDREN)
@methods
def test_discrete_children_keep_to_their_own_values(method, kind):
    data = X.assign(job=job, band=CHILDREN[kind])
    worst, best = data.band[hidden.idxmin()], data.band[hidden.idxmax()]
    model = encoded(DecisionTreeClassifier(), ["job", "band"]).fit(data, data.band == best)
    domain = Domain(
        [("pay", "band"), ("job", "band"), ("job", "savings")], immutable=[], indirect=["band", "savings"]
    )
    row = {**X.iloc[0], "pay": 40, "job": "cook", "band": worst}
    plan = prescribe(Explainer(model, data, domain, desired=True), row, method)
    assert plan.downstream["band"] == best and plan.actions["pay"] > 40
    assert plan.counterfactual.dtypes.equals(data.dtypes)


@methods
def test_a_category_as_a_parent(method):
    data = X.assign(job=job, savings=X.savings + 30 * (job == "nurse"))
    model = encoded(DecisionTreeClassifier()).fit(data, data.savings > 50)
    domain = Domain([("job", "savings")], immutable=["pay"], indirect=["savings"])
    plan = prescribe(
        Explainer(model, data, domain, desired=True), {**X.iloc[0], "job": "cook", "savings": 25}, method
    )
    means = data.groupby("job").savings.mean()
    assert plan.actions == {"job": "nurse"}
    assert plan.downstream["savings"] == pytest.approx(25 + means["nurse"] - means["cook"])


def plans_for(model, data, domain, count=40):
    rows = data[model.predict(data) == 0][:count]
    return Explainer(model, data, domain, desired=1).prescribe_many(rows, progress=False)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_polars_and_arrow_give_the_plans_that_pandas_does(convert):
    data, free = X.assign(job=job), Domain(immutable=[])
    model = encoded(forest()).fit(data, y)
    ours, theirs = (Explainer(model, table, free, desired=1) for table in (data, convert(data)))
    expected = [plan.actions for plan in ours.prescribe_many(data[:9])]
    assert any(expected) and [plan.actions for plan in theirs.prescribe_many(convert(data[:9]))] == expected
    assert theirs.prescribe(convert(data[:1])).actions == expected[0]


@pytest.mark.parametrize("drop_first", [False, True])
@pytest.mark.parametrize("prefix", ["job_", ""])
def test_dummies_stay_exclusive_and_a_held_one_holds_no_other(prefix, drop_first):
    dummies = pd.get_dummies(job, drop_first=drop_first).add_prefix(prefix)
    data, cook, nurse = X[["pay"]].join(dummies), f"{prefix}cook", f"{prefix}nurse"
    model = LogisticRegression().fit(data, job == "nurse")
    plans = plans_for(model, data, Domain(immutable=["pay", cook]))
    assert {(plan.status, job[plan.counterfactual.index[0]]) for plan in plans} == {
        ("optimal", "clerk"),
        ("infeasible", "cook"),
    }
    for plan in plans:
        after = plan.counterfactual[dummies.columns].iloc[0]
        assert after[after].index.tolist() == [nurse if plan.success else cook]


@pytest.mark.parametrize("model", [forest(), LogisticRegression()])
def test_a_row_that_breaks_a_found_group_is_scored_as_it_is(model):
    data = X.join(pd.get_dummies(job, prefix="job", dtype=int))
    explainer = Explainer(model.fit(data, y), data, Domain(immutable=["job"]), desired=1)
    plan = explainer.prescribe(data.iloc[[low]].assign(job_clerk=1, job_cook=1, job_nurse=0))
    assert plan.success and model.predict(plan.counterfactual) == 1
    assert plan.counterfactual[["job_clerk", "job_cook", "job_nurse"]].values.tolist() == [[1, 1, 0]]


BRANCHES = [3, 10, 11, 40, 41, 57, 80, 200]
banked = X[["pay"]].assign(branch=np.resize(BRANCHES, N))
BRANCH_MAD = (banked.branch - banked.branch.median()).abs().median()


@pytest.mark.parametrize("lever, cost", [(Lever(), 1), (Lever("up", high=100), (57 - 11) / BRANCH_MAD)])
def test_encoded_numbers_move_among_their_values(lever, cost):
    model = encoded(DecisionTreeClassifier(), ["branch"], handle_unknown="error")
    model.fit(banked, banked.branch == 57)
    explainer = Explainer(model, banked, Domain(immutable=[], levers={"branch": lever}), desired=True)
    plan = explainer.prescribe({"pay": 50, "branch": 11})
    assert (plan.status, plan.actions) == ("optimal", {"branch": 57}) and plan.cost == pytest.approx(cost)
    assert "categories from the model" in explainer.features.assumed["branch"]
    assert (
        explainer.prescribe({"pay": 50, "branch": 80}, levers={"branch": Lever("up")}).status == "infeasible"
    )


def test_no_plan_moves_to_or_from_a_special_code():
    data = X[["pay", "debt"]].assign(debt=X.debt.mask(X.index % 20 == 0, -9))
    model = DecisionTreeClassifier().fit(data, (data.debt == -9) & (data.pay > 40) | (data.debt > 35))
    explainer = Explainer(model, data, Domain(mutable=["debt"]), desired=True)
    assert explainer.features.codes["debt"] == [-9] and explainer.features.low["debt"] == 0
    assert explainer.prescribe({"pay": 60, "debt": 0}).actions == {"debt": 36}
    assert explainer.prescribe({"pay": 30, "debt": -9}).status == "infeasible"
    plain = Explainer(model, data, Domain(mutable=["debt"], levers={"debt": Lever(codes=[])}), desired=True)
    assert plain.prescribe({"pay": 60, "debt": 0}).actions["debt"] < 0


@methods
def test_a_thermometer_stays_nested(method):
    years = np.arange(N) % 4
    data = X[["pay"]].assign(one=years >= 1, two=years >= 2, three=years >= 3)
    domain = Domain(mutable=["tenure"], thermometer={"tenure": ["one", "two", "three"]})
    explainer = Explainer(DecisionTreeClassifier().fit(data, years == 3), data, domain, desired=True)
    plan = prescribe(explainer, data.iloc[[0]], method)
    assert plan.actions == {"tenure": "three"} and plan.cost == 3
    assert plan.counterfactual[["one", "two", "three"]].all(axis=None)
    assert explainer.prescribe_many(data[:2].assign(two=True), method)[0].status == "invalid_row"


@pytest.mark.parametrize("as_dicts", [False, True])
def test_large_labels_survive_a_batch_with_a_gap(as_dicts):
    ids = [2**63 + 1, 2**63 + 2]
    data = X.assign(id=np.resize(np.array(ids, dtype="uint64"), N))
    explainer = Explainer(lambda rows: rows.pay, data, Domain(mutable=["pay"]), desired=(60, None))
    rows = [{**X.iloc[low], "id": label} for label in (*ids, None)]
    plans = explainer.prescribe_many(rows if as_dicts else pd.DataFrame(rows, dtype=object))
    assert plans.counterfactuals.id.tolist()[:2] == ids
