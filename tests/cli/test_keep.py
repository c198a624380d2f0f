from nri_plugin.simulation.manifest import make_pod
from nri_plugin.simulation.waiting import wait_until
from tests.monitoring.support import failure, output


def test_a_shrink_leaves_what_is_kept_until_it_is_cleared(node):
    db = node.run(make_pod("db", 2))
    first = db.cpus()
    db.resize(cpus=4)
    newest = db.cpus() - first
    assert f"must keep: {newest}" in output(node, "keep", "default/db/app", f" {newest} ")
    node.daemon.restart()
    assert not db.resize(cpus=1)
    assert db.resize(cpus=2)
    assert db.cpus() == newest
    assert "no must-keep set" in output(node, "keep", "default/db/app", "--clear")
    assert db.resize(cpus=1)


def test_a_mistake_is_named(node):
    db = node.run(make_pod("db", 2))
    foreign = f"requested CPUs to be retained 0 are not a subset of reusable CPUs {db.cpus()}"
    for arguments, words in [
        (["default/db/app", "0"], foreign),
        (["default/db/app", "0-4294967295"], "too large"),
        (["default/db/ap", "1"], "did you mean default/db/app?"),
        (["db", "1"], "give all three names"),
        (["default/db/app"], "either a CPULIST"),
    ]:
        assert words in failure(node, "keep", *arguments)
    node.port.close()
    wait_until(lambda: node.http_get("/healthz")[0] == 503)
    assert "not connected" in failure(node, "keep", "default/db/app", str(db.cpus()))
