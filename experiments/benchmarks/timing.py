"""One row of the benchmark table, and how things are timed."""

import multiprocessing
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

RTOL = 1e-6


@dataclass
class Row:
    """`seconds` is mgjax's time. It includes any compilation, unless `compile_seconds` gives that apart."""

    job: str
    case: str
    peer: str
    peer_seconds: float
    seconds: float
    compile_seconds: float = 0
    note: str = ""


def once(function: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def warm(function: Callable[[], Any], repeats: int = 2) -> tuple[float, float, Any]:
    """The best time after the first call, what the first call took beyond that, and the result."""
    first, result = once(function)
    best = min(once(function)[0] for _ in range(repeats))
    return best, max(first - best, 0), result


def _work(connection: Any, job: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    for message in job(*arguments):
        connection.send(message)


def in_process(job: Callable[..., Any], *arguments: Any, limit: float = 3600) -> list[Any]:
    """What a generator yields in another process, until it is silent for `limit` seconds.

    Its first yield only says that it is ready, and has no limit.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["experiments.benchmarks.composing", "pyamg"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(sender, job, arguments))
    process.start()
    sender.close()
    messages = []
    try:
        receiver.recv()
        while receiver.poll(limit):
            messages.append(receiver.recv())
    except EOFError:
        process.join()
        if process.exitcode:
            raise RuntimeError(f"{job.__name__} exited with code {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
    return messages
