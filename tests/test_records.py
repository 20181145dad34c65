"""Saved plans read back equal, bad files are refused by line, and stored plans are rechecked."""

import datetime as dt
import json
import pickle
from dataclasses import replace
from decimal import Decimal
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal, assert_index_equal
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import RidgeClassifier
from sklearn.tree import DecisionTreeClassifier

from acbfi import Domain, Explainer, Lever, Plans, datasets, make_challengers
from acbfi.plans.records import read_records

FIXTURE = Path(__file__).parent / "fixtures" / "plans_v1.jsonl"
DAYS = pd.date_range("2024-03-30", periods=3)
COLUMNS = {
    "float": pd.Series([0.1 + 0.2, 1e-300, 1e22]),
    "float32": pd.Series([0.1, 0.7, 1 / 3], dtype="float32"),
    "int8": pd.Series([-1, 2, 3], dtype="int8"),
    "large integers": pd.Series([2**63 + 1, 2**63 + 2, 3], dtype="UInt64"),
    "large plain integers": pd.Series([2**63 + 1, 2**63 + 2, 3], dtype="uint64"),
    "Int64": pd.Series([1, 2, 3], dtype="Int64"),
    "Float32": pd.Series([0.1, 0.2, 0.3], dtype="Float32"),
    "bool": pd.Series([True, False, True]),
    "boolean": pd.Series([True, False, True], dtype="boolean"),
    "text": pd.Series(["é\u2028\n", '"%s" {0}', "NaN"]),
    "object": pd.Series(["a", 1, (2, "b")], dtype=object),
    "object with None": pd.Series(["a", "b", None], dtype=object),
    "decimal": pd.Series([Decimal("1.1"), Decimal("2.5"), Decimal(3)]),
    "string": pd.Series(["a", "b", "c"], dtype="string"),
    "python string": pd.Series(["a", "b", "c"], dtype="string[python]"),
    "category": pd.Series(pd.Categorical(["b", "a", "c"], ["c", "unused", "b", "a"], ordered=True)),
    "integer category": pd.Series([30, 10, 20], dtype="category"),
    "intervals": pd.Series(pd.cut([1, 5, 9], [0, 2, 6, np.inf])),
    "timestamps": pd.Series(DAYS),
    "zoned": pd.Series(DAYS.tz_localize("Europe/Paris")),
    "dates": pd.Series(DAYS.date),
    "durations": pd.Series(DAYS - DAYS[1]),
    "periods": pd.Series(DAYS.to_period("D")),
    "arrow integer": pd.Series([1, 2, 3], dtype="int32[pyarrow]"),
    "arrow float": pd.Series([0.1, 0.2, 0.3], dtype="float[pyarrow]"),
    "arrow bool": pd.Series([True, False, True], dtype="bool[pyarrow]"),
    "arrow text": pd.Series(["a", "b", "c"], dtype=pd.ArrowDtype(pa.string())),
    "arrow dates": pd.Series(DAYS.date, dtype="date32[pyarrow]"),
    "arrow zoned": pd.Series(DAYS.tz_localize("UTC"), dtype=pd.ArrowDtype(pa.timestamp("us", "UTC"))),
    "arrow decimal": pd.Series(
        map(Decimal, ["1.10", "2.50", "3.00"]), dtype=pd.ArrowDtype(pa.decimal128(5, 2))
    ),
    "arrow dictionary": pd.Series(
        ["a", "b", "c"], dtype=pd.ArrowDtype(pa.dictionary(pa.int8(), pa.string()))
    ),
}
INDEXES = {
    "repeated": pd.Index([7, 7, -1], name="case"),
    "text": pd.Index(["a", None, "李"]),
    "mixed": pd.Index(["1", 1, (2, "b")]),
    "objects": pd.Index(["a", "b", "c"], dtype=object),
    "floats": pd.Index([0.5, np.nan, np.inf], dtype="float32"),
    "nullable": pd.Index([1, None, 2**62 + 1], dtype="Int64"),
    "large": pd.Index([2**63 + 1, 2**64 - 1, 3], dtype="uint64"),
    "large with a gap": pd.Index(
        pd.array([2**63 + 1, 2**64 - 1, 3], "UInt64").take([0, -1, 1], allow_fill=True)
    ),
    "dates": DAYS[[2, 0]].insert(1, pd.NaT),
    "zoned": DAYS.tz_localize("Europe/Paris")[[2, 0, 1]].rename(("a", 1)),
    "periods": DAYS.to_period("M"),
    "intervals": pd.interval_range(0, 3),
    "categories": pd.CategoricalIndex(["b", "a", "b"], ["b", "z", "a"]),
    "levels": pd.MultiIndex.from_arrays([["a", "a", None], DAYS[[2, 2, 0]], [1, 1, 2]], names=["x", None, 3]),
    "one level": pd.MultiIndex.from_arrays([[1, 2, 3]]),
    "tuples": pd.Index([(1, 2), (3, 4), (5, 6)], tupleize_cols=False),
}


