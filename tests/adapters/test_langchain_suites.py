import pytest
from langchain_tests.integration_tests import cache as suites

from langchain_semcache import SemCache


class TestSync(suites.SyncCacheTestSuite):
    @pytest.fixture
    def cache(self, make, any_store):
        return SemCache(make(**any_store))


class TestAsync(suites.AsyncCacheTestSuite):
    @pytest.fixture
    async def cache(self, make, any_store):
        return SemCache(make(**any_store))
