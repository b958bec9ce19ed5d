"""REML and AIC of a penalised least-squares problem, and their minimum.

With deviance D, information I and penalty S at the fitted b, and up to a constant,

    REML = D + b' S b + log det(I + S) - log det+(S)      (Wood 2011, with Laplace's approximation)
    AIC  = D + 2 trace((I + S)^-1 I)

Neither needs a saturated likelihood, so both hold for an augmented outcome once the weights have
been divided by its dispersion.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from survweight.numerics.arrays import Flags, Floats, Integers

_MOST_STEPS = 60
_LONGEST_STEP = 3.0  # in a log smoothing parameter
_STEP_TOLERANCE = 1e-6
_LOADS = (1e-14, 1e-12, 1e-9, 1e-6, 1e-3, 1.0, 1e6)


@dataclass(frozen=True)
class Prior:
    """What is believed of each smoothing parameter sp before the outcomes are seen.

    The standard deviation s = sp^-1/2, divided by its `typical` value, has an F distribution on
    2 `firmness` and 2 `firmness` degrees of freedom. Its tails are heavy, so clear evidence
    overrules it. As a density of t = log(s / typical), it adds 4 firmness log cosh(t / 2) to a
    criterion: with no firmness, nothing. No sp may exceed its `strongest`.

    An sp goes to infinity if the evidence for its columns is below its `hurdle`; see
    `Expansion.needless`. One that `follows` another may go only after it; -1 follows none.
    """

    firmness: Floats
    typical: Floats
    strongest: Floats
    hurdle: Floats
    follows: Integers

    @classmethod
    def flat(cls, count: int) -> "Prior":
        """Return one that leaves `count` smoothing parameters to the data."""
        zeros = np.zeros(count)
        return cls(zeros, zeros + 1, zeros + np.inf, zeros, np.full(count, -1))

    def take(self, used: Integers) -> "Prior":
        """Return that of some of the smoothing parameters."""
        places = np.full(len(self.follows) + 1, -1)
        places[used] = np.arange(len(used))
        prior = Prior(*(part[used] for part in vars(self).values()))
        return replace(prior, follows=places[prior.follows])

    def derivatives(self, rho: Floats) -> tuple[float, Floats, Floats]:
        """Return what it adds to a criterion at log sp = `rho`, with the slopes and curvatures."""
        half = -(rho / 2 + np.log(self.typical)) / 2
        pull, value = np.tanh(half), 4 * self.firmness @ np.logaddexp(half, -half)
        return float(value), -self.firmness * pull, self.firmness * (1 - pull**2) / 4


@dataclass(frozen=True)
class Expansion:
    """A criterion as a function of the log smoothing parameters, on the scale of a deviance.

    The coefficients minimise ``b' (information + penalty) b - 2 target' b``. All are penalised:
    any others have been profiled out. The criterion includes the term ``drift' b``.
    """

    criterion: str
    information: Floats
    target: Floats
    drift: Floats
    roughness: Floats
    membership: Floats  # 1 where a column (row here) takes a smoothing parameter
    prior: Prior

    def minimum(self, start: Floats, low: Floats, high: Floats) -> Floats:
        """Return the log smoothing parameters at a minimum within bounds, by Newton's method."""
        rho = start
        value, gradient, hessian = self.derivatives(rho)
        for _ in range(_MOST_STEPS):
            free = np.where(gradient > 0, rho > low, rho < high)
            step = np.zeros(len(rho))
            if free.any():
                step[free] = _descent(gradient[free], hessian[np.ix_(free, free)])
            while np.abs(step).max() > _STEP_TOLERANCE:
                trial = np.clip(rho + step, low, high)
                found = self.derivatives(trial)
                if found[0] <= value + 1e-12 * abs(value):
                    break
                step /= 4
            else:
                break
            rho, (value, gradient, hessian) = trial, found
        return rho

    def derivatives(self, rho: Floats) -> tuple[float, Floats, Floats]:
        """Return the criterion, up to a constant, with its gradient and Hessian."""
        G, (root, M, log_determinant) = self.membership, self._whitened(rho)
        b, g = M @ (self.target / root), M @ (self.drift / root)
        value = (self.drift - self.target) / root @ b
        B = G * b[:, None]
        MB = M @ B
        if self.criterion == "reml":
            value += log_determinant
            own = G.T @ (b * (b - g) + np.diag(M))
            gradient = own - G.sum(axis=0)
            mixed = (G * g[:, None]).T @ MB
            hessian = -2 * B.T @ MB - G.T @ M**2 @ G
        else:
            c, M2 = M @ b, M @ M
            value -= b @ b + 2 * np.trace(M)
            gradient = own = G.T @ (b * (2 * c - g) - 2 * np.diag(M - M2))
            mixed = (G * (g - 2 * c)[:, None]).T @ MB
            hessian = 2 * (B - MB).T @ MB + 4 * G.T @ (M * (M - M2)) @ G
        added, slopes, curvatures = self.prior.derivatives(rho)
        hessian += mixed + mixed.T + np.diag(own + curvatures)
        return float(value + added), gradient + slopes, hessian

    def needless(self, rho: Floats) -> Flags:
        """Mark the smoothing parameters whose columns fall short of their hurdle.

        The evidence for some columns is the squared length of their score at 0, over what chance
        would give (Lin, Biometrika 1997, 84:309). They go one set at a time, the weakest first, so
        that of two which say the same, one stays.
        """
        (root, M, _), prior = self._whitened(rho), self.prior
        b, owned = M @ (self.target / root), [np.flatnonzero(own) for own in self.membership.T]

        def margin(j: int) -> float:
            precision = np.linalg.inv(M[owned[j]][:, owned[j]])
            chance = max(np.trace(precision) - len(precision), 1e-12)
            return float(np.sum((precision @ b[owned[j]]) ** 2) / chance / prior.hurdle[j])

        gone = np.zeros(len(rho), bool)
        for turn in range(2):
            ready = gone[prior.follows] & (prior.follows >= 0) if turn else prior.follows < 0
            for j in sorted(np.flatnonzero(ready & (prior.hurdle > 0)).tolist(), key=margin):
                if margin(j) < 1:
                    gone[j], rows = True, M[owned[j]]
                    spread = np.linalg.solve(rows[:, owned[j]], rows).T
                    b, M = b - spread @ b[owned[j]], M - spread @ rows
        return gone

    def _whitened(self, rho: Floats) -> tuple[Floats, Floats, float]:
        """Return the penalty's root, then M and minus its log determinant.

        In coordinates where the penalty is the identity, M is the share that it takes away.
        """
        root = np.sqrt(self.roughness * np.exp(self.membership @ rho))
        scaled = self.information / root / root[:, None]
        scaled.flat[:: len(root) + 1] += 1
        return root, *inverse_and_log_det(scaled)


