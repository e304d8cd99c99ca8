"""The codes of Flower's error replies, which it has in no public module."""

from flwr.common.constant import ErrorCode

__all__ = ["ErrorCode"]
