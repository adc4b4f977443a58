"""R's figures on pooled public tables, from lme4, survival, metafor, mice and logistf."""

import numpy as np
import pandas as pd
import pytest
from support.commands import DATA, needs_data
from support.method_data import Study

from p2p_gnb import load_model

pytestmark = needs_data

HEART = {"label": "disease", "classes": ["absent", "present"]}


def categorical(name, *categories, **keys):
    return {"name": name, "categories": categories, **keys}


def by_file(folder):
    paths = sorted(DATA.glob(f"{folder}/*.csv"))
    return pd.concat(pd.read_csv(path).assign(site=path.stem) for path in paths)


def dealt(frame, sites=3):
    return frame.assign(site=np.arange(len(frame)) % sites)


def regression(*features, **keys):
    return {"kind": "regression", **({"features": features} if features else {}), **keys}


def effect(study, name, term):
    return study.table(name).loc[term, ["estimate", "std_error"]].tolist()


def near(expected, tol=1e-5):
    return pytest.approx(expected, abs=tol)


def test_heart():
    model = "age", "sex", "cp", "thalach"
    features = ["age", "sex", categorical("cp", 1, 2, 3, 4), "thalach", "trestbps", "exang"]
    features += ["oldpeak", categorical("slope", 1, 2, 3)]
    entries = {
        "fixed": regression(*model, fixed="site"),
        "random": regression(*model, random="site"),
        "product": regression("age", "sex", interactions=[["age", "sex"]]),
        "spline": regression("age", "sex", splines={"age": [38, 50, 58, 68]}),
        "imputed": regression(imputations=20),  # mice's figures are from 100
    }
    study = Study(by_file("heart"), entries, HEART | {"features": features})
    assert effect(study, "fixed", "sex") == near([1.280058, 0.232471])
    assert study.table("fixed", "tests.csv").chi_square["cp"] == pytest.approx(117.145, rel=1e-5)
    assert effect(study, "random", "sex") == near([1.29014, 0.23146], 1e-3)
    assert study.table("random").estimate["sd(site)"] == near(0.82748, 1e-3)
    assert effect(study, "product", "age:sex") == near([0.0092729, 0.0209704])
    assert effect(study, "spline", "sex") == near([1.638850, 0.189403])
    assert study.json("spline", "model.json")["fit"]["deviance"] == near(1098.3095, 1e-4)
    man = pd.DataFrame({"age": [55], "sex": [1]})
    assert load_model(study.path("spline", "")).predict_proba(man)[0, 1] == near(0.680898)
    mice = {"age": [0.0314, 0.0112], "exang": [0.880, 0.220], "oldpeak": [0.466, 0.107]}
    for term, expected in mice.items():
        assert effect(study, "imputed", term) == near(expected, expected[1] / 3)


def test_the_swiss_rows_with_firths_penalty():
    frame = dealt(pd.read_csv(DATA / "heart/switzerland.csv"))
    study = Study(frame, {"a": regression(firth=True)}, HEART | {"features": ["age", "sex"]})
    assert study.table("a").estimate[["age", "sex"]].tolist() == near([0.0102868, -0.4797545])


def test_stroke():
    features = ["AGE", categorical("SEX", *"FM"), categorical("RCONSC", *"DFU", reference="F")]
    features.append(categorical("RXASP", *"NY"))
    schema = {"label": "ID14", "classes": [0, 1], "outcomes": ["RSBP"], "features": features}
    entries = {
        "death": regression(random="HOSPNUM"),
        "pressure": regression("AGE", "SEX", outcome="RSBP", random="HOSPNUM"),
        "meta": regression("AGE", "RCONSC", "RXASP", meta="RXASP"),
    }
    study = Study(by_file("stroke"), entries, schema)
    # For so many rows lme4 skips the Hessian unless given `calc.derivs = TRUE`, and says 0.053627.
    assert effect(study, "death", "RXASP=Y") == near([-0.051262, 0.0535165])
    estimates = study.table("death").estimate
    assert estimates[["RCONSC=U", "sd(HOSPNUM)"]].tolist() == near([3.39461, 0.32647], 1e-3)
    assert effect(study, "pressure", "AGE") == near([0.2098142, 0.0178716])
    assert study.table("pressure").estimate["sd(HOSPNUM)"] == near(5.13639, 1e-3)
    assert study.json("pressure", "model.json")["fit"]["residual_sd"] == near(26.96691, 1e-3)
    sites = study.table("meta", "sites.csv")[["estimate", "std_error"]]
    assert sites.loc["sitaly"].tolist() == near([-0.102508, 0.131183])
    assert sites.loc["sswitzerland"].tolist() == near([0.246799, 0.178552])
    assert sites.loc["all sites"].tolist() == near([-0.0579, 0.0532], 1e-3)
    assert study.table("meta", "heterogeneity.csv").q.item() == near(3.5713, 1e-3)


def test_right_heart_catheterisation():
    features = [categorical("rhc", "No RHC", "RHC"), "age", categorical("sex", "Female", "Male")]
    features += ["aps1", "meanbp1", "pafi1", categorical("dnr1", "No", "Yes"), "surv2md1"]
    features.append(categorical("ca", "No", "Yes", "Metastatic"))
    schema = {"label": "dth30", "classes": ["No", "Yes"], "features": features}
    frame = dealt(pd.read_csv(DATA / "rhc/rhc.csv.gz"), 5)
    study = Study(frame, {"a": regression(treatment="rhc")}, schema)
    assert effect(study, "a", "rhc=RHC") == near([0.181963, 0.063439])
    assert study.table("a", "balance.csv").loc["aps1"].tolist() == near([0.5014, -0.0091], 5e-5)


def test_rotterdam():
    features = ["hormon", "age", "meno", categorical("size", "<=20", "20-50", ">50"), "grade"]
    features += ["nodes", "pgr", "er", "chemo"]
    schema = {"outcomes": ["dtime", categorical("death", 0, 1)], "features": features}
    expected = {
        "ate": [-0.248510, 0.159938],
        "att": [-0.174217, 0.098791],
        "overlap": [-0.113067, 0.090708],
    }
    cox = {"kind": "cox", "time": "dtime", "event": "death", "treatment": "hormon"}
    frame = dealt(pd.read_csv(DATA / "rotterdam/rotterdam.csv"))
    study = Study(frame, {name: cox | {"estimand": name} for name in expected}, schema)
    for name, figures in expected.items():
        assert effect(study, name, "hormon") == near(figures)
