import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from nri_plugin.config.yamlfile import (
    MAX_BYTES,
    MAX_DEPTH,
    MAX_VALUES,
    read_documents,
    read_mapping,
)
from nri_plugin.errors import UserError

LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 200))


@pytest.mark.parametrize(
    "text", ["010", "1:30", "no", "on", "None", "2024-01-02", "0x10", "1e3", "1.10"]
)
def test_what_yaml_1_1_would_convert_stays_text(text):
    assert read_documents(f"a: {text}".encode(), "f") == [{"a": text}]


@pytest.mark.parametrize(
    ("data", "documents"),
    [
        pytest.param(b"[1, -2, true, null, '1']", [[1, -2, True, None, "1"]], id="plain values"),
        pytest.param(b"---\na: 1\n---\n---\nb: 2\n", [{"a": 1}, {"b": 2}], id="empty ones go"),
        pytest.param(b"\xef\xbb\xbfa: 1\r\n", [{"a": 1}], id="a BOM and CRLF"),
        pytest.param("a: 1".encode("utf-16"), [{"a": 1}], id="UTF-16 with a BOM"),
        pytest.param(b'{\n\t"a": 1\n}', [{"a": 1}], id="JSON may be indented with tabs"),
        pytest.param(
            b"- &x {a: 1, b: 1}\n- {<<: *x, a: 2}",
            [[{"a": 1, "b": 1}, {"a": 2, "b": 1}]],
            id="overriding a merged key is no duplicate",
        ),
        pytest.param(b"a: a\nb: a", [{"a": "a", "b": "a"}], id="values are not keys"),
        pytest.param(b"a: x\nb: y\na: 'x'", [{"a": "x", "b": "y"}], id="a repeat that agrees"),
        pytest.param(rb'["\ud83d\uDE00"]', [["\U0001f600"]], id="JSON's escapes for an emoji"),
        pytest.param(rb'["\\ud83d\\ude00"]', [[r"\ud83d\ude00"]], id="escaped backslashes"),
        pytest.param(b"<<: [{a: 1}, {a: 2, b: 2}]", [{"a": 1, "b": 2}], id="the first merge wins"),
        pytest.param(b"1: a", [{"1": "a"}], id="keys are text"),
    ],
)
def test_reads(data, documents):
    assert read_documents(data, "f") == documents


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(b"a: {b: 1}\n'a': 2", "f, line 2: the key 'a' appears twice", id="duplicate"),
        pytest.param(b"a: 1\na: 2", "line 2: the key 'a' appears twice", id="values that differ"),
        pytest.param(b"a: [1]\na:\n- 2", "line 2: the key 'a' appears twice", id="two lists"),
        pytest.param(b"a: {{ .Values.a }}", "helm template", id="a template's value"),
        pytest.param(b"{{- if .Values.a }}\na: 1", "helm template", id="a template's condition"),
        pytest.param(b"a: |\n  {{ x }}\nb: 1\nc: 1\nb: 2", "twice$", id="no hint from other lines"),
        pytest.param(b"[" * 101 + b"]" * 101, "levels deep", id="deep nesting"),
        pytest.param(b"[" * 1_000_000, "levels deep|nesting depth", id="endless nesting"),
        pytest.param("a:\xa01\nb: 2".encode(), "non-breaking", id="pasted from a web page"),
        pytest.param(b"```yaml\na: 1\n```", "remove the ```", id="pasted with its fence"),
        pytest.param(b'// mine\n{\n "a": 1\n}', "starts with #", id="a comment in JSON"),
        pytest.param(CHAIN.encode(), "levels deep", id="deep nesting through aliases"),
        pytest.param(LAUGHS.encode(), "counting what aliases repeat", id="alias bomb"),
        pytest.param(b"[" + b"1," * (MAX_VALUES + 1), "values", id="too many values"),
        pytest.param(
            b"- &a " + b"x" * 1_000_000 + b"\n- *a" * 100,
            "aliases repeat",
            id="a long text repeated",
        ),
        pytest.param(b"<<: 1", "takes a map", id="a merge of no map"),
        pytest.param(b"a: &a 1\n---\nb: *a", "alias", id="an anchor ends with its document"),
        pytest.param(b"&a [*a]", "alias", id="a value that contains itself"),
        pytest.param(b"a: !!int x", "tag", id="tags"),
        pytest.param(b" " * (MAX_BYTES + 1), "larger than", id="size"),
        pytest.param(b"a: \xff", "not UTF-8", id="encoding"),
        pytest.param(b"a:\n\tb: 1", "line 2.*not tabs", id="tabs"),
        pytest.param(b"a: 1\n---\nb: 1", "2 YAML documents", id="two documents of settings"),
        pytest.param(b"a:1", "space after the colon", id="settings that are no map"),
    ],
)
def test_refuses(data, message):
    with pytest.raises(UserError, match=message):
        read_mapping(data, "f")


def test_the_deepest_nesting_allowed_is_read():
    assert read_documents(b"[" * MAX_DEPTH + b"]" * MAX_DEPTH, "f")


@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers(-(2**64), 2**64)
        | st.text("a1 :#-\né😀", max_size=5),
        lambda inner: st.lists(inner) | st.dictionaries(st.text("ab", min_size=1), inner),
        max_leaves=8,
    )
)
def test_what_libraries_write_is_read_back(value):
    for dump in (json.dumps, yaml.safe_dump):
        assert read_documents(dump([value, value]).encode(), "f") == [[value, value]]


@given(st.lists(st.sampled_from([*"[]{}:,-?|>'\"#%! \n\ta1", "&a ", "*a", "<<: ", "---\n", ": "])))
def test_any_text_is_read_or_refused_by_name(pieces):
    try:
        result = read_documents("".join(pieces).encode(), "source")
    except UserError as error:
        result = str(error)
    assert isinstance(result, list) or result.startswith("source")
