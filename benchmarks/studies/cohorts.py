"""Our learners at their defaults, beside their peers, on 25 real cohorts.

hazardous needs pandas 2, so run ``python -m benchmarks.studies.cohorts`` once in an environment
that has it. That keeps SurvivalBoost's trials, which this study then reads from any environment.
Set SURVWEIGHT_THREADS=1 and OMP_NUM_THREADS=1, since the times are CPU seconds.
"""

import sys
from collections.abc import Iterable, Iterator

import pandas as pd

import survweight as sw
from benchmarks.cohorts import HELD_BACK, PEERS, TUNING, Method, above_cox, load, ours, trial

_COHORTS = TUNING + HELD_BACK
_EVERY_THIRD = _COHORTS[::3]  # SurvivalBoost is too slow for all
_RSF, _BOOST, _PRINTED = "Random survival forest", "SurvivalBoost", "Ensemble, printed"
_OURS = {
    "Ensemble": ours(sw.ipcw_ensemble),
    "Boosting": ours(sw.ipcw_boost),
    "GAM": ours(sw.ipcw_gam, smooth=True),
    "Ridge Cox": ours(sw.cox, ridge="auto"),
    "Ridge GLM": ours(sw.ipcw_glm, ridge="auto"),
    "Lasso GLM": ours(sw.ipcw_glm, lasso="auto"),
    "GLM": ours(sw.ipcw_glm),
    "Forest": ours(sw.ipcw_forest),
    "MARS": ours(sw.ipcw_mars),
    "Tree": ours(sw.ipcw_tree),
}


def _results(method: Method, cohorts: Iterable[str]) -> pd.DataFrame:
    trials = {name: trial(method, name) for name in cohorts}
    rows = {name: (above_cox(own.risk, name), own.seconds) for name, own in trials.items()}
    return pd.DataFrame.from_dict(rows, "index", columns=["points", "seconds"])


def _overview(points: pd.DataFrame) -> sw.Table:
    means = {
        "12 tuning": points.loc[list(TUNING)].mean(),
        "13 others": points.loc[list(HELD_BACK)].mean(),
        "All 25": points.mean(),
        "Median": points.median(),
        "Worst": points.min(),
    }
    table = pd.DataFrame(means | {"Worst cohort": points.idxmin(), "Below Cox": (points < 0).sum()})
    title = "Mean points of scaled Brier score above plain Cox regression"
    return sw.Table(table.rename_axis("Method"), title, dict.fromkeys(means, "+.2f"))


def _by_cohort(points: pd.DataFrame) -> sw.Table:
    cohorts = [load(name) for name in _COHORTS]
    table = pd.DataFrame(
        {
            "Rows": [len(cohort.data) for cohort in cohorts],
            "Events": [cohort.events for cohort in cohorts],
            "Columns": [cohort.matrix(cohort.data).shape[1] for cohort in cohorts],
            "Cox": [c.scaled_brier(trial(PEERS["Cox"], c.name).risk) for c in cohorts],
        },
        pd.Index(_COHORTS, name="Cohort"),
    )
    title = "Cox's own score, and the points above it; the first 12 cohorts are the tuning set"
    return sw.Table(table.join(points), title, dict.fromkeys(points, "+.1f") | {"Cox": ".1f"})


def _times(seconds: pd.DataFrame) -> sw.Table:
    totals = {"Mean CPU seconds": seconds.mean(), "Median": seconds.median()}
    ratios = {}
    for peer in (_RSF, _BOOST):
        shared = seconds[seconds[peer].notna()]
        ratios[f"Times faster than {peer}"] = shared[peer].sum() / shared.sum(skipna=False)
    table = pd.DataFrame(totals | ratios).rename_axis("Method")
    formats = dict.fromkeys(totals, ".3f") | dict.fromkeys(ratios, ".1f")
    return sw.Table(table, "One fit and its predictions, on one thread", formats)


def tables() -> Iterator[sw.Table]:
    """Cross-validate every method."""
    methods = _OURS | {_PRINTED: ours(sw.ipcw_ensemble, printed=True)} | PEERS
    results = pd.concat(
        {
            name: _results(method, _EVERY_THIRD if name == _BOOST else _COHORTS)
            for name, method in methods.items()
        },
        axis=1,
    )
    points, seconds = (results.xs(what, axis=1, level=1) for what in ("points", "seconds"))
    yield _overview(points[[*_OURS, _RSF]])
    shared = points.loc[list(_EVERY_THIRD), ["Ensemble", "Boosting", "GAM", _RSF, _BOOST]]
    yield sw.Table(
        pd.DataFrame({"Mean": shared.mean(), "Worst": shared.min()}).rename_axis("Method"),
        f"The same, on the {len(shared)} cohorts where SurvivalBoost was run",
        dict.fromkeys(["Mean", "Worst"], "+.2f"),
    )
    yield _by_cohort(points[["Ensemble", "Boosting", "GAM", "Ridge Cox", "Forest", _RSF, _BOOST]])
    yield _times(seconds)


if __name__ == "__main__":
    _results(PEERS[_BOOST], _EVERY_THIRD).to_string(sys.stdout)
