"""`model.json`: the schema and a model's parameters as plain JSON."""

from pathlib import Path

from p2p_gnb import files
from p2p_gnb.errors import InputError
from p2p_gnb.federation.document import Element
from p2p_gnb.federation.schema_section import plain_schema, read_schema
from p2p_gnb.learning.logistic import Logistic
from p2p_gnb.learning.model import Model, Parameters
from p2p_gnb.learning.naive_bayes import NaiveBayes
from p2p_gnb.results.folder import MODEL

FORMAT = 1
_KINDS: dict[str, type[NaiveBayes | Logistic]] = {
    kind.kind: kind for kind in (NaiveBayes, Logistic)
}
_HINT = "use the model.json that a run wrote, unedited"


def dump(model: Model) -> bytes:
    schema = model.schema
    head = {"format": FORMAT, "classes": schema.classes, "schema": plain_schema(schema)}
    return files.to_json(head | model.parameters())


def load(path: Path) -> Model:
    """`path` is the file, or the result folder that holds it."""
    path = path / MODEL if path.is_dir() else path
    return parse(files.read(path, files.MAX_RESULT_BYTES), str(path))


def parse(data: bytes, path: str) -> Model:
    content = files.parse_json(data, path, "model", FORMAT)
    kind = _KINDS.get(str(content.get("kind")))
    if kind is None or "schema" not in content:
        raise InputError(f"{path} is not a model of a kind that this release knows", _HINT)
    try:
        schema = read_schema(Element.of(content["schema"], "schema", path))
        if content.get("classes") != schema.classes:
            raise ValueError("classes does not match the schema")
        return kind.from_parameters(schema, Parameters(content))
    except InputError as error:
        raise InputError(error.message, _HINT) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}", _HINT) from None
