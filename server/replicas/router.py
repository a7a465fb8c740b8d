"""Puts `Affinity` behind Serve's router interface. Serve takes the first replica in our order that has room."""

from __future__ import annotations

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from thinkgate.server.replicas.affinity import Affinity, RoutingKey


class AffinityRouter(RequestRouter):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._affinity = Affinity()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        # A replica that is restarting its engine would only answer 503, so it is the last resort.
        ready = [replica for replica in candidate_replicas if replica.routing_stats.get("ready", True)]
        replicas = {replica.replica_id.unique_id: replica for replica in ready or candidate_replicas}
        loads = {name: self.replica_queue_len_cache.get(r.replica_id) or 0 for name, r in replicas.items()}
        if pending_request is not None:
            # Without this, Serve asks again at once, and for ever, while every replica is full.
            pending_request.routing_context.should_backoff = True
        return [[replicas[name]] for name in self._affinity.rank(_routing_key(pending_request), loads)]

    def on_request_routed(self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any) -> None:
        self._affinity.record(_routing_key(pending_request), replica_id.unique_id)

    def update_replicas(self, replicas: list[RunningReplica]) -> None:
        super().update_replicas(replicas)
        self._affinity.keep_only({replica.replica_id.unique_id for replica in replicas})


def _routing_key(request: PendingRequest | None) -> RoutingKey:
    return next(
        (value for value in (request.args if request else ()) if isinstance(value, RoutingKey)), RoutingKey()
    )
