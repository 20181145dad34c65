"""The model gets the user's own cells, in their own library and types.

What is expected is always built from the user's table, by its own library.
"""

import datetime as dt
import pickle
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from lightgbm import LGBMClassifier
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from statsmodels.formula.api import logit
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, Lever, Plans, durability, local_cbfi, make_challengers

NAN, DAYS = float("nan"), [dt.date(2020, 1, 1), dt.date(1969, 7, 20), dt.date(2024, 2, 29)]
MOMENTS = [dt.datetime(2020, 1, 1, 9, 30), dt.datetime(2021, 7, 1, 0, 0, 0, 5000), None]
MONEY = [Decimal("3.10"), Decimal("-4.35"), Decimal("1200.00"), None]
LONG = [Decimal("0.333333333333333333333333"), Decimal("12345678901.123456789012345678901234"), None]
TEXT, FLAGS, SPANS = ["x", "é", "", None], [True, False, None], [dt.timedelta(1), dt.timedelta(0, 5), None]
ARROW = [
    ([1, -2, 100, None], pa.int8()),
    ([2**60 + 1, 2**60 + 2, None], pa.int64()),
    ([0.1, 2.5, 7.0, NAN, None], pa.float64()),
    ([0.1, 2.5, 7.0, NAN, None], pa.float32()),
    ([0.1, 2.5, 7.0, NAN], pa.float64()),
    (FLAGS, pa.bool_()),
    (TEXT, pa.string()),
    (TEXT, pa.large_string()),
    ([b"a", b"\xff", None], pa.binary()),
    (TEXT, pa.dictionary(pa.int8(), pa.string())),
    ([*DAYS, None], pa.date32()),
    (MOMENTS, pa.timestamp("ms")),
    (MOMENTS, pa.timestamp("us", "Europe/Paris")),
    ([dt.time(9), dt.time(17, 30), None], pa.time64("us")),
    (SPANS, pa.duration("s")),
    (MONEY, pa.decimal128(8, 2)),
    (LONG, pa.decimal128(38, 24)),
]
KINDS = {
    "pyarrow": [*ARROW, ([None], pa.null())],
    "polars": [
        ([1, -2, 100, None], pl.Int8),
        ([1, 2, 3], pl.UInt32),
        ([2**63 + 1, 2**63 + 2, None], pl.UInt64),
        ([0.1, 2.5, 7.0, NAN, None], pl.Float64),
        ([0.1, 2.5, 7.0, NAN, None], pl.Float32),
        ([0.1, 2.5, 7.0, None], pl.Float64),
        (FLAGS, pl.Boolean),
        (FLAGS[:2], pl.Boolean),
        (TEXT, pl.String),
        (TEXT, pl.Categorical),
        (TEXT, pl.Enum(["é", "unused", "x", ""])),
        ([*DAYS, None], pl.Date),
        (MOMENTS, pl.Datetime("ns")),
        (MOMENTS, pl.Datetime("ms", "Asia/Tokyo")),
        ([dt.time(9), dt.time(17, 30), None], pl.Time),
        (SPANS, pl.Duration("us")),
        (MONEY, pl.Decimal(10, 2)),
        (LONG, pl.Decimal(38, 24)),
        ([None], pl.Null),
    ],
    "pandas": [
        (["x", "y", None, NAN, pd.NA, pd.NaT], object),
        ([0, 1, 2, 7], object),
        ([0, 1, 2, None, NAN], object),
        ([np.int64(3), np.int64(4), np.int64(9)], object),
        ([1, 2.5, 3.0, None], object),
        ([2**70, 5, None], object),
        ([*FLAGS, NAN], object),
        (MONEY, object),
        ([*LONG, Decimal("1.5"), Decimal("2.500"), Decimal("1E+3"), NAN], object),
        ([*DAYS, None], object),
        (MOMENTS, object),
        (MOMENTS, "datetime64[ms]"),
        (MOMENTS, "datetime64[ns, UTC]"),
        (SPANS, "timedelta64[s]"),
        (FLAGS, "boolean"),
        ([1, 2, 9, None], "UInt8"),
        ([0.1, 2.5, 7.0, None], "Float32"),
        ([0.1, 2.5, 7.0, NAN], "float32"),
        ([0.1, 2.5, 7.0, NAN], "float16"),
        (TEXT, "string"),
        (TEXT, pd.CategoricalDtype(["é", "unused", "x", ""], ordered=True)),
        ([0, 0, 3, 8], pd.SparseDtype("int64", 0)),
        ([0.0, 0.5, 2.0, NAN], pd.SparseDtype("float64", 0.0)),
        ([0.0, 0.5, 2.0, NAN], pd.SparseDtype("float32")),
        (FLAGS[:2], pd.SparseDtype(bool)),
        *((values, pd.ArrowDtype(kind)) for values, kind in ARROW),
    ],
}
RAISE_PAY = Domain(mutable=["pay"], levers={"pay": Lever("up", step=1, high=59)})


