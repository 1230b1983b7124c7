import pytest

from tests.administration.apis import serving
from tests.support.books import Books, mint_key


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    """A module's tests share it, so each has tenants of its own."""
    return Books(tmp_path_factory.mktemp("books") / "fleetmeter-data")


@pytest.fixture(scope="module")
def admin(books):
    key, secret = mint_key("admin")
    books.store(key)
    with serving(books.settings, secret) as asker:
        yield asker
