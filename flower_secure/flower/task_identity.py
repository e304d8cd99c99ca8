"""Who a process is to Flower, which builds no message without knowing."""

from flwr.supercore.task_identity import TaskIdentity


def send_as(run: int, node: int) -> None:
    """Make this process's messages those of a node, where Flower's runtime did not start it."""
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, run, node
