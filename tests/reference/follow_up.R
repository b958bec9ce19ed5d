# Writes follow_up.json: R's pseudo-values, and a landmark model that is stacked by hand.
# Run it from this folder: Rscript follow_up.R
library(survival)
shipped <- function(name) read.csv(sprintf("../../survweight/datasets/files/%s.csv", name))

mgus2 <- shipped("mgus2")
mgus2$time <- with(mgus2, ifelse(pstat == 1, ptime, futime))
mgus2$status <- factor(with(mgus2, ifelse(pstat == 1, 1, 2 * death)), 0:2)
rows <- round(seq(1, nrow(mgus2), length.out = 40))
values <- pseudo(survfit(Surv(time, status) ~ 1, mgus2), times = c(60, 120))
pseudo <- lapply(list("1" = "1", "2" = "2"), function(cause) unname(values[rows, cause, ]))

visits <- shipped("pbcseq"); tau <- 1000.5
stacked <- do.call(rbind, lapply(c(0, 365, 730, 1461), function(s) {
  known <- subset(visits, day <= s & futime > s)
  part <- known[!duplicated(known$id, fromLast = TRUE), ]
  part$landmark <- s
  part$left <- part$futime - s
  # Reverse Kaplan-Meier within the landmark, with events before censorings at a tie.
  censored <- part$status == 0
  curve <- survfit(Surv(part$left - 0.1 * !censored, censored) ~ 1)
  uncensored <- stepfun(curve$time, c(1, curve$surv))
  part$w <- (!censored | part$left > tau) / uncensored(pmin(part$left - 0.05, tau))
  part$y <- part$status == 2 & part$left <= tau
  part
}))
fit <- glm(y ~ log(bili) + albumin + sex + landmark, quasibinomial, stacked, weights = w,
           control = glm.control(epsilon = 1e-14))
landmarks <- list(rows = nrow(stacked), coef = unname(coef(fit)),
                  risks = unname(fitted(fit)[stacked$id == 7]))

jsonlite::write_json(list(pseudo = pseudo, landmarks = landmarks), "follow_up.json",
                     auto_unbox = TRUE, digits = I(15))
