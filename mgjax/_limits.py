"""Refusing a job that cannot fit, before anything is allocated."""

import os

MAX_INDEX = 2**31 - 1
DEFAULT_MEMORY_LIMIT_GIB = 8.0


def check_memory(num_bytes: float, job: str, remedy: str) -> None:
    """Refuse a job that needs more than `MGJAX_MEMORY_LIMIT_GIB`."""
    limit = float(os.environ.get("MGJAX_MEMORY_LIMIT_GIB", DEFAULT_MEMORY_LIMIT_GIB))
    if num_bytes > limit * 2**30:
        raise ValueError(
            f"{job} needs {num_bytes / 2**30:,.1f} GiB of memory, and the limit is {limit:g} GiB. "
            f"{remedy.rstrip('.')}. If the device has the room, raise the environment variable "
            "MGJAX_MEMORY_LIMIT_GIB."
        )


def check_index_range(count: int, job: str) -> None:
    """Refuse a job whose indices would not fit in int32."""
    if count > MAX_INDEX:
        raise ValueError(
            f"{job} needs indices up to {count:,}, and the limit is {MAX_INDEX:,} (int32). "
            "Split the job or make it smaller."
        )
