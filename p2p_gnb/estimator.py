"""Where pickled classifiers look for their class."""

from p2p_gnb.api.classifier import FederatedClassifier, FederatedGaussianNB

__all__ = ["FederatedClassifier", "FederatedGaussianNB"]
