"""`prescribe_many` with threads, processes and a real Dask cluster."""

import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from joblib import parallel_config
from joblib.externals.loky import get_reusable_executor
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from xgboost import XGBClassifier

from acbfi import Domain, Explainer, datasets
from acbfi.search import batches
from acbfi.search.exact import proof

LINE = pd.DataFrame({"id": np.arange(60), "x": np.arange(60) % 20})


@pytest.fixture(scope="module", params=["exact", "general"])
def case(request):
    data = datasets.load("diabetes")
    X, y = data.X[:200], data.y[:200]
    exact = request.param == "exact"
    model = (
        GradientBoostingClassifier(n_estimators=20)
        if exact
        else make_pipeline(StandardScaler(), SVC(kernel="poly"))
    )
    explainer = Explainer(model.fit(X, y), X, data.domain, desired=0)
    rows = X[:20].astype({"bmi": object}).set_axis([7] * 20)
    rows.iloc[3, rows.columns.get_loc("bmi")] = "unknown"
    plans = explainer.prescribe_many(rows)
    assert {"optimal" if exact else "found", "already_met", "invalid_row"} <= {plan.status for plan in plans}
    return explainer, rows, plans


@pytest.fixture(scope="module", autouse=True)
def _stop_local_workers():
    yield
    get_reusable_executor().shutdown()


@pytest.fixture(scope="module")
def client():
    # With no dashboard the scheduler still serves a health check, so that gets a free port.
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **local) as cluster,
        Client(cluster) as client,
    ):
        yield client


def witness(folder, fatal=None):
    "An explainer whose model notes each process that unpickles it, and stops the first to meet the row `fatal`."

    def arrive():
        with (folder / "arrivals").open("a") as log:
            print(os.getpid(), file=log)
        return Model()

    class Model:
        def __reduce__(self):
            return arrive, ()

        def __call__(self, rows):
            if os.getpid() != home and rows.id.iloc[0] == fatal and not (folder / "stopped").exists():
                (folder / "stopped").touch()
                os._exit(1)
            return rows.x + rows.id / 1000

    home = os.getpid()
    (folder / "arrivals").touch()
    explainer = Explainer(Model(), LINE, Domain(immutable=["id"]), desired=(15, None))
    return explainer, lambda: (folder / "arrivals").read_text().split()


@pytest.mark.parametrize(("n_jobs", "chunk_size"), [(1, 1), (2, 3), (2, None)])
def test_results_do_not_depend_on_workers_or_chunks(case, n_jobs, chunk_size):
    explainer, rows, plans = case
    assert explainer.prescribe_many(rows, n_jobs=n_jobs, chunk_size=chunk_size) == plans


def test_threads_that_share_a_small_batch_give_the_same_plans():
    data = datasets.load("diabetes")
    model = XGBClassifier(n_estimators=20).fit(data.X, data.y)
    explainer, rows = Explainer(model, data.X, data.domain, desired=0), data.X.head(100)
    with patch("acbfi.search.exact.proof._workspace", wraps=proof._workspace) as workspaces:
        shared = explainer.prescribe_many(rows, n_jobs=3)
    assert workspaces.call_count >= 3 and shared == explainer.prescribe_many(rows)


def test_an_explainer_can_be_pickled_and_shared_between_threads(case):
    explainer, rows, plans = case
    fresh = pickle.loads(pickle.dumps(explainer))
    with ThreadPoolExecutor(4) as pool:
        whole = [pool.submit(fresh.prescribe_many, rows, chunk_size=size) for size in (4, 9)]
        singles = list(pool.map(fresh.prescribe, (rows.iloc[[i]] for i in range(4, 12))))
    assert all(run.result() == plans for run in whole) and singles == list(plans[4:12])


def test_a_gap_in_an_integer_column_does_not_reach_other_rows():
    X = pd.DataFrame({"grade": np.arange(20) % 4, "x": np.arange(20)})
    by_text = lambda rows: rows.x + 5 * (rows.grade.astype(str) == "3")  # noqa: E731
    explainer = Explainer(by_text, X, Domain(immutable=["grade"]), desired=(12, None))
    rows = pd.DataFrame({"grade": [3, None, 3, 1], "x": [0, 0, 1, 0]})
    assert [plan.actions["x"] for plan in explainer.prescribe_many(rows)] == [7, 12, 7, 12]


def test_local_processes_get_the_model_once(tmp_path):
    explainer, arrivals = witness(tmp_path)
    assert explainer.prescribe_many(LINE, n_jobs=2, chunk_size=5) == explainer.prescribe_many(LINE)
    assert 1 <= len(arrivals()) == len(set(arrivals())) <= 2


