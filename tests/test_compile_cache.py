"""Whatever happens to the compile cache, a kernel still runs, and compiling is announced."""

import importlib.util
import sys

import pytest

from acbfi._util import kernels

SOURCE = "from acbfi._util.kernels import kernel\n@kernel\ndef double(x):\n    return 2 * x\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a kernel afresh, as a new process would, with its cache under `tmp_path`."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    (tmp_path / "doubling.py").write_text(SOURCE)

    def load(name="acbfi.doubling"):
        monkeypatch.setattr(kernels._notice, "shown", False)
        spec = importlib.util.spec_from_file_location(name, tmp_path / "doubling.py")
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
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


def test_compiling_is_announced_once_and_loading_never(load, caplog):
    double = load()
    assert double(2) == 4 and double(0.5) == 1
    assert caplog.messages == [kernels.COMPILING]
    assert load()(2) == 4 and len(caplog.messages) == 1


def test_other_code_compiles_in_silence(load, caplog):
    assert load("theirs")(2) == 4 and not caplog.messages


def test_a_display_takes_the_notice(load, caplog):
    double, shown = load(), []
    for value in 2, 3, 0.5:  # the second is compiled already
        with kernels.on_compiling(shown.append):
            double(value)
    assert shown == [kernels.COMPILING] * 2 and not caplog.messages
    assert double(1j) == 2j and caplog.messages == [kernels.COMPILING]
