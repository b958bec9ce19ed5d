# Writes common_slopes.json: horizons stacked by hand. Run it in this folder.
library(survival)
d <- rotterdam[seq(1, nrow(rotterdam), 3), ]
d$time <- d$dtime + d$pid / 1e4  # no ties
taus <- c(1000, 2000, 3000)
km <- survfit(Surv(time, 1 - death) ~ 1, d)
G <- stepfun(km$time, c(1, km$surv), right = TRUE)
long <- do.call(rbind, lapply(taus, function(tau) transform(d,
  tau = tau, y = death * (time <= tau), w = (death == 1 | time > tau) / G(pmin(time, tau))
)))
long <- subset(long, w > 0)
fit <- glm(y ~ 0 + factor(tau) + age + size + nodes, quasibinomial, long, weights = w,
           control = list(epsilon = 1e-14))

# With the weights taken as known: errors clustered by subject, and the generalised score test.
se <- sqrt(diag(sandwich::vcovCL(fit, cluster = long$pid, type = "HC0", cadjust = FALSE)))
test <- function(extra) {
  X <- model.matrix(fit)
  Z <- do.call(cbind, lapply(taus[-1], function(t) X[, extra, drop = FALSE] * (long$tau == t)))
  p <- fitted(fit)
  rest <- lm.wfit(X, Z, long$w * p * (1 - p))$residuals
  U <- rowsum(rest * long$w * (long$y - p), long$pid)
  drop(colSums(U) %*% solve(crossprod(U), colSums(U)))
}
jsonlite::write_json(list(
  pid = d$pid, coef = unname(coef(fit)), se = unname(se),
  chisq = c(test(4), test(5:6), test(7), test(4:7))
), "common_slopes.json", digits = NA)
