# Writes glm.json: the answers of glmnet and logistf. Run it in this folder.
library(survival)
d <- rotterdam[seq(1, nrow(rotterdam), 6), ]
d$v <- 1 + d$pid %% 3
d$v <- d$v / mean(d$v)
X <- as.matrix(d[c("age", "meno", "grade", "nodes", "pgr", "er", "hormon", "chemo")])
n <- nrow(X)
spread <- sqrt(colMeans(scale(X, scale = FALSE)^2))

# lasso = 2 n lambda alpha, and ridge = n lambda (1 - alpha).
net <- function(lasso, ridge, x = X, ...) {
  lambda <- lasso / (2 * n) + ridge / n
  fit <- glmnet::glmnet(x, d$death, "binomial", lambda = lambda, alpha = lasso / (2 * n) / lambda,
                        control = list(thresh = 1e-16), ...)
  as.numeric(coef(fit))
}
weighted <- net(20, 0, sweep(X, 2, spread, "/"), weights = d$v, offset = d$age / 50,
                standardize = FALSE) / c(1, spread)

few <- d[1:80, ]
few$high <- as.numeric(few$death == 1 & few$age > 65)  # separates the outcome
control <- logistf::logistf.control(maxit = 1000, xconv = 1e-11, gconv = 1e-11, lconv = 1e-11)
firth <- logistf::logistf(death ~ age + pgr + high, few, pl = FALSE, control = control)
corrected <- logistf::logistf(death ~ age + pgr + high, few, control = control, flic = TRUE)

jsonlite::write_json(list(
  pid = d$pid, lasso = net(20, 0), net = net(10, 30), weighted = weighted,
  firth = list(coef = unname(coef(firth)), se = unname(sqrt(diag(vcov(firth)))),
               corrected = unname(coef(corrected)), risk = unname(corrected$predict))
), "glm.json", digits = NA)