def table_of(library, columns):
    """A table from each column's cells and type."""
    if library == "polars":
        return pl.DataFrame([pl.Series(name, cells, kind) for name, (cells, kind) in columns.items()])
    if library == "pyarrow":
        return pa.table({name: pa.array(cells, kind) for name, (cells, kind) in columns.items()})

    def series(cells, kind):
        if isinstance(kind, pd.ArrowDtype):
            return pd.Series(pd.arrays.ArrowExtensionArray(pa.array(cells, kind.pyarrow_dtype)))
        return pd.Series(cells, dtype=kind)

    return pd.DataFrame({name: series(*column) for name, column in columns.items()})


def spelt(column):
    """Each cell with its own type and its column's, as text."""
    if isinstance(column, pa.ChunkedArray):
        return [f"{column.type} {cell!r}" for cell in column.to_pylist()]
    return [f"{column.dtype!r} {type(cell).__name__} {cell!r}" for cell in column.to_list()]


class Spy:
    """A model that notes, for each of its columns, every cell that it is ever given."""

    def __init__(self, names):
        self.seen, self.libraries = {name: set() for name in names}, set()

    def __call__(self, rows):
        self.libraries.add(type(rows))
        people = np.asarray(rows["person"]).tolist()
        for name, seen in self.seen.items():
            seen.update(zip(people, spelt(rows[name]), strict=True))
        return np.asarray(rows["pay"], float)


def random_table(library, rng, count):
    columns = {"pay": (rng.integers(10, 60, count).tolist(), None), "person": (list(range(count)), None)}
    for k in rng.permutation(len(KINDS[library])):
        values, kind = KINDS[library][k]
        shares = rng.dirichlet(np.ones(len(values)))  # so that some kinds of cell are rare, or absent
        columns[f"c{k}"] = [values[i] for i in rng.choice(len(values), count, p=shares)], kind
    return table_of(library, columns), list(columns)[2:]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("library", KINDS)
def test_every_untouched_cell_arrives_as_it_came(library, seed, tmp_path):
    X, names = random_table(library, np.random.default_rng(seed), [210, 30][seed])
    model, challenger = Spy(names), Spy(names)
    explainer = Explainer(model, X, RAISE_PAY, desired=(50, None), challengers=[challenger])
    for seen in (*model.seen.values(), *challenger.seen.values()):
        seen.clear()  # so that every cell must be seen again in a search
    plans = explainer.prescribe_many(X, progress=False)
    assert all(plan.success for plan in plans)
    for i in range(4):
        assert explainer.prescribe(X[i : i + 1]).actions == plans[i].actions
    plans.save(tmp_path / "plans")
    loaded = Plans.load(tmp_path / "plans")
    assert loaded == plans and explainer.verify(loaded).holds.all()
    assert durability(loaded, [model]) == 1
    for spy in (model, challenger):
        assert spy.libraries == {type(X)}
        for name in names:
            assert spy.seen[name] == set(enumerate(spelt(X[name]))), name


