"""One row of the benchmark table, and how it is timed."""

from dataclasses import dataclass


@dataclass
class Row:
    """`seconds` is mgjax's whole time without compilation; `setup_seconds` is a part of it."""

    job: str
    case: str
    peer: str
    peer_seconds: float
    seconds: float
    setup_seconds: float = 0
    compile_seconds: float = 0
    note: str = ""
