# Writes formula.json: R's values of expressions, orders of levels and model matrices.
# Run it from this folder, in a UTF-8 locale: Rscript formula.R
suppressMessages({ library(splines); library(rms) })
icuSetCollate(locale = "en_US")
set.seed(13)
n <- 24
data <- data.frame(
  x = round(rnorm(n, 55, 12), 2), z = round(rexp(n) * 40, 1), k = rep(0:3, 6),
  flag = rep(c(TRUE, FALSE, FALSE), 8), g = rep(c("<65", "65+"), each = 12),
  site = sample(c("Évry", "Zug", "eze", "Faro"), n, TRUE)
)
evaluated <- function(texts, how) {
  sapply(texts, function(text) how(eval(parse(text = text), data)), simplify = FALSE)
}

numbers <- evaluated(c(
  "max(0, 3)", "min(x, z)", "max(x, z, 200)", "sum(x, k)", "sum(flag)", "mean(x, 0.2)",
  "mean(x, trim = 0.1, na.rm = TRUE)", "median(x, TRUE)", "sd(x, TRUE)", "var(x)",
  "min(c(4, 2), 3)", "mean(c(1, 2, 6))", "5:2", "-1:2", "1.5:4", "0:3/3", "2^(0:3)", "-c(1, 2)",
  "c(1, 2) * c(3, 4) + 1", "log(c(10, 20))", "seq(4)", "seq(5, 2)", "seq(0, 1, 0.1)",
  "seq(10, 1, by = -3)", "seq(from = 2, to = 3, length.out = 5)", "seq(2, length.out = 3)",
  "seq(to = 9, by = 2, length.out = 3)", "seq(1, 9, length.out = 1)", "seq(3, 3)",
  "seq(min(x), max(x), length.out = 4)", "quantile(x, 0:3/3)", "quantile(z, seq(0, 1, 0.2))",
  "quantile(x, 0.3)", "round(54.15, 1)", "round(c(0.15, 0.25, 0.35, 2.5, -2.675), 1)",
  "round(x, 1)", "round(x, -1)", "round(z)", "flag %in% 1", "flag %in% c(0, 2)", "k %in% TRUE",
  "flag == 'TRUE'", "k %in% c('1', '3')", "k == '2'", "'65+' == g", "x / 7 %/% 2", "-x %% 7",
  "pmax(x, z, 50)", "log(x, 2)", "x * (2 > 1)"
), function(value) unname(as.numeric(value)))

levels_of <- evaluated(c(
  "factor(g)", "factor(site)", "factor(g, labels = c('young', 'old'))",
  "relevel(factor(k), ref = 3)", "relevel(factor(k), ref = '3')", "relevel(factor(site), 2)",
  "cut(k, c(0, 1, 3), include.lowest = TRUE)", "cut(k, c(0, 1, 4), right = FALSE)", "cut(x, 3)",
  "cut(x, quantile(x, 0:3/3), include.lowest = TRUE)", "cut(z, c(Inf, 30, -Inf))",
  "cut(x, seq(min(x), max(x), length.out = 4), include.lowest = TRUE)",
  "interaction(g, k)", "interaction(g, flag, k > 1)", "interaction(g, k, lex.order = TRUE)"
), function(f) list(levels = levels(f), codes = as.integer(f) - 1))

matrices <- sapply(c(
  "lsp(x, c(50, 60))", "lsp(x, 55)", "pol(x, 3)", "pol(z, 2)", "ordered(k)", "interaction(g, k)",
  "factor(k, ordered = TRUE)", "ordered(site, levels = c('Zug', 'eze', 'Faro', 'Évry'))",
  "ns(log(x), knots = log(c(50, 60)))", "ns(x, knots = quantile(x, 1:2/3))", "site * g"
), function(side) unname(model.matrix(reformulate(side), data)[, ]), simplify = FALSE)

symbols <- c(intToUtf8(33:126, TRUE), strsplit("–—’°±×−≤≥£€", "")[[1]])
words <- c(
  paste0("a", c(symbols, " "), "b"), "<65", "65+", ">=65", "≥65", "10", "9", "(0,5]", "[5,9)", "e",
  "E", "é", "É", "f", "Ärzte", "Arm", "Azur", "ø", "o", "p", "Łódź", "Lyon", "æble", "Straße",
  "Strasse", "ñ", "n", "non-smoker", "non smoker", "nonsmoker", "Never", "ex"
)
rounding <- c(outer(seq(0.005, 60, by = 0.37), c(1, -1)), (1:200 - 0.5) / 10, (1:200 - 0.5) / 100)
rounding <- as.numeric(sprintf("%.3f", rounding))

jsonlite::write_json(list(
  data = data, numbers = numbers, levels = levels_of, matrices = matrices, sorted = sort(words),
  rounding = list(x = rounding, one = round(rounding, 1), two = round(rounding, 2))
), "formula.json", digits = NA, dataframe = "columns")