@pytest.fixture
def people():
    rng = np.random.default_rng(0)
    pay, group = rng.integers(10, 60, 400), rng.integers(0, 4, 400)
    return (
        pay.tolist(),
        group,
        ((pay - 35) / 8 + np.array([-1, 1, 0, 2.5])[group] + rng.normal(size=400) > 0.5) * 1,
    )


def behind(*steps):
    front = make_column_transformer((make_pipeline(*steps), ["group"]), remainder="passthrough")
    return make_pipeline(front, LogisticRegression(max_iter=500))


def encoded():
    return behind(OneHotEncoder(handle_unknown="ignore"))


def encoded_whole():
    front = make_column_transformer((OneHotEncoder(), ["group"]), remainder=StandardScaler())
    return make_pipeline(front, LogisticRegression())


def boosted():
    return XGBClassifier(n_estimators=8, max_depth=3, n_jobs=1, enable_categorical=True)


MODELS = {
    "polars text": ("polars", TEXT, pl.String, encoded),
    "polars enum": ("polars", TEXT, pl.Enum(["é", "x", ""]), boosted),
    "polars dates": ("polars", [*DAYS, DAYS[0]], pl.Date, lambda: behind(StandardScaler())),
    "polars flags": ("polars", [*FLAGS, False], pl.Boolean, boosted),
    "polars NaN": ("polars", [1.5, NAN, 4.0, None], pl.Float64, lambda: behind(SimpleImputer())),
    "arrow integers": ("pyarrow", [1, 5, None, 9], pa.int16(), boosted),
    "arrow text": ("pyarrow", TEXT, pa.string(), encoded_whole),
    "decimals": ("pandas", [*MONEY[:3], Decimal("0.07")], object, encoded),
    "float16": ("pandas", [0.1, 2.7, 1.3, 9.9], "float16", lambda: behind(StandardScaler())),
    "two gaps": ("pandas", ["x", NAN, "y", None], object, encoded),
}


@pytest.mark.parametrize("case", MODELS)
def test_plans_are_the_cheapest_for_the_users_own_rows(case, people):
    (pay, group, y), (library, values, kind, make) = people, MODELS[case]

    def table(pay, group):
        return table_of(library, {"pay": (pay, None), "group": ([values[i] for i in group], kind)})

    every = table([*np.repeat(range(10, 60), 4).tolist(), *pay], [*range(4)] * 50 + [*group])
    X = every[200:]
    model = make().fit(X, y)
    met = model.predict(every[:200]).reshape(50, 4)
    explainer = Explainer(model, X, RAISE_PAY, desired=1, tolerance=0)
    plans = explainer.prescribe_many(X[:40], progress=False)
    assert np.allclose([plan.score_before for plan in plans], model.predict_proba(X[:40])[:, 1], atol=1e-6)
    for plan, now, own in zip(plans, pay, group, strict=False):
        least = next((value for value in range(now, 60) if met[value - 10, own]), None)
        assert (plan.actions.get("pay", now) if plan.success else None) == least
    assert {plan.status for plan in plans} <= {"already_met", "optimal", "infeasible"}


def test_a_booster_that_was_trained_on_pandas_categories_takes_a_polars_background(people, capfd):
    pay, group, y = people
    X = pd.DataFrame({"pay": pay, "group": pd.Categorical.from_codes(group, list("dbca"))})
    model = LGBMClassifier(n_estimators=5, n_jobs=1, verbose=-1).fit(X, y)
    plans = Explainer(model, pl.from_pandas(X), RAISE_PAY, desired=1).prescribe_many(pl.from_pandas(X[:20]))
    assert np.allclose([plan.score_before for plan in plans], model.predict_proba(X[:20])[:, 1])
    assert "Fatal" not in capfd.readouterr().err


