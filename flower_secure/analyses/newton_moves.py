"""Moves to try beside Newton's, for where the log-likelihood is far from a parabola."""

import numpy as np

from flower_secure.sums.bounded.rows import Floats

_LENGTHS = (1 / 8, 1 / 2, 2.0)
_STRETCHES = (2.0, 4.0, 8.0)
# How far the information may be taken to fall in one move, as a logarithm.
_FALLS = (3.0, 7.0, 16.0)
MOST_OTHERS = len(_LENGTHS) + len(_STRETCHES) + len(_FALLS)


def other_moves(
    move: Floats, information: Floats, usual: Floats, earlier: tuple[Floats, Floats] | None
) -> list[Floats]:
    """`earlier` has the move that led here, and the information before it."""
    moves = [length * move for length in _LENGTHS]
    shares, axes, along = _compare(usual, information)
    # Where outliers give most of the information, Newton's move is too short to get past them.
    if (is_outlying := shares < 0.25).any():
        moves += [move + (t - 1) * axes @ (is_outlying * (along @ move)) for t in _STRETCHES]
    if earlier is not None:
        moves += _extrapolated(move, information, *earlier)
    return moves


def _extrapolated(move: Floats, information: Floats, last: Floats, before: Floats) -> list[Floats]:
    """Solve for a zero score, if the information goes on changing exponentially as it just did."""
    ratios, axes, along = _compare(before, information)
    changes, lasts, moves = np.log(np.maximum(ratios, 1e-12)), along @ last, along @ move
    changed = (np.abs(changes) > 0.1) & (lasts != 0)
    falls = np.where(changed, changes * moves / np.where(changed, lasts, 1), 0)
    changed = np.abs(falls) > 1e-6
    if not changed.any():
        return []
    needed = -np.log(np.maximum(1 - falls, 1e-12))
    tried = dict.fromkeys(min(most, needed.max()) for most in _FALLS)
    factors = [np.minimum(needed, most) / np.where(changed, falls, 1) for most in tried]
    return [axes @ (np.where(changed, each, 1) * moves) for each in factors]


def _compare(other: Floats, information: Floats) -> tuple[Floats, Floats, Floats]:
    """Give `other` over `information` along their common axes, the axes, and their inverse."""
    sizes = np.sqrt(np.maximum(np.diag(information), 1e-30))
    values, vectors = np.linalg.eigh(information / np.outer(sizes, sizes))
    roots = np.sqrt(np.maximum(values, 1e-15))
    whitening = vectors / roots / sizes[:, None]
    ratios, turn = np.linalg.eigh(whitening.T @ other @ whitening)
    return ratios, whitening @ turn, turn.T @ (vectors * roots * sizes[:, None]).T
