# No-privacy reference: one method on the pooled rows. Usage: Rscript pooled_methods.R METHOD FILE...
# It prints the estimate for the drug and its standard error. Each method loads only its own package.

arguments <- commandArgs(trailingOnly = TRUE)
tables <- lapply(arguments[-1], data.table::fread, stringsAsFactors = TRUE)
rows <- as.data.frame(data.table::rbindlist(tables, idcol = "site"))
rows$site <- factor(rows$site)
rows$y <- as.integer(rows$died == "yes")
rows$ward <- interaction(rows$site, rows$ward, drop = TRUE)
model <- y ~ drug + age + sex + stage + diabetes + pressure

effect <- function(fit, covariance = vcov(fit), estimates = coef(fit)) {
  place <- match("drugyes", names(estimates))
  c(estimates[[place]], sqrt(covariance[place, place]))
}
weighted <- function(formula, weights) {
  rows$w <- weights
  fit <- glm(formula, quasibinomial, rows, weights = w)
  effect(fit, sandwich::sandwich(fit))
}
propensity_weights <- function(more = . ~ .) {
  p <- fitted(glm(update(drug ~ age + sex + stage + diabetes + pressure, more), binomial, rows))
  ifelse(rows$drug == "yes", 1 / p, 1 / (1 - p))
}

found <- switch(arguments[1],
  fixed = effect(glm(update(model, . ~ . + site), binomial, rows)),
  weights = weighted(model, rows$sampling_weight),
  treatment = weighted(y ~ drug, propensity_weights()),
  `cox-treatment` = {
    library(survival)
    rows$w <- propensity_weights(. ~ . + site)
    effect(coxph(Surv(days, y) ~ drug + strata(site), rows, weights = w, robust = TRUE))
  },
  splines = {
    curved <- y ~ drug + age * sex + stage + diabetes +
      splines::ns(pressure, knots = c(75, 87), Boundary.knots = c(55, 105))
    effect(glm(curved, binomial, rows))
  },
  firth = effect(logistf::logistf(model, rows, pl = FALSE)),
  meta = {
    each <- sapply(split(rows, rows$site), function(own) effect(glm(model, binomial, own)))
    fit <- metafor::rma(each[1, ], sei = each[2, ])
    c(fit$beta, fit$se)
  },
  `linear-random` = {
    fit <- lme4::lmer(pressure ~ drug + age + sex + stage + diabetes + (1 | ward), rows)
    effect(fit, estimates = lme4::fixef(fit))
  },
  # nAGQ = 0 is lme4's quickest and roughest fit. Its default takes many minutes at 500,000 rows.
  random = {
    rows[c("age", "pressure")] <- scale(rows[c("age", "pressure")])
    fit <- lme4::glmer(update(model, . ~ . + (1 | ward)), rows, binomial, nAGQ = 0)
    effect(fit, estimates = lme4::fixef(fit))
  },
  # With one incomplete column, one iteration of mice is enough.
  imputations = {
    used <- rows[c(all.vars(model), "albumin")]
    filled <- mice::mice(used, m = 20, maxit = 1, method = "norm", printFlag = FALSE, seed = 1)
    full <- update(model, . ~ . + albumin)
    each <- sapply(1:20, function(i) effect(glm(full, binomial, mice::complete(filled, i))))
    c(mean(each[1, ]), sqrt(mean(each[2, ]^2) + 1.05 * var(each[1, ])))
  }
)
cat(sprintf("[%.12g, %.12g]\n", found[1], found[2]))
