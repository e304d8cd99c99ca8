"""One ciphertext of packed Paillier beside HEU's ZPaillier, on 2048-bit keys."""

import secrets
import statistics

from gmpy2 import mpz
from heu import phe as heu

from benchmarks.figures import Sheet, median_ratio
from benchmarks.stopwatch import timed
from flower_secure.crypto import paillier, threshold

KEY_BITS, HOLDERS, THRESHOLD = 2048, 5, 3
PLAINTEXT_BITS = 63 * 32
BATCH, TURNS = 100, 9
# Our table of powers grows with use. This many ciphertexts are one update of a small MLP.
FIRST_BATCH = 1600


def draw_plaintexts(count: int) -> list[int]:
    return [secrets.randbits(PLAINTEXT_BITS) for _ in range(count)]


def encrypt(key: paillier.PublicKey, plaintexts: list[int]) -> list[mpz]:
    return paillier.encrypt(key, plaintexts, key.draw_exponents(len(plaintexts)))


def take_turn(
    kit: heu.HeKit, key: threshold.ThresholdKey, shares: list[threshold.KeyShare]
) -> dict[str, float]:
    """Take one batch through both libraries. Return milliseconds a ciphertext."""
    plaintexts, encryptor, decryptor = draw_plaintexts(BATCH), kit.encryptor(), kit.decryptor()
    seconds, parts = {}, {}
    theirs, seconds["heu encrypt"] = timed(lambda: list(map(encryptor.encrypt_raw, plaintexts)))
    ours, seconds["encrypt"] = timed(encrypt, key.public, plaintexts)
    from_theirs, seconds["heu decrypt"] = timed(lambda: list(map(decryptor.decrypt_raw, theirs)))
    for share in secrets.SystemRandom().sample(shares, THRESHOLD):
        parts[share.holder], spent = timed(threshold.decrypt_partly, key, share, ours)
        seconds["part"] = seconds.get("part", 0.0) + spent / THRESHOLD
    from_ours, seconds["open"] = timed(
        lambda: threshold.decrypt(key, ours, threshold.combine_parts(key, parts))
    )
    if not from_ours == from_theirs == plaintexts:
        raise RuntimeError("a decryption is wrong")
    return {name: 1000 * spent / BATCH for name, spent in seconds.items()}


def main() -> None:
    sheet = Sheet("packed")
    kit, their_setup = timed(heu.setup, heu.SchemaType.ZPaillier, KEY_BITS)
    (key, shares), our_setup = timed(threshold.deal, KEY_BITS, HOLDERS, THRESHOLD)
    _, first = timed(encrypt, key.public, draw_plaintexts(FIRST_BATCH))
    turns = [take_turn(kit, key, shares) for _ in range(TURNS)]
    times = {name: [turn[name] for turn in turns] for name in turns[0]}
    medians = {name: statistics.median(each) for name, each in times.items()}

    sheet.add("Encrypt: HEU", medians["heu encrypt"], "ms")
    sheet.add("Encrypt: flower-secure", medians["encrypt"], "ms")
    ratio = median_ratio(times["encrypt"], times["heu encrypt"])
    sheet.add("Encrypt, ours over HEU's", ratio, "×", at_most=1.25)
    sheet.add("Decrypt with the whole key: HEU", medians["heu decrypt"], "ms")
    sheet.add("A key holder's part: flower-secure", medians["part"], "ms")
    ratio = median_ratio(times["part"], times["heu decrypt"])
    sheet.add("Our part over HEU's decryption", ratio, "×", at_most=1.5)
    sheet.add("The coordinator combines the parts and opens", medians["open"], "ms")
    sheet.add("Set-up: HEU makes a key and its table", their_setup, "s")
    sheet.add("Set-up: we deal a key, with safe primes", our_setup, "s")
    name = f"Encrypt, over the first {FIRST_BATCH:,} with our table's building"
    sheet.add(name, 1000 * first / FIRST_BATCH, "ms")
    sheet.finish(milliseconds=times)


if __name__ == "__main__":
    main()