def test_a_formula_that_was_fitted_on_a_converted_polars_frame(people):
    pay, group, y = people
    X = pl.DataFrame({"pay": pay, "job": pl.Series(["dbca"[i] for i in group], dtype=pl.Categorical)})
    fit = logit("y ~ pay + job", X.to_pandas().assign(y=y)).fit(disp=0)
    plan = Explainer(fit, X, RAISE_PAY, desired=1).prescribe(X[3])
    assert plan.score_before == pytest.approx(fit.predict(X.to_pandas())[3])


def by_polars(rows):
    return rows.select(
        pl.col("pay") + 20 * pl.col("rate").is_null() - 5 * pl.col("rate").is_nan().fill_null(False)
    )


def test_a_polars_function_in_every_call():
    X = pl.DataFrame({"pay": range(10, 58), "rate": [0.5, None, NAN, 1.5] * 12})
    explainer = Explainer(by_polars, X, RAISE_PAY, desired=(45, None))
    least = [45, 25, 50, 45]
    for copy in (explainer, pickle.loads(pickle.dumps(explainer))):
        plans = copy.prescribe_many(X[:4], progress=False)
        assert [plan.actions["pay"] for plan in plans] == least
    for i, plan in enumerate(plans):
        for row in (X.row(i, named=True), plan.row):
            assert explainer.prescribe(row).actions["pay"] == least[i]
        assert explainer.diagnose(X[i]).score == by_polars(X[i]).item()
        assert f"{least[i]} or more" in explainer.report(X[i]).html
    assert local_cbfi(by_polars, X[1], X).importance["rate"] != 0


def test_challengers_of_a_polars_model(people):
    pay, group, y = people
    X = pl.DataFrame({"pay": pay, "group": [TEXT[i] for i in group]})
    model = encoded().fit(X, y)
    challengers = make_challengers(model, X, y, n=3)
    plans = Explainer(model, X, RAISE_PAY, desired=1, challengers=challengers).prescribe_many(X[:40])
    after = X[:40].with_columns(pay=pl.Series([plan.counterfactual.pay.item() for plan in plans]))
    assert all(each.predict(after).all() for each in (model, *challengers))


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_a_function_for_pandas_still_takes_another_librarys_background(library):
    X = table_of(library, {"pay": (list(range(10, 40)), None), "job": (["a", "b", None] * 10, None)})
    explainer = Explainer(lambda rows: rows.pay + 9 * rows.job.isna(), X, RAISE_PAY, desired=(30, None))
    assert [plan.actions for plan in explainer.prescribe_many(X[1:3])] == [{"pay": 30}, {"pay": 21}]


@pytest.mark.parametrize("dtype", [object, pd.ArrowDtype(pa.decimal128(6, 2))])
def test_a_decimal_is_an_amount(dtype):
    X = pd.DataFrame(
        {"pay": pd.Series([Decimal(cents).scaleb(-2) for cents in range(1000, 2000, 7)], dtype=dtype)}
    )
    domain = Domain(mutable=["pay"], levers={"pay": Lever(step=0.01)})
    for model in (
        lambda rows: [cell * Decimal(3) >= Decimal("45.03") for cell in rows.pay],
        lambda rows: [cell * 3.0 >= 45.02 for cell in rows.pay],  # which a Decimal refuses
    ):
        plan = Explainer(model, X, domain, desired=(1, None)).prescribe(X[:1])
        assert plan.actions == {"pay": 15.01} and plan.counterfactual.pay.item() == Decimal("15.01")


@pytest.mark.filterwarnings("ignore:pandas.DataFrame with sparse")
@pytest.mark.parametrize("dtype", [bool, "uint8", float])
def test_sparse_dummies(dtype, people):
    pay, group, y = people
    X = pd.get_dummies(pd.DataFrame({"pay": pay, "job": group}), columns=["job"], sparse=True, dtype=dtype)
    model = LogisticRegression(max_iter=500).fit(X, y)
    plans = Explainer(model, X, Domain(immutable=["pay"]), desired=1).prescribe_many(X[:30])
    after = plans.counterfactuals
    assert any(plan.actions for plan in plans) and after.dtypes.equals(X.dtypes)
    assert model.predict(after).tolist() == [plan.success for plan in plans]


