"""A methods paragraph that states what was really done."""

from importlib import metadata

from survweight.base.tables import p_phrase
from survweight.censoring.choice import TEST_LEVEL
from survweight.censoring.response import STRATEGIES
from survweight.model.fit import Fit, inside
from survweight.model.summary import Summary, parts_of


def model_methods(fit: Fit) -> str:
    """Describe how a model was developed."""
    summary, fitted = fit.summary(), inside(fit)
    counts, question = summary.counts, fitted.question
    sentences = [
        f"We modelled the {question.phrase} as {fit.formula}, in {counts.n:,} subjects with "
        f"{counts.events:,} events."
    ]
    if counts.dropped.rows:
        reasons = "; ".join(f"{count:,} {why}" for why, count in counts.dropped.reasons.items())
        sentences.append(f"A further {counts.dropped.rows:,} were excluded ({reasons}).")
    from_times = all(recipe.learner.models_times for recipe in fitted.procedure.recipes)
    if counts.competing and not from_times:
        sentences.append(f"The {counts.competing:,} competing events counted as known non-events.")
    if counts.unknown and from_times:
        sentences.append(_censoring(summary).replace("The prob", "To judge the risks, the prob", 1))
    elif counts.unknown:
        strategies = dict.fromkeys(
            STRATEGIES[recipe.strategy] for recipe in fitted.procedure.recipes
        )
        sentences.append(
            f"Status at the horizon was unknown for {counts.unknown:,} "
            f"({counts.unknown / counts.n:.1%}), and the model was trained with "
            f"{' and '.join(strategies)}."
        )
        if STRATEGIES["ipcw"] in strategies:
            sentences.append(_censoring(summary))
    sentences += [*_sampling(summary), fitted.risk_model.at(0).method(), fitted.procedure.method()]
    return " ".join(sentences)


def evaluation_methods(summary: Summary) -> str:
    """Describe how predictions were judged."""
    counts, basis = summary.counts, parts_of(summary)[2].basis
    sentences = [
        f"Performance was measured on {summary.basis} ({counts.n:,} subjects, {counts.events:,} "
        "events)" + (", and so is optimistic." if not basis.held_out else ".")
    ]
    if counts.unknown:
        sentences.append(
            "Harrell's C used all follow-up. The other statistics refer to the horizon, and allow "
            "for censoring."
        )
        if summary.diagnostics.formula == "~ 1":
            estimator = "Aalen-Johansen" if counts.competing else "Kaplan-Meier"
            sentences.append(f"Observed risks in groups are {estimator} estimates.")
        if basis.rows != "training":
            sentences += [_censoring(summary).replace("The prob", "In those data, the prob", 1)]
    if basis.rows != "training":
        sentences += _sampling(summary)
    tests = [test for test in (summary.hosmer_lemeshow, summary.k_calibration) if not test.reason]
    for test in tests:
        groups = len(test.cuts) + 1
        how = f"{groups} quantile groups"
        if test is summary.k_calibration:
            how = f"strata cut at {', '.join(f'{100 * cut:.3g}%' for cut in test.cuts)}"
        sentences.append(f"{test.name} used {how}, on {test.df:g} degrees of freedom.")
    sentences.append(
        "Intervals are 95% Wald intervals from influence functions, with the predictions taken as "
        f"fixed. Computations used survweight {metadata.version('survweight')}."
    )
    return " ".join(sentences)


def _censoring(summary: Summary) -> str:
    diagnostics = summary.diagnostics
    formula, pvalue = diagnostics.formula, diagnostics.pvalue
    estimated = diagnostics.kind != "supplied"
    if not estimated:
        source = "were supplied by the analyst, and taken as known"
    elif diagnostics.kind == "cox":
        source = f"came from a Cox model ({formula}) of censoring before the horizon"
    else:
        source = "came from a Kaplan-Meier estimate" + f" ({formula})" * (formula != "~ 1")
    if pvalue is not None:
        finding = "showed" if pvalue < TEST_LEVEL else "did not show"
        source += (
            f". At the {TEST_LEVEL:.0%} level, a score test {finding} that censoring depended on "
            f"the predictors ({p_phrase(pvalue)})"
        )
    return (
        f"The probabilities of remaining uncensored {source}. The largest weight was "
        f"{diagnostics.largest_weight:.2f}"
        + (", and standard errors allow for the estimation of the weights." if estimated else ".")
    )


def _sampling(summary: Summary) -> list[str]:
    counts = summary.counts
    weighted = ["Sampling weights were applied throughout."] * counts.weighted
    clustered = [f"Standard errors allow for {counts.clusters:,} clusters."] * bool(counts.clusters)
    return weighted + clustered
