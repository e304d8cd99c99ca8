"""What the protocols are compared with: no protection, and the two textbook schemes.

Each runs on generated updates and returns its mean with its cost. Bytes are the payload alone.
"""

import secrets
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import phe
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import NDArray

from flower_secure.crypto.stream import Stream
from flower_secure.simulations.overhead.cost import (
    PLAIN,
    TEXTBOOK_PAILLIER,
    TEXTBOOK_SHARES,
    Cost,
    Setup,
    timed,
)
from flower_secure.simulations.overhead.engine import WEIGHT, generated_update, ordinary_primes

Mean = NDArray[np.floating[Any]]

_STEP = 2.0**-20
_NONCE_BYTES, _TAG_BYTES = 12, 16


def plain(setup: Setup) -> tuple[Mean, Cost]:
    """Each site sends float32, and the coordinator takes the weighted mean."""
    message, site_seconds = timed(generated_update(setup.values).tobytes)

    def average() -> Mean:
        total = np.zeros(setup.values, np.float32)
        for _ in range(setup.sites):
            total += WEIGHT * np.frombuffer(message, np.float32)
        return total / (WEIGHT * setup.sites)

    mean, coordinator_seconds = timed(average)
    return mean, baseline_cost(setup, site_seconds, coordinator_seconds)


def textbook_paillier(setup: Setup) -> tuple[Mean, Cost]:
    """One `phe` ciphertext a value, under one key whose holder sits beside the coordinator.

    All sites do the same work, so one site's ciphertexts stand for each of theirs.
    """
    first, second = ordinary_primes(setup.key_bits)
    public = phe.PaillierPublicKey(first * second)
    private = phe.PaillierPrivateKey(public, first, second)
    update = generated_update(setup.values).tolist()
    sent, site_seconds = timed(lambda: [public.encrypt(value, _STEP) for value in update])

    def average() -> Mean:
        totals = (sum([value] * (setup.sites - 1), start=value) for value in sent)
        return np.array([private.decrypt(total) / setup.sites for total in totals])

    mean, coordinator_seconds = timed(average)
    return mean, baseline_cost(setup, site_seconds, coordinator_seconds)


def textbook_shares(setup: Setup) -> tuple[Mean, Cost]:
    """Each site sends every peer a full additive share, then the sum of those that it holds.

    The coordinator relays the shares, so they are encrypted. Agreeing on keys is not counted.
    """
    update, cipher = generated_update(setup.values), AESGCM(AESGCM.generate_key(256))
    held = np.zeros((setup.sites, setup.values), np.uint32)

    def share(site: int) -> None:
        own, stream = np.rint(update / _STEP).astype(np.int32).view(np.uint32), Stream()
        for peer in range(setup.sites):
            if peer != site:
                part = stream.words(setup.values, np.uint32)
                own -= part
                nonce = secrets.token_bytes(_NONCE_BYTES)
                sealed = cipher.encrypt(nonce, part.tobytes(), None)
                # A site opens as many shares as it seals, so the peer's work is timed here.
                held[peer] += np.frombuffer(cipher.decrypt(nonce, sealed, None), np.uint32)
        held[site] += own

    def average() -> Mean:
        total = held.sum(axis=0, dtype=np.uint32).view(np.int32)
        return np.asarray(total * (_STEP / setup.sites))

    site_seconds = median(timed(partial(share, site))[1] for site in range(setup.sites))
    mean, coordinator_seconds = timed(average)
    return mean, baseline_cost(setup, site_seconds, coordinator_seconds)


def baseline_cost(setup: Setup, site_seconds: float, coordinator_seconds: float) -> Cost:
    """Add a baseline's bytes and exchanges to its times."""
    up = down = setup.model_bytes
    exchanges = 1
    if setup.method == TEXTBOOK_PAILLIER:
        up = setup.values * 2 * setup.key_bits // 8
    elif setup.method == TEXTBOOK_SHARES:
        relayed = (setup.sites - 1) * (setup.model_bytes + _NONCE_BYTES + _TAG_BYTES)
        up, down, exchanges = up + relayed, down + relayed, 2
    return Cost(site_seconds, coordinator_seconds, up, down, setup.sites * (up + down), exchanges)


BASELINES: dict[str, Callable[[Setup], tuple[Mean, Cost]]] = {
    PLAIN: plain,
    TEXTBOOK_PAILLIER: textbook_paillier,
    TEXTBOOK_SHARES: textbook_shares,
}
