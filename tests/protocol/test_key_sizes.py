import pytest
from pydantic import ValidationError

from flower_secure.protocol.messages import Identity
from flower_secure.protocol.paillier import Deal

HOLDERS = tuple(Identity(site=site, key=bytes([site]) * 1216) for site in (1, 2))


@pytest.mark.parametrize("key_bits", [0, 1024, 2047, 2**20])
def test_a_dealer_cannot_be_asked_for_a_weak_or_endless_key(key_bits):
    Deal(key_bits=2048, threshold=2, holders=HOLDERS)
    with pytest.raises(ValidationError, match="size is not allowed"):
        Deal(key_bits=key_bits, threshold=2, holders=HOLDERS)
