"""`flower-secure keys`"""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer, echo

from flower_secure.cli.options import (
    PassphraseFile,
    Pkcs11Module,
    Token,
    ask_passphrase,
    make_locker,
)

keys = Typer(no_args_is_help=True, help="Identities, roster and key of a consortium.")

Folder = Annotated[Path, Option("--dir", metavar="DIR", help="This party's folder of keys.")]
NewRoster = Annotated[Path, Option(metavar="FILE", help="The new roster.")]
NewFolder = Annotated[Path, Option(metavar="DIR", help="Folder for the roster, key and shares.")]
RosterPath = Annotated[Path, Option("--roster", metavar="FILE", help="The roster.")]
Threshold = Annotated[
    int | None, Option(help="Holders needed to open a sum.", show_default="the least that is safe")
]


@keys.command()
def identity(
    name: Annotated[str, Argument(help="The party's name in the roster.")],
    folder: Folder,
    passphrase_file: PassphraseFile = None,
    pkcs11_module: Pkcs11Module = None,
    token: Token = None,
) -> None:
    """Make a party's secret keys, and the public card that goes into the roster."""
    from flower_secure.trust.describe import describe
    from flower_secure.trust.keyring import Keyring

    lock = make_locker(passphrase_file, pkcs11_module, token)
    keyring = Keyring(folder)
    echo(describe(keyring.create(name, lock)))
    echo(f"Send {keyring.card} to the consortium. {keyring.identity} stays here.")


@keys.command()
def roster(
    cards: Annotated[list[Path], Argument(help="The full members' cards.")],
    colluders: Annotated[int, Option(help="Members that may side with the coordinator.")],
    out: NewRoster,
    light: Annotated[
        list[Path] | None, Option(metavar="CARD", help="A member that uses a relay. Repeatable.")
    ] = None,
    coordinator: Annotated[
        Path | None, Option(metavar="CARD", help="Who signs the coordinator's audit log.")
    ] = None,
) -> None:
    """Assemble a roster from the parties' cards."""
    from flower_secure.trust.describe import describe
    from flower_secure.trust.documents import create, read
    from flower_secure.trust.roster import Card, Roster

    assembled = Roster.of(
        [read(path, Card) for path in cards],
        colluders,
        [read(path, Card) for path in light or []],
        None if coordinator is None else read(coordinator, Card),
    )
    create({out: assembled})
    echo(describe(assembled))


@keys.command()
def remove(
    name: Annotated[str, Argument(help="The member that leaves.")],
    roster_path: RosterPath,
    out: NewRoster,
) -> None:
    """Write a roster without one member. The key must then be rotated."""
    from flower_secure.trust.describe import describe
    from flower_secure.trust.documents import create, read
    from flower_secure.trust.roster import Roster

    smaller = read(roster_path, Roster).without(name)
    create({out: smaller})
    echo(describe(smaller))
    echo(f"{name} is a member until the others have installed this roster and pinned it.")


@keys.command()
def ceremony(
    roster_path: RosterPath,
    out: NewFolder,
    threshold: Threshold = None,
    key_bits: Annotated[int, Option(help="Size of the Paillier key.")] = 2048,
) -> None:
    """Deal the first Paillier key, on an offline machine that all members trust."""
    _deal(roster_path, out, 1, threshold, key_bits)


@keys.command()
def rotate(
    key: Annotated[Path, Option(metavar="FILE", help="The key that retires.")],
    roster_path: RosterPath,
    out: NewFolder,
    threshold: Threshold = None,
    key_bits: Annotated[
        int | None, Option(help="Size of the Paillier key.", show_default="as before")
    ] = None,
) -> None:
    """Deal the key of the next epoch, in another ceremony. It needs no old share."""
    from flower_secure.trust.documents import read
    from flower_secure.trust.roster import KeyFile

    old = read(key, KeyFile)
    _deal(roster_path, out, old.epoch + 1, threshold, old.bits if key_bits is None else key_bits)


@keys.command()
def install(
    source: Annotated[Path, Argument(help="A ceremony's folder, or a roster that has no key.")],
    folder: Folder,
    fingerprint: Annotated[
        str, Option(help="The key's, as read out at the ceremony. With no key, the roster's.")
    ],
    passphrase_file: PassphraseFile = None,
) -> None:
    """Take over a roster, key and share. Retire the earlier ones, and destroy the earlier share."""
    from flower_secure.trust.describe import describe_keyring
    from flower_secure.trust.identity import unlock_identity
    from flower_secure.trust.keyring import Keyring

    keyring = Keyring(folder)
    unlock = partial(unlock_identity, keyring.identity, passphrase_file, ask_passphrase)
    keyring.install(source, fingerprint, unlock)
    echo(describe_keyring(keyring))


@keys.command()
def retire(folder: Folder) -> None:
    """Leave the consortium: destroy the share, and retire the key and the roster."""
    from flower_secure.trust.describe import describe_keyring
    from flower_secure.trust.keyring import Keyring

    keyring = Keyring(folder)
    keyring.retire()
    echo(describe_keyring(keyring))


@keys.command()
def show(
    path: Annotated[Path, Argument(help="A card, identity, roster, key, share or folder of keys.")],
) -> None:
    """Show the public content and the fingerprint of a file. Nothing is unlocked."""
    from flower_secure.trust.describe import describe_path

    echo(describe_path(path))


@keys.command()
def check(path: Annotated[Path, Argument(help="The site's policy.")]) -> None:
    """Try a policy as a node would: unlock the identity, verify the share, read the journal."""
    from flower_secure.trust.describe import describe_policy
    from flower_secure.trust.journal import read_journal
    from flower_secure.trust.policy import load_policy

    policy = load_policy(path)
    policy.identity.sign(b"")
    holds_share = policy.key_share() is not None
    read_journal(policy.keyring.journal)
    echo(describe_policy(policy))
    echo("The identity unlocks" + (", and the share matches the key." if holds_share else "."))


def _deal(roster_path: Path, out: Path, epoch: int, threshold: int | None, key_bits: int) -> None:
    from flower_secure.trust.describe import describe
    from flower_secure.trust.documents import read
    from flower_secure.trust.keyring import hold_ceremony
    from flower_secure.trust.roster import Roster

    members = read(roster_path, Roster)
    echo(describe(hold_ceremony(members, out, epoch=epoch, threshold=threshold, key_bits=key_bits)))
    echo("Each party notes the key's fingerprint now, and needs it for `keys install`.")
