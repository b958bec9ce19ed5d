"""From whatever a plot is given to the summaries or fits that it draws."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from survweight.errors import DataError, NotAvailableError, SettingError, listing
from survweight.metrics.evaluation import Evaluation, Grouping
from survweight.metrics.records import Unsupported
from survweight.model.fit import Fit, inside
from survweight.model.summaries.by_target import ByTarget, each_result, question_of
from survweight.model.summaries.curves import CurveSummary, summarise
from survweight.model.summaries.printing import Caption
from survweight.model.summaries.subgroups import Subgroups
from survweight.model.summaries.summary import Summary, parts_of
from survweight.plots.style import risk_phrase, sentence
from survweight.workflow.comparison import Comparison
from survweight.workflow.together import Panel, asked, named, predict_together

_OF_A_SUMMARY = {"censoring", "augment", "weights", "cluster", "by"}
_MOST_SERIES = 24


def summaries_of(models: Any, data: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return each model's `Summary` or `CurveSummary`: of `data`, or else the model's own."""
    if unknown := set(options) - _OF_A_SUMMARY - {"outcome", "tau", "cause", "id", "landmarks"}:
        raise SettingError(f"There is no argument {listing(sorted(unknown))} here.")
    if (ready := _already_judged(models)) is not None:
        if data is not None or options:
            raise SettingError(
                "A summary or comparison has its own data and options. Pass it alone."
            )
        return ready
    by_name = named(models)
    fits = [model for model in by_name.values() if isinstance(model, Fit)]
    only_fits = len(fits) == len(by_name) and set(options) <= _OF_A_SUMMARY
    if "by" in options:
        if not (only_fits and len(fits) == 1):
            raise SettingError("by= takes one fit. For a score, plot assess(..., by=...).")
        return summaries_of(fits[0].summary(data, **options), None, {})
    if only_fits and (data is None or len({asked(inside(fit)) for fit in fits}) > 1):
        return {name: fit.summary(data, **options) for name, fit in by_name.items()}
    return summaries_of(predict_together(by_name, data, **options), None, {})


def _already_judged(models: Any) -> dict[str, Any] | None:
    if isinstance(models, Panel):
        return {
            name: summarise(Caption(name), models.question, sets, Grouping(), models.imputed)
            for name, sets in models.sets.items()
        }
    if isinstance(models, Subgroups):
        by = question_of(models.overall).wording.label(models.by)
        return {f"{by} = {level}": summary for level, summary in models.items()}
    if isinstance(models, Comparison):
        return models.summaries
    if isinstance(models, ByTarget) and isinstance(each_result(models)[0], Comparison):
        each = [comparison.summaries for comparison in each_result(models)]
        return {n: CurveSummary(question_of(models), [own[n] for own in each]) for n in each[0]}
    if isinstance(models, Summary | CurveSummary):
        return {"model": models}
    if isinstance(models, Mapping) and any(
        isinstance(model, Summary | CurveSummary) for model in models.values()
    ):
        given = named(models)
        return {
            n: m if isinstance(m, Summary | CurveSummary) else inside(m).training_summary
            for n, m in given.items()
        }
    return None


def by_panel(
    summaries: Mapping[str, Any], apart: Callable[[Summary], Hashable] = lambda _: None
) -> list[dict[str, Summary]]:
    """Group summaries by what they predict, and by `apart`, so that one label fits each panel."""
    groups: dict[Hashable, dict[str, Summary]] = {}
    for name, summary in summaries.items():
        for one in each_result(summary):
            _, question, findings = parts_of(one)
            outcome = findings.sets[0].sample.follow_up
            key = question.phrase, outcome.time_name, outcome.event_name, apart(one)
            groups.setdefault(key, {})[name] = one
    return list(groups.values())


def panel_of(summaries: Mapping[str, Summary]) -> Panel:
    """Return the predictions behind summaries of one target."""
    _, question, first = parts_of(next(iter(summaries.values())))
    return Panel(
        {n: parts_of(own).findings.sets for n, own in summaries.items()}, question, first.imputed
    )


def evaluations_of(summaries: Mapping[str, Summary]) -> dict[str, Evaluation]:
    """Return each model's first set of predictions, checked to be drawable."""
    evaluations = {
        name: parts_of(own).findings.sets[0].evaluation for name, own in summaries.items()
    }
    for name, evaluation in evaluations.items():
        try:
            evaluation.need_both_outcomes()
            evaluation.response  # noqa: B018 (a subgroup may have none)
        except Unsupported as reason:
            raise DataError(f"{name} cannot be plotted, because {reason}.") from None
    return evaluations


def fits_of(models: Any) -> dict[str, Fit]:
    """Return a fit for each model and target. Names say the target, unless all share one."""
    given, fits = named(models), {}
    for name, fit in given.items():
        question = inside(fit).question
        for one in question.each():
            fits[name, one] = fit.at(one.tau, cause=one.cause) if question.axes else fit
    if len(fits) > _MOST_SERIES:
        raise NotAvailableError(
            f"This plot would have {len(fits)} series, and the limit is {_MOST_SERIES}. Choose a "
            "horizon or cause with fit.at()."
        )
    if len({risk_phrase(one) for _, one in fits}) == 1:
        return {name: fit for (name, _), fit in fits.items()}
    return {
        f"{name}: {risk_phrase(one)}" if len(given) > 1 else sentence(risk_phrase(one)): fit
        for (name, one), fit in fits.items()
    }


def risk_label(fits: Mapping[str, Fit]) -> str:
    """Return the label of an axis that shows the risks of some fits."""
    phrases = {risk_phrase(inside(fit).question) for fit in fits.values()}
    return f"Predicted {phrases.pop() if len(phrases) == 1 else 'risk'}"
