"""The errors that a user can meet. Each has a message, a hint on what to try and an exit status."""


class P2PError(Exception):
    """The base class of every error that this package raises on purpose.

    `logged` is the wording for `node.log` and for other peers. It differs from `message` only where
    the message quotes a table's cell, which must stay on this site's own screen.
    """

    status = 1
    secondhand = False  # whether this error only reports another peer's failure

    def __init__(self, message: str, hint: str = "", logged: str = "") -> None:
        super().__init__(message, hint, logged)  # all three, so that the error pickles
        self.message = message
        self.hint = hint
        self.logged = logged or message

    def as_secondhand(self) -> "P2PError":
        """Mark this error as a consequence of another peer's failure, and return it."""
        self.secondhand = True
        return self

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}" if self.hint else self.message


class VerificationError(P2PError):
    """A result folder does not match its receipt."""


class InputError(P2PError, ValueError):
    """Something at this site is wrong: a file, an option, a key, the disk or the port."""

    status = 2


class FederationError(P2PError):
    """The federation did not finish: someone is absent, or the peers' files differ."""

    status = 3


class RunLost(FederationError):
    """The run cannot continue, because the ring can complete no more sums."""


class PrivacyError(P2PError):
    """A run was refused because its totals would expose someone."""

    status = 4


def as_p2p_error(raised: Exception) -> P2PError:
    """Return any exception as a P2PError.

    The text of an unexpected exception might quote a table's cell, so only its type and its place
    in the code are logged.
    """
    if isinstance(raised, P2PError):
        return raised
    import re
    import traceback

    if isinstance(raised, MemoryError):
        error = P2PError("memory ran out", "free some memory, then run the same command again")
        error.__cause__ = raised
        return error
    frame = traceback.extract_tb(raised.__traceback__)[-1]
    file = re.split(r"[/\\]", frame.filename)[-1]
    what = f"{type(raised).__name__} at {file}, line {frame.lineno}"
    error = P2PError(f"{what}: {raised}", "this is a bug: please report this message", what)
    error.__cause__ = raised
    return error


def error_for(status: int) -> type[P2PError]:
    """Return the type of error that exits with `status`."""
    for error_type in (InputError, FederationError, PrivacyError):
        if error_type.status == status:
            return error_type
    return P2PError
