"""The dual solver, against a general solver and the conditions that define an optimum."""

import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from survweight.learners.svm import solver as solver_module
from survweight.learners.svm.dual import Dual
from survweight.learners.svm.gram import Gram, Scratch
from survweight.learners.svm.kernel import KERNELS, SVMKernel
from survweight.learners.svm.solver import Solver


def matrix(kernel, a, b):
    a, b = a / kernel.sigma, b / kernel.sigma
    if kernel.name == "gaussian":
        return np.exp(-cdist(a, b, "sqeuclidean") / 2) + kernel.constant
    return (
        a @ b.T if kernel.name == "linear" else (1 + a @ b.T) ** kernel.degree
    ) + kernel.constant


def problem(machine, n, cost, seed, columns=3):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(n, columns))
    sign = np.where(points[:, 0] ** 2 + rng.normal(size=n) > 2, 1.0, -1.0)
    bound = cost * rng.uniform(0.2, 2, n) * (rng.random(n) > 0.1)
    y = (sign > 0) * 1.0
    if machine == "blend":
        y = np.where(rng.random(n) < 0.7, 0.6 * y + 0.4 * rng.random(n), y)
    level, margin, down, up = {
        "tc": (0, 1, 1 - y, y),
        "blend": (0, 1, 1 - y, y),
        "oc": (1, 0, 0.0, 1),
        "op": (1, 0, y, 1 - y),
    }[machine]
    return points, Dual.start(level, margin, -down * bound, up * bound)


def solve(points, kernel, dual, tolerance=1e-3, memory_mb=64):
    Solver(tolerance, 10**7, memory_mb).solve(points, kernel, [], dual)
    assert dual.is_optimal(tolerance)


def projected_gradient(dual, fitted):
    """Return the KKT violation of the textbook dual, with a variable for each side of a point."""
    rising = dual.coef < np.where(dual.margin, dual.low + dual.high, dual.high)
    falling = dual.coef > np.where(dual.margin, dual.low + dual.high, dual.low)
    short, over = dual.level + dual.margin - fitted, fitted - dual.level + dual.margin
    terms = [
        short * rising,
        over * falling,
        -short * (dual.coef > dual.low),
        -over * (dual.coef < dual.high),
    ]
    return max(np.max(terms), 0)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("machine", ["tc", "blend", "oc", "op"])
@pytest.mark.filterwarnings("ignore:Values in x were outside bounds")  # SciPy's own solver
def test_matches_a_general_solver(machine, name):
    kernel = SVMKernel(name, 1.5, constant=float(machine == "tc"))
    points, dual = problem(machine, 50, 2.0, seed=1)
    solve(points, kernel, dual, 1e-8)
    K = matrix(kernel, points, points)

    targets = np.repeat([dual.level + dual.margin, dual.level - dual.margin], 50)

    def objective(sides):
        b = sides[:50] + sides[50:]
        return b @ K @ b / 2 - targets @ sides, np.tile(K @ b, 2) - targets

    bounds = [(0, high) for high in dual.high] + [(low, 0) for low in dual.low]
    options = {"ftol": 1e-14, "maxiter": 2000}
    best = minimize(
        objective, np.zeros(100), jac=True, bounds=bounds, method="SLSQP", options=options
    )
    np.testing.assert_allclose(K @ dual.coef, K @ (best.x[:50] + best.x[50:]), atol=1e-4)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    machine=st.sampled_from(["tc", "blend", "oc", "op"]),
    name=st.sampled_from(KERNELS),
    n=st.sampled_from([1, 2, 7, 60, 400]),
    cost=st.floats(1e-3, 10),
    sigma=st.floats(0.8, 10),
    ties=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_kkt_conditions_hold_and_are_reported_truly(machine, name, n, cost, sigma, ties, seed):
    kernel = SVMKernel(name, sigma, degree=2)
    points, dual = problem(machine, n, cost, seed)
    points = points.round() if ties else points
    solve(points, kernel, dual)
    fitted = matrix(kernel, points, points) @ dual.coef
    assert np.all((dual.low <= dual.coef) & (dual.coef <= dual.high))
    assert projected_gradient(dual, fitted) <= 1e-3
    assert dual.violation() == pytest.approx(projected_gradient(dual, fitted), abs=1e-8)

    above, below = dual.level + dual.margin, dual.level - dual.margin
    loss = dual.high @ np.maximum(above - fitted, 0) - dual.low @ np.maximum(fitted - below, 0)
    primal = dual.coef @ fitted / 2 + loss
    upper = np.minimum(dual.high, dual.coef - dual.low)  # the best split into two variables
    gap = primal - (
        above * upper.sum() + below * (dual.coef - upper).sum() - dual.coef @ fitted / 2
    )
    assert dual.duality_gap() * primal == pytest.approx(gap, abs=1e-7)


