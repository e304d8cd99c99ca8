"""The app of a site that trains on its own data. Its node config names all that it loads.

The rows come from a snapshot, which was read and checked in private, so no row causes a refusal.
"""

from dataclasses import replace
from pathlib import Path
from typing import cast

from flwr.app import Context, Message, UserConfig
from flwr.clientapp import ClientApp

from flower_secure.clients import secure_mod
from flower_secure.clients.mod_rules import APPROVAL
from flower_secure.errors import FileError, Refusal, SettingError
from flower_secure.sums import handoff
from flower_secure.tables.features import encode
from flower_secure.tables.patients import Patients
from flower_secure.tables.schema import load_schema, require_reviewed
from flower_secure.tables.snapshot import load_features, load_table
from flower_secure.training.choices import MODELS, SITES_KEY, split_values
from flower_secure.training.head import Head, head_recipe
from flower_secure.training.problem import ENCODING_KEY, Classifier, Recipe
from flower_secure.training.settings import Settings
from flower_secure.training.tables import encoding_digest, table_training

app = ClientApp(mods=[secure_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    # Loading torch takes seconds, which the other exchanges are spared.
    from flower_secure.training.site_training import train_round

    settings = Settings.from_run_config(context.run_config)
    if settings.noise == "off":
        raise Refusal("noise-required", "only a virtual site trains without noise")
    if "data" not in context.node_config:
        raise Refusal("no-data", "the node config needs data and schema, or a simulation's keys")
    config = message.content.config_records["config"]
    settings = replace(settings, sites=cast(int, config.get(SITES_KEY)))
    own = load_own(context.node_config, settings, config.get(ENCODING_KEY))
    return train_round(message, context, *own, settings)


@app.query()
def query(message: Message, context: Context) -> Message:
    raise Refusal("not-approved", "only a virtual site answers a plan that a run config names")


def load_own(
    node_config: UserConfig, settings: Settings, encoding: object
) -> tuple[Patients, Classifier, Recipe]:
    """Give what the site trains, or raise Refusal, of which only the code leaves the site.

    `settings` and `encoding`, the digest of a schema, are the coordinator's.
    """
    # With a ledger, the mod hides why an app without DPClient failed. This one has no other way
    # to train, and none of these refusals depends on the weights that were sent.
    if offer := handoff.current():
        offer.has_dp_client = True
    # Otherwise the run config's ε would be the only limit.
    if offer is None or offer.gate.rules.ledger is None:
        raise Refusal("no-ledger", "a site with its own data needs dp-ledger, or a policy with DP")
    if not settings.is_deployment:
        raise Refusal("no-data", "this site joins only a run on its own data, with data left unset")
    try:
        data = _path(node_config, "data")
        if (approval := APPROVAL.get()) is not None:
            approval.require_snapshot(data)
        if settings.has_backbone:
            return _load_features(data, settings, encoding)
        return _load_table(data, node_config, settings, encoding)
    except (FileError, SettingError) as error:
        raise Refusal("no-data", str(error)) from None


def _load_table(
    data: Path, node_config: UserConfig, settings: Settings, encoding: object
) -> tuple[Patients, Classifier, Recipe]:
    """Take every row, however few: a refusal would tell the coordinator how many there are."""
    if settings.model not in (*MODELS, node_config.get("model")):
        raise Refusal("not-allowed", f"the node config does not name the model {settings.model!r}")
    schema = load_schema(schema_file := _path(node_config, "schema"))
    require_reviewed(schema, schema_file)
    if encoding_digest(schema) != encoding:
        detail = f"{schema_file} and the coordinator's schema differ in features or roles"
        raise Refusal("schema-mismatch", detail)
    model, recipe = table_training(settings, schema)
    return encode(load_table(data, schema)), model, recipe


def _load_features(
    data: Path, settings: Settings, encoding: object
) -> tuple[Patients, Classifier, Recipe]:
    """`site approve` has computed them. The run config's backbone is never opened."""
    patients, own = load_features(data)
    if own != encoding:
        raise Refusal(
            "schema-mismatch", "this site's backbone or classes are not the coordinator's"
        )
    head = Head.for_classes(patients.features.shape[1], len(split_values(settings.classes)))
    return patients, head, head_recipe(settings)


def _path(node_config: UserConfig, key: str) -> Path:
    value = node_config.get(key)
    if not (isinstance(value, str) and Path(value).is_absolute()):
        raise SettingError(key, value, "an absolute path in the node config")
    return Path(value)