def first_column(rows):
    return rows.iloc[:, 0].astype(float)


def refuse(token):
    raise AssertionError(f"{token} isn't JSON")


def stored_messages(plans):
    """The messages of `plans` with no model, which a room takes."""
    return [plan.message for plan in pickle.loads(pickle.dumps(plans))]


def reloaded(plans, path):
    """`plans` after a save and a load, having checked that nothing changed."""
    plans.save(path)
    written = path.read_bytes()
    assert len([json.loads(line, parse_constant=refuse) for line in written.splitlines()]) == len(plans) + 1
    loaded = Plans.load(path)
    assert loaded == plans
    strictly = {
        "check_exact": True,
        "check_index_type": "equiv" if len(plans) else False,
    }  # an empty index has no labels to type
    assert_frame_equal(loaded.counterfactuals, plans.counterfactuals, **strictly)
    assert_frame_equal(loaded.to_frame(), plans.to_frame(), **strictly)
    for old, new in zip(plans[:12], loaded[:12], strict=True):
        assert (new.row, new.actions, new.downstream) == (old.row, old.actions, old.downstream)
        assert new == old and new.counterfactual.dtypes.equals(old.counterfactual.dtypes)
    loaded.save(path)
    assert path.read_bytes() == written
    return loaded


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plans.jsonl"


@pytest.fixture(scope="module")
def simple():
    return Explainer(
        first_column, pd.DataFrame({"x": range(10), "y": 0.5}), Domain(immutable=[]), desired=(5, None)
    )


@pytest.mark.parametrize("kind", COLUMNS)
def test_every_kind_of_column(kind, path):
    X = pd.DataFrame({"x": [0, 1, 2], "c": COLUMNS[kind]})
    wanted = float(X.c[1]) if kind == "decimal" else X.c.tolist()[1]
    model = lambda rows: rows.x + 10 * np.array([pd.notna(v) and v == wanted for v in rows.c.tolist()])  # noqa: E731
    explainer = Explainer(model, X, Domain(immutable=[]), desired=(10, None))
    exact = X.astype({"c": object}) if X.c.dtype == "uint64" else X  # or a gap would round them
    for rows in (X, exact.reindex([2, 5, 0]).assign(x=1)):  # the second has a gap
        plans = explainer.prescribe_many(rows)
        assert "c" in plans.changes().feature.tolist()
        assert explainer.verify(reloaded(plans, path)).holds.equals(plans.to_frame().success)


@pytest.mark.parametrize("kind", INDEXES)
def test_every_kind_of_index(kind, simple, path):
    plans = simple.prescribe_many(pd.DataFrame({"x": [1, 7, 2], "y": 0.5}, INDEXES[kind]))
    assert_index_equal(simple.verify(reloaded(plans, path)).index, INDEXES[kind], exact=True)
    reloaded(plans[:0], path)