@pytest.mark.parametrize("cost", [0.001, 1.0])
@pytest.mark.parametrize("machine", ["tc", "blend"])
def test_a_large_problem_is_solved_inside_the_budget(machine, cost):
    kernel = SVMKernel("gaussian", 1.0)
    points, dual = problem(machine, 6000, cost, seed=2)  # its kernel matrix would take 137 MB
    solve(points[:300], kernel, dual.among(np.arange(300)))  # compiling takes memory too
    solver, rough = Solver(1e-3, 10**7, memory_mb=32), dual.among(np.arange(6000))
    tracemalloc.start()
    list(solver.along(points, [SVMKernel("gaussian", 0.8), kernel], [rough]))
    solver.solve(points, kernel, [], dual)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(rough.fitted, dual.fitted, atol=0.05)
    assert peak < 32 * 2**20
    used = dual.coef != 0
    blocks = np.array_split(points, 12)
    fitted = np.concatenate(
        [matrix(kernel, block, points[used]) @ dual.coef[used] for block in blocks]
    )
    assert projected_gradient(dual, fitted) <= 1e-3


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("stored_rows", [0, 700])
def test_products_agree_whether_or_not_the_matrix_is_stored(name, stored_rows):
    rng = np.random.default_rng(3)
    points, coef = rng.normal(size=(700, 4)), rng.normal(size=(2, 700))
    kernel = SVMKernel(name, 2.0, constant=1.0)
    gram = Gram.of(kernel, points)
    gram.store(np.empty(stored_rows * 700 * 8, np.uint8))
    K, rows = matrix(kernel, points, points), np.arange(1, 700, 3)
    np.testing.assert_allclose(gram.product(coef), coef @ K, atol=1e-9)
    np.testing.assert_allclose(
        gram.combine(rows, coef[0, rows]), coef[0, rows] @ K[rows], atol=1e-9
    )


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-4), (np.float64, 1e-11)])
@pytest.mark.parametrize(("numbers", "indicators"), [(1, 0), (7, 0), (3, 40), (60, 0)])
def test_gaussian_sums_and_tiles_are_right_for_any_mix_of_columns(
    numbers, indicators, dtype, error
):
    rng = np.random.default_rng(6)
    flags = rng.random((2101, indicators)) < rng.choice([0.05, 0.9], indicators)
    points = np.hstack([rng.normal(size=(2101, numbers)), 3.0 * flags - 1])
    kernel, coef = SVMKernel("gaussian", 4.0, constant=1.0), rng.normal(size=1601)
    gram, K = Gram.of(kernel, points, dtype), matrix(kernel, points[:1601], points)
    np.testing.assert_allclose(gram.combine(np.arange(1601), coef), coef @ K, atol=error)
    np.testing.assert_allclose(
        gram.with_dense(np.arange(601), np.copy), K[:601, :601], atol=error / 10
    )
    some = np.arange(0, 2101, 2)
    np.testing.assert_allclose(
        gram.combine(np.arange(1601), coef, some), coef @ K[:, some], atol=error
    )


