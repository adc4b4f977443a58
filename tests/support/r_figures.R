# Prints r_figures.json: R's fits of the pooled tables of method_data.py. In an empty folder, with
# tests/ on PYTHONPATH:  python -m support.method_data && Rscript r_figures.R > r_figures.json
suppressMessages({library(lme4); library(survival); library(mice); library(metafor); library(logistf)})

saved <- c()
save <- function(name, ...) {
  parts <- sapply(list(...), function(x) paste(sprintf("%.9g", as.numeric(x)), collapse = ","))
  saved <<- c(saved, sprintf('"%s": {%s}', name, paste0('"', names(parts), '": [', parts, "]", collapse = ", ")))
}
save_fit <- function(name, fit) save(name, estimate = coef(fit), covariance = vcov(fit))
table <- function(name) read.csv(paste0(name, ".csv"), na.strings = "", stringsAsFactors = TRUE)
terms <- "age + ward + dose + sex + drug"
model <- function(left, more = "") as.formula(paste(left, "~", terms, more))
d <- table("patients")

# Cox models, with Efron's ties.
cox <- model("Surv(days, ill)", "+ strata(site)")
exact <- coxph.control(eps = 1e-11, toler.chol = 1e-13)
save_fit("cox weights", coxph(cox, d, weights = w, robust = TRUE, control = exact))
save_fit("cox weights model", coxph(cox, d, weights = w, robust = FALSE, control = exact))
save_fit("cox weights id", coxph(cox, d, weights = w, cluster = person, control = exact))
p <- fitted(glm(drug ~ age + ward + dose + sex, binomial, d, epsilon = 1e-12))
targets <- list(ate = 1, att = p, overlap = p * (1 - p))
for (estimand in names(targets)) {
  d$ps <- targets[[estimand]] / ifelse(d$drug == 1, p, 1 - p)
  save_fit(paste("cox", estimand), coxph(Surv(days, ill) ~ drug + strata(site), d, weights = ps, robust = TRUE, control = exact))
}

# Mixed models. lme4 finds the Hessian by finite differences, which needs inputs near 1 in size.
mixed <- function(name, data, group) {
  data$age <- (data$age - 60) / 10
  data$dose <- (data$dose - 6) / 2
  back <- diag(c(1, 0.1, 1, 1, 0.5, 1, 1))
  back[1, c(2, 5)] <- c(-6, -3)
  more <- sprintf("+ (1 | %s)", group)
  control <- glmerControl("bobyqa", optCtrl = list(rhoend = 1e-9), calc.derivs = TRUE)
  fits <- suppressMessages(list(
    gaussian = lmer(model("stay", more), data, control = lmerControl("bobyqa", optCtrl = list(rhoend = 1e-10))),
    binomial = glmer(model("ill", more), data, binomial, control, nAGQ = 50),
    poisson = glmer(model("falls", paste(more, "+ offset(log(years))")), data, poisson, control, nAGQ = 50)
  ))
  for (family in names(fits)) {
    fit <- fits[[family]]
    covariance <- if (family == "gaussian" || isSingular(fit)) vcov(fit) else vcov(fit, use.hessian = TRUE)
    save(paste(family, name), estimate = back %*% fixef(fit), covariance = back %*% as.matrix(covariance) %*% t(back),
         sd = sqrt(VarCorr(fit)[[1]]))
  }
}
for (group in c("site", "clinic", "person")) mixed(group, d, group)
mixed("pairs", table("pairs"), "clinic")
mixed("alike", table("alike"), "site")
mixed("huge", table("huge"), "site")

# Firth's penalty. The sites' terms come first.
firth <- function(name, formula, data, ...) {
  control <- logistf.control(maxit = 5000, lconv = 1e-11, gconv = 1e-11, xconv = 1e-11)
  save_fit(name, logistf(formula, data, pl = FALSE, control = control, ...))
}
within <- as.formula(paste("ill ~ factor(site) +", terms))
for (name in c("separated", "uneven")) {
  firth(paste("firth", name), model("ill"), table(name))
  firth(paste("firth fixed", name), within, table(name))
}

# Each site's own fit, and their summary by REML.
meta <- function(name, fits, term, errors = function(fit) vcov(fit)) {
  y <- sapply(fits, function(fit) coef(fit)[term])
  v <- sapply(fits, function(fit) errors(fit)[term, term])
  all <- rma(y, v, method = "REML", control = list(threshold = 1e-10))
  save(name, estimate = c(y, all$beta), std_error = c(sqrt(v), all$se),
       heterogeneity = c(all$tau2, all$I2 / 100, all$QE, length(y) - 1, all$QEp))
}
each <- function(data, fit) suppressWarnings(lapply(split(data, data$site), fit))
logit <- function(x) glm(model("ill"), binomial, x, epsilon = 1e-12, maxit = 100)
robust <- function(fit) sandwich::vcovHC(fit, "HC0")
meta("meta binomial", each(d, logit), "drug")
meta("meta gaussian", each(d, function(x) lm(model("stay"), x)), "drug")
meta("meta poisson", each(d, function(x) glm(model("falls", "+ offset(log(years))"), poisson, x)), "drug", robust)
meta("meta cox", each(d, function(x) coxph(model("Surv(days, ill)"), x)), "drug")
for (term in c("wardv", "wardw")) meta(paste("meta", term), each(d, logit), term)
meta("meta uneven", each(subset(table("uneven"), site < 3), logit), "drug")
p <- fitted(glm(drug ~ age + ward + dose + sex + factor(site), binomial, d, epsilon = 1e-12))
d$ps <- 1 / ifelse(d$drug == 1, p, 1 - p)
meta("meta treatment", each(d, function(x) glm(ill ~ drug, quasibinomial, x, weights = ps, epsilon = 1e-12)), "drug", robust)

# Imputation, from the features and `outcomes`.
imputed <- function(name, data, outcomes, fit) {
  data$drug <- factor(data$drug)
  used <- c("age", "ward", "dose", "sex", "drug", outcomes)
  filled <- mice(data[used], m = 200, maxit = 10, defaultMethod = c("norm", "logreg", "polyreg", "polr"), seed = 1, printFlag = FALSE)
  fits <- lapply(complete(filled, "all"), function(x) fit(cbind(x, data[setdiff(names(data), used)])))
  pooled <- pool(as.mira(fits))$pooled
  save(name, estimate = pooled$estimate, std_error = sqrt(pooled$t), missing_information = pooled$fmi)
}
linear <- function(x) lm(model("stay"), x)
imputed("mice rare", table("rare"), "ill", logit)
imputed("mice unmeasured", table("unmeasured"), "stay", linear)
m <- table("incomplete")
m$hazard <- unsplit(lapply(split(m, m$site), nelsonaalen, days, ill), m$site)
m$place <- factor(m$site)
imputed("mice cox", m, c("ill", "hazard", "place"), function(x) coxph(cox, x))

cat("{\n", paste(saved, collapse = ",\n"), "\n}\n", sep = "")
