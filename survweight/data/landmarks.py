"""Repeated measurements, stacked into one row for each subject at each landmark.

At landmark s a subject takes part if one of their rows has start <= s < stop. The latest such row
gives the predictors, and the subject's last row gives the exit and the status. Time restarts at s
(van Houwelingen, Scand J Stat 2007, 34:70). Two layouts mean the same:

    start  stop  event          start  stop  event
      0      1     0              0      3     1
      1      3     1              1      3     1
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from survweight.data.follow_up import AT_TAU, CENSORED, FollowUp
from survweight.data.outcome import read_outcome, response_parts
from survweight.data.question import LANDMARK, Question
from survweight.errors import DataError, FormulaError, SettingError
from survweight.formula.formula import Formula
from survweight.formula.frame import Frame, column_names, read_frame, read_labels
from survweight.formula.syntax import Name, Node
from survweight.formula.values import is_missing
from survweight.numerics.arrays import Flags, Floats, Integers


def with_landmark_column(data: pd.DataFrame, question: Question) -> pd.DataFrame:
    """Return a table against which a formula that names the landmark can be bound."""
    if not question.landmarks or data.shape[1] < 2:  # a misread file keeps its own diagnosis
        return data
    if LANDMARK in column_names(data):
        raise DataError(
            f"The data has a column {LANDMARK!r}, but landmarks= makes its own. Rename yours or, "
            f"if the rows are already stacked, write Surv(time, event) and cluster={question.id!r}."
        )
    return data.assign(**{LANDMARK: 0.0})


def check_known_in_time(outcome: Formula, predictors: list[str]) -> None:
    """Refuse predictors that tell when or how a row ended."""
    parts = response_parts(outcome)
    later = set(outcome.columns_in(parts["time"])) - set(outcome.columns_in(parts["start"]))
    for name in predictors:
        if name in later or name in outcome.columns_in(parts["event"]):
            raise FormulaError(
                f"{name} is part of the outcome, and is not yet known at a landmark. Leave it out "
                "of the predictors."
            )


@dataclass(frozen=True, eq=False)
class Visits:
    """A table with several rows for each subject.

    Attributes
    ----------
    frame
        Its columns, in the user's order of rows.
    rows
        Its rows by subject and then by start. The arrays below follow this order.
    subject
        Codes from 0.
    """

    frame: Frame
    ids: pd.Series
    formula: Formula
    question: Question
    rows: Integers
    subject: Integers
    start: Floats
    stop: Floats

    @classmethod
    def read(
        cls, data: pd.DataFrame, names: list[str], formula: Formula, question: Question
    ) -> "Visits":
        """Read the named columns, and require that no two rows claim the same moment."""
        parts = response_parts(formula)
        if "start" not in parts:
            raise SettingError(
                "landmarks= needs Surv(start, stop, event), but the outcome is "
                f"{formula.text.partition('~')[0].strip()}. With one row for each subject, write "
                "Surv(0, time, event)."
            )
        limits = [parts["start"], parts["time"]]
        names = [name for name in (*names, *formula.columns_in(*limits)) if name != LANDMARK]
        frame, labels = read_frame(data, names), read_labels(data, str(question.id))
        if not len(frame):
            raise DataError("The data has no rows.")
        _check_complete(frame, {str(question.id): is_missing(labels)})
        start, stop = (_times(frame, formula, node) for node in limits)
        rows = np.lexsort((stop, start, labels.codes))
        ids = data[column_names(data)[str(question.id)]]
        subject = labels.codes[rows].astype(np.int64)
        visits = cls(frame, ids, formula, question, rows, subject, start[rows], stop[rows])
        visits._check_intervals()
        return visits

    @property
    def _last(self) -> Integers:
        """For each row, the last one of its subject."""
        return np.cumsum(np.bincount(self.subject))[self.subject] - 1

    def _is_after(self, later: Floats, earlier: Floats | float) -> Flags:
        return later > earlier + AT_TAU * np.abs(earlier)

    def _whose(self, row: int) -> str:
        return f"{self.question.id} = {self.ids.iloc[self.rows[row]]}"

    def _span(self, row: int) -> str:
        name = self.frame.row_name(self.rows[row])
        return f"{name} runs from {self.start[row]:g} to {self.stop[row]:g}"

    def _check_intervals(self) -> None:
        start, stop, parts = self.start, self.stop, response_parts(self.formula)
        for row in np.flatnonzero(self._is_after(start, stop))[:1]:
            raise DataError(
                f"For {self._whose(row)}, {self._span(row)}, but {parts['start'].text} cannot be "
                f"after {parts['time'].text}. Correct it, or drop what was measured after the exit."
            )
        lasting = self._is_after(stop, start)[:-1] & (self.subject[:-1] == self.subject[1:])
        for row in np.flatnonzero(lasting & ~self._is_after(start[1:], start[:-1]))[:1]:
            raise DataError(
                f"{self._whose(row)} has two rows with {parts['start'].text} = {start[row]:g}: "
                f"{self._span(row)}, and {self._span(row + 1)}. Keep one, or merge them."
            )
        exit_time = stop[self._last]
        repeats_exit = ~self._is_after(exit_time, stop) & ~self._is_after(stop, exit_time)
        overlaps = lasting & self._is_after(stop[:-1], start[1:]) & ~repeats_exit[:-1]
        for row in np.flatnonzero(overlaps)[:1]:
            raise DataError(
                f"The rows of {self._whose(row)} overlap: {self._span(row)}, and "
                f"{self._span(row + 1)}. Let each row stop by the time that the next starts, or "
                f"give the same final {parts['time'].text} in all of a subject's rows."
            )

    def _taking_part(self) -> tuple[Integers, Integers]:
        """Return the row and the landmark of each stacked row, by subject and then by landmark."""
        landmarks = np.array(self.question.landmarks)
        landmarks += AT_TAU * np.abs(landmarks)
        until = self.stop.copy()  # a row also ends when the next takes over
        taken_over = (self.subject[:-1] == self.subject[1:]) & (self.start[1:] < self.stop[:-1])
        until[:-1][taken_over] = self.start[1:][taken_over]
        first = landmarks.searchsorted(self.start)
        count = np.maximum(landmarks.searchsorted(until) - first, 0)
        rows = np.repeat(np.arange(len(count)), count)
        return rows, np.arange(len(rows)) - (np.cumsum(count) - count - first)[rows]

    def stacked(self) -> Frame:
        """Return what is known of each subject at each landmark."""
        return self._frame_of(*self._taking_part())

    def _frame_of(self, rows: Integers, landmark: Integers) -> Frame:
        question, frame = self.question, self.frame.take(self.rows[rows])
        labels = pd.MultiIndex.from_arrays(
            [self.ids.array.take(self.rows[rows]), pd.Index(question.landmark_values)[landmark]],
            names=[question.id, LANDMARK],
        )
        return replace(
            frame,
            columns=frame.columns | {LANDMARK: np.array(question.landmarks)[landmark]},
            kinds=frame.kinds | {LANDMARK: "duration" if question.tau_is_duration else "number"},
            own_labels=labels,
        )

    def stacked_with_outcome(self) -> tuple[Frame, FollowUp, int]:
        """Return `stacked`, the follow-up from each landmark, and how many subjects are in none."""
        event = response_parts(self.formula)["event"]
        _check_complete(self.frame, self.formula.incomplete_rows(self.frame, [event]))
        whole, last = read_outcome(self.formula, self.frame, self.question), self._last
        self._check_statuses(whole.status[self.rows], last)
        rows, landmark = self._taking_part()
        landmarks = np.array(self.question.landmarks)
        for empty in np.flatnonzero(np.bincount(landmark, minlength=len(landmarks)) == 0)[:1]:
            raise DataError(
                f"Nobody is at risk at landmark {landmarks[empty]:g}: follow-up runs from "
                f"{self.start.min():g} to {self.stop.max():g}. Choose landmarks at which subjects "
                "are being followed, in the same unit."
            )
        frame, endings = self._frame_of(rows, landmark), self.rows[last[rows]]
        final = {name: self.frame.columns[name][endings] for name in self.formula.columns_in(event)}
        subjects, codes = pd.factorize(self.subject[rows])
        follow_up = replace(
            whole.take(endings),
            time=self.stop[last[rows]] - landmarks[landmark],
            time_name=f"{whole.time_name} - {LANDMARK}",
            clusters=subjects,
            strata=landmark,
        )
        absent = int(self.subject[-1]) + 1 - len(codes)
        return replace(frame, columns=frame.columns | final), follow_up, absent

    def _check_statuses(self, status: Integers, last: Integers) -> None:
        """Require that a row repeats its subject's final status, or ends with no event."""
        to_exit = ~self._is_after(self.stop[last], self.stop)
        follows = np.append(~self._is_after(self.stop[:-1], self.start[1:]), False)
        agrees = (to_exit & (status == status[last])) | (follows & (status == CENSORED))
        event = response_parts(self.formula)["event"].text
        for row in np.flatnonzero(~agrees)[:1]:
            if to_exit[row]:
                raise DataError(
                    f"The rows of {self._whose(row)} disagree: they end at {self.stop[row]:g} with "
                    f"different values of {event}. Give the final status in all of them."
                )
            raise DataError(
                f"{self._whose(row)} has an event ({event}) at {self.stop[row]:g}, but is followed "
                f"until {self.stop[last[row]]:g}. Only a first event is predicted: drop the rows "
                "after it, or mark the event in the last row alone."
            )


def _times(frame: Frame, formula: Formula, node: Node) -> Floats:
    if isinstance(node, Name) and frame.kinds.get(node.name) == "date":
        raise DataError(
            f"{node.text} holds dates, but landmarks count from each subject's own origin. "
            f"Subtract its date, as in {node.text} - entry."
        )
    _check_complete(frame, formula.incomplete_rows(frame, [node]))
    times = np.broadcast_to(formula.evaluator(frame).numbers(node), len(frame))
    _check_complete(frame, {node.text: ~np.isfinite(times)})
    return times


def _check_complete(frame: Frame, gaps: dict[str, Flags]) -> None:
    for name, rows in gaps.items():
        if rows.any():
            raise DataError(
                f"{name} is missing in {rows.sum():,} row(s), such as "
                f"{frame.row_name(rows.argmax())}. Dropping one row could change a subject's "
                "outcome, so fill it in, or drop those subjects whole."
            )
