from contextlib import ExitStack

import pytest

from tests.support.sql import App


@pytest.fixture
def open_app(tmp_path):
    with ExitStack() as stack:
        yield lambda name="a", **limits: App(
            tmp_path / name, stack.enter_context(ExitStack()), **limits
        )
