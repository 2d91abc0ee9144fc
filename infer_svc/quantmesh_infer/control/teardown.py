"""Removes a whole mesh from a Ray cluster, which goes on running."""

from collections.abc import Sequence

from quantmesh_infer.control.ray import cluster, placement, records


def remove_mesh(services: Sequence[str]) -> None:
    """Ends the named services first, since they would start the other actors again."""
    cluster.kill_actors(services)
    cluster.kill_actors(cluster.actor_names(""))
    for replica in placement.reserved_replicas():
        placement.release(replica)
    records.delete_all()
