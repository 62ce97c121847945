import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.server import PATIENCE


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def tab(browser):
    """A blank one, in which no script may fail."""
    expect.set_options(timeout=PATIENCE * 1000)
    with browser.new_page() as opened:
        faults = []
        opened.on("pageerror", lambda error: faults.append(error))
        opened.set_default_timeout(PATIENCE * 1000)
        yield opened
        assert not faults
