"""What the daemon costs on a node with real systemd and a real kernel, beside kubelet's own policy.

usage: python -m tests.lab.bench [burst] [pool] [starts] [busy] [switches] [installs]

It uses the running guest, or boots one, and discards it at the end. The figures come from an
emulator, so only their ratios mean anything.
"""

import re
import sys
import time
from contextlib import contextmanager
from statistics import median

from tests.lab import product
from tests.lab.chart import charted
from tests.lab.guest import eventually, is_running, lab
from tests.lab.node import CONFIG, FORGET_POLICY, KUBELET_CONFIG, OUR_CGROUP, Node
from tests.lab.pods import IDLE, SPIN, container, manifest
from tests.lab.switches import start_busy_daemons, threads_of, traced

STARTS = 5
TRACE_S = 15
OVERLAP_LIMIT_S = 40
REPLIES = ("RunPodSandbox", "CreateContainer", "StartContainer", "PostStartContainer")
IN_POOL = 40
BURST, BURSTS = 10, 4
CATCH_UP_S = 3
"""By then the daemon has told systemd of the last pod's exit."""


def shared_pods(numbers):
    """One in five is Guaranteed."""
    return [manifest(f"shared-{n}", "50m" if n % 5 == 0 else None) for n in numbers]


def reply_totals(node):
    """For each reply of a start, how many there have been and their seconds in all."""
    counts, sums = (
        {has["method"]: value for has, value in node.samples(f"request_duration_seconds_{part}")}
        for part in ("count", "sum")
    )
    return {method: [counts.get(method, 0), sums.get(method, 0)] for method in REPLIES}


def reply_seconds(before, after, pods):
    """The mean of each reply between two `reply_totals`, in which time `pods` pods started."""
    means = {}
    for method in REPLIES:
        count, seconds = (new - old for old, new in zip(before[method], after[method], strict=True))
        assert count >= pods, f"{count:g} replies to {method} were counted for {pods} pods"
        means[method] = seconds / count
    return means


def describe_replies(samples):
    return ", ".join(
        f"{method} {median(each[method] for each in samples) * 1000:.1f} ms" for method in REPLIES
    )


def watch_script(pid, proc="/proc", limit_s=OVERLAP_LIMIT_S):
    """Shell commands that wait until `pid` is allowed none of the shell's own CPUs.

    They print the uptimes before and after, and `apart`, or `overlapping` if it never was. Looking
    uses only builtins, so that it takes no time. A mask's last word covers all of the lab's CPUs.
    """
    return f"""read began _ <{proc}/uptime; now=$began
        mask() {{
            while read key value; do
                [ "$key" = Cpus_allowed: ] && mask=0x${{value##*,}} && return
            done <{proc}/$1/status; false
        }}
        apart() {{ mask self && own=$mask && mask {pid} && [ $((own & mask)) = 0 ]; }}
        verdict=apart
        until apart; do
            [ $((${{now%.*}} - ${{began%.*}})) -ge {limit_s} ] && verdict=overlapping && break
            sleep 0.2; read now _ <{proc}/uptime
        done
        echo times $began $now $verdict"""


def watched_times(output):
    """The two uptimes that `watch_script` printed."""
    began, left, verdict = re.search(r"times (\S+) (\S+) (\S+)", output).groups()
    assert verdict == "apart", "the neighbour never left the measured container's CPUs"
    return float(began), float(left)


def start_one(node, neighbour):
    """Seconds from creating an exclusive pod to its first command, and to its neighbour leaving."""
    pid = node.sh(f"sort -n {neighbour.scope()}/cgroup.procs | head -1")
    watch = f"{watch_script(pid)}; {IDLE}"
    app = container("app", 2, command=["sh", "-c", watch])
    eventually(lambda: len(neighbour.cpus()) == 16)
    created = float(node.sh("cat /proc/uptime").split()[0])
    (pod,) = node.run(manifest("measured", app=app, hostPID=True))
    began, left = watched_times(pod.logged("times"))
    # kubelet takes a deleted pod's CPUs back only once its containers are removed.
    node.kubectl("delete", "pod", "measured")
    node.delete(pod)
    return began - created, left - began


def measure(node, neighbour, label, *, ours):
    starts, overlaps, replies = [], [], []
    for _ in range(STARTS):
        before = reply_totals(node) if ours else None
        start, overlap = start_one(node, neighbour)
        starts.append(start)
        overlaps.append(overlap)
        if ours:
            replies.append(reply_seconds(before, reply_totals(node), 1))
    print(
        f"{label}: creation to running {median(starts):.2f} s ({min(starts):.2f} to "
        f"{max(starts):.2f}); neighbours stay {min(overlaps):.1f} to {max(overlaps):.1f} s"
        + (f"; our replies: {describe_replies(replies)}" if ours else "")
    )


