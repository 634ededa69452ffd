"""The browser that a module's tests share. Each page that is opened must fetch nothing and log no error."""

import pytest

from orchestrator.commands.report import report
from tests.support.browser import Browser


@pytest.fixture(scope="module")
def browser():
    with Browser() as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    def shown(*folders, **screen):
        assert browser.complaints() == []
        page = report(folders, tmp_path / "page.html").local
        assert browser.show(page, **screen).requests() == [page.as_uri()]
        return browser

    yield shown
    assert browser.complaints() == []
