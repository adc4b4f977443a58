"""Rubin's rules, which pool the fits to several imputations of one table."""

from typing import NamedTuple

import numpy as np

from p2p_gnb.batch import Floats


class PooledUncertainty(NamedTuple):
    """The uncertainty of estimates that are averaged over imputations."""

    covariance: Floats
    degrees: Floats  # of freedom, for each estimate's t test
    missing_information: Floats  # the fraction of it, for each estimate


def pool(estimates: Floats, within: Floats, complete_degrees: float) -> PooledUncertainty:
    """Pool `estimates`, which have shape (imputations, terms).

    `within` is their covariance in one completed table, which has `complete_degrees` of freedom.
    The degrees that are returned are Barnard and Rubin's, as in R's mice.
    """
    imputations = len(estimates)
    deviations = estimates - estimates.mean(axis=0)
    between = deviations.T @ deviations / (imputations - 1) * (1 + 1 / imputations)
    covariance = within + between
    variances = covariance.diagonal()
    share = between.diagonal() / np.where(variances > 0, variances, 1)
    observed = (complete_degrees + 1) / (complete_degrees + 3) * complete_degrees * (1 - share)
    degrees = 1 / (np.square(share) / (imputations - 1) + 1 / np.maximum(observed, 1))
    return PooledUncertainty(covariance, degrees, share + (1 - share) * 2 / (degrees + 3))