def cholesky(matrix: Floats) -> Floats:
    """Return the lower root, loading the diagonal where rounding has left it indefinite."""
    root, failed = scipy.linalg.lapack.dpotrf(matrix, lower=True)
    for load in _LOADS if failed else ():
        loaded = matrix + np.diag(load * np.abs(np.diag(matrix)) + 1e-200)
        root, failed = scipy.linalg.lapack.dpotrf(loaded, lower=True)
        if not failed:
            break
    return root


def inverse_and_log_det(matrix: Floats) -> tuple[Floats, float]:
    """Return the inverse and log determinant of a positive definite matrix."""
    root = cholesky(matrix)
    inverse_root, _ = scipy.linalg.lapack.dtrtri(root, lower=True)
    return inverse_root.T @ inverse_root, float(2 * np.log(np.diag(root)).sum())


def _descent(gradient: Floats, hessian: Floats) -> Floats:
    """Return a Newton step, turned downhill where the curvature is negative, and kept short."""
    scale = np.sqrt(np.abs(np.diag(hessian)) + np.abs(gradient) / _LONGEST_STEP / 1e3 + 1e-12)
    curvature, axes = np.linalg.eigh(hessian / np.outer(scale, scale))
    step = -axes @ (axes.T @ (gradient / scale) / np.maximum(np.abs(curvature), 1e-6)) / scale
    return step / max(np.abs(step).max() / _LONGEST_STEP, 1)
