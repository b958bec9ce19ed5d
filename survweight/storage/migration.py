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
    if fields.get("tuning"):
        fields["tuning"] = _tuning_path(name, fields, read)
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", name)
    return _record(words.lower(), **fields)


def _record(tag: str, /, **fields: Any) -> Fields:
    return {"type": tag, "fields": fields}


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
