"""What Gloo is still doing for each NCCL communicator.

NCCL runs a communicator's calls in order, so a script may wait for just the last, or for the whole device. Whatever is
then done on GPUs must be done here too.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

Communicator: TypeAlias = tuple[Any, int | None]
"""A group, and the peer if it is the communicator of one pair."""


class Flight(NamedTuple):
    finish: Callable[[], object]
    is_done: Callable[[], bool]
    tensors: list[Any]
    is_receive: bool


_flights: dict[Communicator, list[Flight]] = {}


def in_flight(communicator: Communicator) -> list[Flight]:
    """A communicator's unfinished calls, oldest first."""
    if flights := [flight for flight in _flights.pop(communicator, ()) if not flight.is_done()]:
        _flights[communicator] = flights
    return flights


def add_flight(communicator: Communicator, flight: Flight) -> None:
    _flights[communicator] = [*in_flight(communicator), flight]


def finish(flights: Iterable[Flight]) -> None:
    for flight in list(flights):
        flight.finish()


def finish_users_of(tensor: Any, communicator: Communicator) -> None:
    def overlaps(other: Any) -> bool:
        return bool(-other.nbytes < other.data_ptr() - tensor.data_ptr() < tensor.nbytes)

    finish(flight for flight in in_flight(communicator) if any(map(overlaps, flight.tensors)))


def finish_all() -> None:
    for communicator in list(_flights):
        finish(in_flight(communicator))
