"""Refusal of columns that would make a model that nobody meant."""

import re
import unicodedata

import numpy as np

from survweight.errors import DataError
from survweight.formula.values import COMMA_NUMBER, NUMBER, Column, Factor, as_numbers

MOST_LEVELS = 2_000
FEW_LEVELS = 20  # below this many rows or levels, being all different means nothing

_DATE = re.compile(r"\d{1,4}[-/. ](\d{1,2}|[A-Za-z]{3})[-/. ]\d{1,4}\b.*|\d\d[A-Za-z]{3}\d{4}")
_NUMBER_WITH_UNIT = re.compile(r"[<>$€£]?\s*[+-]?\d[\d.,' \u00a0\u202f]*\s*[^\d]{0,8}")
_ID_NAME = re.compile(
    r"(.*[_. ])?(p|pt|pat|patient|subj|subject|usubj|person|record|row|case|study)?_?id"
    r"|(pt|pat|patient|subj|subject|person|participant|record)[_. ]?(no|nr|num|number|name|key)?"
    r"|id[_. ].*|mrn|seqn|rownames|index|unnamed: 0",
    re.IGNORECASE,
)
_MOST_DIGIT_LEVELS = 5  # single digits beside a word; more are a count with a label for a gap
_MANY_LEVELS = 100


def check_factor(factor: Factor, name: str, remedy: str) -> None:
    """Refuse a predictor's levels if they are numbers, dates, variants or identifiers.

    `remedy` is how the user would declare it a factor.
    """
    levels = factor.levels
    if not factor.declared:
        _check_text(factor, name, remedy)
    if len(levels) > FEW_LEVELS:
        levels = factor.used_levels()
    if len(levels) > MOST_LEVELS or (
        len(levels) > max(FEW_LEVELS, len(factor) / 2) and not factor.declared
    ):
        raise DataError(
            f"{name} has {len(levels):,} different values in {len(factor):,} rows, such as "
            f"{levels[0]!r}. If it identifies subjects, leave it out (~ . - {name}). "
            f"Otherwise merge its levels; the limit is {MOST_LEVELS:,}."
        )


def _check_text(factor: Factor, name: str, remedy: str) -> None:
    levels = factor.levels[: 2 * MOST_LEVELS]
    if levels and sum(bool(_DATE.fullmatch(level)) for level in levels) > len(levels) / 2:
        raise DataError(
            f"{name} holds dates as text, such as {levels[0]!r}. Convert it with "
            "pd.to_datetime(), giving the format, or leave it out."
        )
    patterns = (NUMBER, COMMA_NUMBER, *([_NUMBER_WITH_UNIT] if len(levels) > FEW_LEVELS else []))
    numbers = [level for level in levels if any(p.fullmatch(level) for p in patterns)]
    words = set(levels) - set(numbers)
    marks_gaps = words and (len(numbers) > _MOST_DIGIT_LEVELS or words <= {"-", "?", "*"})
    if len(numbers) >= len(levels) / 2 and (marks_gaps or any(len(n) > 1 for n in numbers)):
        try:
            as_numbers(factor, name)
        except DataError as error:
            raise DataError(f"{error} If it holds categories, write {remedy}.") from None
        cause = (
            f"The cause is {min(words)!r}, in a row that is not used."
            if words
            else "A value label in Stata or SPSS also has this effect."
        )
        raise DataError(
            f"{name} holds numbers stored as text, such as {numbers[-1]!r}. Write "
            f"as.numeric({name}) for a quantity or {remedy} for categories, or leave it out. "
            + cause
        )
    spellings: dict[str, str] = {}
    for level in levels:
        other = spellings.setdefault(
            unicodedata.normalize("NFKC", level).casefold().rstrip("."), level
        )
        if other != level:
            by_case = other.lower() == level.lower()
            raise DataError(
                f"{name} has both {other!r} and {level!r}, which differ only "
                + (f"by case. Write tolower({name})" if by_case else "in typing. Correct one")
                + f" if they are one level, or write {remedy} if they are two."
            )


def check_not_identifier(column: Column, name: str, spelling: str) -> None:
    """Refuse a column that labels the subjects, if ``.`` swept it in.

    Subjects may have several rows, so the rule is our own: many values under a name such as
    patient_id, whole numbers that count the rows, or levels too many to be categories.
    """
    named = _ID_NAME.fullmatch(name) is not None
    if isinstance(column, Factor):
        distinct, what = len(column.used_levels()), "values"
        suspect = named or len(column) < distinct * (5 if distinct <= _MANY_LEVELS else 30)
    else:
        if not named and (not len(column) or np.ptp(column) != len(column) - 1):
            return
        values = np.unique(column[~np.isnan(column)])
        distinct, what = len(values), "whole numbers"
        suspect = (named or distinct == len(column)) and bool((values == np.round(values)).all())
    if suspect and distinct > FEW_LEVELS:
        raise DataError(
            f"{name} looks like an identifier, with {distinct:,} different {what}, and . would "
            f"make it a predictor. Write . - {spelling}, or . + {spelling} to use it."
        )
