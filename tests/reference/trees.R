# rpart's trees on the Rotterdam data. Run from this folder: Rscript trees.R
library(rpart)

data <- read.csv("../../survweight/datasets/files/rotterdam.csv")
data$size <- factor(data$size, c("<=20", "20-50", ">50"))
data$year <- factor(data$year)
# These weights add up without rounding. With others, rpart's information criterion can miss a
# split that leaves one side pure.
data$w <- 0.5 + (data$pid * 37) %% 101 / 64
model <- death ~ age + size + nodes + pgr + er + year + hormon

# For a 0/1 outcome "anova" makes the Gini splits. A negative cp keeps every split.
grow <- function(weights, minbucket, maxdepth, method = "anova", split = "gini") {
  data$weights <- weights
  rpart(model, data, weights, method = method, parms = if (method == "class") list(split = split),
        cp = -1, xval = 0, minbucket = minbucket, minsplit = 2 * minbucket, maxdepth = maxdepth,
        maxcompete = 0, maxsurrogate = 0)
}

# The nodes in order of size, as the two programs may put either child on the left.
describe <- function(fit) {
  frame <- fit$frame
  risk <- if (fit$method == "class") frame$yval2[, 5] else frame$yval
  cut <- rep(NA, nrow(frame))
  cut[frame$var != "<leaf>"] <- ifelse(abs(fit$splits[, "ncat"]) == 1, fit$splits[, "index"], NA)
  sorted <- order(frame$n, round(risk, 9))
  list(count = frame$n[sorted], risk = risk[sorted], variable = frame$var[sorted], cut = cut[sorted])
}

ones <- rep(1, nrow(data))
unweighted <- grow(ones, 60, 30)
answers <- list(
  gini = describe(unweighted),
  information = describe(grow(ones, 60, 30, "class", "information")),
  weighted_gini = describe(grow(data$w, 1, 4)),
  weighted_information = describe(grow(data$w, 1, 4, "class", "information")),
  subtrees = list(splits = unname(unweighted$cptable[, "nsplit"]),
                  cp = unname(unweighted$cptable[, "CP"]))
)
jsonlite::write_json(answers, "trees.json", digits = 13, na = "null")
