"""A site."""

from flwr.app import Context
from flwr.client import Client
from flwr.clientapp import ClientApp

from flower_secure.clients import DPClient, secure_mod
from notes.task import CLIPPING_NORM, SAMPLE_RATE, Classifier, load_texts


def client_fn(context: Context) -> Client:
    config = context.run_config
    tokens, labels, patients = load_texts(config, int(context.node_config["partition-id"]))
    return DPClient(
        Classifier(config),
        tokens,
        labels,
        patients=patients,
        context=context,
        epsilon=float(config["epsilon"]),
        rounds=int(config["rounds"]),
        noise="distributed",
        sample_rate=SAMPLE_RATE,
        clipping_norm=CLIPPING_NORM,
        trainable_only=True,
    ).to_client()


app = ClientApp(client_fn=client_fn, mods=[secure_mod])
