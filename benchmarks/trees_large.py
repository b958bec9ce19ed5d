"""The tree and the forest on 1,000,000 rows and 100 predictors. It takes several minutes."""

from collections.abc import Iterator

from benchmarks.harness import Race
from benchmarks.trees import wide_course


def races(rows: int = 1_000_000) -> Iterator[Race]:
    """Race with the leaf size at which the forest's tuning starts, about sqrt(rows) / 2."""
    course, shape = wide_course(rows), f"{rows:,} x 100"
    leaf = round(rows**0.5 / 6 / course.row_weight)
    yield from course.forest(f"Forest, 100 trees, {shape}", 100, leaf)
    yield from course.tree(f"Tree, leaves of 100, {shape}", 0)
