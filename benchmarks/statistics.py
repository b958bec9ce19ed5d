"""Harrell's C, the whole summary and the bootstrap, beside R."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

import survweight as sw
from benchmarks.harness import FORMULA, RIGHT_SIDE, TAU, Race, best_time, cohort, one_time, run_r

_RESAMPLES = 200
_RESAMPLES_TIMED_IN_R = 20


def _concordance() -> Race:
    data = sw.datasets.simulate_cohort(1_000_000, seed=1)[["time", "event", "true_risk"]]

    def ours() -> sw.Estimate:
        return sw.assess("Surv(time, event) ~ true_risk", data, tau=TAU).harrell_c

    r = run_r(
        """library(survival)
        job <- function() concordance(Surv(time, event) ~ true_risk, d, reverse = TRUE)
        fit <- job()
        list(seconds = best(job, 2), c = fit$concordance, se = sqrt(fit$var))""",
        d=data,
    )
    gap = max(abs(ours().estimate - r["c"]), abs(ours().se - r["se"]))
    job = "Harrell's C with its error, 1,000,000 rows"
    return Race(job, best_time(ours), "concordance", r["seconds"], f"within {gap:.0e}")


def _summary() -> Race:
    train, test = cohort()
    fit = sw.ipcw_glm(FORMULA, train, tau=TAU)
    r = run_r(
        f"""library(survival); suppressMessages(library(riskRegression))
        score <- function() Score(list(d$risk), Hist(time, event) ~ 1, d, times = {TAU},
                                  null.model = FALSE)
        rank <- function() concordance(Surv(time, event) ~ risk, d, reverse = TRUE)
        list(seconds = best(score) + best(rank), auc = score()$AUC$score$AUC)""",
        d=test.assign(risk=fit.predict(test)),
    )
    agreement = f"AUC within {abs(fit.summary(test).auc.estimate - r['auc']):.0e}"
    seconds = best_time(lambda: str(fit.summary(test)), 20)
    job = f"Whole summary, {len(test):,} test rows"
    return Race(job, seconds, "Score + concordance", r["seconds"], agreement)


def _horizons() -> Iterator[Race]:
    train, test = cohort()
    fit = sw.ipcw_glm(FORMULA, train, tau=list(TAU * np.arange(1, 11) / 10))
    r = run_r(
        f"""library(survival); suppressMessages(library(riskRegression))
        risks <- as.matrix(risks)
        score <- function() Score(list(risks), Hist(time, event) ~ 1, d, times = {TAU} * 1:10 / 10,
                                  null.model = FALSE)
        rank <- function() for (j in 1:10) concordance(Surv(time, event) ~ risks[, j], d)
        list(auc = score()$AUC$score$AUC, score = best(score, 3), rank = best(rank, 3))""",
        d=test[["time", "event"]],
        risks=fit.predict(test),
    )

    def scores() -> tuple[pd.DataFrame, pd.DataFrame]:
        summary = fit.summary(test)
        return summary.auc, summary.brier

    note = f"AUC within {np.abs(scores()[0]['estimate'] - r['auc']).max():.0e}"
    where = f"at 10 horizons, {len(test):,} test rows"
    yield Race(f"AUC and Brier score {where}", best_time(scores, 10), "Score", r["score"], note)
    seconds, note = best_time(lambda: str(fit.summary(test)), 10), "Ours adds bands and calibration"
    peer = "Score + concordance"
    yield Race(f"Whole summary {where}", seconds, peer, r["score"] + r["rank"], note)


def _bootstrap() -> Race:
    train, _ = cohort()
    fit = sw.ipcw_glm(FORMULA, train, tau=TAU)
    sw.validate(fit, 2)
    seconds = one_time(lambda: sw.validate(fit, _RESAMPLES))
    per_resample = run_r(
        f"""library(survival)
        d$y <- as.numeric(d$event == 1 & d$time <= {TAU})
        c_index <- function(fit, data) {{
          risk <- predict(fit, data)
          concordance(Surv(time, event) ~ risk, data, reverse = TRUE, std.err = FALSE)$concordance
        }}
        optimism <- function(i) {{
          b <- d[sample(nrow(d), replace = TRUE), ]
          curve <- prodlim::prodlim(prodlim::Hist(time, event) ~ 1, b, reverse = TRUE)
          before <- findInterval(pmin(b$time, {TAU}), curve$time, left.open = TRUE)
          b$w <- (b$y == 1 | b$time >= {TAU}) / c(1, curve$surv)[before + 1]
          fit <- glm(y ~ {RIGHT_SIDE}, quasibinomial, b[b$w > 0, ], weights = w)
          c_index(fit, b) - c_index(fit, d)
        }}
        loop <- function() parallel::mclapply(1:{_RESAMPLES_TIMED_IN_R}, optimism, mc.cores = 2)
        best(loop, 1) / {_RESAMPLES_TIMED_IN_R}""",
        d=train,
    )
    job = f"{_RESAMPLES} bootstrap resamples of a GLM, {len(train):,} rows"
    note = f"R on 2 cores, scaled up from {_RESAMPLES_TIMED_IN_R} resamples"
    return Race(job, seconds, "glm + concordance", per_resample * _RESAMPLES, note)


def races() -> Iterator[Race]:
    """Time each through the public function."""
    yield from (_concordance(), _summary(), *_horizons(), _bootstrap())
