from nri_plugin.kube.fingerprint import pods_fingerprint


def test_it_gives_upstreams_values_in_any_order():
    pods = [("ns1", "n1"), ("ns1", "n2"), ("ns2", "n1"), ("ns3", "n1"), ("ns3", "n2")]
    assert pods_fingerprint(pods) == pods_fingerprint(pods[::-1]) == "pfp0v001b92008c14168b3a6"
    assert pods_fingerprint([]) == "pfp0v001ef46db3751d8e999"
