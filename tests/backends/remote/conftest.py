from contextlib import ExitStack, closing

import pytest

from tests.support.engines import backend_from
from tests.support.mock_server import mock_server


@pytest.fixture
def connect(tmp_path):
    with ExitStack() as stack:

        def connect(keys, *script, path="", table='[llm_compute]\ntype = "remote_http"'):
            mock = stack.enter_context(mock_server(*script))
            backend = backend_from(tmp_path, f'{table}\nurl = "{mock.url}{path}"\n{keys}')
            return stack.enter_context(closing(backend)), mock

        yield connect
