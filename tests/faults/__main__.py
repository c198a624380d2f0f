"""A seeded fault run against the real daemon: `python -m tests.faults [EVENTS] [SEED]`.

Pods come, go, crash and are resized while the daemon is killed and disconnected, events are lost,
late or repeated, updates fail, the store is damaged, the disk fills, the clock steps and the node
reboots. The cgroups are checked after every step. An odd seed has static memory.
"""

import sys

from tests.faults.run import fault_run

events, seed = [*map(int, sys.argv[1:]), *(100_000, 1)[len(sys.argv) - 1 :]]
run = fault_run(events, seed)
print(dict(run.counts))
last_quarter = run.anonymous_mib[-len(run.anonymous_mib) // 4 :]
print(f"anonymous in the last quarter: {min(last_quarter):.1f} to {max(last_quarter):.1f} MiB")
assert max(last_quarter) - min(last_quarter) < 1
