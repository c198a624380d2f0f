import os
import signal

from hypothesis import HealthCheck, settings

# A shell's background jobs ignore Ctrl-C, and the commands that we interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# If the tests run in a pod, its cluster is none of their business.
os.environ.pop("KUBERNETES_SERVICE_HOST", None)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
