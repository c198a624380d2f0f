from hypothesis import given
from hypothesis import strategies as st

from nri_plugin.allocation.annotation_index import ours
from nri_plugin.nri.annotations import decode_ours, encode_all

KEYS = st.tuples(
    st.sampled_from(["nri-cpuset/", "NRI-Cpuset/", "example.com/", "x/nri-cpuset/", ""]),
    st.sampled_from(["near", "Exclusive", "nearby", "", "n" * 200]),
    st.sampled_from(["", ".app", "\x12"]),
).map("".join)
VALUES = st.sampled_from(["", "eth0", "\x0a\x0fnri-cpuset/near\x12\x01x", "v" * 2000])


@given(st.dictionaries(KEYS, VALUES), st.sampled_from([0, 200]))
def test_the_wire_gives_what_a_plain_map_does(annotations, more):
    annotations = {f"nri-cpuset/near.c{n}": "x" for n in range(more)} | annotations
    assert dict(decode_ours(encode_all(annotations))) == dict(ours(annotations))
