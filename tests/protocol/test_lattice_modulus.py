import pytest

from flower_secure.crypto import lattice
from flower_secure.sums.messages import Contribute
from tests.engine import Federation, random_round


@pytest.mark.parametrize(("bits", "warnings"), [(None, 0), (36, 0), (37, 1)])
def test_a_modulus_above_48_bits_is_used_only_when_asked_for_and_warns_once(caplog, bits, warnings):
    federation = Federation("lattice", bits=bits)
    for seed in range(2):
        federation.average(*random_round(seed, size=2))
    widest = max(request.plan.bits for _, request, *_ in federation.requests(Contribute))
    assert (widest + lattice.error_bits(5) > 48) == bool(warnings)
    assert caplog.text.count("lattice modulus of 49 bits") == warnings
