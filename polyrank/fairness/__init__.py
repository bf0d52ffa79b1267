"""Weighted fair shares of work, of a cache and of a pool of threads."""

from polyrank.fairness.eviction import FairEviction
from polyrank.fairness.executor import FairExecutor
from polyrank.fairness.queues import FairQueues
from polyrank.fairness.share import ANYONE, Hits, Share

__all__ = ["ANYONE", "FairEviction", "FairExecutor", "FairQueues", "Hits", "Share"]
