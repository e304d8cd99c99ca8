"""A site's rules, gathered from its code, its node config and its policy file."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import Context, UserConfig

from flower_secure.errors import Refusal, SettingError
from flower_secure.flower import envelope
from flower_secure.flower.home import audit_folder, run_folder
from flower_secure.sums.rules import SiteRules
from flower_secure.trust.audit.dataset import KEY_FILE
from flower_secure.trust.audit.site_log import SiteLog

if TYPE_CHECKING:
    from flower_secure.trust.policy import Policy

_POLICY, _AUDIT_LOG = "secure-policy", "secure-audit-log"
_KEYS = (
    _POLICY,
    _AUDIT_LOG,
    "secure-allow",
    "secure-min-sites",
    "dp-ledger",
    "dp-dataset",
    "dp-epsilon-cap",
    "dp-delta",
    "dp-unit",
    "dp-colluders",
    "dp-trust-coordinator",
)


@dataclass(frozen=True)
class ModRules:
    """`node_config` is the node's own, with the policy's DP settings added."""

    site: SiteRules
    allowed: Collection[str]
    node_config: UserConfig
    audit: SiteLog
    policy: "Policy | None" = None

    def check_weight_key(self, name: str) -> None:
        """The weight is summed too, so the coordinator must not pass any metric off as it."""
        if self.policy is not None and name not in (envelope.Keys.weight, *self.policy.metrics):
            raise Refusal("not-allowed", f"the policy's metrics do not list the weight, {name!r}")


def read_rules(context: Context, allow: Collection[str], min_sites: int) -> ModRules:
    """Read them anew. A policy that is named but cannot be read is an error, never a fallback."""
    config = context.node_config
    _check_spelling(config)
    if _POLICY not in config:
        listed = {name.strip() for name in str(config.get("secure-allow", "")).split(",")} - {""}
        site = SiteRules.from_node_config(config, min_sites)
        return ModRules(site, {*allow, *listed}, config, unsigned_log(context))
    # A deployed site is a new process for each message, so the open level skips this import.
    from flower_secure.trust.policy import load_policy

    policy = load_policy(Path(str(config[_POLICY])))
    for name, value in policy.node_config.items():
        if config.get(name, value) != value:
            raise SettingError(
                name, config[name], f"left out, since the policy sets it to {value!r}"
            )
    config = {**config, **policy.node_config}
    site = replace(
        SiteRules.from_node_config(config, max(min_sites, policy.min_sites)),
        pin=policy.pin(envelope.config_digest(dict(context.run_config))),
        metrics={*policy.metrics, *([envelope.LOSS] if "loss" in policy.metrics else [])},
    )
    key = policy.keyring.folder / KEY_FILE
    audit = SiteLog(policy.audit_log, True, key, context.run_id, context.node_id, site.pin)
    return ModRules(site, policy.allow, config, audit, policy)


def _check_spelling(config: UserConfig) -> None:
    """A rule whose key is misspelt must not pass for no rule. Other keys are the app's own."""
    for name in config.keys() - _KEYS:
        for meant in difflib.get_close_matches(name.lower().replace("_", "-"), _KEYS, 1, 0.85):
            raise SettingError("a key of the node config", name, f"spelt {meant!r}")


def unsigned_log(context: Context) -> SiteLog:
    """Return the log of the open level. It also takes a refusal that cannot be signed."""
    run, node = context.run_id, context.node_id
    if _AUDIT_LOG not in context.node_config:
        # Thousands of simulated sites write here, so no line waits for the disk.
        path = run_folder(run) / f"site-{node}.jsonl"
        return SiteLog(path, False, audit_folder() / KEY_FILE, run, node)
    if not (path := Path(str(context.node_config[_AUDIT_LOG]))).is_absolute():
        raise SettingError(_AUDIT_LOG, str(path), "an absolute path")
    return SiteLog(path, True, path.with_name(KEY_FILE), run, node)
