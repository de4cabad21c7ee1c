import importlib
import sys

import numba
import pytest

from batchpact.triton_kernels.numba_cache import compile_loop


def doubled(value):
    return 2 * value


@pytest.mark.parametrize("damage", [b"", b"\x80\x04not a pickle"])
def test_a_damaged_cache_is_done_without(monkeypatch, tmp_path, damage):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compile_loop(doubled, "int64(int64)")
    [index] = tmp_path.rglob("*.nbi")
    index.write_bytes(damage)
    assert compile_loop(doubled, "int64(int64)")(21) == 42


def test_a_function_that_does_not_compile_still_raises(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    with pytest.raises(numba.TypingError):
        compile_loop(doubled, "void(int64[::1])")


def test_the_cache_serves_until_a_module_beside_the_loop_changes(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "cached_loop.py").write_text(
        "from cached_helper import scaled\ndef loop(value):\n    return scaled(value)\n"
    )
    helper = "import numba.extending\n@numba.extending.register_jitable\ndef scaled(x):\n    return {} * x\n"

    def result_and_hits(factor):
        (tmp_path / "cached_helper.py").write_text(helper.format(factor))
        importlib.invalidate_caches()
        try:
            loop = compile_loop(importlib.import_module("cached_loop").loop, "int64(int64)")
        finally:
            del sys.modules["cached_loop"], sys.modules["cached_helper"]
        return loop(1), loop.stats.cache_hits.total()

    assert [result_and_hits(factor) for factor in (2, 2, 30)] == [(2, 0), (2, 1), (30, 0)]
