"""The errors that this package raises. Their texts hold public inputs only."""

__all__ = [
    "AnalysisError",
    "AuditError",
    "FileError",
    "FlowerSecureError",
    "LinkError",
    "MismatchError",
    "Refusal",
    "RoundError",
    "SettingError",
    "WireError",
]


class FlowerSecureError(Exception):
    """Base of every error that this package raises on purpose."""


class SettingError(FlowerSecureError, ValueError):
    """A setting is outside what is allowed."""

    def __init__(self, name: str, value: object = None, allowed: str | None = None) -> None:
        """Without `allowed`, `name` is a whole sentence."""
        super().__init__(name, value, allowed)

    def __str__(self) -> str:
        name, value, allowed = self.args
        if allowed is None:
            return str(name)
        return f"{name} = {value!r} is not allowed: it must be {allowed}"


class Refusal(FlowerSecureError):
    """A site will not do what it was asked.

    The code goes to the coordinator. The detail stays in the site's log.
    """

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"


class WireError(FlowerSecureError):
    """A message is damaged, too large or not of the expected form."""


class RoundError(FlowerSecureError):
    """A sum could not be opened. The model is unchanged."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code

    def __str__(self) -> str:
        return ": ".join(self.args)


class LinkError(FlowerSecureError):
    """The SuperLink cannot be reached, or no longer knows this party."""


class MismatchError(FlowerSecureError):
    """The coordinator and a site are set up in ways that cannot work together."""


class AuditError(FlowerSecureError):
    """A line of an audit log, or a transcript, fails a check."""

    def __init__(self, place: str, finding: str) -> None:
        super().__init__(place, finding)

    def __str__(self) -> str:
        return " ".join(self.args)


class FileError(FlowerSecureError):
    """A user's file is missing, damaged, of a newer format or cannot be used as it is."""


class AnalysisError(FlowerSecureError):
    """The opened sums show that an analysis can have no result, such as for want of events."""