@pytest.mark.parametrize("dtype", [bool, "uint8", float, "boolean"])
@pytest.mark.parametrize("drop_first", [False, True])
def test_dummies(dtype, drop_first, path):
    X = pd.get_dummies(pd.DataFrame({"x": [0, 1, 2], "job": list("abc")}), dtype=dtype, drop_first=drop_first)
    X = X[["job_c", "x", *X.columns[1:-1]]]
    # Enough rows to show that the dummies go together, and that x isn't tied to them
    background = pd.concat([X.assign(x=x) for x in range(3)] * 10)
    plans = Explainer(first_column, background, Domain(immutable=[]), desired=(1, None)).prescribe_many(X)
    assert reloaded(plans, path)[0].actions == {"job": "c"}


@pytest.mark.parametrize("names", [[0, 1], [1, "1"], ["größe", "收入"], ["%s", 'a"\\'], [("a", 1), ("a", 2)]])
def test_names(names, path):
    X = pd.DataFrame({"a": range(10), "b": range(10)}).set_axis(pd.Index(names, tupleize_cols=False), axis=1)
    explainer = Explainer(first_column, X, Domain([tuple(names)], immutable=[]), desired=(5, None))
    plan = reloaded(explainer.prescribe_many(X), path)[0]
    assert (plan.actions, plan.downstream) == ({names[0]: 5}, {names[1]: 5})


@pytest.mark.parametrize(
    "dtype", [object, "category", "string", pd.CategoricalDtype(["a", "b"], ordered=True)]
)
def test_unseen_labels_and_no_one_elses(dtype, path):
    X = pd.DataFrame({"x": [0, 9], "job": pd.Series(["a", "b"], dtype=dtype), "id": ["secret 1", "secret 2"]})
    explainer = Explainer(first_column, X, Domain(immutable=["id"]), desired=(5, None))
    plans = explainer.prescribe_many(
        pd.DataFrame({"x": 0, "job": ["z", "a", "y"], "id": ["secret 3", "p", "q"]})
    )
    assert reloaded(plans[::-1], path)[0].row["job"] == "y"
    reloaded(plans[1:], path)
    assert "secret" not in path.read_text()


def test_every_status_and_setting(path):
    data = datasets.load("diabetes")
    labels = data.y.map({0: "négatif", 1: "positif"})
    model = RandomForestClassifier(5, random_state=0).fit(data.X, labels)
    explainer = Explainer(model, data.X, data.domain, desired=np.str_("négatif"), threshold=np.float32(0.7))
    rows = data.X.head(40).astype(object)
    rows.iloc[3, 1] = "high"
    levers = {"bmi": Lever(max_change=np.float32(1.1)), "glucose": Lever(values=np.arange(130, 150, 5))}
    statuses = set()
    for method in ("auto", "igbs"):
        plans = explainer.prescribe_many(rows, method, exclude=np.array(["bloodpressure"]), levers=levers)
        loaded = reloaded(plans, path)
        assert [plan.message for plan in loaded] == stored_messages(plans)
        assert_frame_equal(loaded.audit("pregnancies"), plans.audit("pregnancies"))
        assert explainer.verify(loaded).holds.equals(plans.to_frame().success)
        statuses |= set(loaded.to_frame().status)
    assert statuses == {"optimal", "found", "already_met", "infeasible", "not_found", "invalid_row"}
    reloaded(explainer.alternatives(data.X.iloc[0]), path)


@pytest.mark.parametrize("model", [DecisionTreeClassifier(), RidgeClassifier()])
def test_a_set_of_classes_and_a_score_that_is_no_probability(model, path):
    X = pd.DataFrame({"x": range(9)})
    model.fit(X, list("aaabbbccc"))
    plans = Explainer(model, X, Domain(immutable=[]), desired={"b", "c"}).prescribe_many(X)
    assert (message := reloaded(plans, path)[0].message) == stored_messages(plans)[
        0
    ] and "'b' or 'c'" in message


