# Writes core.json: R's answers for the formula layer, weights, GLM, statistics and pooling.
# Run it from this folder: Rscript core.R
suppressMessages({
  library(survival); library(splines); library(riskRegression); library(rms); library(mice)
})
shipped <- function(name) {
  read.csv(sprintf("../../survweight/datasets/files/%s.csv", name), stringsAsFactors = TRUE)
}
spaced <- function(x, count = 40) {
  rows <- round(seq(1, NROW(x), length.out = count))
  unname(if (is.matrix(x)) x[rows, , drop = FALSE] else x[rows])
}
exact <- glm.control(epsilon = 1e-14, maxit = 100)
gbsg <- shipped("gbsg"); rotterdam <- shipped("rotterdam"); mgus2 <- shipped("mgus2")
flchain <- subset(shipped("flchain"), !is.na(creatinine))
rotterdam$size <- factor(rotterdam$size, c("<=20", "20-50", ">50"))

# Model matrices on gbsg, of which 12 rows are kept.
sides <- c(
  "bs(age)", "bs(age, df = 6)", "bs(age, knots = c(45, 60), degree = 2)", "bs(nodes, df = 8)",
  "bs(pmin(age, 55), df = 6)", "bs(age, df = 5, intercept = TRUE) - 1",
  "bs(age, df = 5, Boundary.knots = c(10, 90))", "ns(age)", "ns(age, 4)", "ns(pgr, df = 9)",
  "ns(age, knots = 50, Boundary.knots = c(30, 70))", "rcs(age)", "rcs(age, 3)", "rcs(size, 7)",
  "rcs(pgr, 4)", "rcs(nodes, 4)", "rcs(age, c(35, 50, 65))", "poly(age, 3)",
  "poly(age, 2, raw = TRUE)", "scale(size) + scale(age, scale = FALSE)",
  "cut(age, c(0, 45, 60, Inf))", "cut(age, 4)", "cut(age, c(21, 50, 80), right = FALSE, include.lowest = TRUE)",
  "cut(size, quantile(size), include.lowest = TRUE)", "factor(grade) * age",
  "relevel(factor(grade), ref = \"3\") + log(pgr + 1) + log(size, 2)",
  "factor(grade, levels = c(2, 1, 3), labels = c(\"b\", \"a\", \"c\"))",
  "(age + size + factor(meno))^2", "factor(grade) * factor(hormon)", "factor(grade) / age",
  "age * size * nodes - age:size:nodes", "0 + factor(grade) + age", "age:factor(meno)",
  "I(age^2) + I(-age^2 / 2^-1) + I(nodes %% 3) + I(nodes %/% 3)", "I(age > 50 & nodes < 4 | !meno)",
  "ifelse(nodes > 3, sqrt(er), 0) + pmax(age - 50, 0)", "I(grade %in% 2:3)",
  "I((age - mean(age)) / sd(age)) + I(size > median(size))", "ns(age, 2):factor(meno) + ns(age, 2)"
)
matrices <- lapply(sides, function(side) spaced(model.matrix(reformulate(side), gbsg), 12))
names(matrices) <- sides
outside <- list(
  ns = unname(predict(ns(gbsg$age, 4), c(5, 100))[, ]),
  poly = unname(predict(poly(gbsg$age, 3), c(5, 100))[, ]),
  rcs_small = unname(rcspline.eval(gbsg$age[1:60], nk = 4, inclx = TRUE)[1:5, ])
)

# Kaplan-Meier weights, the GLM and its statistics. wglm and Score mishandle censoring exactly
# at tau, so tau falls between the recorded times.
analysis <- function(data, time, event, side, tau, with_wglm = TRUE) {
  data$time <- data[[time]]; data$event <- data[[event]]
  data$w <- rttright(Surv(time, event) ~ 1, data, times = tau, renorm = FALSE)
  data$y <- as.numeric(data$event == 1 & data$time <= tau)
  fit <- glm(reformulate(side, "y"), quasibinomial, data, weights = w, control = exact)
  data$risk <- predict(fit, data, type = "response")
  harrell <- concordance(Surv(time, event) ~ risk, data, reverse = TRUE)
  uno <- concordance(Surv(time, event) ~ risk, data, reverse = TRUE, timewt = "n/G2", ymax = tau)
  data$other <- plogis(data$age / 40 - 2)
  scored <- Score(list(a = data$other, b = data$risk), Hist(time, event) ~ 1, data, times = tau,
                  null.model = FALSE)
  strata <- cut(data$risk, quantile(data$risk, 0:10 / 10), include.lowest = TRUE)
  curves <- summary(survfit(Surv(time, event) ~ strata, data), times = tau, extend = TRUE)
  list(
    formula = sprintf("Surv(%s, %s) ~ %s", time, event, side), tau = tau,
    weights = spaced(data$w), coef = unname(coef(fit)),
    se = if (with_wglm) {
      weighted <- wglm(as.formula(paste("Surv(time, event) ~", side)), tau, data, product.limit = TRUE)
      unname(sqrt(colSums(lava::iid(weighted)^2)))
    },
    harrell_c = c(harrell$concordance, sqrt(harrell$var)), uno_c = c(uno$concordance, sqrt(uno$var)),
    auc = c(scored$AUC$score$AUC[2], scored$AUC$score$se[2]),
    brier = c(scored$Brier$score$Brier[2], scored$Brier$score$se[2]),
    auc_difference = c(scored$AUC$contrasts$delta.AUC, scored$AUC$contrasts$se),
    brier_difference = c(scored$Brier$contrasts$delta.Brier, scored$Brier$contrasts$se),
    decile_risk = 1 - curves$surv, decile_se = curves$std.err
  )
}
analyses <- list(
  gbsg = analysis(gbsg, "rfstime", "status", "age + factor(grade) + log(nodes) + ns(pgr, 2)", 1500.5),
  rotterdam = analysis(rotterdam, "dtime", "death", "bs(age) + size + log(nodes + 1) * meno", 3000.5),
  mgus2 = analysis(subset(mgus2, !is.na(hgb)), "futime", "death", "age + sex + hgb", 120.5),
  flchain = analysis(flchain, "futime", "death", "age + sex + kappa", 4500.5, with_wglm = FALSE)
)