@contextmanager
def static_policy(node):
    with node.tidily():
        node.undo.callback(node.sh, f"{FORGET_POLICY}; systemctl start nri-cpuset")
        static = 'cpuManagerPolicy: static\nreservedSystemCPUs: "0"'
        node.edit(KUBELET_CONFIG, "cpuManagerPolicy: none", static)
        node.sh(FORGET_POLICY)
        eventually(lambda: node.metric("standby") == 1)
        node.sh("systemctl stop nri-cpuset")
        yield


def with_static_policy(node, neighbour, label):
    with static_policy(node):
        start_one(node, neighbour)  # By its end, kubelet has given every container a cpuset.
        measure(node, neighbour, label, ours=False)


def with_updates_in_replies(node):
    """Return the seconds that the runtime takes to update every running container."""

    def output():
        return node.sh("journalctl --unit=lab-updater --output=cat")

    with node.tidily():
        node.sh("systemctl stop nri-cpuset")
        node.sh(f"systemd-run --unit=lab-updater {product.PYTHON} /share/clone/updating_plugin.py")
        node.undo.callback(node.sh, "systemctl stop lab-updater; systemctl start nri-cpuset")
        eventually(lambda: "synchronized" in output())
        node.run(manifest("updating", 2))
        count, seconds = re.search(r"updated (\d+) (\S+)", output()).groups()
        print(f"updating {count} containers through a reply: {float(seconds):.2f} s")
    node.connected()
    return float(seconds)


def with_every_cpu_busy(node):
    with node.tidily():
        node.neighbours()
        spin = f"for i in $(seq 16); do ({SPIN}) & done; trap exit TERM; wait"
        node.run(manifest("spinners", app=container("app", requests={"cpu": "8"}, then=spin)))
        node.sh("systemctl restart nri-cpuset")  # So that its figures are of this time alone.
        node.connected()
        report_service(node)
        before = reply_totals(node)
        pods = [node.run(manifest(f"busy-{n}", 1))[0] for n in range(3)]
        print(
            f"every CPU busy: {sum(len(pod.first_cpus()) == 1 for pod in pods)} of 3 pods pinned "
            f"from the start, {node.metric('connections_total') - 1:.0f} reconnections; "
            f"our replies: {describe_replies([reply_seconds(before, reply_totals(node), 3)])}"
        )
        report_slowest_replies(node)
        report_service(node)


def report_slowest_replies(node):
    within, counted = {}, {}
    for labels, count in node.samples("request_duration_seconds_bucket"):
        if count > counted.get(method := labels["method"], 0):
            within[method], counted[method] = labels["le"], count
    print("replies within (s):", ", ".join(f"{method} {le}" for method, le in within.items()))


def report_service(node):
    peak = int(node.sh(f"cat {OUR_CGROUP}/memory.peak")) / 2**20
    resident = node.sh(
        f"grep -E 'VmHWM|VmRSS|RssAnon' /proc/{node.service('MainPID')}/status | xargs"
    )
    throttled = node.sh(f"grep -E 'nr_periods|throttled' {OUR_CGROUP}/cpu.stat | xargs")
    print(f"the service: peak memory {peak:.0f} MiB with its page cache; {resident}; {throttled}")


def replies_of_a_start(node, label):
    """Return the median, over several exclusive pods, of the sum of all replies to its start."""
    replies = []
    for _ in range(STARTS):
        node.sh(f"sleep {CATCH_UP_S}")
        before = reply_totals(node)
        (pod,) = node.run(manifest("measured", 2))
        replies.append(reply_seconds(before, reply_totals(node), 1))
        assert len(pod.first_cpus()) == 2
        node.delete(pod)
    sums = [sum(each.values()) for each in replies]
    listed = ", ".join(f"{each * 1000:.0f}" for each in sums)
    print(f"all replies of a start {label}: {listed} ms; medians: {describe_replies(replies)}")
    return median(sums)


