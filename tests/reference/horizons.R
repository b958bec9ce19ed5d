# Writes horizons.json: riskRegression's statistics at several horizons, and rms's calibration.
# Run it from this folder: Rscript horizons.R
suppressMessages({library(survival); library(riskRegression); library(rms)})
shipped <- function(name) read.csv(sprintf("../../survweight/datasets/files/%s.csv", name))

# Horizons fall between the recorded times, because Score mishandles censoring exactly at one.
scored <- function(data, x, times, cause) {
  risks <- sapply(seq_along(times), function(j) plogis(x + j / 2 - 2))
  other <- sapply(seq_along(times), function(j) plogis(data$age / 50 + j / 2 - 4))
  # Score's error of the AUC is wrong unless the cause is the first, so the codes are swapped.
  if (cause == 2) data$status <- c(0, 2, 1)[data$status + 1]
  found <- Score(list(other = other, risk = risks), Hist(time, status) ~ 1, data, times = times,
                 cause = 1, null.model = FALSE)
  auc <- subset(found$AUC$score, model == "risk"); brier <- subset(found$Brier$score, model == "risk")
  list(tau = times, auc = cbind(auc$AUC, auc$se), brier = cbind(brier$Brier, brier$se),
       auc_difference = with(found$AUC$contrasts, cbind(delta.AUC, se)),
       brier_difference = with(found$Brier$contrasts, cbind(delta.Brier, se)))
}
g <- transform(shipped("gbsg"), time = rfstime)
m <- transform(shipped("mgus2"), time = ifelse(pstat == 1, ptime, futime),
               status = ifelse(pstat == 1, 1, 2 * death))
m <- subset(m, !is.na(mspike))

# A binary outcome. The knots are those of the package: quantiles of the events' log odds.
g$p <- plogis(log(g$nodes) - 1.5); g$lp <- qlogis(g$p)
exact <- glm.control(epsilon = 1e-14)
shift <- glm(status ~ offset(lp), binomial, g, control = exact)
knots <- quantile(g$lp[g$status == 1], c(0.05, 0.35, 0.65, 0.95))
smooth <- glm(status ~ rcs(lp, knots), binomial, g, control = exact)
error <- abs(fitted(smooth) - g$p)
X <- cbind(1, rcspline.eval(qlogis(c(0.2, 0.5, 0.8)), knots, inclx = TRUE))
se <- sqrt(rowSums(X %*% sandwich::sandwich(smooth) * X))
curve <- plogis(c(X %*% coef(smooth)) + outer(se, c(0, -1, 1) * qnorm(0.975)))

jsonlite::write_json(list(
  gbsg = scored(g, log(g$nodes), c(400.5, 1000.5, 1826.5), 1),
  mgus2 = lapply(1:2, function(cause) scored(m, m$mspike - 2, c(24.5, 60.5, 120.5), cause)),
  intercept = c(coef(shift), sqrt(sandwich::sandwich(shift))), curve = curve,
  distances = c(mean(error), quantile(error, c(0.5, 0.9)))
), "horizons.json", auto_unbox = TRUE, digits = I(13))
