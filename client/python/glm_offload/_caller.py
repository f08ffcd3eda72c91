"""Names for the objects that make calls, since a torch graph can hold a string but no object."""

import itertools
import weakref
from typing import TYPE_CHECKING, Any, Self

from glm_offload._reports import Scope

if TYPE_CHECKING:
    from torch import Tensor

_callers: "weakref.WeakValueDictionary[str, Caller]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Caller:
    def __init__(self, description: str) -> None:
        # The same in every run of a program, so that torch's compilation caches hit.
        self._name = f"{description}#{next(_numbers)}"
        _callers[self._name] = self

    def _run(
        self,
        layer_idx: int,
        x: "Tensor",
        scope: Scope,
        timeout: float | None,
        request_id: str,
        out: "Tensor | None",
        traceparent: str | None = None,
    ) -> "Tensor":
        """Makes the call, unseen by autograd and tracers."""
        raise NotImplementedError

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copies of a model share their connections."""
        return self


def find_caller(name: str) -> Caller:
    if (caller := _callers.get(name)) is None:
        raise RuntimeError(f"this graph was traced with the client {name}, which no longer exists")
    return caller
