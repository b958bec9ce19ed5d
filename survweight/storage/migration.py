"""The JSON of format 1, rewritten as that of format 2.

Format 1 stored the names of classes, and knew one horizon and one cause.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

Fields = dict[str, Any]
ReadArray = Callable[[Any], np.ndarray]


def from_format_1(data: Any, read: ReadArray) -> Any:
    """Return the data of format 2. `read` gives the values of a stored array."""
    if isinstance(data, list):
        return [from_format_1(item, read) for item in data]
    if not isinstance(data, dict):
        return data
    if "dict" in data:
        return {"dict": {key: from_format_1(item, read) for key, item in data["dict"].items()}}
    if "type" not in data:
        return data
    name = data["type"]
    fields = {key: from_format_1(item, read) for key, item in data["fields"].items()}
    if name == "Formula":
        fields["text"] = _respelt(fields["text"])
    if name == "Design":
        memories = fields["memories"]["dict"]
        fields["memories"] = {"dict": {_respelt(text): memories[text] for text in memories}}
    if fields.get("tuning"):
        fields["tuning"] = _tuning_path(name, fields, read)
    if name in _CHANGED:
        return _CHANGED[name](**fields)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", name)
    return _record(words.lower(), **fields)


def _respelt(text: str) -> str:
    """Keep a formula's meaning: // and % had R's precedence, and round() was NumPy's."""
    untouched = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`|%in%|%/%|%%"""
    changed = {"//": "%/%", "%": "%%", "round": "np.round"}
    pattern = rf"{untouched}|//|%|(?<![\w.:])round(?=\s*\()"
    return re.sub(pattern, lambda match: changed.get(match[0], match[0]), text)


def _record(tag: str, /, **fields: Any) -> Fields:
    return {"type": tag, "fields": fields}


def _question(tau: Any, cause: Any, **rest: Any) -> Fields:
    return _record("question", taus=[tau], causes=[cause], **rest)


def _single(design: Any, model: Any) -> Fields:
    return _record("learned", design=design, by_target=[model])


def _saved_fit(predictor: Any, findings: Any, **rest: Any) -> Fields:
    record = _record("training-record", findings=[findings])
    return _record("fitted", risk_model=predictor, record=record, **rest)


def _findings(basis: str, **rest: Any) -> Fields:
    rests_on = _record("basis", text=basis, rows="training", held_out=basis != "training data")
    return _record("findings", basis=rests_on, **rest)


def _diagnostics(**fields: Any) -> Fields:
    kinds = {"none": "none", "probabilities": "supplied", "Cox": "cox"}
    kind = kinds.get(fields["description"].split()[0], "kaplan-meier")
    return _record("diagnostics", kind=kind, **fields)


_CHANGED: dict[str, Callable[..., Fields]] = {
    "Question": _question,
    "Single": _single,
    "SavedFit": _saved_fit,
    "Findings": _findings,
    "Diagnostics": _diagnostics,
}


def _tuning_path(name: str, fields: Fields, read: ReadArray) -> Fields:
    """Name the score and find the chosen candidate, both of which format 1 left implicit."""
    columns = fields["tuning"]["dict"]
    score, se = columns.pop("score"), columns.pop("se", None)
    if name == "Tuning":
        chosen = columns.pop("chosen").index(True)
        score_name = {"brier": "Brier score", "c": "Harrell's C", "k": "K-calibration"}[
            fields["by"]
        ]
    else:
        used = fields | fields.get("kernel", {}).get("fields", {})
        if name == "TreeModel":  # every split adds two nodes and one leaf
            used["leaves"] = (len(read(fields["gains"])) + 1) // 2
        matches = [np.isclose(read(values), used[key], atol=0) for key, values in columns.items()]
        chosen = int(np.all(matches, axis=0).argmax())
        by_c = name == "TreeModel" and "Brier" not in fields["pruned_by"]
        usual = {"KNNModel": "Cross-entropy", "SVMModel": "AUC"}.get(name, "Brier score")
        score_name = "Harrell's C" if by_c else usual
    path = {"settings": {"dict": columns}, "score": score, "chosen": chosen, "se": se}
    return _record("tuning-path", score_name=score_name, **path)