@pytest.mark.parametrize("dtype", [object, pd.ArrowDtype(pa.decimal128(6, 2))])
def test_decimals_follow_the_graph(dtype):
    X = pd.DataFrame(
        {"pay": [Decimal(k) for k in range(10, 40)], "tax": [Decimal(k) / 4 for k in range(10, 40)]}
    )
    X = X.astype(dtype)
    domain = Domain([("pay", "tax")], mutable=["pay"], mechanisms={"tax": lambda rows: 0.25 * rows.pay})
    plan = Explainer(lambda rows: rows.tax.astype(float), X, domain, desired=(5.2, None)).prescribe(X[:1])
    assert plan.counterfactual.iloc[0].tolist() == [Decimal(21), Decimal("5.25")]
    assert plan.counterfactual.dtypes.equals(X.dtypes)


def test_a_kind_of_gap_that_the_background_lacks():
    X = pd.DataFrame({"pay": range(10, 40), "job": pd.Series(["a", "b", NAN] * 10, dtype=object)})
    model = lambda rows: rows.pay + [9 * (cell is None) for cell in rows.job]  # noqa: E731
    explainer = Explainer(model, X, RAISE_PAY, desired=(30, None))
    assert explainer.prescribe(X[:1].assign(job=None)).actions == {"pay": 21}
    assert explainer.prescribe({"pay": 10, "job": None}).actions == {"pay": 30}  # it only says "missing"


def test_version_3_stays_readable(tmp_path):
    fixture = Path(__file__).parent / "fixtures" / "plans_v3.jsonl"
    plans, spy = Plans.load(fixture), Spy(["rate", "fee", "grade", "job_a", "job_b"])
    assert durability(plans, [spy]) == 1 and spy.libraries == {pl.DataFrame}
    first = {name: [text for _, text in sorted(seen)] for name, seen in spy.seen.items()}
    assert first["rate"] == spelt(pl.Series([None, NAN], dtype=pl.Float32))
    assert first["fee"] == spelt(pl.Series([Decimal("3.10"), None], dtype=pl.Decimal(8, 2)))
    assert first["grade"] == spelt(pl.Series(["low", None], dtype=pl.Enum(["low", "high"])))
    assert first["job_a"] == spelt(pl.Series([1.0, -1.0])) and plans[0].row["job"] == "a"
    plans.save(tmp_path / "plans")
    assert (tmp_path / "plans").read_text("utf-8") == fixture.read_text("utf-8")


# The guard


def test_the_guard_finds_one_altered_cell_among_many():
    X = pd.DataFrame({"pay": np.arange(9000) % 50, "other": "a", "owner": ["no", 1] * 4499 + ["no", True]})
    reads_text = lambda rows: rows.pay + (rows.owner.astype(str) == "True")  # noqa: E731
    with pytest.raises(ValueError, match="the model 'owner' just as"):
        Explainer(reads_text, X, RAISE_PAY, desired=(30, None))
    with pytest.raises(ValueError, match="the model 'owner' just as"):
        Explainer(lambda rows: rows.pay, X, RAISE_PAY, desired=(30, None), challengers=[reads_text])


def test_the_guard_sees_a_model_that_reads_the_index():
    X = pd.DataFrame({"pay": range(10, 40)}, index=range(100, 130))
    with pytest.raises(ValueError, match="index"):
        Explainer(lambda rows: rows.pay + rows.index, X, RAISE_PAY, desired=(30, None))


