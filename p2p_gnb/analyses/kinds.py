"""The kinds of analysis. Nothing else names one."""

from p2p_gnb.analyses.contract import Analysis
from p2p_gnb.analyses.logistic import Logistic
from p2p_gnb.analyses.naive_bayes import NaiveBayes

KINDS: dict[str, type[Analysis]] = {}
DEFAULT = NaiveBayes.kind


def register(analysis: type[Analysis]) -> None:
    KINDS[analysis.kind] = analysis


register(NaiveBayes)
register(Logistic)