@pytest.mark.parametrize(("machine", "cost"), [("tc", 5.0), ("blend", 5.0), ("op", 0.003)])
def test_neither_single_precision_nor_a_warm_start_misreports_a_solution(machine, cost):
    kernel = SVMKernel("gaussian", 1.5, constant=float(machine != "op"))
    points, dual = problem(machine, 2400, cost, seed=5)
    kept = [1.5 * (np.arange(2400) % 3 != fold) for fold in range(3)]
    parts = [Dual.start(dual.level, dual.margin, dual.low * k, dual.high * k) for k in kept]
    Solver(1e-3, 10**7, 64).solve(points, kernel, parts, dual)
    K = matrix(kernel, points, points)
    assert 1e-10 < np.abs(dual.fitted - K @ dual.coef).max() < 1e-3
    assert dual.violation() == pytest.approx(projected_gradient(dual, K @ dual.coef), abs=1e-9)
    assert dual.violation() <= 1e-3
    for part in parts:
        np.testing.assert_allclose(part.fitted, K @ part.coef, atol=1e-3)
        assert projected_gradient(part, K @ part.coef) <= 0.011


@pytest.mark.parametrize(("machine", "memory_mb"), [("tc", 256), ("blend", 256), ("tc", 32)])
def test_thousands_of_free_variables_are_solved_together(machine, memory_mb, monkeypatch):
    kernel, sizes, with_dense = SVMKernel("gaussian", 3.0), [], Gram.with_dense
    points, dual = problem(machine, 3600, 100.0, seed=7, columns=30)
    rough = dual.among(np.arange(3600))

    def watched(gram, rows, use):
        sizes.append(len(rows))
        return with_dense(gram, rows, use)

    monkeypatch.setattr(Gram, "with_dense", watched)
    solve(points, kernel, dual, memory_mb=memory_mb)
    assert dual.is_free().sum() > 2100
    assert max(sizes) > dual.is_free().sum() if memory_mb > 32 else 4 * max(sizes) ** 2 < 2**25
    assert projected_gradient(dual, matrix(kernel, points, points) @ dual.coef) <= 1e-3
    list(Solver(1e-3, 10**7, memory_mb).along(points, [kernel, kernel], [rough]))
    np.testing.assert_allclose(rough.fitted, dual.fitted, atol=0.05)


def test_points_too_large_to_copy_are_lifted_as_they_are_needed(monkeypatch):
    monkeypatch.setattr("survweight.learners.svm.gram._MOST_COPIED", 300)
    monkeypatch.setattr(Solver, "_is_short", lambda self, points: True)
    kernel, (points, dual) = SVMKernel("gaussian", 1.0), problem("tc", 2000, 1.0, seed=2)
    solve(points, kernel, dual)
    assert projected_gradient(dual, matrix(kernel, points, points) @ dual.coef) <= 1e-3


def test_threads_never_share_scratch_memory():
    scratch = Scratch(8 * 40**2)

    def is_undisturbed(rows):
        with scratch.matrix(rows, np.dtype(float)) as lent:
            lent[:] = mark = np.random.default_rng().random()
            time.sleep(0.001)
            return lent.shape == (rows, rows) and np.all(lent == mark)

    with ThreadPoolExecutor(5) as pool:
        assert all(pool.map(is_undisturbed, np.random.default_rng(0).integers(1, 41, 100)))


def test_an_interrupt_ends_the_work_at_once(monkeypatch):
    calls = []

    def interrupted(*_):
        calls.append(1)
        raise KeyboardInterrupt
        yield

    monkeypatch.setattr(solver_module, "optimise", interrupted)
    points, _ = problem("tc", 50, 1.0, seed=4)
    duals = [problem("tc", 50, 1.0, seed=4)[1] for _ in range(20)]
    with pytest.raises(KeyboardInterrupt):
        Solver(1e-3, 10**7, 32).solve(points, SVMKernel("gaussian", 1.0), duals)
    assert len(calls) <= 2
