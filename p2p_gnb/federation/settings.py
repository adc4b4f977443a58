"""The sections of `peers.yaml` that say how to learn, evaluate and protect."""

import math

from p2p_gnb.federation.document import Element
from p2p_gnb.federation.terms import (
    Evaluation,
    Federation,
    LogisticSettings,
    ModelSettings,
    NaiveBayesSettings,
    Privacy,
    parse_duration,
)
from p2p_gnb.schema import Schema
from p2p_gnb.text import listed, quoted

MAX_CELLS = 400_000  # in naive Bayes, a category takes a tenth of the room of a number
MAX_FOLDS = 20
MAX_ROUNDS = 10_000
MAX_SEED = 2**32 - 1


def read_model(element: Element, schema: Schema, listed_classes: Element | None) -> ModelSettings:
    kind = element.fields(*NaiveBayesSettings._fields, *LogisticSettings._fields).get("kind")
    if kind and kind.choice(["naive-bayes", "logistic"]) == "logistic":
        return _logistic(element._replace(key="a logistic model").fields(*LogisticSettings._fields))
    fields = element._replace(key="a naive-bayes model").fields(*NaiveBayesSettings._fields)
    settings = NaiveBayesSettings()
    if "var_smoothing" in fields:
        settings = settings._replace(var_smoothing=fields["var_smoothing"].number(0, 1e6))
    if "alpha" in fields:
        settings = settings._replace(alpha=fields["alpha"].number(0, 1e12))
    if "priors" in fields:
        settings = settings._replace(priors=_priors(fields["priors"], schema, listed_classes))
    return settings


def _logistic(fields: dict[str, Element]) -> LogisticSettings:
    settings = LogisticSettings()
    if "averaging" in fields and fields["averaging"].choice(["gradients", "models"]) == "models":
        settings = settings._replace(averaging="models", tol=1e-5)
    if "C" in fields:
        settings = settings._replace(C=fields["C"].number(1e-9, 1e9))
    if "tol" in fields:
        settings = settings._replace(tol=fields["tol"].number(0, 1))
    if "max_rounds" in fields:
        settings = settings._replace(max_rounds=fields["max_rounds"].integer(1, MAX_ROUNDS))
    if "max_time" in fields:
        settings = settings._replace(max_time=fields["max_time"].parsed(parse_duration))
    return settings


def _priors(element: Element, schema: Schema, listed_classes: Element | None) -> tuple[float, ...]:
    names = schema.class_names
    by_name = f"name each class: `priors: {{{names[0]}: 0.5, ...}}`"
    if isinstance(element.value, dict):
        fields = element.fields(*names, required=names)
        entries = [fields[name] for name in names]
    else:
        entries = element.items()
        if len(entries) != len(names):
            raise element.error(
                f"there are {len(entries)} priors for {len(names)} classes", by_name
            )
        if listed_classes and _names_in(listed_classes) != names:
            raise element.error(
                f"priors could follow the classes as listed or as sorted ({listed(names)})", by_name
            )
    priors = tuple(entry.number(0, 1) for entry in entries)
    if not math.isclose(math.fsum(priors), 1, rel_tol=1e-5):  # scikit-learn's tolerance
        raise element.error(f"priors must add up to 1, not {math.fsum(priors):g}")
    return priors


def _names_in(classes: Element) -> list[str]:
    return list(classes.value if isinstance(classes.value, dict) else classes.texts())


def read_evaluation(element: Element) -> Evaluation:
    fields = element.fields("holdout", "folds", "seed")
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


def read_privacy(element: Element, schema: Schema) -> Privacy:
    fields = element.fields(*Privacy._fields)
    privacy = Privacy(fields["min_count"].integer(1, 10**9) if "min_count" in fields else None)
    if "epsilon" not in fields:
        for key in fields.keys() & {"delta", "budget"}:
            raise fields[key].error(f"{key} means nothing without epsilon", "add `epsilon: 1.0`")
        return privacy
    privacy = privacy._replace(epsilon=fields["epsilon"].number(0.001, 100))
    if "delta" in fields:
        privacy = privacy._replace(delta=fields["delta"].number(1e-15, 0.01))
    if "budget" in fields:
        privacy = privacy._replace(budget=fields["budget"].number(privacy.epsilon or 0))
    if unbounded := [f.name for f in schema.features if not f.categories and not f.bounds]:
        raise fields["epsilon"].error(
            f"epsilon needs bounds for {listed([*map(quoted, unbounded)])}",
            "write `{name: NAME, bounds: [LOW, HIGH]}` in the schema, from what is known of the "
            "subject and never from the data",
        )
    return privacy


def refuse_unworkable(sections: dict[str, Element], root: Element, federation: Federation) -> None:
    """Refuse, before anyone waits, what the model cannot do or one sum cannot hold."""
    schema, element = federation.schema, sections.get("schema", root)
    if federation.is_iterative:
        hint = "remove it, or use `kind: naive-bayes`"
        if federation.privacy.epsilon:
            raise sections["privacy"].error("a logistic model cannot have epsilon", hint)
        if federation.evaluation.folds:
            raise sections["evaluation"].error("a logistic model cannot have folds", hint)
    categories = sum(len(feature.categories) for feature in schema.features)
    cells = len(schema.classes) * (
        len(schema.numeric) + categories / (1 if federation.is_iterative else 10)
    )
    if (cells := cells * (federation.evaluation.folds or 1)) > MAX_CELLS:
        raise element.error(
            f"classes times features times folds is {cells:,.0f}, and the limit is {MAX_CELLS:,}",
            "use fewer of one of them",
        )
