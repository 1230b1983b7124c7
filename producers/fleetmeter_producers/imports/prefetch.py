from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor


def read_ahead[Item](items: Iterator[Item]) -> Iterator[Item]:
    """Make each item in another thread while the caller works on the one before."""
    # The first may take long, and Ctrl-C only stops the main thread.
    item = next(items, None)
    with ThreadPoolExecutor(1) as pool:
        while item is not None:
            upcoming = pool.submit(next, items, None)
            yield item
            item = upcoming.result()
