"""`site start`: the node of a site that has joined."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from flower_secure import __version__
from flower_secure.consortium.folders import SiteFolder, access_of, holding
from flower_secure.consortium.notes import LONGEST_TITLE, MOST_LISTED, SiteNote
from flower_secure.errors import FileError
from flower_secure.flower.uplink import Uplink
from flower_secure.trust.approval import all_approvals
from flower_secure.trust.documents import read
from flower_secure.trust.identity import AskPassphrase, find_passphrase, unlock_identity
from flower_secure.trust.journal import check_journal
from flower_secure.trust.policy import NODE_CONFIG_KEY, Policy
from flower_secure.trust.roster import Roster


def start(folder: SiteFolder, policy: Policy, ask: AskPassphrase) -> NoReturn:
    """Run the node until it is stopped."""
    from flower_secure.clients.node.supernode import Node
    from flower_secure.consortium.snapshots import snapshot_earlier_approvals

    with holding(folder.service_lock, f"the node of {folder.folder} is running already"):
        passphrase = find_passphrase(policy.passphrase_file, ask)
        unlock_identity(folder.identity, policy.passphrase_file, lambda: passphrase)
        check_journal(folder.journal)
        snapshot_earlier_approvals(policy)
        typed = None if policy.passphrase_file else os.fsencode(passphrase)
        Node(policy, {NODE_CONFIG_KEY: str(policy.path)}, typed).run(uplink_of(folder, policy))


def uplink_of(folder: SiteFolder, policy: Policy) -> Uplink:
    """Return the way to the SuperLink, with a note that follows the site's files."""

    def note() -> str:
        roster, approved = "", {}
        with suppress(FileError):  # The site's own status says which file is damaged.
            roster = read(folder.roster, Roster).fingerprint
            approvals = all_approvals(policy.approvals or folder.approvals)
            latest = [each.terms for each in approvals if not each.lacks_snapshot]
            approved = {each.job: each.title[:LONGEST_TITLE] for each in latest[-MOST_LISTED:]}
        fields = SiteNote(release=__version__, roster=roster, approved=approved).model_dump()
        return json.dumps(fields)  # A header takes ASCII only.

    access = access_of(policy.roster, folder.roster)
    return replace(Uplink.of(access.address, access.authority, folder.node_key), note=note)
