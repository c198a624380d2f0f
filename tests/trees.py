"""Hand-made host trees."""

from pathlib import Path

from nri_plugin.config.schema import config_from
from nri_plugin.config.yamlfile import read_mapping

CPU = "sys/devices/system/cpu"
NODE = "sys/devices/system/node"


def parse_config(data, path, host_root=Path("/")):
    """As if `path` held these bytes."""
    return config_from(read_mapping(data, str(path)), path, host_root)


def write_tree(root, files):
    """`None` removes a file."""
    for name, text in files.items():
        path = root / name.lstrip("/")
        if text is None:
            path.unlink(missing_ok=True)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if text.startswith("#!"):
            path.chmod(0o755)
    return root


def eight_cpus():
    """Two nodes of 4 GiB, each with two cores whose threads are N and N+4."""
    files = {f"{CPU}/online": "0-7\n", f"{CPU}/present": "0-7\n"}
    for cpu in range(8):
        files[f"{CPU}/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 4},{cpu % 4 + 4}\n"
        files[f"{CPU}/cpu{cpu}/topology/physical_package_id"] = f"{cpu % 4 // 2}\n"
    for node, cpus in enumerate(["0-1,4-5", "2-3,6-7"]):
        files[f"{NODE}/node{node}/cpulist"] = f"{cpus}\n"
        files[f"{NODE}/node{node}/meminfo"] = f"Node {node} MemTotal:  {4 << 20} kB\n"
    return files
