"""Names an exception's class as `--skip-exceptions` takes it, and says how a job can go on after that exception."""

from __future__ import annotations

import enum
import errno
import functools
import re
import sys
import traceback
from dataclasses import dataclass

from rollcage.records.policy import Policy

_TRANSIENT_ERRNOS = (errno.EAGAIN, errno.EIO, errno.ESTALE, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
# The timeouts of many libraries derive from neither TimeoutError nor ConnectionError, so they are known by their names.
_TRANSIENT = re.compile(
    rf"^(It began with )?\w*(Timeout|Connection|BrokenPipe)|\[Errno ({'|'.join(map(str, _TRANSIENT_ERRNOS))})\]"
    r"|\btimed out\b|\bConnection (refused|reset)\b",
    re.MULTILINE,
)


class Origin(enum.Enum):
    """Says where a stream has raised an exception, as far as the advice depends on that."""

    NO_WORKER = "The loader has no workers."
    STEPS = "A worker had a record in hand that it could step over."
    STEPS_OF_A_RANK = "As STEPS, but under a process group."
    ELSEWHERE = "A worker was collating, or reading any other stream."


@dataclass(frozen=True)
class ExceptionType:
    """Describes an exception's class in a form that pickles even if the class does not."""

    names: tuple[str, ...]
    """These are the names of the class and of its bases, as far as a flag could take them, most specific first."""
    is_transient: bool
    """This is true for a timeout or a lost connection, which says nothing about the sample."""
    origin: Origin = Origin.NO_WORKER

    @classmethod
    def of(cls, error: BaseException, origin: Origin = Origin.NO_WORKER) -> ExceptionType:
        kinds = [kind for kind in type(error).__mro__ if issubclass(kind, Exception)]
        number = f"[Errno {error.errno}]" if isinstance(error, OSError) else ""
        is_transient = any(sounds_transient(f"{kind.__name__}: {number}") for kind in kinds)
        return cls(tuple(filter(None, map(_flag_name, kinds))), is_transient, origin)

    def is_among(self, listed: tuple[type[Exception], ...]) -> bool:
        return any(_flag_name(kind) in self.names for kind in listed)


def kind_of(error: BaseException) -> str:
    """Return a text that is the same for exceptions of one class and error number that one line has raised."""
    *_, (frame, line) = [(None, 0), *traceback.walk_tb(error.__traceback__)]
    return f"{type(error).__name__} {getattr(error, 'errno', None)} {frame and frame.f_code.co_filename}:{line}"


def sounds_transient(message: str) -> bool:
    """Return whether an exception, in the form "Class: text", is a timeout or trouble with a connection or a disk."""
    return _TRANSIENT.search(message) is not None


def _flag_name(kind: type) -> str | None:
    """Return the name by which a job can look the class up, or None if it has none."""
    module = str(kind.__module__)
    try:
        found = functools.reduce(getattr, kind.__qualname__.split("."), sys.modules[module])
    except Exception:
        return None
    if found is not kind:  # type: ignore[comparison-overlap]
        return None
    # In a spawned worker, the main script has another name.
    return kind.__name__ if module == "builtins" else f"{module.replace('__mp_main__', '__main__')}.{kind.__qualname__}"


ONE_AT_A_TIME = "decode in a loop over rollcage.samples(...), or in a library's map that is not batched"


def advice(
    kind: ExceptionType, policy: Policy, iterable: bool, stops_at_bad_sample: bool, wrapped_loop: str | None = None
) -> str:
    """Return the sentence that says how the job can go on after such an exception."""
    if iterable and (kind.origin is Origin.NO_WORKER or not kind.is_transient):
        return _advice_for_stream(kind, policy, policy.on_bad_sample not in ("skip", "replace"), wrapped_loop)
    retried = policy.retry_exceptions
    if kind.is_transient and not kind.is_among(retried):
        return f"To wait and try again: {_options('retry_exceptions', retried, kind, False)}."
    if kind.is_transient:
        return "Policy.retry_exceptions lists it, but it did not pass. Check the storage or the connection."
    if kind.is_among(policy.skip_exceptions):
        return "Policy.skip_exceptions lists it, but trials blamed no sample for it, so none was left out."
    return (
        f"To leave out bad samples: {_options('skip_exceptions', policy.skip_exceptions, kind, stops_at_bad_sample)}."
    )


def _advice_for_stream(kind: ExceptionType, policy: Policy, stops: bool, wrapped_loop: str | None) -> str:
    catch = "To go on, catch the exception in __iter__"
    if kind.origin is Origin.NO_WORKER:
        return f"A stream's records can be left out only in a worker. {catch}, or use num_workers=1 or more."
    if kind.origin is Origin.ELSEWHERE:
        line = f" As in {wrapped_loop}" if wrapped_loop else ""
        return f"No single record was being decoded, as far as rollcage can see. {catch}, or {ONE_AT_A_TIME}.{line}"
    if kind.is_among(policy.skip_exceptions) and not stops:
        return "Policy.skip_exceptions lists it, but no record could be blamed, so none was left out."
    options = _options("skip_exceptions", policy.skip_exceptions, kind, stops)
    if kind.origin is Origin.STEPS_OF_A_RANK:  # A shorter stream would leave the other ranks waiting.
        options = options.replace("sample skip", "sample replace").replace("'skip'", "'replace'")
    return f"To leave out bad records: {options}."


def _options(field: str, listed: tuple[type[Exception], ...], kind: ExceptionType, sets_mode: bool) -> str:
    """Return the flags, and the equivalent Policy, that add the class to those that a field lists already."""
    names = [*filter(None, map(_flag_name, listed)), *kind.names[: not kind.is_among(listed)]]
    classes = ", ".join(name.removeprefix("__main__.") for name in names) + "," * (len(names) == 1)
    flags = f"--{field.replace('_', '-')} {','.join(names)}" + " --on-bad-sample skip" * sets_mode
    return f"rollcage run {flags}, or Policy({field}=({classes})" + ", on_bad_sample='skip'" * sets_mode + ")"