# Cox and stratified weights. Censorings move a little later, so that tied events leave first.
tau <- 3000.5
d <- transform(rotterdam, late = pmin(dtime + 0.25 * (death == 0), tau), s = 1 + pid %% 3,
               lost = death == 0 & dtime < tau)
weights_from <- function(cox) {
  expected <- predict(cox, transform(d, late = pmin(dtime, tau)), type = "expected")
  spaced(ifelse(d$lost, 0, exp(expected)))
}
control <- coxph.control(eps = 1e-12, toler.chol = 1e-13)
plain <- coxph(Surv(late, lost) ~ age + size + nodes, d, ties = "breslow", control = control)
layered <- coxph(Surv(late, lost) ~ age + nodes + strata(meno), d, ties = "breslow", control = control)
sampled <- coxph(Surv(late, lost) ~ age + size + nodes, d, weights = s, id = pid, robust = TRUE,
                 ties = "breslow", control = control)
by_size <- unsplit(lapply(split(d, d$size), function(part) {
  rttright(Surv(dtime, death) ~ 1, part, times = tau, renorm = FALSE)
}), d$size)
# wglm models censoring over all follow-up, so hide what happens after tau.
untied <- transform(d, dtime = dtime + pid / 1e4, death = ifelse(dtime > tau, 1, death))
cox_glm <- wglm(Surv(dtime, death) ~ age + nodes, tau, untied, formula.censor = ~ age + nodes,
                product.limit = FALSE)
censoring <- list(
  cox = weights_from(plain), cox_strata = weights_from(layered), cox_sampled = weights_from(sampled),
  strata = spaced(by_size), score = plain$score, robust_score = c(sampled$rscore),
  wglm_coef = unname(coef(cox_glm)), wglm_se = unname(sqrt(colSums(lava::iid(cox_glm)^2)))
)

# Sampling weights and clusters.
d$family <- d$pid %/% 4
curve <- summary(survfit(Surv(dtime, death) ~ 1, d, weights = s, cluster = family), times = tau)
ranked <- concordance(Surv(dtime, death) ~ nodes + cluster(family), d, weights = s, reverse = TRUE)
sampling <- list(risk = c(1 - curve$surv, curve$std.err), harrell_c = c(ranked$concordance, sqrt(ranked$var)))

# Competing events.
m <- transform(mgus2, time = ifelse(pstat == 1, ptime, futime), status = ifelse(pstat == 1, 1, 2 * death))
m <- transform(subset(m, !is.na(mspike)), risk = plogis(mspike - 4))
scored <- Score(list(m$risk), Hist(time, status) ~ 1, m, times = 120.5, cause = 1, null.model = FALSE)
wolbers <- concordance(Surv(ifelse(status == 2, 1e4, time), status == 1) ~ risk, m, reverse = TRUE)
competing <- list(
  auc = c(scored$AUC$score$AUC, scored$AUC$score$se),
  brier = c(scored$Brier$score$Brier, scored$Brier$score$se),
  harrell_c = c(wolbers$concordance, sqrt(wolbers$var))
)

# Rubin's rules, and the D1 and D2 tests that mice takes from mitml.
estimates <- c(0.52, 0.47, 0.61, 0.55, 0.43); variances <- c(0.011, 0.012, 0.010, 0.013, 0.012)
pooled <- pool.table(data.frame(term = "x", estimate = estimates, std.error = sqrt(variances)),
                     dfcom = 296, type = "all")
pair <- rbind(estimates, rev(estimates)^2)
d1 <- mitml:::.D1(pair, array(c(0.05, 0.01, 0.01, 0.04), c(2, 2, 5)), NULL)
d2 <- mitml:::.D2(estimates * 15, 3)
pooling <- list(d1 = pf(c(d1$F), 2, d1$v, lower.tail = FALSE),
                d2 = pf(d2$F, 3, d2$v, lower.tail = FALSE),
                estimates = estimates, variances = variances, complete_df = 296,
                estimate = pooled$estimate, se = pooled$std.error, df = pooled$df)

jsonlite::write_json(
  list(matrices = matrices, outside = outside, analyses = analyses, censoring = censoring,
       sampling = sampling, competing = competing, pooling = pooling),
  "core.json", auto_unbox = TRUE, digits = I(13), null = "null"
)