def test_a_thermometer_and_an_odd_row_of_dummies(path):
    level = np.arange(120) % 3
    X = pd.DataFrame({"t_2": level > 1, "t_1": level > 0}).join(pd.get_dummies(list("ab") * 60, "job"))
    domain = Domain(mutable=["t"], thermometer={"t": ["t_1", "t_2"]})
    plans = Explainer(first_column, X, domain, desired=(1, None)).prescribe_many(X[:3].assign(job_b=True))
    assert reloaded(plans, path)[0].counterfactual.all(axis=None)


def test_more_rows_than_one_chunk(path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.random((1300, 100)), pd.Index(map(str, range(1300)), dtype=object))
    explainer = Explainer(first_column, X, Domain(immutable=[]), desired=(-1, None))
    reloaded(explainer.prescribe_many(X), path)
    lines = path.read_text().splitlines()
    lines[1234] = lines[1234].replace('"already_met"', '"fine"')
    path.write_text("\n".join(lines))
    with pytest.raises(ValueError, match="line 1235: 'fine' isn't a status"):
        Plans.load(path)


def test_a_failed_save_keeps_the_old_file(simple, path):
    path.write_text("old")
    plans = simple.prescribe_many(pd.DataFrame({"x": [1], "y": 0.5}, [frozenset()]))
    with pytest.raises(TypeError, match="can't be stored"):
        plans.save(path)
    assert path.read_text() == "old" and list(path.parent.iterdir()) == [path]


def test_version_1_stays_readable():
    plans = Plans.load(FIXTURE)
    assert [plan.status for plan in plans] == ["optimal", "already_met", "infeasible", "invalid_row"]
    row = {"debt": 0.6, "rate": 12, "années": 2, "home": "rent", "job": "b", "opened": dt.date(2024, 3, 1)}
    assert (plans[0].row, plans[0].actions, plans[0].downstream) == (row, {"debt": 0.4}, {"rate": 10})
    dtypes = ["float32", "int64", "Int64", "category", "bool", "bool", "object"]
    assert plans[0].counterfactual.dtypes.astype(str).tolist() == dtypes
    assert read_records(FIXTURE).results.bound.tolist() == [plans[0].cost + 0.5, 0, np.inf, 0]
    assert plans[1].row["années"] is None and plans.to_frame().index.tolist() == [11, 12, 12, 14]


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_release_s_domain_and_plans_still_hold(version, path):
    "acbfi 0.1.0 and 0.2.0 wrote these files, for this town and this college."
    town = pd.DataFrame(
        product(range(17), [-3, 0, 3], ["day", "evening"]), columns=["study", "skill", "course"]
    )
    town["skill"] += 2 * town.study
    domain = Domain.load(FIXTURE.with_name(f"college_v{version}.toml"))
    stored = Plans.load(FIXTURE.with_name(f"college_v{version}.jsonl"))
    assert (stored[0].actions, stored[0].downstream) == ({"study": 9}, {"skill": 21})
    assert "from 4" in stored[0].message and reloaded(stored, path) == stored

    explainer = Explainer(lambda rows: rows.study + rows.skill, town, domain, desired=(29, None))
    checked = explainer.verify(stored)
    assert checked.holds.to_dict() == {"Ada": True, "Ben": False, "Cy": True} == checked.held.to_dict()
    assert not checked.mismatch.any()
    for plan in stored:
        again = explainer.prescribe(plan.row)
        assert again.actions == plan.actions and again.success == plan.success


@pytest.mark.parametrize("start, end", [("\ufeff", "\n"), ("", "\r\n"), ("\ufeff", "\r\n\r\n")])
def test_a_bom_or_windows_line_ends(start, end, path):
    path.write_bytes((start + end.join(FIXTURE.read_text("utf-8").splitlines()) + end).encode())
    assert Plans.load(path) == Plans.load(FIXTURE)