def bursts(node, label):
    """Return, for several tries, the seconds from creating many pods until the last runs."""
    node.delete(*node.run(manifest("warming-up")))  # kubelet may only just have started.
    first_command = (
        f"echo began $(cat /proc/uptime) $(grep Cpus_allowed_list /proc/self/status); {IDLE}"
    )
    app, times = container("app", 1, command=["sh", "-c", first_command]), []
    for number in range(BURSTS):
        created = float(node.sh("cat /proc/uptime").split()[0])
        pods = node.run(*(manifest(f"burst-{number}-{n}", app=app) for n in range(BURST)))
        said = [pod.logged("began").split() for pod in pods]
        assert all(words[4].isdigit() for words in said), f"not all were pinned: {said}"
        times.append(max(float(words[1]) for words in said) - created)
        # kubelet takes a deleted pod's CPUs back only once its containers are removed.
        node.kubectl("delete", "pod", *(pod.name for pod in pods))
        node.delete(*pods)
    print(f"{BURST} pods at once, {label}: {', '.join(f'{each:.1f}' for each in times)} s")
    return times


def report_target(what, value, most):
    print(f"{what}: {value:.3g}, at most {most}: {'pass' if value <= most else 'MISS'}", flush=True)


def burst(node):
    """Ours goes first and last, so that a guest that slows down favours neither policy."""
    ours, static = bursts(node, "nri-cpuset"), []
    with static_policy(node):
        for _ in range(2):
            static += bursts(node, "static policy")
    node.connected()
    ours += bursts(node, "nri-cpuset")
    report_service(node)
    report_target("a burst / under the static policy", median(ours) / median(static), 1.1)


def fill_pool(node):
    for first in range(0, IN_POOL, 10):
        node.run(*(manifest(f"in-pool-{n}", "50m") for n in range(first, first + 10)))


def with_a_full_pool(node):
    alone = replies_of_a_start(node, "alone")
    fill_pool(node)
    beside = replies_of_a_start(node, f"beside {IN_POOL} Guaranteed pods")
    report_target("a start's replies beside them / alone", beside / alone, 3)
    report_service(node)
    report_target("the same / updating them", beside / with_updates_in_replies(node), 1 / 50)


def starts(node):
    few = node.run(*shared_pods(range(5)))
    measure(node, few[1], "nri-cpuset, 5 shared pods", ours=True)
    with_static_policy(node, few[1], "static policy, 5 shared pods")

    node.drain()  # Their specs now have cpusets.
    node.connected()
    many = [pod for n in range(0, 40, 10) for pod in node.run(*shared_pods(range(n, n + 10)))]
    measure(node, many[1], "nri-cpuset, 40 shared pods", ours=True)
    report_service(node)
    with_static_policy(node, many[1], "static policy, 40 shared pods")
    with_updates_in_replies(node)


def count_switches(node, label):
    with node.tidily():
        start_busy_daemons(node)
        (pod,) = node.run(manifest("idle", 4))
        with traced(node, pod.cpus()) as seen:
            node.sh(f"sleep {TRACE_S}")
        own = threads_of(node, pod)
        count = sum(each.pid not in own for each in seen)
        print(f"{label}: {count} switches to other processes on 4 idle CPUs in {TRACE_S} s")


def switches(node):
    count_switches(node, "nri-cpuset")
    with static_policy(node):
        count_switches(node, "static policy")


def seconds_of(work, *arguments):
    began = time.monotonic()
    work(*arguments)
    return time.monotonic() - began


def time_installs(node, label):
    upgrade = seconds_of(product.install_package, node)
    node.sh("dpkg --purge nri-cpuset")
    first = seconds_of(product.install_package, node)
    with charted(node) as chart:
        chart.as_printed("helm uninstall")
        helm = seconds_of(chart.as_printed, "helm install")
    print(f"{label}: package {first:.1f} s, its upgrade {upgrade:.1f} s, chart {helm:.1f} s")


def installs(node):
    """Each returns once the daemon is ready. This leaves the package on the node."""
    product.install_package(node)
    time_installs(node, "installing on an empty node")
    fill_pool(node)
    time_installs(node, f"installing beside {IN_POOL} Guaranteed pods")


STAGES = {
    "burst": burst,
    "pool": with_a_full_pool,
    "starts": starts,
    "busy": with_every_cpu_busy,
    "switches": switches,
    "installs": installs,
}


def main():
    stages = [STAGES[name] for name in sys.argv[1:] or STAGES]
    node = Node()
    product.share_checkout()
    if not is_running():
        lab("up", "--k8s", f"--share={product.SHARE}")
    try:
        node.drain()
        product.install(node)
        config = node.sh(f"cat {CONFIG}")
        assert all(each in config for each in ("hostIsolation: slices", "kubeconfig:")), config
        for stage in stages:
            stage(node)
            node.drain()
            node.connected()
    finally:
        lab("down")


if __name__ == "__main__":
    main()
