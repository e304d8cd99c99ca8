"""A site's rules, gathered from its code, its node config and its policy file."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from flwr.app import Context, UserConfig

from flower_secure.errors import Refusal
from flower_secure.records import envelope
from flower_secure.rounds.site_rules import SiteRules

if TYPE_CHECKING:
    from flower_secure.trust.policy import Policy


@dataclass(frozen=True)
class ModRules:
    """`node_config` is the node's own, with the policy's DP settings laid over it."""

    site: SiteRules
    allowed: Collection[str]
    node_config: UserConfig
    policy: "Policy | None" = None

    def check_weight_key(self, name: str) -> None:
        """The weight is summed too, so the coordinator must not pass any metric off as it."""
        if self.policy is not None and name not in (envelope.Keys.weight, *self.policy.metrics):
            raise Refusal("not-allowed", f"the policy's metrics do not list the weight, {name!r}")


def read_rules(context: Context, allow: Collection[str], min_sites: int) -> ModRules:
    """Read them anew. A policy that is named but cannot be read is an error, never a fallback."""
    config = context.node_config
    if "secure-policy" not in config:
        listed = {name.strip() for name in str(config.get("secure-allow", "")).split(",")} - {""}
        return ModRules(SiteRules.from_node_config(config, min_sites), {*allow, *listed}, config)
    # A deployed site is a new process for each message, so the open level skips this import.
    from flower_secure.trust.policy import load_policy

    policy = load_policy(Path(str(config["secure-policy"])))
    config = {**config, **policy.node_config}
    site = replace(
        SiteRules.from_node_config(config, max(min_sites, policy.min_sites)),
        pin=policy.pin(envelope.config_digest(dict(context.run_config))),
        metrics={*policy.metrics, *([envelope.LOSS] if "loss" in policy.metrics else [])},
    )
    return ModRules(site, policy.allow, config, policy)
