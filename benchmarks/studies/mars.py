"""The error of MARS against the true risk, beside earth's."""

from collections.abc import Iterator

import pandas as pd

import survweight as sw
from benchmarks.harness import FORMULA, TAU, run_r, weighted_rows
from benchmarks.mars import R_SETUP
from benchmarks.risk_accuracy import late_recruits, real_data

# With weights earth gives up its fast updating, which rules it out at 65,000 rows.
_PEERS = """
lapply(unname(split(train, train$draw)), function(d) {
  error <- function(model) mean((weighted_risk(model, d, test) - test$true_risk)^2)
  errors <- list()
  for (degree in 1:2) {
    name <- paste("earth, degree", degree)
    errors[[name]] <- error(earth(form, d, degree = degree))
    if (nrow(d) < 5000) {
      model <- do.call(earth, list(form, d, weights = d$w, degree = degree))
      model$bx <- model.matrix(model, d)
      errors[[paste0(name, ", weighted search")]] <- error(model)
    }
  }
  errors
})
"""


def tables() -> Iterator[sw.Table]:
    """Yield the accuracy studies. earth's terms, like ours, go into a weighted logistic fit."""
    yield real_data({f"degree={degree}": sw.MARS(degree) for degree in (1, 2)})
    errors = {f"{n:,} rows": _errors(n, draws) for n, draws in ((2_000, 10), (65_000, 2))}
    yield sw.Table(
        pd.DataFrame(errors),
        title="MARS: root mean squared error against the true risk",
        formats=dict.fromkeys(errors, ".4f"),
    )
    yield late_recruits("MARS", sw.MARS())


def _errors(n: int, draws: int) -> pd.Series:
    test = sw.datasets.simulate_cohort(10_000, seed=0)
    trains = [sw.datasets.simulate_cohort(n, seed=seed + 1) for seed in range(draws)]

    def errors(learner: sw.MARS | sw.GLM) -> list[float]:
        fits = (sw.ipcw_fit(FORMULA, train, learner, tau=TAU) for train in trains)
        return [((fit.predict(test) - test["true_risk"]) ** 2).mean() for fit in fits]

    ours = {f"survweight, degree {degree}": errors(sw.MARS(degree)) for degree in (1, 2)}
    ours["logistic regression, straight lines"] = errors(sw.GLM())
    stacked = pd.concat(weighted_rows(train).assign(draw=j) for j, train in enumerate(trains))
    peers = pd.DataFrame(run_r(R_SETUP + _PEERS, train=stacked, test=test))
    return pd.DataFrame(ours).join(peers).mean() ** 0.5
