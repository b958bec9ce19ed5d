# Writes cox.json: the answers of coxph, survfit, cox.zph and CSC. Run it in this folder.
library(survival)
library(riskRegression)
shipped <- function(name) read.csv(sprintf("../../survweight/datasets/files/%s.csv", name))
some <- function(d) d[round(seq(1, nrow(d), length.out = 6)), ]
weighted <- function(d) transform(d, v = (1 + seq_len(nrow(d)) %% 4) / mean(1 + seq_len(nrow(d)) %% 4))
exact <- coxph.control(eps = 1e-12, toler.chol = 1e-13, iter.max = 50)

single <- function(formula, d, taus, ...) {
  fit <- eval(substitute(coxph(formula, d, control = exact, model = TRUE, x = TRUE, ...)))
  curves <- lapply(1:6, function(i) {
    summary(survfit(fit, some(d)[i, ], conf.type = "logit"), times = taus, extend = TRUE)
  })
  part <- function(name) t(sapply(curves, function(curve) 1 - curve[[name]]))
  transforms <- c(km = "km", rank = "rank", identity = "identity")
  list(coef = unname(coef(fit)), se = unname(sqrt(diag(vcov(fit)))),
       risk = part("surv"), lower = part("upper"), upper = part("lower"),
       zph = lapply(transforms, function(g) unname(cox.zph(fit, g)$table[, "chisq"])))
}

competing <- function(formula, d, taus) {
  fit <- CSC(formula, d)
  lapply(1:2, function(cause) {
    p <- predict(fit, some(d), times = taus, cause = cause)
    model <- fit$models[[cause]]
    list(coef = unname(coef(model)), se = unname(sqrt(diag(vcov(model)))),
         risk = p$absRisk, zph = unname(cox.zph(model)$table[, "chisq"]))
  })
}

gbsg <- transform(weighted(shipped("gbsg")), years = ceiling(rfstime / 365))
flchain <- shipped("flchain")
rotterdam <- transform(weighted(shipped("rotterdam")),
                       status = ifelse(recur == 1, 1, 2 * death), time = ifelse(recur == 1, rtime, dtime))
rotterdam$size <- factor(rotterdam$size, c("20-50", "<=20", ">50"))
mgus2 <- transform(shipped("mgus2"), status = ifelse(pstat == 1, 1, 2 * death),
                   time = ifelse(pstat == 1, ptime, futime))
shrunk <- coxph(Surv(rfstime, status) ~ ridge(age, nodes, pgr, theta = 30 * 685 / 686), gbsg,
                control = exact)

jsonlite::write_json(list(
  plain = single(Surv(futime, death) ~ age + sex + kappa + lambda, flchain, c(1000, 4000)),
  ties = single(Surv(years, status) ~ age + factor(grade) + nodes + hormon, gbsg, c(2, 5)),
  strata = single(Surv(dtime, death) ~ age + size + nodes + strata(meno, chemo), rotterdam, c(1000, 3000)),
  offset = single(Surv(rfstime, status) ~ age + offset(nodes / 20), gbsg, c(500, 1500)),
  weights = single(Surv(years, status) ~ age + nodes + strata(meno), gbsg, c(2, 5),
                   weights = v, robust = TRUE),
  clusters = single(Surv(dtime, death) ~ age + nodes + strata(meno), rotterdam, c(1000, 3000),
                    cluster = pid %% 200),
  both = single(Surv(years, status) ~ age + nodes, gbsg, c(2, 5), weights = v, cluster = pid %% 100),
  mgus2 = competing(Hist(time, status) ~ age + sex, mgus2, c(60, 240)),
  mgus2_strata = competing(Hist(time, status) ~ age + strata(sex), mgus2, c(60, 240)),
  rotterdam = competing(Hist(time, status) ~ age + nodes + grade, rotterdam, c(1000, 3000)),
  ridge = list(coef = unname(coef(shrunk)), se = unname(sqrt(diag(shrunk$var))))
), "cox.json", digits = 12)
