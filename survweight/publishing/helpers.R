.numbers <- function(x) as.numeric(if (is.factor(x)) as.character(x) else x)

.text <- function(x) {
  text <- if (is.numeric(x)) sprintf("%.15g", as.numeric(x)) else trimws(as.character(x))
  if (is.logical(x)) text <- ifelse(x, "True", "False")
  ifelse(is.na(x) | text == "", NA_character_, text)
}

.among <- function(x, ...) ifelse(is.na(x), NA, x %in% c(...))

.ifelse <- function(test, yes, no) {
  ifelse(rep_len(test, max(length(test), length(yes), length(no))) != 0, yes, no)
}

.require <- function(known, message) if (any(known == 0, na.rm = TRUE)) stop(message, call. = FALSE)

.total <- function(...) {
  if (any(is.infinite(c(...)))) stop("A term is infinite. Check the values given.", call. = FALSE)
  Reduce(`+`, list(...), 0)
}

# The nearest risks that never fall with time, and add up to at most 1 over causes.
.coherent <- function(risks, causes) {
  size <- ncol(risks) / causes
  rising <- function(given, lowering) {
    given[size, ] <- given[size, ] - lowering
    matrix(apply(given, 2, function(curve) pmax(stats::isoreg(curve)$yf, 0)), size)
  }
  for (i in which(stats::complete.cases(risks))) {
    given <- matrix(risks[i, ], size)
    low <- 0
    high <- if (sum(rising(given, 0)[size, ]) > 1) size else 0
    while (high - low > 1e-13) {
      middle <- (low + high) / 2
      if (sum(rising(given, middle)[size, ]) > 1) low <- middle else high <- middle
    }
    risks[i, ] <- rising(given, high)
  }
  risks
}

# Risks by cause and, within it, by horizon, from each cause's log relative hazard.
# A period has its stratum, the first horizon that it counts for, each cause's baseline hazard,
# and for each pair of causes how much of the second's comes before the first's within it.
.incidence <- function(periods, horizons, stratum, ...) {
  rows <- cbind(stratum, ...)
  causes <- ncol(rows) - 1
  known <- stats::complete.cases(rows)
  risks <- array(ifelse(known, 0, NA), c(nrow(rows), horizons, causes))
  free <- rep(1, nrow(rows))
  for (period in periods) {
    own <- which(known & rows[, 1] == period[1])
    relative <- exp(rows[own, -1, drop = FALSE])
    lags <- matrix(period[-seq_len(2 + causes)], causes)
    chance <- t(t(relative) * period[2 + seq_len(causes)]) / (1 + relative %*% lags)
    total <- rowSums(chance)
    for (h in period[2]:horizons) {
      risks[own, h, ] <- risks[own, h, ] + free[own] * chance / pmax(total, 1)
    }
    free[own] <- free[own] * pmax(1 - total, 0)
  }
  matrix(risks, nrow(rows))
}
