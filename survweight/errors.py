"""The package's errors and its warning."""

import difflib
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

_PACKAGE_FOLDER = str(Path(__file__).parent) + os.sep


class SurvweightError(ValueError):
    """Base of every error that survweight raises about its input.

    Examples
    --------
    >>> import survweight as sw
    >>> try:
    ...     sw.datasets.load("flchian")
    ... except sw.SurvweightError as error:
    ...     print("flchain" in str(error))
    True
    """


class FormulaError(SurvweightError):
    """A formula cannot be read or evaluated."""


class DataError(SurvweightError):
    """A column holds something that its role does not allow."""


class SettingError(SurvweightError):
    """An argument is outside its range, or does not apply."""


class FitError(SurvweightError):
    """The data cannot support the model."""


class CensoringError(FitError):
    """The data cannot support the censoring model."""


class NotAvailableError(SurvweightError, AttributeError):
    """This kind of fit does not have what was asked for."""


class StorageError(SurvweightError):
    """A model cannot be saved, or a file is not a whole saved model."""


class SurvweightWarning(UserWarning):
    """A result stands, but part of it needs care. The summary repeats the message.

    Examples
    --------
    >>> import warnings
    >>> import survweight as sw
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", sw.SurvweightWarning)
    """


def users_frame() -> tuple[FrameType, int]:
    """Return the nearest calling frame outside the package, and how far up it is."""
    frame, distance = sys._getframe(), 0
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, distance = frame.f_back, distance + 1
    return frame, distance


def warn(message: str) -> None:
    """Issue a `SurvweightWarning` that points at the user's own line."""
    warnings.warn(message, SurvweightWarning, stacklevel=users_frame()[1])


def did_you_mean(name: object, options: Iterable[object]) -> str:
    """Return " Did you mean 'x'?" for the option nearest to `name`, or "" if none is near."""
    by_folded = {str(option).strip().casefold(): option for option in options}
    nearest = difflib.get_close_matches(str(name).strip().casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def listing(items: Iterable[object], most: int = 6) -> str:
    """Join items with commas for a message, cutting a long list short."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