def test_the_guard_raises_no_false_alarm():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"pay": range(10, 40), "rate": [np.inf, NAN, 1.0] * 10, "owner": ["no", 1, True] * 10})
    X.index = [7] * 30

    def writes_to_its_argument(rows):
        rows["pay"] += 1
        return rows.pay

    for model in (
        lambda rows: rows.pay + rng.normal(size=len(rows)),
        lambda rows: rows.pay - rows.pay.mean(),
        lambda rows: rows.pay + np.arange(len(rows)),
        lambda rows: rows.pay * rows.rate,
        lambda rows: rows.pay + rows.rate.astype(int),
        writes_to_its_argument,
    ):
        assert np.isfinite(Explainer(model, X, RAISE_PAY, desired=(30, None)).prescribe(X[2:3]).score_before)
    assert X.pay.tolist() == list(range(10, 40))


# Scaled dummies

SCALINGS = {
    "standard": lambda X: StandardScaler().fit_transform(X),
    "float32": lambda X: StandardScaler().fit_transform(X.astype("float32")),
    "signs": lambda X: MinMaxScaler((-1, 1)).fit_transform(X).astype(int),
    "survey": lambda X: 2 - X.to_numpy(int),
}


@pytest.mark.parametrize("how", ["prefix", "no prefix", "dropped", "declared"])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_scaled_dummies_stay_one_category(scaling, how, people, tmp_path):
    pay, group, y = people
    bits = pd.get_dummies(group, drop_first=how == "dropped", dtype=float)
    names = [f"{'' if how == 'no prefix' else 'job_'}{'abcd'[k]}" for k in bits]
    X = pd.DataFrame(SCALINGS[scaling](bits), columns=names).assign(pay=pay)
    model = LogisticRegression(max_iter=500).fit(X, y)
    domain = Domain(immutable=["pay"], one_hot={"work": names} if how == "declared" else {})
    plans = Explainer(model, X, domain, desired=1).prescribe_many(X[:60], progress=False)
    assert sum(plan.status == "optimal" for plan in plans) > 10
    assert set(plans.counterfactuals[names].itertuples(index=False)) <= set(X[names].itertuples(index=False))
    assert plans.counterfactuals.dtypes.equals(X.dtypes)
    plans.save(tmp_path / "plans")
    assert Plans.load(tmp_path / "plans").counterfactuals.equals(plans.counterfactuals)


def test_a_scaled_thermometer_stays_nested():
    years = np.arange(200) % 8
    bits = pd.DataFrame({f"over_{k}": years > k for k in (1, 3, 5)})
    X = (bits - bits.mean()) / bits.std()
    domain = Domain(immutable=[], thermometer={"years": list(X)})
    plan = Explainer(lambda rows: rows.over_5, X, domain, desired=(1, None)).prescribe(X.iloc[0].round(8))
    assert plan.counterfactual.iloc[0].tolist() == X.iloc[7].tolist()
    with pytest.raises(ValueError, match="lowest first"):
        Explainer(
            lambda rows: rows.over_5, X, Domain(thermometer={"years": list(X)[::-1]}), desired=(1, None)
        )


def test_a_standardised_dummy_that_the_background_never_sets(people):
    pay, group, y = people
    X = StandardScaler().set_output(transform="pandas").fit_transform(pd.get_dummies(group, prefix="job"))
    explainer = Explainer(lambda rows: rows.job_3, X[group != 0], Domain(immutable=[]), desired=(1, None))
    plan = explainer.prescribe(X[group == 0][:1])
    assert plan.counterfactual.iloc[0].tolist() == X[group == 3].iloc[0].tolist()


def test_unrelated_columns_of_two_values_are_no_group():
    rng = np.random.default_rng(0)
    bits = rng.random((500, 60)) < rng.uniform(0.01, 0.99, 60)
    X = pd.DataFrame(np.where(bits, 60, 36)).add_prefix("term_")
    assert len(Explainer(lambda rows: rows.term_0, X, desired=(50, None)).features) == 60
