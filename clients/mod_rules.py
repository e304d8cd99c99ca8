"""A site's rules, gathered from its code, its node config and its policy file."""

import difflib
from collections.abc import Collection
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import Context, UserConfig

from flower_secure.errors import Refusal, SettingError
from flower_secure.flower import envelope
from flower_secure.flower.runtime import audit_folder, run_folder
from flower_secure.privacy.witness import carry_over
from flower_secure.protocol.link import UNAPPROVED_JOB
from flower_secure.sums.rules import DPTable, SecureKeys, SiteRules
from flower_secure.trust.audit.writing import FINGERPRINT_KEY_FILE, SiteLog

if TYPE_CHECKING:
    from flower_secure.trust.approval import Approval
    from flower_secure.trust.policy import Policy

RUNNING_BUNDLE = ContextVar("bundle", default=b"")
"""The hash of the app's bundle, where the site's own worker loaded it. Flower's does not tell."""
APPROVAL: "ContextVar[Approval | None]" = ContextVar("approval", default=None)
"""What the site's own worker found for the running job, if the policy names approvals."""

_POLICY, _AUDIT_LOG, _WITNESS = "secure-policy", "secure-audit-log", "dp-witness"
_KEYS = (_POLICY, _AUDIT_LOG, _WITNESS, *SecureKeys.node_keys(), *DPTable.node_keys())


@dataclass(frozen=True)
class ModRules:
    """The engine's rules, and what only the mod needs."""

    site: SiteRules
    audit: SiteLog
    policy: "Policy | None" = None

    def require_approval(self) -> None:
        """Refuse where the policy demands an approval, and no worker of ours has found one."""
        if self.policy is not None and self.policy.approvals and APPROVAL.get() is None:
            raise Refusal(
                UNAPPROVED_JOB, "a policy with approvals needs `flower-secure site start`"
            )

    def check_weight_key(self, name: str) -> None:
        """The weight is summed too, so the coordinator must not pass any metric off as it."""
        if self.policy is not None and name not in (envelope.Keys.weight, *self.policy.metrics):
            raise Refusal("not-allowed", f"the policy's metrics do not list the weight, {name!r}")


def read_rules(context: Context, allow: Collection[str] = (), min_sites: int = 2) -> ModRules:
    """Read them anew. A policy that is named but cannot be read is an error, never a fallback."""
    config = context.node_config
    _check_spelling(config)
    if _POLICY not in config:
        site = SiteRules.from_node_config(config)
        site = replace(site, min_sites=max(min_sites, site.min_sites), allow={*allow, *site.allow})
        audit = unsigned_log(context)
        return ModRules(_witnessed(site, config, audit.fingerprint_key.parent), audit)
    # A deployed site is a new process for each message, so the open level skips this import.
    from flower_secure.trust.policy import load_policy

    policy = load_policy(Path(str(config[_POLICY])))
    approval = APPROVAL.get()
    site = policy.rules(config, "" if approval is None else approval.data_set)
    site = replace(
        site,
        min_sites=max(min_sites, site.min_sites),
        pin=policy.pin(envelope.config_digest(dict(context.run_config)), RUNNING_BUNDLE.get()),
        metrics={*policy.metrics, *([envelope.LOSS] if "loss" in policy.metrics else [])},
    )
    if approval is not None:
        site = approval.narrow(site)
    key = policy.keyring.folder / FINGERPRINT_KEY_FILE
    audit = SiteLog(policy.audit_log, True, key, context.run_id, context.node_id, site.pin)
    return ModRules(_witnessed(site, config, policy.audit_log.parent, policy), audit, policy)


def _witnessed(
    site: SiteRules, config: UserConfig, logs: Path, policy: "Policy | None" = None
) -> SiteRules:
    """Give the ledger its witness. By default no copy of the ledger's folder holds that too."""
    if (ledger := site.ledger) is None:
        return site
    if policy is not None and policy.witness is not None:
        place = policy.witness_of(ledger.path)
    elif _WITNESS in config:
        if not (place := Path(str(config[_WITNESS]))).is_absolute():
            raise SettingError(_WITNESS, str(place), "an absolute path")
    elif ledger.path.is_relative_to(place := logs.absolute()):
        place = carry_over(place, audit_folder().absolute(), ledger.path)
    return replace(site, ledger=replace(ledger, witness=place))


def _check_spelling(config: UserConfig) -> None:
    """A rule whose key is misspelt must not pass for no rule. Other keys are the app's own."""
    for name in config.keys() - {*_KEYS}:
        for meant in difflib.get_close_matches(name.lower().replace("_", "-"), _KEYS, 1, 0.85):
            raise SettingError("a key of the node config", name, f"spelt {meant!r}")


def unsigned_log(context: Context) -> SiteLog:
    """Return the log of the open level. It also takes a refusal that cannot be signed."""
    run, node = context.run_id, context.node_id
    if _AUDIT_LOG not in context.node_config:
        # Thousands of simulated sites write here, so no line waits for the disk.
        path = run_folder(run) / f"site-{node}.jsonl"
        return SiteLog(path, False, audit_folder() / FINGERPRINT_KEY_FILE, run, node)
    if not (path := Path(str(context.node_config[_AUDIT_LOG]))).is_absolute():
        raise SettingError(_AUDIT_LOG, str(path), "an absolute path")
    return SiteLog(path, True, path.with_name(FINGERPRINT_KEY_FILE), run, node)
