"""The optional progress bar."""

import contextlib
from typing import Any


def progress_bar(shown: bool, **options: Any) -> Any:
    """A context that gives a tqdm bar, or None. tqdm is an extra, so it is imported only when asked for."""
    if not shown:
        return contextlib.nullcontext()
    from tqdm.auto import tqdm

    return tqdm(**options)
