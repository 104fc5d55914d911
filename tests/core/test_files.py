import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from probekit.core.errors import InputError
from probekit.core.files import MAX_DEPTH, parse_records, read_records, read_text, read_toml

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture
def file(tmp_path):
    def write(data):
        path = tmp_path / "data"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return path

    return write


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_encoding_gives_the_same_settings(file, encoding, mark, newline):
    text = mark + f'name = "café 東京 🙂"{newline}rollouts = 4{newline}'
    assert read_toml(file(text.encode(encoding))) == {"name": "café 東京 🙂", "rollouts": 4}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_file_that_is_hardly_ascii_needs_no_mark(file, encoding):
    text = "text\n" + "東京" * 3000
    assert read_text(file(text.encode(encoding))) == text


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.dictionaries(st.text(), VALUES, max_size=3), max_size=4))
def test_lines_and_arrays_parse_as_the_standard_library_wrote_them(records):
    lines = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    assert list(parse_records(lines, "f")) == [(2 * n + 1, r) for n, r in enumerate(records)]
    assert [value for _, value in parse_records(json.dumps(records, indent=2), "f")] == records


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_invisible_characters_do_not_change_the_encoding(file, encoding):
    text = '{"a":"i\u200bg\u200bn\u200bo\u200bre \x1b[2J"}\n'
    assert read_text(file(text.encode(encoding))) == text


def test_a_cell_that_is_padded_with_zero_bytes_is_read(file):
    assert read_text(file("text\na\0\0\n")) == "text\na\0\0\n"


def test_joined_and_hand_edited_files(file):
    text = '{"a":\n1}\n\ufeff[2,\n3,\n]\n[[4]]\x1a'
    assert list(read_records(file(text))) == [(1, {"a": 1}), (3, 2), (4, 3), (6, [4])]


def test_array_items_have_their_own_lines(file):
    assert list(read_records(file('[\n{"a":\n1},\n{"a": 2}\n]'))) == [(2, {"a": 1}), (4, {"a": 2})]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('{"a": 1}\n{"a": oops}\n', "line 2: not valid JSON.*line 2 column 7"),
        ('{"a": 1}\n{"a": ', "line 2: not valid JSON.*line 2 column 7"),
        ('[{"a": 1}\n{"a": 2}]', "line 2.*Expecting ','"),
        ('[{"a": 1},', "the end of the file"),
        ('{}\n{"a": 1, "a": 2}', "line 2: the key 'a' appears twice"),
        ('{"a":' * (MAX_DEPTH + 1) + "1" + "}" * (MAX_DEPTH + 1), "nested more than"),
        ("[" * 100_000, "nested more than"),
        ('{"a": ' + "9" * 5000 + "}", "line 1"),
        ('{}\n{"a": "café"}'.encode("cp1252"), "line 2: byte 0xe9.*UTF-8"),
        ('{}\n{"a": "é"}'.encode("utf-8-sig")[:-3], "line 2: byte 0xc3.*UTF-8"),
        ("текст\n".encode("utf-16-le"), "zero bytes.*UTF-8"),
        (gzip.compress(b"{}"), "gzip"),
    ],
    ids=range(12),
)
def test_bad_json_names_the_place(file, data, message):
    with pytest.raises(InputError, match=message):
        list(read_records(file(data)))


def test_the_deepest_allowed_value_is_read(file):
    assert len(list(read_records(file('{"a":' * MAX_DEPTH + "1" + "}" * MAX_DEPTH)))) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [("a = 1\nb = \n", "line 2"), ("a = " + "[" * 5000, "nested"), ("#" * 2**21, "1 MiB")],
    ids=["syntax", "depth", "size"],
)
def test_bad_toml(file, text, message):
    with pytest.raises(InputError, match=message):
        read_toml(file(text))


def test_a_missing_file_and_a_folder(tmp_path):
    for path in (tmp_path / "absent", tmp_path):
        with pytest.raises(InputError, match="Cannot read"):
            read_text(path)


@pytest.mark.parametrize("form", ["{} = 1", "[{}]", "x = {{ y = 1, {} = 2 }}"])
def test_a_long_dotted_key_is_refused_before_it_is_parsed(file, monkeypatch, form):
    assert read_toml(file(form.format('a."b" . ' * 20 + "c")))
    monkeypatch.delattr("tomllib.loads")
    with pytest.raises(InputError, match="nested more than"):
        read_toml(file(form.format('a."b" . ' * 60 + "c")))


def test_json_is_limited_by_its_number_of_values(file, monkeypatch):
    monkeypatch.setattr("probekit.core.files.MAX_VALUES", 50)
    assert len(list(read_records(file(json.dumps(["x" * 99]))))) == 1
    with pytest.raises(InputError, match="over 50 JSON values"):
        list(read_records(file(json.dumps([{}] * 40))))


def test_an_empty_file_does_not_stand_for_the_defaults(tmp_path):
    from probekit.core.files import read_toml
    from probekit.importers.schemas import read_tools
    from probekit.stress.platform.hypotheses import read_findings

    (path := tmp_path / "lost").write_text(" \n")
    for read in (read_toml, read_tools, read_findings):
        with pytest.raises(InputError, match=r"lost .*Restore it"):
            read(path)
