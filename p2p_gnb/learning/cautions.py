"""What a person should know about the pooled rows before trusting a model made from them."""

from collections.abc import Iterator

import numpy as np

from p2p_gnb.learning.logistic import History
from p2p_gnb.learning.moments import Summary
from p2p_gnb.learning.naive_bayes import NaiveBayes
from p2p_gnb.schema import Schema
from p2p_gnb.text import listed, quoted


def about_rows(schema: Schema, summary: Summary) -> Iterator[str]:
    classes = np.array([quoted(name) for name in schema.class_names], object)
    features = np.array([quoted(schema.features[i].name) for i in schema.numeric], object)
    seen, measured = summary.rows > 0, summary.known.any(axis=0)
    if not seen.all():
        yield f"no site trains on class {listed([*classes[~seen]])}: its probability is 0"
    if not measured.all():
        yield f"no site has a value of {listed([*features[~measured]])}, so the model ignores it"
    gaps = np.argwhere((summary.known == 0) & seen[:, None] & measured)
    if len(gaps):
        cells = [f"{features[feature]} in class {classes[label]}" for label, feature in gaps]
        yield f"no site has a value of {listed(cells)}: its pooled mean and variance stand in"
    if not schema.categorical and not summary.overall_variance.any():
        yield "every feature is constant, so the probabilities are just the priors"


def about_gaussians(model: NaiveBayes, summary: Summary) -> Iterator[str]:
    names = [quoted(model.schema.features[i].name) for i in model.schema.numeric]
    variance = summary.overall_variance
    if len(swamped := np.flatnonzero((variance > 0) & (variance < 10 * model.epsilon))):
        yield (
            f"smoothing swamps the variance of {listed([names[i] for i in swamped], 4)}, because "
            f"it is set by the far larger one of {names[variance.argmax()]}: lower "
            "model.var_smoothing in peers.yaml, or rescale that column at every site"
        )
    flat = (summary.variance == 0) & (summary.known > 1) & (variance > 1e6 * model.epsilon)
    if len(features := np.flatnonzero(flat.any(axis=0))):
        yield (
            f"some class never varies in {listed([names[i] for i in features], 4)}, so any other "
            "value rules that class out: raise model.var_smoothing, or list codes as `categories`"
        )


def about_noise(schema: Schema, summary: Summary, noise_rows: float) -> Iterator[str]:
    if len(faint := np.flatnonzero(summary.rows < 10 * noise_rows)):
        names = [quoted(schema.class_names[label]) for label in faint]
        yield (
            f"the noise, of about {noise_rows:,.0f} rows, is large beside class {listed(names)}: "
            "more rows, fewer features or a larger privacy.epsilon would help"
        )


def about_rounds(history: History) -> Iterator[str]:
    if history.stopped_by != "tol":
        yield (
            f"training stopped at {history.stopped_by} before it had converged: "
            f"raise model.{history.stopped_by} in peers.yaml, or lower model.C"
        )
