"""Solving for people's outcomes from what trees release, as one who knows every row's features.

A total of gradients is a total of predictions less outcomes, and anyone with the model can work out
the predictions. So each total is a linear equation in the outcomes, whose variance is known.
"""

from typing import NamedTuple

import numpy as np
from groves import reaching
from scipy.special import expit
from scipy.stats import binom


class Equation(NamedTuple):
    """`weights` times the outcomes is `total`, give or take the root of `variance`."""

    weights: np.ndarray
    total: float
    variance: float = 1e-6


class Solved(NamedTuple):
    """The shares of the outcomes that are determined, rightly guessed, and rightly predicted."""

    determined: float
    guessed: float
    predicted: float


def replayed(model, values):
    """Yield each tree, the rows in each of its nodes, and the probabilities it was fitted to."""
    scores = np.full(len(values), model["base"][0])
    for number, tree in enumerate(model["trees"]):
        if number % model.get("together", 1) == 0:
            p = expit(scores)
        marks = reaching(tree, values)
        yield tree, marks, p
        scores = scores + (tree["value"] * np.equal(tree["feature"], -1)) @ marks


def solve(equations, predictions, outcomes):
    """By weighted least squares: without a prior to see who is determined, and with the model's."""
    weights, totals, variances = (np.array(each, float) for each in zip(*equations, strict=True))
    information = weights.T @ (weights / variances[:, None])
    evidence = weights.T @ (totals / variances)
    covariance = np.linalg.inv(information + 4 * np.eye(len(outcomes)))
    fitted = covariance @ (evidence + 2)
    # The other outcome is then over five standard deviations away.
    determined = (covariance.diagonal() < 0.04) & (abs(fitted - outcomes) < 0.2)
    prior = expit(0.7 * np.log(predictions / (1 - predictions)))  # it has seen these rows
    precision = 1 / (prior * (1 - prior))
    guesses = np.linalg.solve(information + np.diag(precision), evidence + precision * prior)
    right = [np.mean((each > 0.5) == outcomes) for each in (guesses, predictions)]
    return Solved(determined.mean(), *right)


def of_sample(weights, gradient, p, predictions, noise):
    """Each row is in the sample with the chance of its weight."""
    squares = predictions * (1 - p) ** 2 + (1 - predictions) * p**2
    variance = (weights * (1 - weights)) @ squares + noise**2
    return Equation(weights, weights @ p - gradient, variance)


def from_model(model, values, predictions, rate):
    """A leaf's value is Newton's step, and all that it divides by can be worked out."""
    for tree, marks, p in replayed(model, values):
        for leaf in np.flatnonzero(np.equal(tree["feature"], -1)):
            gradient = -tree["value"][leaf] / rate * (marks[leaf] @ (p * (1 - p)) + 1)
            if "splits" in model:
                yield of_sample(0.45 * marks[leaf], 0.45 * gradient, p, predictions, noise=3)
            else:
                yield Equation(marks[leaf], marks[leaf] @ p - gradient)


def from_leaves(model, values, predictions, owners, totals):
    """`totals` are the (leaves, 3) of all trees in turn, less the member's own part."""
    # The noise shows in the counts, where it has half its standard deviation in the gradients.
    totals, leaves = iter(totals), []
    for tree, marks, p in replayed(model, values):
        for leaf in np.flatnonzero(np.equal(tree["feature"], -1)):
            leaves.append((marks[leaf], p, *next(totals)))
    is_whole = all(count % 1 == 0 for *_, count in leaves)
    for rows, p, gradient, _, count in leaves:
        beside = np.maximum(np.bincount(owners, rows)[owners] - 1, 0)
        weights = 0.45 * rows * binom.sf(1, beside, 0.45)  # if its site has two more in the half
        if is_whole and count:
            weights = np.minimum(weights * count / weights.sum(), 1)
        yield of_sample(weights, gradient, p, predictions, noise=0.1 if is_whole else 3)
