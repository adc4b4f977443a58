"""The sections of `peers.yaml` that say how to learn and how to evaluate."""

import math

from p2p_gnb.federation.document import Node
from p2p_gnb.federation.terms import Evaluation, NaiveBayesSettings
from p2p_gnb.schema import Schema
from p2p_gnb.text import listed

MAX_FOLDS = 20
MAX_SEED = 2**32 - 1


def read_model(node: Node, schema: Schema, listed_classes: Node | None) -> NaiveBayesSettings:
    fields = node.fields("kind", "var_smoothing", "alpha", "priors")
    if "kind" in fields:
        fields["kind"].choice(["naive-bayes"])
    settings = NaiveBayesSettings()
    if "var_smoothing" in fields:
        settings = settings._replace(var_smoothing=fields["var_smoothing"].number(0, 1e6))
    if "alpha" in fields:
        settings = settings._replace(alpha=fields["alpha"].number(0, 1e12))
    if "priors" in fields:
        settings = settings._replace(priors=_priors(fields["priors"], schema, listed_classes))
    return settings


def _priors(node: Node, schema: Schema, listed_classes: Node | None) -> tuple[float, ...]:
    names = schema.class_names
    by_name = f"name each class: `priors: {{{names[0]}: 0.5, ...}}`"
    if isinstance(node.value, dict):
        fields = node.fields(*names, required=names)
        entries = [fields[name] for name in names]
    else:
        entries = node.items()
        if len(entries) != len(names):
            raise node.error(f"there are {len(entries)} priors for {len(names)} classes", by_name)
        if listed_classes and _names_in(listed_classes) != names:
            raise node.error(
                f"priors could follow the classes as listed or as sorted ({listed(names)})", by_name
            )
    priors = tuple(entry.number(0, 1) for entry in entries)
    if not math.isclose(math.fsum(priors), 1, rel_tol=1e-5):  # scikit-learn's tolerance
        raise node.error(f"priors must add up to 1, not {math.fsum(priors):g}")
    return priors


def _names_in(classes: Node) -> list[str]:
    return list(classes.value if isinstance(classes.value, dict) else classes.texts())


def read_evaluation(node: Node) -> Evaluation:
    fields = node.fields("holdout", "folds", "seed")
    evaluation = Evaluation()
    if "seed" in fields:
        evaluation = evaluation._replace(seed=fields["seed"].integer(0, MAX_SEED))
    if "holdout" in fields:
        evaluation = evaluation._replace(holdout=fields["holdout"].number(0, 1))
        if evaluation.holdout == 1:
            raise fields["holdout"].error("a holdout of 1 leaves no rows to train on")
    if "folds" in fields:
        if "holdout" in fields and evaluation.holdout:
            raise fields["folds"].error("there are both folds and a holdout", "keep one")
        evaluation = evaluation._replace(holdout=0.0, folds=fields["folds"].integer(2, MAX_FOLDS))
    return evaluation
