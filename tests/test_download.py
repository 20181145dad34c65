"""The loan download, against a server on loopback that serves made-up rows."""

import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pandas as pd
import pytest

from acbfi import datasets
from acbfi.datasets import loan_records


@pytest.fixture(scope="module")
def loans():
    return datasets.make_loans(loan_records.ROWS)


@pytest.fixture(scope="module")
def csv(loans):
    "Laid out like the original: Latin-1, with more columns, in another order, and some unfinished loans."
    table = loans.X.assign(
        term=loans.X["term"].map(" {} months".format),
        loan_status=loans.y.map({0: "Fully Paid", 1: "Charged Off"}),
        emp_title="Café",
    )
    table.loc[:9, "loan_status"] = "Current"
    return table.sort_index(axis=1).to_csv(index=False, lineterminator="\n").encode("latin-1")


@pytest.fixture(scope="module")
def checksum(csv):
    return loan_records._checksum(loan_records._parse(io.BytesIO(csv)))


@pytest.fixture
def server(csv, checksum, tmp_path, monkeypatch):
    state = SimpleNamespace(status=200, body=csv, length=None, requests=0, busy=0, cache=tmp_path / "cache")
    monkeypatch.setattr(loan_records, "CHECKSUM", checksum)
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests += 1
            if state.requests <= state.busy:
                return self.send_error(503)
            self.send_response(state.status)
            if state.length:
                self.send_header("Content-Length", state.length)
            self.end_headers()
            self.wfile.write(state.body)

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        monkeypatch.setattr(loan_records, "URL", f"http://127.0.0.1:{http.server_port}/loans.csv")
        monkeypatch.setattr(loan_records, "_cache", lambda: state.cache)
        monkeypatch.delenv("ACBFI_DATA", raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        http.shutdown()


def test_downloads_once_and_drops_unfinished_loans(server, loans):
    for _ in range(2):
        data = datasets.load("loan")
        pd.testing.assert_frame_equal(data.X, loans.X[10:].reset_index(drop=True), check_exact=True)
        assert data.y.tolist() == loans.y[10:].tolist()
    assert server.requests == 1
    assert [path.name for path in server.cache.iterdir()] == ["financial_loan.csv"]


FAILURES = {
    "404": lambda csv: {"status": 404, "body": b"gone"},
    "dropped connection": lambda csv: {"body": csv[:-2], "length": len(csv)},
    "half the file": lambda csv: {"body": csv[: len(csv) // 2]},
    "half the last row": lambda csv: {"body": csv[:-30]},
    "a web page": lambda csv: {"body": b"<html>Please sign in</html>"},
    "nothing": lambda csv: {"body": b""},
    "one changed cell": lambda csv: {"body": csv.replace(b"RENT", b"OWN", 1)},
    "a missing column": lambda csv: {"body": csv.replace(b"dti", b"ratio", 1)},
}


@pytest.mark.parametrize("failure", FAILURES)
def test_failed_download_leaves_nothing(server, csv, failure):
    vars(server).update(FAILURES[failure](csv))
    with pytest.raises(OSError, match="ACBFI_DATA to the folder that holds financial_loan.csv"):
        datasets.load("loan")
    assert list(server.cache.iterdir()) == [] and server.requests == 3


def test_a_busy_server_is_asked_again(server):
    server.busy = 2
    assert len(datasets.load("loan").X) == loan_records.ROWS - 10 and server.requests == 3


def test_supplied_folder_comes_first(server, csv, tmp_path, monkeypatch):
    server.cache.mkdir()
    (server.cache / "financial_loan.csv").write_text("stale")
    (tmp_path / "financial_loan.csv").write_bytes(b"\xef\xbb\xbf" + csv.replace(b"\n", b"\r\n"))
    monkeypatch.setenv("ACBFI_DATA", str(tmp_path))
    assert len(datasets.load("loan").X) == loan_records.ROWS - 10
    assert server.requests == 0


def test_wrong_supplied_file_is_named_and_kept(server, csv, tmp_path, monkeypatch):
    path = tmp_path / "financial_loan.csv"
    path.write_bytes(b"\n".join(csv.splitlines()[:101]))
    monkeypatch.setenv("ACBFI_DATA", str(tmp_path))
    with pytest.raises(ValueError, match="financial_loan.csv isn't the loan data.*38,576.*found 100"):
        datasets.load("loan")
    assert path.exists() and server.requests == 0


def test_folder_without_the_file_falls_to_the_download(server, tmp_path, monkeypatch):
    monkeypatch.setenv("ACBFI_DATA", str(tmp_path))
    datasets.load("loan")
    assert server.requests == 1


@pytest.mark.skipif(not loan_records.local_file(), reason="needs financial_loan.csv: set ACBFI_DATA")
def test_real_file_has_the_papers_applicant():
    data = datasets.load("loan")
    assert data.X.loc[21, ["dti", "int_rate"]].tolist() == [0.0767, 0.0743]

    assert set(data.X["term"]) == {36, 60}
    assert (data.X["home_ownership"] == "NONE").sum() == 3
