from nri_plugin.config.paths import HostPaths
from nri_plugin.host.interrupts import Interrupts
from tests.trees import write_tree


def test_interrupts_are_read_in_order_with_their_names_and_cpus(tmp_path):
    files = {
        "proc/irq/default_smp_affinity": "ff\n",
        "proc/irq/9/smp_affinity_list": "0-7\n",
        "proc/irq/9/node": "-1\n",
        "sys/kernel/irq/9/actions": "(null)\n",
        "proc/irq/30/smp_affinity_list": "2-3\n",
        "proc/irq/30/effective_affinity_list": "3\n",
        "proc/irq/30/node": "1\n",
        "sys/kernel/irq/30/actions": "nvme0q1\n",
        "sys/bus/pci/devices/0000:3b:00.0/msi_irqs/30": "msix\n",
    }
    interrupts = Interrupts(HostPaths(write_tree(tmp_path, files)))
    (tmp_path / "proc/irq/30/smp_affinity_list").chmod(0o444)
    assert [(str(i), str(i.allowed), str(i.effective), i.managed) for i in interrupts.all()] == [
        ("9", "0-7", "0-7", False),
        ("30 (nvme0q1)", "2-3", "3", True),
    ]
    assert [interrupts.numa_node(number) for number in (9, 30)] == [None, 1]
    assert interrupts.of_device("0000:3b:00.0") == [30]
    assert interrupts.read(31) is None
