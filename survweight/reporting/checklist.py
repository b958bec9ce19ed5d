"""The items of TRIPOD+AI, in our own words, with the section of a report that bears on each.

Collins GS, Moons KGM, Dhiman P, et al. TRIPOD+AI statement. BMJ 2024, 385:e078378.
"""

from collections.abc import Sequence

from survweight.base.tables import Table
from survweight.reporting.page import Part, Sections, is_given

_ITEMS = (
    (
        "1, 2",
        "A title and abstract that name the kind of study, the population and the outcome",
        "",
    ),
    ("3a-c", "Why a model is needed, for whom and at what point of care; known inequalities", ""),
    ("4", "The aim: development, evaluation or both", ""),
    ("5a-b", "Where each data set came from, how typical it is, and its dates", ""),
    ("6a-c", "Setting and centres, who was eligible, and what treatment they had", ""),
    ("7", "Cleaning and checks done before the data reached this package", ""),
    ("8a-c", "What counted as the outcome, why, who judged it, and whether blind", ""),
    ("9a-c", "Why these predictors; how, when and by whom they were measured", ""),
    ("10", "Why the study is large enough; sample_size() computes a minimum", ""),
    ("11", "What was done about missing values", "Missing data"),
    ("12a", "How the data were divided, and why", ""),
    ("12b-c", "The form of each predictor, the kind of model, tuning and validation", "Model"),
    ("12d, 23b", "Variation between centres; cross_validate(by=) measures it", ""),
    ("12e, 12g", "The measures of performance, and how predictions were made", "Methods"),
    ("12f, 24", "Any updating of the model, and its performance afterwards", ""),
    ("13", "Any resampling for rare outcomes done outside this package", ""),
    ("14", "What was done to make the model fair", ""),
    ("15", "Any thresholds for action, and the reasons for them", ""),
    ("16", "How the test data differ in setting, eligibility and definitions", ""),
    ("17", "Ethical approval and consent", ""),
    ("18a-f", "Funding, interests, protocol, registration, and access to data and code", ""),
    ("19", "Whether and how patients and the public took part", ""),
    ("20a, 21", "The flow of participants, and the numbers and events analysed", "Participants"),
    ("20b-c", "Who they were, in each data set", "Table 1"),
    ("22", "The whole model, in a form that others can use", "Equation"),
    ("23a", "Performance with intervals, corrected for optimism", "Internal validation"),
    ("23a", "Performance with intervals, in other patients", "External performance"),
    ("23a", "Performance in subgroups that matter", "Subgroups"),
    ("25, 26", "What the results mean, fairness included, and the study's limits", ""),
    ("27a-c", "Poor or missing inputs in practice, the skill that users need, and next steps", ""),
)


def checklist(sections: Sections, lacking: set[str]) -> list[Part]:
    """List what the report supplies, and what is left. `lacking` sections fall short of theirs."""
    given = {name for name, parts in sections.items() if is_given(parts)} - lacking
    done = [row for row in _ITEMS if row[2] in given]
    left = [row[:2] for row in _ITEMS if row[2] not in given]
    return [
        "Item numbers are those of TRIPOD+AI (Collins et al., BMJ 2024, 385:e078378). The wording "
        "is a summary; submit the official checklist.",
        Table(_columns(left, "Item", "Topic"), "Only the authors can supply"),
        Table(_columns(done, "Item", "Topic", "Section"), "This report has material for"),
    ]


def _columns(rows: Sequence[tuple[str, ...]], *names: str) -> dict[str, list[str]]:
    return {name: [row[j] for row in rows] for j, name in enumerate(names)}
