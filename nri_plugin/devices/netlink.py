"""Prints, as JSON, the links at the bottom of each network interface, under each of its names.

It runs as a short-lived process, so that the daemon keeps none of pyroute2's memory.
"""

from __future__ import annotations

import json
from collections import defaultdict

from pyroute2 import IPRoute


def bottom_links() -> dict[str, list[str]]:
    """Map each name of each interface to the links at the bottom of its stack."""
    with IPRoute() as netlink:
        links = {link["index"]: link for link in netlink.get_links()}
    below: dict[int, set[int]] = defaultdict(set)
    for index, link in links.items():
        if master := link.get_attr("IFLA_MASTER"):  # A port of a bond or a bridge.
            below[master].add(index)
        # A VLAN's or a tunnel's parent. A veth has its peer there, and an index from another
        # namespace means nothing here.
        if (
            (parent := link.get_attr("IFLA_LINK")) in links
            and link.get_nested("IFLA_LINKINFO", "IFLA_INFO_KIND") != "veth"
            and link.get_attr("IFLA_LINK_NETNSID") is None
        ):
            below[index].add(parent)

    table = {}
    for index, link in links.items():
        reached = {index}
        while more := set().union(*(below[each] for each in reached)) - reached:
            reached |= more
        bottom = sorted(links[each].get_attr("IFLA_IFNAME") for each in reached if not below[each])
        properties = link.get_attr("IFLA_PROP_LIST")
        aliases = properties.get_attrs("IFLA_ALT_IFNAME") if properties else []
        table.update(dict.fromkeys([link.get_attr("IFLA_IFNAME"), *aliases], bottom))
    return table


if __name__ == "__main__":
    print(json.dumps(bottom_links()))
