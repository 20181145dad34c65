"""Whatever happens to the compile cache, a kernel still runs."""

import importlib.util
import sys

import pytest

SOURCE = "from acbfi._util.kernels import kernel\n@kernel\ndef double(x):\n    return 2 * x\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a kernel afresh, as a new process would, with its cache under `tmp_path`."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    (tmp_path / "doubling.py").write_text(SOURCE)

    def load():
        spec = importlib.util.spec_from_file_location("doubling", tmp_path / "doubling.py")
        monkeypatch.setitem(sys.modules, "doubling", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module.double

    return load


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_truncated_entry_is_replaced(load, tmp_path, pattern, kept):
    assert load()(2) == 4
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    for hits in 0, 1:
        double = load()
        assert double(3) == 6 and sum(double.stats.cache_hits.values()) == hits


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_an_entry_that_can_be_neither_read_nor_written(load, tmp_path, pattern):
    assert load()(2) == 4
    (path,) = tmp_path.rglob(pattern)
    path.unlink()
    path.mkdir()
    assert load()(3) == 6
