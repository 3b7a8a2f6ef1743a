import pytest


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps the tests, and the processes that they start, out of the user's compile cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TREADLE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TREADLE_COMPILE_PROCESSES", "1")  # the tests share out the cores themselves
        yield
