import os

import mock_stores
import pytest
import s3
from nginx import nginx


@pytest.fixture(autouse=True)
def use(monkeypatch, cache_dir, tmp_path):
    """Makes these the only settings of stores for the processes that the test starts."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "GCE_", "IDENTITY_", "STORAGE_EMULATOR")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))

    def set_all(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(name, str(value))

    return set_all


@pytest.fixture(scope="session")
def seaweed_server(tmp_path_factory):
    with s3.seaweed(tmp_path_factory.mktemp("seaweed")) as store:
        yield store


@pytest.fixture
def seaweed(seaweed_server, use):
    use(**seaweed_server.settings)
    return seaweed_server


@pytest.fixture
def web_server(tmp_path_factory, use):
    with nginx(tmp_path_factory.mktemp("nginx")) as store:
        use(**store.settings)
        yield store


def _mock(kind):
    @pytest.fixture
    def start(use):
        with kind() as store:
            use(**store.settings)
            yield store

    return start


mock, google = _mock(mock_stores.S3), _mock(mock_stores.Google)
azure, web = _mock(mock_stores.Azure), _mock(mock_stores.Web)


@pytest.fixture
def store(request):
    """The fixture that the test's parameter names."""
    return request.getfixturevalue(request.param)
