"""The files of the pinned level of trust: identities, roster, keys, policy and audit log."""
