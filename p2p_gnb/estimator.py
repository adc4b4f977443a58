"""Where pickled estimators look for their class."""

from p2p_gnb.api.classifier import FederatedClassifier, FederatedGaussianNB
from p2p_gnb.api.regressor import FederatedRegressor

__all__ = ["FederatedClassifier", "FederatedGaussianNB", "FederatedRegressor"]
