"""The banana experiment of the one-plus-class SVM paper, beside its Table 2.

Each of 100 permutations keeps 400 points for testing, and trains on the non-events among the
other 4,900 with only 5 to 50 of their events. The paper's six machines have cost 1, and take the
sigma with the best 3-fold AUC.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import survweight as sw
from survweight.base.parallel import as_worker
from survweight.base.terms import Term
from survweight.learners.base import TrainingSet
from survweight.learners.coordinates import Coordinates
from survweight.learners.svm import OCSVM, OPSVM, SVM
from survweight.learners.svm.kernel import SVMKernel
from survweight.learners.svm.problem import MarginProblem
from survweight.learners.svm.solver import Solver
from survweight.learners.svm.tuning import FOLDS, default_sigmas
from survweight.numerics.ranks import weighted_auc

FORMULA = "event ~ x1 + x2"
TEST_ROWS = 400
MACHINES = {
    "OC": OCSVM(),
    "OC (Neg)": OCSVM(rows="non-events"),
    "TC": SVM(cost_sensitive=False, intercept=False),
    "TC (CS)": SVM(intercept=False),
    "OP": OPSVM(cost_sensitive=False),
    "OP (CS)": OPSVM(),
}
PAPER = pd.DataFrame(
    [
        [0.513, 0.857, 0.863, 0.867, 0.912, 0.929, 0.925],
        [0.520, 0.865, 0.878, 0.877, 0.912, 0.932, 0.926],
        [0.517, 0.869, 0.883, 0.898, 0.914, 0.935, 0.932],
        [0.517, 0.872, 0.885, 0.904, 0.917, 0.935, 0.933],
        [0.521, 0.877, 0.884, 0.909, 0.923, 0.935, 0.933],
        [0.525, 0.875, 0.887, 0.919, 0.925, 0.936, 0.934],
        [0.523, 0.875, 0.886, 0.927, 0.931, 0.936, 0.935],
        [0.527, 0.876, 0.889, 0.930, 0.940, 0.937, 0.937],
        [0.530, 0.876, 0.890, 0.937, 0.945, 0.938, 0.939],
        [0.528, 0.876, 0.887, 0.938, 0.944, 0.937, 0.938],
    ],
    index=pd.Index(range(5, 55, 5), name="Events"),
    columns=["LR", *MACHINES],
)


def tables(permutations: int = 100) -> Iterator[sw.Table]:
    """Yield default `op_svm` against the paper, then all seven methods."""
    runs = Parallel(n_jobs=-1)(delayed(_permutation)(seed) for seed in range(permutations))
    by_events = pd.concat(runs).groupby(level=0)
    mean, error = by_events.mean(), by_events.sem()

    default = pd.DataFrame(
        {
            "Default op_svm": mean["default"],
            "Standard error": error["default"],
            "Paper's OP-SVM": PAPER["OP"],
            "Difference": mean["default"] - PAPER["OP"],
        }
    )
    formats = dict.fromkeys(default, ".3f") | {"Difference": "+.4f"}
    yield sw.Table(default, f"Banana: mean test AUC over {permutations} permutations", formats)

    ours = mean[PAPER.columns]
    both = ours.map("{:.3f}".format) + PAPER.map(" ({:.3f})".format)
    yield sw.Table(
        both, "Banana: the paper's seven methods at cost 1 (the paper's AUC in brackets)"
    )


def _permutation(seed: int) -> pd.DataFrame:
    banana = sw.datasets.load("banana")
    shuffled = banana.iloc[np.random.default_rng(seed).permutation(len(banana))]
    pool, test = shuffled.iloc[:-TEST_ROWS], shuffled.iloc[-TEST_ROWS:]
    y, rows = test["event"].to_numpy(float), []
    with as_worker():
        for events in PAPER.index:
            train = pool[(pool["event"] == 0) | (pool["event"].cumsum() <= events)]
            scores = _paper_scores(train, test, seed) | {
                "LR": sw.ipcw_glm(FORMULA, train).predict(test).to_numpy(),
                "default": sw.op_svm(FORMULA, train).predict(test).to_numpy(),
            }
            rows.append({name: weighted_auc(s, y, np.ones(len(y))) for name, s in scores.items()})
    return pd.DataFrame(rows, index=PAPER.index)


def _paper_scores(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> dict[str, np.ndarray]:
    """Score the test rows as ``cost=1, one_se=False`` would, for all six machines.

    They go straight to the solver, so that they share kernel values and skip the calibration
    that an AUC has no use for.
    """
    names = ["x1", "x2"]
    terms = tuple(Term(name, "numeric", j, (name,)) for j, name in enumerate(names))
    X, y = np.ascontiguousarray(train[names], float), train["event"].to_numpy(float)
    training = TrainingSet(X, y, np.ones(len(y)), terms)
    coordinates, folds = Coordinates.learn(X, terms), training.folds(FOLDS, seed)
    problems = [
        MarginProblem.build(machine.formulation(y.mean()), training, coordinates)
        for machine in MACHINES.values()
    ]
    shared = problems[0]  # all have the same variables
    signs = np.array([problem.formulation.risk_sign for problem in problems])
    tested = [folds == fold for fold in range(FOLDS)]

    solver = Solver(tolerance=1e-3, max_iterations=10**7, memory_mb=256)
    kernels = [SVMKernel("gaussian", sigma) for sigma in default_sigmas(shared, "gaussian")]
    duals = [[problem.dual(1, folds != fold) for fold in range(FOLDS)] for problem in problems]
    aucs = [
        [
            sum(
                weighted_auc(sign * dual.fitted[shared.variable[rows]], y[rows], training.w[rows])
                for dual, rows in zip(parts, tested, strict=True)
            )
            for sign, parts in zip(signs, duals, strict=True)
        ]
        for _ in solver.along(shared.points, kernels, [dual for parts in duals for dual in parts])
    ]

    scores, points = {}, coordinates.points(test[names].to_numpy())
    for name, problem, best in zip(MACHINES, problems, np.argmax(aucs, axis=0), strict=True):
        whole = problem.dual(1)
        solver.solve(shared.points, kernels[best], [], whole)
        solver.failed += not whole.is_optimal(solver.tolerance)
        used = whole.coef != 0
        coef = problem.formulation.risk_sign * whole.coef[used]
        scores[name] = kernels[best].sums(shared.points[used], coef, points)
    if solver.failed:
        raise RuntimeError(f"{solver.failed} problems did not converge in permutation {seed}.")
    return scores
