import contextlib
from collections.abc import Callable, Iterator

import rich.progress
from rich.console import Console

# Told what a command is doing, and what share of that is done.
Progress = Callable[[str, float], None]


@contextlib.contextmanager
def progress_bar(doing: str) -> Iterator[Progress]:
    """On standard error, if that is a terminal. It leaves nothing behind."""
    console = Console(stderr=True)
    with rich.progress.Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(doing, total=1)
        yield lambda doing, share: bar.update(task, description=doing, completed=share)
