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
