"""Whether a table's numbers are far from those that a model was trained on."""

import math

from p2p_gnb.evaluation.predictor import Predictor
from p2p_gnb.stats import likeness
from p2p_gnb.stats.likeness import Sample
from p2p_gnb.stats.summary import Summary
from p2p_gnb.text import quoted

_FAR = 3  # of the training rows' standard deviations, besides as many standard errors
_WHERE = "in the model's training rows"


def drifts(model: Predictor, table: Summary) -> dict[str, str]:
    """Return a warning for each such feature, by its name."""
    found, schema = {}, model.schema
    each = zip(schema.numeric, table.samples(), *model.training_moments(), strict=True)
    for place, here, mean, sd in each:
        name, then = schema.features[place].name, Sample(math.inf, mean, sd)
        if likeness.has_another_unit(here, then) or likeness.some_have_another_unit(here, then):
            found[name] = likeness.unit_warning(schema.features[place], here, then, _WHERE)
        elif here.people and sd and abs(here.mean - mean) > _FAR * sd * (1 + here.people**-0.5):
            found[name] = (
                f"{quoted(name)} is far from what the model knows: it has {here} here, and {then} "
                f"{_WHERE}; look for another unit or a gap code, or trust these predictions less"
            )
    return found
