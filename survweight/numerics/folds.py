"""Cross-validation folds that spread the events and keep groups whole."""

import numpy as np

from survweight.numerics.arrays import Integers


def assign_folds(classes: Integers, count: int, seed: int, groups: Integers | None) -> Integers:
    """Give each row a fold from 0 to `count` - 1.

    Rows are dealt out class by class, so that the folds share a rare class as evenly as they
    can. Rows with one `groups` code stay together, and the group takes its highest class.
    """
    if groups is not None:
        _, member_of = np.unique(groups, return_inverse=True)
        group_class = np.zeros(member_of.max() + 1, np.int8)
        np.maximum.at(group_class, member_of, classes.astype(np.int8))
        return assign_folds(group_class, count, seed, None)[member_of]
    shuffled = np.random.default_rng(seed).permutation(len(classes))
    dealt = shuffled[np.argsort(-classes[shuffled].astype(np.int8), kind="stable")]
    folds = np.empty(len(classes), np.int64)
    folds[dealt] = np.arange(len(classes)) % count
    return folds
