import pytest
from rank_pool import RankPool


def _pool(size, tmp_path_factory):
    pool = RankPool(size, tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.stop()


@pytest.fixture(scope="session")
def two(tmp_path_factory):
    yield from _pool(2, tmp_path_factory)


@pytest.fixture(scope="session")
def four(tmp_path_factory):
    yield from _pool(4, tmp_path_factory)


@pytest.fixture(params=["two", "four"])
def ranks(request):
    return request.getfixturevalue(request.param)
