# The R side of 6-coming-from-r.ipynb. Run it from this folder: Rscript coming-from-r.R
library(survival); library(splines); library(riskRegression)

fit <- wglm(Surv(rfstime, status) ~ ns(age, 2) + factor(grade) + log(nodes),
            times = 1500.5, data = gbsg, product.limit = TRUE)
gbsg$risk <- c(predictRisk(fit, gbsg, times = 1500.5))
harrell <- concordance(Surv(rfstime, status) ~ risk, gbsg, reverse = TRUE)
scores <- Score(list(gbsg$risk), Hist(rfstime, status) ~ 1, gbsg, times = 1500.5,
                null.model = FALSE)

write.csv(data.frame(
  estimate = c(coef(fit), harrell$concordance, scores$AUC$score$AUC, scores$Brier$score$Brier),
  se = c(sqrt(colSums(lava::iid(fit)^2)), sqrt(harrell$var), scores$AUC$score$se,
         scores$Brier$score$se)
), "coming-from-r.csv", row.names = FALSE)
