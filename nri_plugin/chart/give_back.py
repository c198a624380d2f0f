"""One node's part in the chart's removal."""

from __future__ import annotations

import logging
import shutil
import time

from nri_plugin.config.schema import Config
from nri_plugin.enforcement.release import exclusive_containers, release_all
from nri_plugin.errors import UserError
from nri_plugin.host.lock import try_lock
from nri_plugin.setup.ownership import has_service
from nri_plugin.wording import printable, some

_POLL_S = 0.5

log = logging.getLogger(__name__)


def require_drained(config: Config) -> None:
    """Raise UserError if containers have exclusive CPUs from the chart's daemon."""
    if not has_service(config.host) and (holders := exclusive_containers(config)):
        names = some(map(printable, holders))
        raise UserError(f"these containers have exclusive CPUs: {names}")


def give_back(config: Config, *, force: bool) -> None:
    """Wait for the daemon's pod to go. Then undo every setting, and remove our directories."""
    if has_service(config.host):
        log.info("this node is the service's, and stays as it is")
        return
    log.info("waiting for the daemon's pod to go")
    # The supervisor locks stateDir, also while its daemon is down. The daemon locks runDir.
    directories = config.state_dir, config.run_dir
    for directory in directories:
        while not try_lock(directory):
            time.sleep(_POLL_S)
    if not force:
        require_drained(config)
    for sentence in release_all(config):
        log.info("%s", sentence)
    for directory in directories:
        shutil.rmtree(directory)
        log.info("removed %s", config.host.theirs(directory))
