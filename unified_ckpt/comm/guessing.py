"""Many exchanges in one, for work that the ranks repeat with the same results, such as planning a save.

Each rank runs the work with the results of last time, and keeps the values that it would have sent. Then rank 0
combines all of those, and compares. If a guess was wrong, the work is done again with real exchanges.
"""

from __future__ import annotations

import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, TypeVar

from unified_ckpt.comm.group import RankGroup
from unified_ckpt.comm.messages import Combine

T = TypeVar("T")


@dataclass
class Memory:
    """The results of the work's exchanges, when it was last done for real."""

    # Equal on the ranks that did it together, and empty before the first time.
    token: str = ""
    results: list[Any] = field(default_factory=list)


def guessed(comm: RankGroup, memory: Memory, work: Callable[[RankGroup], T]) -> T:
    """What `work(comm)` returns. All ranks call.

    The work may run twice, so it must change nothing, and it only exchanges values. Those whose results are new each
    time go through `comm.unguessed`. They carry the guesses so far, so the best place for them is the end.
    """
    if comm.size == 1:
        return work(comm)
    with suppress(_WrongGuess):
        return _Guesser(comm, memory).run(work)
    memory.token, token = "", comm.defer(secrets.token_hex(8), lambda tokens: tokens[0])
    recorder = _Recorder(comm)
    outcome = work(recorder)
    memory.token, memory.results = token(), recorder.results
    return outcome


class _WrongGuess(Exception):
    """Raised on all ranks at the same exchange."""


class _Guess(NamedTuple):
    value: Any
    combine: Combine
    result: Any


class _Proxy(RankGroup):
    """The ranks of `comm`, whose exchanges a subclass carries out."""

    def __init__(self, comm: RankGroup) -> None:
        super().__init__(comm.timeout, alone=True)
        self.rank, self.size, self._comm = comm.rank, comm.size, comm


class _Recorder(_Proxy):
    """Makes real exchanges, and keeps their results."""

    def __init__(self, comm: RankGroup) -> None:
        super().__init__(comm)
        self.results: list[Any] = []

    def reduce(self, value: Any, combine: Combine) -> Any:
        self.results.append(self._comm.reduce(value, combine))
        return self.results[-1]

    def confirm(self, value: Any, holds: Combine) -> bool:
        return self._comm.confirm(value, holds)

    @property
    def unguessed(self) -> RankGroup:
        return self._comm


class _Checker(_Proxy):
    """Makes real exchanges, each of which first checks the guesses since the last."""

    def __init__(self, comm: RankGroup, token: str) -> None:
        super().__init__(comm)
        self._token = token
        self.unchecked: list[_Guess] = []

    def reduce(self, value: Any, combine: Combine) -> Any:
        guesses, self.unchecked = self.unchecked, []

        def check_and_combine(posts: list[Any]) -> list[Any]:
            if any(post is None or post[0] != self._token for post in posts):
                return []
            # In order, so that no function sees values that came of a wrong guess.
            for number, guess in enumerate(guesses):
                if guess.combine([post[1][number] for post in posts]) != guess.result:
                    return []
            return [combine([post[2] for post in posts])]

        answer = self._comm.reduce((self._token, [guess.value for guess in guesses], value), check_and_combine)
        if not answer:
            raise _WrongGuess
        return answer[0]

    def give_up(self) -> NoReturn:
        """Meet the other ranks at their next check, and fail it."""
        self.unchecked = []
        self._comm.reduce(None, lambda posts: [])
        raise _WrongGuess


class _Guesser(_Proxy):
    """Answers exchanges from memory."""

    def __init__(self, comm: RankGroup, memory: Memory) -> None:
        super().__init__(comm)
        self._has_memory, self._results = bool(memory.token), deque(memory.results)
        self._checker = _Checker(comm, memory.token)
        self._warnings: list[str] = []

    def run(self, work: Callable[[RankGroup], T]) -> T:
        if not self._has_memory:
            self._checker.give_up()
        try:
            outcome = work(self)
        except Exception:
            # The error may come of a wrong guess. If not, it comes again.
            if self._checker.unchecked:
                self._checker.give_up()
            raise
        if self._checker.unchecked:
            self._checker.barrier()
        for warning in self._warnings:
            self._comm.warn(warning)
        return outcome

    def reduce(self, value: Any, combine: Combine) -> Any:
        if not self._results:
            self._checker.give_up()
        self._checker.unchecked.append(_Guess(value, combine, result := self._results.popleft()))
        return result

    def confirm(self, value: Any, holds: Combine) -> bool:
        self._checker.unchecked.append(_Guess(value, holds, True))
        return True

    @property
    def unguessed(self) -> RankGroup:
        return self._checker

    def warn(self, message: str) -> None:
        self._warnings.append(message)
