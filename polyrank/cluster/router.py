"""The routing policy, as Ray Serve's request router. A call's first argument is its `Hint`."""

from collections import Counter
from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from polyrank.cluster.policy import POLICIES, Hint


class Router(RequestRouter):
    def initialize_state(self, **settings: Any) -> None:
        self._policy = POLICIES[settings["routing"]]()
        self._promised: Counter[str] = Counter()  # chosen, but not yet in Ray's counts

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Ray falls back on the others if the choice is full or does not answer."""
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        hint: Hint = pending_request.args[0]
        replicas = {name: each for each in candidate_replicas if (name := each.replica_id.unique_id) not in hint.avoid}
        if not replicas:
            return []
        known = self.replica_queue_len_cache.get  # as the replicas report them, so other gateways' requests count
        loads = {name: (known(each.replica_id) or 0) + self._promised[name] for name, each in replicas.items()}
        self._promised[chosen := self._policy.choose(hint.keys, loads)] += 1
        pending_request.future.add_done_callback(lambda _: self._keep_promise(chosen))
        return [[replicas.pop(chosen)], list(replicas.values())]

    def _keep_promise(self, replica: str) -> None:
        self._promised -= Counter([replica])
