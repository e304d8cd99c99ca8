"""A secret locked under an AES key that stays inside a PKCS#11 token."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, Self

from flower_secure.errors import FileError
from flower_secure.trust.documents import Fields, Hex

if TYPE_CHECKING:
    from pkcs11 import Session

_CAUSES = {
    "PinIncorrect": "the PIN is wrong",
    "PinLenRange": "the PIN is wrong",
    "PinLocked": "the PIN is locked",
    "NoSuchToken": "it is not there",
    "NoSuchKey": "it does not hold this identity's key",
}
# A login belongs to the whole process, so two threads would end each other's.
_one_login = threading.Lock()


class TokenLock(Fields):
    """AES-256-GCM, computed by the token."""

    method: Literal["pkcs11"] = "pkcs11"
    module: str
    token: str
    key_id: Hex
    nonce: Hex
    ciphertext: Hex

    @classmethod
    def around(cls, secret: bytes, context: bytes, pin: str, module: str, token: str) -> Self:
        """Have the token make a new key, and lock a secret under it."""
        key_id, nonce = secrets.token_bytes(16), secrets.token_bytes(12)
        with _session(module, token, pin, writable=True) as session:
            from pkcs11 import Attribute, KeyType, MechanismFlag

            key: Any = session.generate_key(
                KeyType.AES,
                256,
                id=key_id,
                label="flower-secure",
                store=True,
                capabilities=MechanismFlag.ENCRYPT | MechanismFlag.DECRYPT,
                template={
                    Attribute.PRIVATE: True,
                    Attribute.SENSITIVE: True,
                    Attribute.EXTRACTABLE: False,
                },
            )
            locked = key.encrypt(secret, **_gcm(nonce, context))
        return cls(
            module=module,
            token=token,
            key_id=key_id.hex(),
            nonce=nonce.hex(),
            ciphertext=locked.hex(),
        )

    def open(self, context: bytes, pin: str) -> bytes:
        """Return the secret."""
        with _session(self.module, self.token, pin, writable=False) as session:
            key: Any = session.get_key(id=bytes.fromhex(self.key_id))
            mechanism = _gcm(bytes.fromhex(self.nonce), context)
            return bytes(key.decrypt(bytes.fromhex(self.ciphertext), **mechanism))


def _gcm(nonce: bytes, context: bytes) -> dict[str, object]:
    from pkcs11 import GCMParams, Mechanism

    return {"mechanism": Mechanism.AES_GCM, "mechanism_param": GCMParams(nonce, context)}


@contextmanager
def _session(module: str, token: str, pin: str, *, writable: bool) -> Iterator["Session"]:
    try:
        import pkcs11
    except ImportError:
        raise FileError("a PKCS#11 token needs: pip install python-pkcs11") from None
    try:
        with _one_login:
            found = pkcs11.lib(module).get_token(token_label=token)
            with found.open(rw=writable, user_pin=pin) as session:
                yield session
    except pkcs11.PKCS11Error as error:
        name = type(error).__name__
        cause = _CAUSES.get(name, " ".join(str(error).split()) or name)
        raise FileError(f"the token {token!r} cannot be used: {cause}") from None
