from contextvars import copy_context

import pytest

from flower_secure.errors import FileError
from flower_secure.trust import identity
from flower_secure.trust.identity import STRETCHED, PassphraseLock

WORDS = "correct horse battery"


def test_a_stretched_key_spares_argon2_only_for_its_own_passphrase_and_lock(monkeypatch):
    lock, other = (PassphraseLock.around(secret, b"", WORDS, 64) for secret in (b"one", b"two"))
    task, stretched = copy_context(), lock.stretched(WORDS)
    task.run(STRETCHED.set, stretched)
    assert stretched.key not in repr(stretched)
    assert task.run(other.open, b"", WORDS) == b"two"
    with pytest.raises(FileError, match="the passphrase is wrong"):
        task.run(lock.open, b"", "another passphrase")
    monkeypatch.delattr(identity, "_stretch")
    assert task.run(lock.open, b"", WORDS) == b"one"
