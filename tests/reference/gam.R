# Makes gam.json. Run from this folder: Rscript gam.R
library(survival)
library(mgcv)

tau <- 3000.5
d <- rotterdam
d$w <- rttright(Surv(dtime, death) ~ 1, d, times = tau, renorm = FALSE)
d$y <- as.integer(d$death == 1 & d$dtime <= tau)
known <- d[d$w > 0, ]
known$worth <- known$w * sum(known$w) / sum(known$w^2)
new <- data.frame(  # the first and last rows lie outside the training range
  age = c(15, 33.3, 47, 58.5, 71, 104), nodes = c(0, 1, 3, 8, 20, 45),
  pgr = c(0, 5, 40, 300, 1500, 9000), hormon = c(0, 1, 0, 1, 0, 1),
  size = factor(rep(levels(d$size), 2), levels(d$size))
)
control <- gam.control(epsilon = 1e-12, newton = list(conv.tol = 1e-10))
main <- y ~ size + hormon + s(age, bs = "cr") + s(nodes, bs = "cr", k = 6)
by_size <- update(main, . ~ . + s(log1p(pgr), bs = "cr", k = 5, by = size))

answers <- function(fit) list(
  eta = as.vector(predict(fit, new)), coef = unname(coef(fit)[1:4]), sp = unname(fit$sp),
  edf = unname(summary(fit)$edf), df = unname(summary(fit)$s.table[, "Ref.df"])
)
fixed <- gam(by_size, quasibinomial, known, weights = w, sp = c(200, 30, 5, 50, 500), control = control)
selected <- function(method) {
  fit <- suppressWarnings(
    gam(main, quasibinomial, known, weights = worth, method = method, scale = 1, control = control)
  )
  result <- answers(fit)
  result$sp <- result$sp * sum(known$w^2) / sum(known$w)  # for the unscaled weights
  result
}

# Without censoring, the covariance is mgcv's sandwich less its factor n / (n - edf).
plain <- gam(
  chemo ~ s(pgr, bs = "cr", k = 5) + s(er, bs = "cr") + s(year, bs = "cr", k = 6) +
    offset(-age / 20),
  binomial, d, sp = c(3000, 500, 40), control = control
)
X <- model.matrix(plain)
V <- plain$Vp %*% crossprod(X * (d$chemo - fitted(plain))) %*% plain$Vp + plain$Vp - plain$Ve
rows <- X[c(1, 500, 1500, 2982), ]
pvalue <- sapply(plain$smooth, function(smooth) {
  j <- smooth$first.para:smooth$last.para
  mgcv:::testStat(coef(plain)[j], plain$R[, j], V[j, j], sum(plain$edf1[j]), res.df = -1)$pval
})

jsonlite::write_json(list(
  mgcv = as.character(packageVersion("mgcv")), new = as.list(new),
  fixed = answers(fixed), reml = selected("REML"), aic = selected("GCV.Cp"),
  plain = list(
    eta = unname(plain$linear.predictors[c(1, 500, 1500, 2982)]),
    se = unname(sqrt(rowSums(rows %*% V * rows))), pvalue = pvalue
  )
), "gam.json", auto_unbox = TRUE, digits = NA, pretty = TRUE)
