"""Made-up `proc` files, in the kernel's formats."""

from nri_plugin.noise.facts import Subject
from nri_plugin.topology.cpuset import CpuSet

cpus = CpuSet.parse
POD = "kubepods.slice/kubepods-pod1.slice"
OTHER_POD = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod2.slice"
APP = f"{POD}/cri-containerd-a.scope"
SUBJECT = Subject(
    cpus("2-3"), APP, "telco", {POD: "telco/upf", OTHER_POD: "default/web"}, [APP, f"{POD}/b.scope"]
)


def table(columns, rows):
    """`rows` has each key's counts by CPU, and its description."""
    lines = [" " * 11 + "".join(f"CPU{cpu:<8}" for cpu in columns)]
    for key, (counts, description) in rows.items():
        cells = "".join(f" {counts.get(cpu, 0):10}" for cpu in columns)
        lines.append(f"{key:>4}:{cells}   {description}")
    return "\n".join(lines) + "\n"


def thread_files(pid, name, allowed, cgroup="", *, thread=None, cpu=0, switches=(0, 0), **more):
    """Without a cgroup, it is a kernel thread."""
    stat = dict.fromkeys(range(3, 53), 0) | {
        3: more.get("state", "S"),
        9: 0x400100 if cgroup else 0x4208040,
        14: more.get("ticks", 0),
        39: cpu,
    }
    escaped = name.replace("\\", "\\\\").replace("\n", "\\n")
    status = (
        f"Name:\t{escaped}\nGroups:\t{more.get('groups', '')}\nCpus_allowed:\tff\n"
        f"Cpus_allowed_list:\t{allowed}\nMems_allowed_list:\t0\n"
        f"voluntary_ctxt_switches:\t{switches[0]}\nnonvoluntary_ctxt_switches:\t{switches[1]}\n"
    )
    directory = f"proc/{pid}/task/{thread or pid}"
    files = {
        f"{directory}/status": status,
        f"{directory}/stat": f"{thread or pid} ({name}) {' '.join(map(str, stat.values()))}\n",
    }
    if not thread:
        files |= {f"proc/{pid}/comm": f"{name}\n", f"proc/{pid}/cgroup": f"0::/{cgroup}\n"}
    return files
