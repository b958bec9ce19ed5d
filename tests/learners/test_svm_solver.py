"""The dual solver, against a general solver and the conditions that define an optimum."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from survweight.learners.svm import solver as solver_module
from survweight.learners.svm.dual import Dual
from survweight.learners.svm.kernel import KERNELS, Gram, Kernel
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
    target, side = {"tc": (sign, sign), "oc": (sign**2, 1), "op": (sign**2, -sign)}[machine]
    return points, Dual.start(target, side * bound)


def solve(points, kernel, dual, tolerance=1e-3, memory_mb=64):
    solver = Solver(tolerance, 10**7, memory_mb)
    solver.solve(points, kernel, [dual], [])
    assert not solver.failed


def projected_gradient(dual, fitted):
    residual = dual.target - fitted
    blocked = np.where(residual > 0, dual.coef == dual.high, dual.coef == dual.low)
    return np.abs(residual * ~blocked).max()


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("machine", ["tc", "oc", "op"])
@pytest.mark.filterwarnings("ignore:Values in x were outside bounds")  # SciPy's own solver
def test_matches_a_general_solver(machine, name):
    kernel = Kernel(name, 1.5, constant=float(machine == "tc"))
    points, dual = problem(machine, 50, 2.0, seed=1)
    solve(points, kernel, dual, 1e-8)
    K = matrix(kernel, points, points)

    def objective(b):
        return b @ K @ b / 2 - dual.target @ b, K @ b - dual.target

    bounds = list(zip(dual.low, dual.high, strict=True))
    options = {"ftol": 1e-14, "maxiter": 2000}
    best = minimize(
        objective, np.zeros(50), jac=True, bounds=bounds, method="SLSQP", options=options
    )
    assert objective(dual.coef)[0] == pytest.approx(best.fun, rel=1e-8)
    np.testing.assert_allclose(K @ dual.coef, K @ best.x, atol=1e-4)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    machine=st.sampled_from(["tc", "oc", "op"]),
    name=st.sampled_from(KERNELS),
    n=st.sampled_from([1, 2, 7, 60, 400]),
    cost=st.floats(1e-3, 10),
    sigma=st.floats(0.8, 10),
    ties=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_kkt_conditions_hold_and_are_reported_truly(machine, name, n, cost, sigma, ties, seed):
    kernel = Kernel(name, sigma, degree=2)
    points, dual = problem(machine, n, cost, seed)
    points = points.round() if ties else points
    solve(points, kernel, dual)
    fitted = matrix(kernel, points, points) @ dual.coef
    assert np.all((dual.low <= dual.coef) & (dual.coef <= dual.high))
    assert projected_gradient(dual, fitted) <= 1e-3
    assert dual.violation() == pytest.approx(projected_gradient(dual, fitted), abs=1e-8)

    bound = dual.low + dual.high
    slack = np.maximum(np.sign(bound) * (dual.target - fitted), 0)
    primal = dual.coef @ fitted / 2 + np.abs(bound) @ slack
    gap = primal - (dual.target @ dual.coef - dual.coef @ fitted / 2)
    assert dual.duality_gap() * primal == pytest.approx(gap, abs=1e-7)


@pytest.mark.parametrize("cost", [0.001, 1.0])  # started at the bounds, and at zero
def test_a_large_problem_is_solved_inside_the_budget(cost):
    kernel = Kernel("gaussian", 1.0)
    points, dual = problem("tc", 6000, cost, seed=2)  # its kernel matrix would take 137 MB
    solve(points[:300], kernel, dual.among(np.arange(300)))  # compiling takes memory too
    solver, rough = Solver(1e-3, 10**7, memory_mb=32), dual.among(np.arange(6000))
    tracemalloc.start()
    list(solver.along(points, [Kernel("gaussian", 0.8), kernel], [rough]))
    solver.solve(points, kernel, [dual], [])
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
    kernel = Kernel(name, 2.0, constant=1.0)
    gram = Gram(kernel, kernel.lift(points))
    gram.store(np.empty(stored_rows * 700 * 8, np.uint8))
    K, rows = matrix(kernel, points, points), np.arange(1, 700, 3)
    np.testing.assert_allclose(gram.product(coef), coef @ K, atol=1e-9)
    np.testing.assert_allclose(
        gram.combine(rows, coef[0, rows]), coef[0, rows] @ K[rows], atol=1e-9
    )


def test_single_precision_does_not_misreport_a_final_solution(monkeypatch):
    monkeypatch.setattr(solver_module, "_SOME_POINTS", 100)
    kernel = Kernel("gaussian", 1.5, constant=1.0)
    points, dual = problem("tc", 2000, 0.2, seed=5)
    solve(points, kernel, dual)
    error = np.abs(dual.fitted - matrix(kernel, points, points) @ dual.coef).max()
    assert 1e-10 < error < 5e-5


def test_an_interrupt_ends_the_work_at_once(monkeypatch):
    calls = []

    def interrupted(*_):
        calls.append(1)
        raise KeyboardInterrupt

    monkeypatch.setattr(solver_module, "improve", interrupted)
    points, _ = problem("tc", 50, 1.0, seed=4)
    duals = [problem("tc", 50, 1.0, seed=4)[1] for _ in range(20)]
    with pytest.raises(KeyboardInterrupt):
        Solver(1e-3, 10**7, 32).solve(points, Kernel("gaussian", 1.0), duals, [])
    assert len(calls) <= 2
