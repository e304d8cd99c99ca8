"""A hospital's commands: `flower-secure site`, and `bundle` and `supernode` for a node by hand."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Option, Typer, confirm, echo

from flower_secure.cli.consortium import Json, Systemd, show_status
from flower_secure.cli.options import (
    OneRowPerPatient,
    PassphraseFile,
    Pkcs11Module,
    Token,
    Witness,
    ask_passphrase,
    make_locker,
)
from flower_secure.errors import Refusal, SettingError
from flower_secure.setting_checks import require_choice, require_positive

if TYPE_CHECKING:
    from flower_secure.consortium.folders import SiteFolder
    from flower_secure.privacy.sum_noise import Mode
    from flower_secure.trust.policy import Policy

site = Typer(no_args_is_help=True, help="Take part in a consortium, as a hospital.")

Folder = Annotated[Path, Option("--dir", metavar="DIR", help="This hospital's folder.")]


@site.command()
def join(
    invitation: Annotated[Path, Argument(help="The coordinator's invitation.json.")],
    folder: Folder,
    name: Annotated[str, Option(help="This hospital's name in the roster.")],
    data: Annotated[Path, Option(metavar="FILE", help="This hospital's table, or its .sql query.")],
    epsilon_cap: Annotated[float, Option(help="The ε that all jobs together may ever spend.")],
    delta: Annotated[float, Option(help="The δ at which that ε is counted.")] = 1e-5,
    witness: Witness = None,
    passphrase_file: PassphraseFile = None,
    pkcs11_module: Pkcs11Module = None,
    token: Token = None,
) -> None:
    """Make this hospital's keys, ledger and policy, and a card for the coordinator."""
    from flower_secure.consortium import joining

    locker, budget = make_locker(passphrase_file, pkcs11_module, token), (epsilon_cap, delta)
    joined = joining.join(invitation, folder, name, data, budget, locker, passphrase_file, witness)
    card = joined.card
    echo(f"Send {folder / 'card.json'} to the coordinator. All else in {folder} stays here.")
    echo(f"The roster will list it as: {card.name}, card {card.fingerprint[:16]}")


@site.command()
def start(
    folder: Folder,
    roster: Annotated[
        Path | None, Option(metavar="FILE", help="The roster, the first time and when it changes.")
    ] = None,
    fingerprint: Annotated[
        str | None, Option(metavar="HEX", help="Its fingerprint, as the other hospitals have it.")
    ] = None,
    passphrase_file: PassphraseFile = None,
    proxy: Annotated[
        str | None,
        Option(
            metavar="URL",
            help="An HTTP proxy, or none. The policy keeps it.",
            show_default="as before, or HTTPS_PROXY",
        ),
    ] = None,
    systemd: Systemd = False,
) -> None:
    """Check the roster, and run this hospital's node."""
    from flower_secure.consortium import joining
    from flower_secure.consortium.folders import is_held
    from flower_secure.consortium.joining import name_passphrase_file, open_policy
    from flower_secure.consortium.wording import describe_members, systemd_unit

    own, lines = _open(folder), []
    if (roster is None) != (fingerprint is None):
        raise SettingError(
            "give --roster and --fingerprint together. The fingerprint is the line of 64 "
            "characters that the hospitals have compared"
        )
    if passphrase_file is not None:
        name_passphrase_file(own, passphrase_file)
    if roster is not None and joining.accept_roster(own, roster, str(fingerprint)):
        lines.append("The roster has changed, so every approval is void. The ledger is kept.")
    if (proxy or systemd) and (kept := joining.keep_proxy(own, proxy)):
        lines.append(f"From its next start, the node connects through the proxy {kept}.")
    policy = open_policy(own)
    lines += describe_members(policy.roster)
    lines.append("Check that you know each of them: an invented one could be the coordinator's.")
    lines.append(f"Compare with them, not with the coordinator: {policy.roster.fingerprint}")
    if systemd and policy.passphrase_file is None:
        lines.append("A service cannot be asked for the passphrase: give --passphrase-file too.")
    echo("\n".join(lines), err=systemd)
    if systemd:
        return echo(
            systemd_unit(
                f"flower-secure node of {policy.name}", ["site", "start", "--dir", own.folder]
            )
        )
    if roster is not None and is_held(own.service_lock):
        return echo("The node is running already, and uses this roster from now on.")
    _run_node(own, policy)


