# Rscript tests/reference/publishing.R, from the top of the project.
suppressMessages({library(rms); library(survival)})
d <- read.csv("survweight/datasets/files/gbsg.csv")
d$meno <- factor(ifelse(d$meno == 1, "post", "pre"))
dd <- datadist(d); options(datadist = "dd")
right <- "rcs(age, 4) * meno + rcs(size, 3) * pol(nodes, 2) + hormon"
logistic <- robcov(lrm(as.formula(paste("status ~", right)), d, x = TRUE, y = TRUE, eps = 1e-10))
hazards <- cph(as.formula(paste("Surv(rfstime, status) ~", right)), d, eps = 1e-10)
describe <- function(fit) {
  a <- anova(fit)
  k <- contrast(fit, list(age = 70), list(age = 50))
  list(rows = trimws(rownames(a)), chisq = unname(a[, 1]), df = unname(a[, 2]),
       contrast = unname(c(k$Contrast, k$SE)))
}
followed <- function(rows) unname(quantile(survfit(Surv(rfstime, 1 - status) ~ 1, rows), 0.5)$quantile)
jsonlite::write_json(list(
  glm = describe(logistic), cox = describe(hazards),
  follow_up = c(followed(d), sapply(split(d, d$meno), followed))
), "tests/reference/publishing.json", digits = NA)
