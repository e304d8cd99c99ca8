"""The messages of threshold Paillier."""

from collections.abc import Container
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from flower_secure.crypto import channel
from flower_secure.crypto.paillier import PublicKey
from flower_secure.crypto.threshold import ThresholdKey
from flower_secure.protocol.messages import Count, Identity, Opening
from flower_secure.protocol.paillier.schemes import SCHEMES
from flower_secure.protocol.wire import Blob, Message

NAME = "paillier"
KEY_SIZES = (2048, 3072, 4096)
MAX_HOLDERS = 1024

Threshold = Annotated[int, Field(ge=2, le=MAX_HOLDERS)]


def _one_of(allowed: Container[object]) -> AfterValidator:
    def check(value: object) -> object:
        if value not in allowed:
            raise ValueError("not a known choice")
        return value

    return AfterValidator(check)


class Key(Message):
    """The public side of a threshold key."""

    modulus: Blob
    base: Blob
    holders: Threshold
    threshold: Threshold

    @model_validator(mode="after")
    def _is_strong(self) -> Self:
        public = self.read().public
        size = public.modulus.bit_length()
        if size not in KEY_SIZES or not public.modulus % 2 or self.threshold > self.holders:
            raise ValueError("the key's size or threshold is not allowed")
        if not 1 < public.base < public.modulus - 1:
            raise ValueError("the key's base would give no randomness")
        return self

    @classmethod
    def of(cls, key: ThresholdKey) -> Self:
        """Write a key."""
        public = key.public
        modulus, base = public.modulus.to_bytes(public.size), public.base.to_bytes(public.size)
        return cls(modulus=modulus, base=base, holders=key.holders, threshold=key.threshold)

    def read(self) -> ThresholdKey:
        """Return the key as numbers."""
        public = PublicKey(int.from_bytes(self.modulus), int.from_bytes(self.base))
        return ThresholdKey(public, self.holders, self.threshold)

    def share_label(self, holder: int) -> bytes:
        """Bind a sealed share to its key and its place."""
        numbers = (number.to_bytes(2) for number in (self.holders, self.threshold, holder))
        return channel.label("key-share", bytes(self.modulus), bytes(self.base), *numbers)


class Terms(Message):
    """The key, and how vectors are put under it."""

    key: Key
    scheme: Annotated[str, _one_of(SCHEMES)]


class Deal(Message):
    """Asks one site to make a key, seal a share to each holder and forget the rest."""

    key_bits: int
    threshold: Threshold
    holders: Annotated[tuple[Identity, ...], Field(max_length=MAX_HOLDERS)]

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if self.key_bits not in KEY_SIZES:
            raise ValueError("the key's size is not allowed")
        if self.threshold > len(self.holders):
            raise ValueError("the threshold is above the number of holders")
        return self


class Dealt(Message):
    """A new key. The coordinator keeps the sealed shares, and cannot read them."""

    key: Key
    sealed_shares: tuple[Blob, ...]


class Decrypt(Opening):
    """Asks a holder for its part in opening the summed ciphertexts."""

    holder: Count
    sealed_share: Blob
    contributors: Count
    residues: Blob
    """The summed ciphertexts modulo N."""


class Part(Message):
    """A holder's partial decryptions."""

    values: Blob