@site.command()
def approve(
    plan: Annotated[Path, Argument(help="A study's or a training's plan, or an app's folder.")],
    folder: Folder,
    exact: Annotated[bool, Option("--exact", help="Consent to a job without noise.")] = False,
    yes: Annotated[bool, Option("--yes", help="Do not ask.")] = False,
    data_set: Annotated[
        str | None,
        Option(metavar="NAME", help="The policy's data set to use.", show_default="the first"),
    ] = None,
    data: Annotated[
        Path | None,
        Option(metavar="FILE", help="This job's table or query.", show_default="the data set's"),
    ] = None,
    one_row_per_patient: OneRowPerPatient = False,
    epsilon: Annotated[float | None, Option(help="For an app: the ε that it may spend.")] = None,
    noise: Annotated[
        str | None, Option(help="For an app: local or distributed.", show_default="local")
    ] = None,
    node_config: Annotated[
        str | None, Option(help="For an app: its own keys at this site.")
    ] = None,
    backbone: Annotated[
        Path | None, Option(metavar="DIR", help="For images: this site's copy of the backbone.")
    ] = None,
) -> None:
    """Show what a job reads, releases and costs, and agree to one execution of it."""
    from flower_secure.consortium.approving import Review
    from flower_secure.consortium.jobs.bundle import BundleJob
    from flower_secure.consortium.joining import log_refusal, open_policy
    from flower_secure.consortium.running import read_job
    from flower_secure.flower.fab import parse_config

    policy = open_policy(own := _open(folder))
    if isinstance(job := read_job(plan, policy.roster), BundleJob):
        if exact and (epsilon, noise) != (None, None):
            raise SettingError("--exact", exact, "left out with --epsilon or --noise")
        if not exact and epsilon is None:
            raise SettingError("an app needs --epsilon, or --exact if it adds no noise")
        if not exact:
            require_positive("--epsilon", cast(float, epsilon))
        require_choice("--noise", noise := noise or "local", ("local", "distributed"))
        keys = parse_config("--node-config", node_config or "")
        assert policy.dp is not None
        job.allow(epsilon, cast("Mode", noise), keys, policy.dp)
    else:
        for flag, value in {
            "--epsilon": epsilon,
            "--noise": noise,
            "--node-config": node_config,
        }.items():
            if value is not None:
                raise SettingError(flag, value, "left out, since a plan has its settings")
    job.use_backbone(backbone)
    review = Review(own, policy, job, data, one_row_per_patient, data_set)
    echo("\n".join(review.lines))
    if job.terms.epsilon is None and not exact:
        log_refusal(own, "approve", "no-consent")
        raise Refusal("no-consent", "this study is exact. To consent to that, give --exact")
    if not yes:
        confirm("Approve one execution?", abort=True)
    if isinstance(job, BundleJob):
        job.require_importable()  # This runs its code, so the consent comes first.
    review.grant()
    echo("Approved, for one execution with these members and this data.")


@site.command()
def snapshot(
    data: Annotated[Path, Argument(help="This site's table, or its .sql query.")],
    schema: Annotated[Path, Option(metavar="FILE", help="The schema that the node config names.")],
    out: Annotated[Path, Option(metavar="FILE", help="A new file, for the node config's data.")],
) -> None:
    """Read and check a table for the packaged app, at a site that is in no consortium."""
    from flower_secure.consortium.snapshots import snapshot_table

    echo("\n".join(snapshot_table(data, schema, out)))


@site.command()
def withdraw(
    job: Annotated[str, Argument(help="The job's hash, as `site status` shows it.")], folder: Folder
) -> None:
    """Take an approval back, and remove its snapshot. The node declines the job's next message."""
    from flower_secure.consortium import approving
    from flower_secure.consortium.joining import open_policy

    echo(f"Withdrawn: {approving.withdraw(open_policy(_open(folder)), job)!r}")


@site.command()
def repair(
    folder: Folder,
    whole_cap: Annotated[
        bool, Option("--whole-cap", help="The witness was restored too, so do not go by it.")
    ] = False,
    yes: Annotated[bool, Option("--yes", help="Do not ask.")] = False,
) -> None:
    """After a restore, charge what may have been spent since the backup, and void all approvals."""
    from flower_secure.consortium.folders import holding
    from flower_secure.consortium.restoring import Repair

    own = _open(folder)
    with holding(own.service_lock, f"the node of {folder} is running: stop it first"):
        found = Repair(own, whole_cap=whole_cap)
        echo("\n".join(found.lines))
        if found.is_needed:
            if not yes:
                confirm("Repair? It cannot be undone.", abort=True)
            echo("\n".join(found.carry_out()))


@site.command()
def status(folder: Folder, as_json: Json = False) -> None:
    """Say who is connected, what is approved and spent, and what is wrong."""
    from flower_secure.consortium.status import of_site

    show_status(lambda: of_site(_open(folder)), as_json)


def _run_node(folder: "SiteFolder", policy: "Policy") -> None:
    from flower_secure.consortium.folders import holding
    from flower_secure.consortium.restoring import WitnessedNode
    from flower_secure.consortium.snapshots import snapshot_earlier_approvals
    from flower_secure.trust.identity import find_passphrase, unlock_identity

    with holding(folder.service_lock, f"the node of {folder.folder} is running already"):
        passphrase = find_passphrase(policy.passphrase_file, ask_passphrase)
        identity = unlock_identity(folder.identity, policy.passphrase_file, lambda: passphrase)
        snapshot_earlier_approvals(policy)
        typed = None if policy.passphrase_file else os.fsencode(passphrase)
        WitnessedNode(folder, policy, identity, typed).serve()


def _open(folder: Path) -> "SiteFolder":
    from flower_secure.consortium.folders import SiteFolder

    return SiteFolder.at(folder)


def bundle(app: Annotated[Path, Argument(help="The app's folder, as given to flwr run.")]) -> None:
    """Print an app's hash for a policy's approved-bundles, and list the files to review."""
    from flower_secure.flower.fab import Bundle

    built = Bundle.build(app)
    # Only the hash goes to standard output. Quoting keeps a name from hiding in control codes.
    echo(f"A site would run {built.client_app!r}. The hash covers these files:", err=True)
    echo("\n".join(f"  {name!r}" for name in built.files), err=True)
    echo(built.digest)


def supernode(
    superlink: Annotated[str, Option(help="The SuperLink, as HOST:PORT.")],
    root_certificates: Annotated[
        Path, Option(exists=True, dir_okay=False, help="The certificate of the SuperLink's CA.")
    ],
    auth_supernode_private_key: Annotated[
        Path, Option(exists=True, dir_okay=False, help="The key that the SuperLink has registered.")
    ],
    node_config: Annotated[
        str, Option(help='As for flower-supernode. It must set secure-policy="FILE".')
    ],
    port: Annotated[int, Option(min=1, max=65535, help="Unused: the node opens no port.")] = 9094,
) -> None:
    """Start a SuperNode that runs only the app bundles that the site's policy approves."""
    from flower_secure.clients.node.supernode import run_supernode

    run_supernode(superlink, root_certificates, auth_supernode_private_key, node_config)
