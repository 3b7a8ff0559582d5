"""Which route computes an operator on which device. Every route gives what the plain operator gives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from torch import Tensor

Operator = Callable[..., Tensor]
# It takes its operator's arguments, and returns None to leave them to the next route or to the plain operator.
Route = Callable[..., Tensor | None]

# By operator name and device type, in the order in which they are asked.
_routes: dict[tuple[str, str], tuple[Route, ...]] = {}


def routed(plain: Operator) -> Operator:
    """Marks an operator that may have routes. Its first argument's device picks them."""
    name = plain.__name__

    @wraps(plain)
    def operator(x: Tensor, *arguments: Any) -> Tensor:
        for route in _routes.get((name, x.device.type), ()):
            result = route(x, *arguments)
            if result is not None:
                return result
        return plain(x, *arguments)

    return operator


def route_for(operator: Operator, *device_types: str) -> Callable[[Route], Route]:
    """Registers a route, ahead of those that the operator has."""

    def register(route: Route) -> Route:
        for device_type in device_types:
            key = operator.__name__, device_type
            _routes[key] = (route, *_routes.get(key, ()))
        return route

    return register


def routed_operators(device_type: str) -> list[str]:
    return sorted(name for name, served in _routes if served == device_type)


@contextmanager
def plain_routes(*names: str) -> Iterator[None]:
    """Runs the named operators, or all of them, as the layers state them."""
    removed = {key: _routes.pop(key) for key in list(_routes) if not names or key[0] in names}
    try:
        yield
    finally:
        _routes.update(removed)
