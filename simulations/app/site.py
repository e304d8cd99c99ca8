"""The site's half of the Flower app. Its node config says if it is a real site or a virtual one."""

from dataclasses import replace
from typing import cast

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from flower_secure.errors import Refusal
from flower_secure.simulations.app import virtual_site
from flower_secure.simulations.app.settings import SITES_KEY, Settings, names_study
from flower_secure.simulations.models.problem import ENCODING_KEY

app = ClientApp(mods=[virtual_site.site_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    # Loading torch takes seconds. The coordinator's process and the other exchanges skip it.
    from flower_secure.simulations.app.site_training import train_round

    settings = Settings.from_run_config(context.run_config)
    if settings.noise == "off" and not virtual_site.was_virtual(context):
        raise Refusal("noise-required", "only a virtual site trains without noise")
    if "data" in context.node_config:
        from flower_secure.simulations.app.own_site import load_own

        config = message.content.config_records["config"]
        settings = replace(settings, sites=cast(int, config.get(SITES_KEY)))
        own = load_own(context.node_config, settings, config.get(ENCODING_KEY))
        return train_round(message, context, *own, settings)
    if settings.is_deployment or not set(context.node_config) >= virtual_site.PARTITION_KEYS:
        raise Refusal("no-data", "the node config needs data and schema, or a simulation's keys")
    settings = replace(settings, sites=int(context.node_config["num-partitions"]))
    patients, problem = virtual_site.load_part(message, context, settings)
    return train_round(message, context, patients, problem.model, problem.recipe, settings)


@app.query()
def query(message: Message, context: Context) -> Message:
    from flower_secure.simulations.app.study import answer_study

    if not (names_study(context.run_config) and virtual_site.was_virtual(context)):
        raise Refusal("not-approved", "only a virtual site answers a plan that a run config names")
    return answer_study(message, context)
