"""The chains behind a multiple imputation."""

from survweight.base.checks import check_choice
from survweight.errors import NotAvailableError, SettingError
from survweight.plots.style import Axes, axes, colour, finish
from survweight.workflow.imputation import Imputations

_STATISTICS = {
    "mean": "Mean",
    "sd": "Standard deviation",
    "correlation": "Correlation with the outcome",
}


def plot_trace(
    imputations: Imputations,
    column: str | None = None,
    *,
    statistic: str = "mean",
    ax: Axes | None = None,
) -> Axes:
    """Plot a column's filled values by cycle, with a line for each imputation.

    The chains have settled if the bold line, their mean, has no trend.

    Parameters
    ----------
    imputations
        The result of `impute`.
    column : str, optional
        By default, the one with most gaps. A factor counts as an indicator of its second level.
    statistic : {"mean", "sd", "correlation"}
        Of the filled values. Their multiple correlation with the outcome is what coefficients
        depend on most.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> import survweight as sw
    >>> cohort = sw.datasets.simulate_cohort(2_000, missing=True)
    >>> imputations = sw.impute(cohort, "Surv(time, event) ~ age + hdl + bmi", m=5)
    >>> sw.plot_trace(imputations, "bmi").get_title("left")
    'Values filled into bmi'
    """
    from matplotlib.ticker import MaxNLocator

    if not isinstance(imputations, Imputations):
        raise SettingError(f"The result of impute() is needed; got {type(imputations).__name__}.")
    trace = imputations.trace
    if not len(trace):
        raise NotAvailableError("No value was missing, so there is nothing to trace.")
    names = list(trace.index.unique("column"))
    column = names[-1] if column is None else column
    check_choice("column, being one with gaps,", column, names)
    check_choice("statistic", statistic, _STATISTICS)
    if statistic not in trace:
        raise NotAvailableError('These imputations used no outcome. Plot the "mean" or the "sd".')
    table, ax = trace[statistic].xs(column).unstack("imputation"), axes(ax)
    marker = "o" if len(table) == 1 else None
    ax.plot(table.index, table, color=colour(0), alpha=0.4, linewidth=0.8, marker=marker)
    ax.plot(table.index, table.mean(axis=1), color=colour(1), linewidth=2, marker=marker)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return finish(ax, "Cycle", _STATISTICS[statistic], f"Values filled into {column}")
