"""Errors that a user can correct. Each has a subject, a cause and a remedy."""

from os import PathLike


class StylizeError(Exception):
    """Formatted as "subject: cause. Remedy.", where the subject is a file or a setting."""

    def __init__(self, subject: str | PathLike[str], cause: str, remedy: str) -> None:
        super().__init__(subject, cause, remedy)
        self.subject, self.cause, self.remedy = subject, cause, remedy

    def __str__(self) -> str:
        return f"{self.subject}: {self.cause}. {self.remedy}."


class CacheError(StylizeError):
    """An input cache is missing or corrupt, exceeds a limit, or lacks a required field."""


class NewerFormatError(CacheError):
    """A file has a newer format version than this release reads."""

    @classmethod
    def check(cls, path: str | PathLike[str], part: str, version: int, newest_version: int) -> None:
        """Raise if `version` exceeds `newest_version`. `part` names the versioned part, such as "its layout"."""
        if version > newest_version:
            cause = f"{part} has format version {version}, and this release reads up to version {newest_version}"
            raise cls(path, cause, "Upgrade vfx-stylize")


class OutputError(StylizeError):
    """An output cannot be written."""


class DiskError(OutputError):
    """The operating system failed a write, as on a full disk. A retry may succeed."""


class SettingsError(StylizeError):
    """A setting is unknown or has an invalid value."""


class StyleError(StylizeError):
    """The style image, a model or a feature network's weights cannot be loaded."""


class MachineError(SettingsError):
    """This machine lacks the device or the memory. A retry on another may succeed."""


class Cancelled(Exception):
    """A job was stopped by its `Cancellation`. Finished frames are kept, and a new call resumes after them."""
