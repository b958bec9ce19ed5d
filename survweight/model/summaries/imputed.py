"""Judging a model on new rows whose gaps were filled."""

from dataclasses import replace

import numpy as np

from survweight.data.source import Source
from survweight.errors import DataError, listing
from survweight.formula.formula import Formula
from survweight.model.summaries.predictions import Predictions


def as_in_use(
    source: Source, formulas: list[Formula], models: list[list[Predictions]]
) -> list[list[Predictions]]:
    """Return each model's predictions, one set for each imputation, as a patient would get them.

    A new patient has no outcome to be filled from, and is given the mean risk over the fills.
    Training rows, and imputations made elsewhere, are left to be pooled.
    """
    if not source.filling or all(sets[0].basis.rows == "training" for sets in models):
        return models
    if informed := source.filled_from_outcome(formulas):
        raise DataError(
            f"The gaps in {listing(informed)} were filled from each row's own outcome, which a new "
            "patient does not have, so these rows would flatter the model. Fill them with "
            "imputations.fill(test), where imputations are those of the training data, or with "
            'impute(test, "~ ..."), leaving out the outcome. To estimate the performance if '
            "nothing were missing, call attrs.clear() on each frame."
        )
    first, *others = (part.sample.frame.labels for part in models[0])
    if not all(map(first.equals, others)):
        return models
    return [[replace(s[0], risks=np.mean([part.risks for part in s], axis=0))] for s in models]