@pytest.mark.parametrize(
    "old, new, complaint",
    [
        ('"version": 1', '"version": 4', "format version 4.*Upgrade"),
        ('"version": 1', '"version": "1"', "line 1: It isn't the header"),
        ('"records": 4', '"records": 3', "counts 3 records, but it has 4"),
        ('"float32"', '"float33"', "line 1.*float33"),
        ('"columns": ["debt"', '"columns": ["dept"', "line 1"),
        ('"rate": 12', '"rate": NaN', "line 2.*NaN"),
        ('"rate": 12', '"rate": 1e999', "line 2.*'rate'"),
        ('"rate": 12', '"rate": "12"', "line 2: 'rate' must be a number"),
        ('"rate": 12, ', "", "line 2: It lacks 'rate'"),
        ('"rate": 12', '"rate": 12, "age": 3', "line 2.*'age'"),
        ('"rate": 12', '"rate": {"call": "print"}', "line 2.*isn't a stored value"),
        ('{"debt": 0.4}', '{"dept": 0.4}', "line 2.*'dept'"),
        ('"home": "rent"', '"home": "boat"', "line 2.*'boat'"),
        ('"id": 14', '"id": "x"', "line 5"),
        ('"infeasible"', "4", "line 4: 'status'"),
        ('"0.1.0"}\n', '"0.2.0"}\n', "line 2: Its 'acbfi'"),
        ('{"id": 14', '[]\n{"id": 14', "line 5: It isn't a JSON object"),
    ],
)
def test_a_corrupt_file_is_refused(old, new, complaint, path):
    text = FIXTURE.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new, 1), "utf-8")
    with pytest.raises(ValueError, match=complaint):
        Plans.load(path)


@pytest.mark.parametrize(
    "old, new, complaint",
    [
        ('"records": 4', lambda: '"records": ' + "[" * 100_000, "line 1.*limit of 32"),
        ('"id": 14', lambda: '"id": ' + '{"tuple": [' * 20 + "1" + "]}" * 20, "line 5.*limit of 32"),
        ('"note": ""', lambda: f'"note": "{"x" * 16_000_000}"', "line 2.*limit of 16,000,000 bytes"),
    ],
)
def test_a_file_past_the_limits_is_refused(old, new, complaint, path):
    path.write_text(FIXTURE.read_text("utf-8").replace(old, new(), 1), "utf-8")
    with pytest.raises(ValueError, match=complaint):
        Plans.load(path)


def test_what_could_not_be_loaded_is_not_saved(simple, path):
    plans = simple.prescribe_many(pd.DataFrame({"x": [1], "y": 0.5}, ["x" * 16_000_000]))
    with pytest.raises(ValueError, match="limit of 16,000,000 bytes"):
        plans.save(path)
    assert not path.exists()


def test_a_cut_or_recoded_file_is_refused(path):
    whole = FIXTURE.read_bytes()
    ends = [i + 1 for i, byte in enumerate(whole[:-1]) if byte == ord("\n")]
    cuts = [whole[:end] for end in (*range(0, len(whole) - 1, 97), *ends)]
    for content in (*cuts, whole.decode().encode("utf-16"), whole.decode().encode("latin-1")):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"line \d"):
            Plans.load(path)


def test_a_loaded_plan_says_how_to_get_what_needs_the_model(simple, path):
    plans = simple.prescribe_many(pd.DataFrame({"x": [1], "y": 0.5}))
    plan = reloaded(plans, path)[0]
    for name in ("diagnosis", "ranges", "score_without_downstream", "slack"):
        with pytest.raises(RuntimeError, match="what_if"):
            getattr(plan, name)
    assert simple.what_if(plan.row, plan.actions).ranges == plans[0].ranges == {"x": (5, 9)}


