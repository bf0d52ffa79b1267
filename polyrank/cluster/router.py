"""Runs the routing policy as Ray Serve's request router. Every call to a replica passes a `Hint` first."""

from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from polyrank.cluster.policy import POLICIES, Hint


class Router(RequestRouter):
    def initialize_state(self, **settings: Any) -> None:
        self._policy = POLICIES[settings["routing"]]()
        self._pending: Counter[str] = Counter()  # requests routed to each replica but not yet in Ray's counts

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Returns the chosen replica, then the others, which Ray falls back on if it is full or does not answer."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        hint: Hint = pending_request.args[0]
        by_name = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        replicas = {name: replica for name, replica in by_name.items() if name not in hint.avoid}
        if not replicas:
            return []
        # The replicas report these lengths themselves, so they include other gateways' requests.
        queue_length = self.replica_queue_len_cache.get
        loads = {
            name: (queue_length(replica.replica_id) or 0) + self._pending[name] for name, replica in replicas.items()
        }
        chosen = self._policy.choose(hint.keys, loads)
        self._pending[chosen] += 1
        pending_request.future.add_done_callback(lambda _: self._release(chosen))
        return [[replicas.pop(chosen)], list(replicas.values())]

    def _release(self, replica: str) -> None:
        self._pending -= Counter([replica])
