"""The usual way to move the shared pool, for comparison: update every container in a reply.

Runs in the guest. For each container created, it prints how many others it updated, and the
seconds from its reply to the runtime's next event.
"""

import asyncio
import itertools
import time
from pathlib import Path

from nri_plugin.allocation.settings import Setting, Update
from nri_plugin.nri import messages
from nri_plugin.nri.session import Session
from nri_plugin.topology.cpuset import CpuSet


class Updater:
    def __init__(self):
        self._running, self._replied = [], 0.0
        self._pools = itertools.cycle([CpuSet.parse("0-13"), CpuSet.parse("0-11")])

    def configure(self, request):
        pass

    async def synchronize(self, sandboxes, containers):
        self._running = [each.id for each in containers]
        print("synchronized", flush=True)
        return b""

    async def handle(self, name, event):
        if name == "CreateContainer":
            pool = Setting(next(self._pools))
            self._replied = time.monotonic()
            return messages.creation_reply(
                Setting(), None, [Update(x, pool) for x in self._running]
            )
        if self._replied:
            print("updated", len(self._running), time.monotonic() - self._replied, flush=True)
            self._replied = 0.0
        return b""

    def disconnected(self):
        self._running = []


if __name__ == "__main__":
    asyncio.run(Session(Path("/var/run/nri/nri.sock"), Updater(), lambda *_: None).run())
