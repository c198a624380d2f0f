"""What `noise` has to know of a container before it measures its CPUs."""

from __future__ import annotations

from nri_plugin.allocation.annotations import OF_HOST
from nri_plugin.allocation.container_options import is_allowed
from nri_plugin.control.lookup import look_up, require_active
from nri_plugin.control.rows import Report, container_row
from nri_plugin.enforcement.partitions import partitions_supported
from nri_plugin.engine.engine import Engine
from nri_plugin.engine.snapshot import ContainerView
from nri_plugin.errors import UserError
from nri_plugin.wording import printable


def circumstances(engine: Engine, subject: str) -> Report:
    require_active(engine.mode)
    books, rules = engine.books, engine.books.rules
    container, refusal, hold, not_found = look_up(books, subject)
    if not (container or refusal or hold):
        raise not_found
    if not (container and container.grant.cpus):
        state = "runs in the shared pool" if container else "is not running"
        raise UserError(
            f"{printable(subject)} {state}, so it has no CPUs of its own to measure; "
            "`nri-cpuset explain` says why"
        )
    pod, options = container.pod.spec, container.pod_options
    return container_row(rules.machine, ContainerView.of(books, container), books.pool) | {
        "cgroup": container.spec.cgroup,
        "pods": {
            each.spec.cgroup: f"{each.spec.namespace}/{each.spec.name}"
            for each in books.pods.values()
        },
        "siblings": [each.spec.cgroup for each in container.pod.containers.values()],
        "quiet": options.quiet,
        "own_interrupts": options.own_interrupts,
        "load_balancing": options.load_balancing,
        "allowed": [name for name in OF_HOST if is_allowed(name, pod.namespace, rules)],
        "isolation": engine.snapshot().isolation,
        "partitions": partitions_supported(engine.config.host_root),
        "isolated": str(rules.isolated),
    }
