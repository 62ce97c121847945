import pytest

from tests.release.releases import RELEASES, installed


@pytest.fixture(scope="session", params=RELEASES)
def release(request):
    return installed(request.param)