@pytest.fixture(scope="module")
def advised():
    data = datasets.load("diabetes")
    model = RandomForestClassifier(9, random_state=0).fit(data.X, data.y)
    rows = data.X[model.predict(data.X) == 1].head(40)
    plans = Explainer(model, data.X, data.domain, desired=0).prescribe_many(rows)
    return data, model, plans[plans.to_frame().success]


def test_verify_against_refits_and_challengers(advised):
    data, model, plans = advised
    (refit,), after = make_challengers(model, data.X, data.y, 1), plans.counterfactuals
    accepted = refit.predict(after) == 0
    table = Explainer(refit, data.X[data.X.columns[::-1]], data.domain, desired=0).verify(plans)
    assert 0 < accepted.mean() < 1 and np.array_equal(table.holds, accepted) and table.held.all()
    assert np.allclose(table.score_now, refit.predict_proba(after)[:, 0])
    assert np.allclose(table.score_then, model.predict_proba(after)[:, 0])
    assert np.array_equal(table.reason == "", accepted) and np.allclose(table.cost_now, table.cost_then)
    explainer = Explainer(model, data.X, data.domain, desired=0, challengers=[model, refit])
    assert np.array_equal(explainer.verify(plans).reason.str.contains("not challenger 2"), ~accepted)
    assert_frame_equal(explainer.verify(plans[3]), explainer.verify(plans).iloc[[3]])


def test_verify_against_a_new_graph_and_new_limits(advised):
    data, model, plans = advised
    alone = pd.DataFrame([plan.row | plan.actions for plan in plans])
    table = Explainer(model, data.X, replace(data.domain, edges=(), reasons={}), desired=0).verify(plans)
    assert np.array_equal(table.holds, model.predict(alone) == 0) and not table.holds.all()
    levers = {**data.domain.levers, "glucose": Lever(max_change=10)}
    del levers["bmi"]
    domain = replace(data.domain, immutable=[*data.domain.immutable, "bmi"], levers=levers)
    table = Explainer(model, data.X, domain, desired=0).verify(plans)
    for plan, holds, reason in zip(plans, table.holds, table.reason, strict=True):
        far = abs(plan.actions.get("glucose", plan.row["glucose"]) - plan.row["glucose"]) > 10
        assert holds == (not far and "bmi" not in plan.actions)
        assert holds or ("at most 10" if far else "'BMI' is immutable") in reason


def test_verify_keeps_a_persons_own_limits(simple):
    plan = simple.prescribe({"x": 1, "y": 0.5}, levers={"x": Lever(values=[20])})
    assert plan.actions == {"x": 20} and simple.verify(plan).holds.all()
    fixed = Explainer(
        first_column, pd.DataFrame({"x": [0, 9], "y": 1}), Domain(immutable=["x"]), desired=(5, None)
    )
    assert "immutable" in fixed.verify(plan).reason.iloc[0]
    with pytest.raises(TypeError, match="Plans.load"):
        simple.verify("plans.jsonl")


def test_verify_when_the_data_has_changed():
    X = pd.DataFrame({"x": [0.0, 1, 2], "job": ["a", "b", "c"]})
    explainer = Explainer(lambda rows: rows.job == "c", X, Domain(immutable=[]), desired=(1, None))
    plans = explainer.prescribe_many(X.assign(x=[0, np.nan, np.nan]))

    def today(model, background, domain=None):
        return Explainer(model, background, domain, desired=(0, None)).verify(plans).reason.tolist()

    assert "background no longer has" in today(first_column, X.head(2))[0]
    assert "'job' is no longer a feature" in today(first_column, X[["x"]])[0]
    ranked = Domain(immutable=[], levers={"job": Lever("up", order=["b", "c"])})
    assert "no place in its order" in today(first_column, X.tail(2), ranked)[0]
    first, *others = today(lambda rows: rows.x.astype(int), X)
    assert not first and all("'x' is missing" in reason for reason in others)
    with pytest.raises(ValueError, match="lacks 'age'"):
        today(first_column, X.assign(age=1))
