"""The ClientApp that run configs name. It hands a real site to `training.client_app`."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from flower_secure.training import client_app
from flower_secure.training.choices import PARTITION_KEYS


class _ByNodeConfig(ClientApp):
    def __call__(self, message: Message, context: Context) -> Message:
        if "data" in context.node_config or not set(context.node_config) >= PARTITION_KEYS:
            return client_app.app(message, context)
        from flower_secure.simulations import virtual_site

        return virtual_site.app(message, context)


app = _ByNodeConfig()
