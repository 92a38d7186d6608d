# Writes glmnet.json: values from R's glmnet and splines, which the tests compare against.
library(glmnet)
set.seed(1)
n <- 120
x <- round((matrix(rnorm(n * 6), n) + rnorm(n)) %*% diag(c(1, 5, 0.3, 1, 2, 1)) + 1, 2)
signal <- x[, 1] - 0.2 * x[, 2] + 2 * x[, 3] - 2.5
y <- list(gaussian = round(3 * signal + 4 * rnorm(n), 2), binomial = rbinom(n, 1, plogis(signal)))
weights <- round(runif(n, 0.5, 2), 2)
fold <- rep(0:4, length.out = n)

array_of <- function(values) paste0("[", paste(values, collapse = ","), "]")
numbers <- function(values) array_of(signif(values, 9))
rows <- function(matrix) array_of(apply(matrix, 1, numbers))
object <- function(...) {
  fields <- c(...)
  paste0("{", paste0('"', names(fields), '":', fields, collapse = ",\n"), "}")
}

fit <- function(family, alpha, standardize) {
  options <- list(x, y[[family]], family = family, alpha = alpha, standardize = standardize,
                  weights = weights, control = list(thresh = 1e-20, maxit = 1e7))
  first <- do.call(glmnet, options)$lambda[1]
  lambda <- first * 1e-4^(0:11 / 11)
  cv <- do.call(cv.glmnet, c(options, list(lambda = lambda, foldid = fold + 1)))
  object(family = dQuote(family, FALSE), l1_ratio = alpha, standardize = tolower(standardize),
         penalties = numbers(lambda), coefficients = rows(t(as.matrix(coef(cv$glmnet.fit)))),
         deviance = numbers(cv$cvm), deviance_error = numbers(cv$cvsd),
         minimum = cv$index[1] - 1, one_standard_error = cv$index[2] - 1)
}
cases <- expand.grid(names(y), c(0, 0.4, 1), c(TRUE, FALSE), stringsAsFactors = FALSE)

knots <- c(-2, -0.5, 0.1, 0.4, 1.5, 3)
points <- seq(-3, 4, by = 0.5)
spline <- splines::ns(points, knots = knots[2:5], Boundary.knots = knots[c(1, 6)])

writeLines(object(
  glmnet = dQuote(packageVersion("glmnet"), FALSE),
  x = rows(x), gaussian = numbers(y$gaussian), binomial = numbers(y$binomial),
  weights = numbers(weights), fold = numbers(fold),
  fits = array_of(mapply(fit, cases[[1]], cases[[2]], cases[[3]])),
  spline = object(knots = numbers(knots), points = numbers(points), terms = rows(spline))
), "glmnet.json")