@pytest.mark.parametrize("config", [{"backend": "threading"}, {"prefer": "threads"}])
def test_the_callers_configuration_wins(config):
    seen = set()
    explainer = Explainer(
        lambda rows: seen.add(threading.get_ident()) or rows.x, LINE, Domain(immutable=[]), desired=(15, None)
    )
    seen.clear()
    with parallel_config(n_jobs=2, **config):
        explainer.prescribe_many(LINE[:8], chunk_size=2)
    assert seen - {threading.get_ident()}  # the caller's thread asks too, for the records' fingerprint


def test_a_cluster_gives_the_same_plans(case, client):
    explainer, rows, plans = case
    with parallel_config(backend="dask"):
        assert explainer.prescribe_many(rows, chunk_size=4) == plans


def test_a_cluster_gets_the_model_once_and_lets_go_of_it(client, tmp_path):
    explainer, arrivals = witness(tmp_path)
    with parallel_config(backend="dask"):
        explainer.prescribe_many(LINE, chunk_size=3)
    assert len(arrivals()) == len(set(arrivals())) == 2
    plugins = client.run(lambda dask_worker: list(dask_worker.plugins))
    assert not any(name.startswith("acbfi") for names in plugins.values() for name in names)


def test_every_row_is_answered_once_when_a_worker_stops(client, tmp_path, monkeypatch):
    explainer, arrivals = witness(tmp_path, fatal=30)
    expected, answered, put = explainer.prescribe_many(LINE), [], batches.ResultArrays.put

    def counted(self, which, other):
        answered.extend(other.before[:, 0])
        put(self, which, other)

    monkeypatch.setattr(batches.ResultArrays, "put", counted)
    with parallel_config(backend="dask"):
        assert explainer.prescribe_many(LINE, chunk_size=3) == expected
    assert (tmp_path / "stopped").exists() and sorted(answered) == list(LINE.id)
    assert len(arrivals()) == len(set(arrivals()))


def test_the_bar_is_silent_on_a_short_run_and_shows_on_a_long_one(capsys, monkeypatch):
    explainer = Explainer(lambda rows: rows.x, LINE, Domain(immutable=[]), desired=(15, None))
    for seconds, progress, shown in [(3600, True, False), (0, False, False), (0, True, True)]:
        monkeypatch.setattr(batches, "_QUIET_SECONDS", seconds)
        explainer.prescribe_many(LINE[:4], chunk_size=2, progress=progress)
        printed = "".join(capsys.readouterr())
        assert "4/4" in printed if shown else not printed


def test_an_interrupt_gets_through_and_leaves_nothing_behind():
    sizes = []

    def model(rows):
        if sizes.append(len(rows)) or sum(sizes) > 40_000:
            raise KeyboardInterrupt
        return rows.sum(axis=1)

    X = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 8)))
    with pytest.raises(KeyboardInterrupt):
        Explainer(model, X, Domain(immutable=[]), desired=(9, None)).prescribe_many(X)
    assert max(sizes) <= 8192


def test_an_interrupt_stops_the_other_threads():
    working, interrupted, late_calls = threading.Event(), threading.Event(), []

    def model(rows):
        if threading.current_thread() is not threading.main_thread():
            if rows.id.iloc[0] == 0:
                working.wait(10)
                raise KeyboardInterrupt
            working.set()
            interrupted.wait(10)
            late_calls.append(threading.current_thread())
        return rows.x

    explainer = Explainer(model, LINE, Domain(immutable=["id"]), desired=(15, None))
    with parallel_config(backend="threading"), pytest.raises(KeyboardInterrupt):
        explainer.prescribe_many(LINE[:2], n_jobs=2, chunk_size=1)
    interrupted.set()
    time.sleep(0.3)
    assert len(late_calls) == 1  # only the call that was under way


def test_the_multiprocessing_backend_is_refused_in_our_words():
    explainer = Explainer(lambda rows: rows.x, LINE, Domain(immutable=[]), desired=(15, None))
    with parallel_config(backend="multiprocessing"):
        assert all(plan.success for plan in explainer.prescribe_many(LINE[:2]))
        with pytest.raises(ValueError, match='backend="loky"'):
            explainer.prescribe_many(LINE, n_jobs=2)


@pytest.mark.parametrize(
    "option",
    [
        {"n_jobs": 0},
        {"n_jobs": 1.5},
        {"n_jobs": True},
        {"chunk_size": 0},
        {"chunk_size": "9"},
        {"progress": "no"},
    ],
)
def test_bad_options_are_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        Explainer(lambda rows: rows.x, LINE, Domain(immutable=[]), desired=(15, None)).prescribe_many(
            LINE, **option
        )
