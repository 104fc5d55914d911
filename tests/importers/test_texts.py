import pandas as pd
import pytest

from probekit.core.errors import InputError
from probekit.importers import tables
from probekit.importers.texts import read_texts
from tests.importers.examples import FIXTURES

FRAME = pd.read_csv(FIXTURES / "texts.csv", keep_default_na=False)


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, encoding="utf-8", **options):
        (path := tmp_path / "texts.csv").write_bytes(text.encode(encoding))
        return read_texts(path, **options)

    return write_and_read


@pytest.fixture(scope="module")
def clean():
    return read_texts(FIXTURES / "texts.csv")


def test_the_clean_file_reads_as_pandas_reads_it(clean):
    assert list(clean.texts) == list(FRAME.text)
    assert list(clean.labels) == list(FRAME.label == 1)
    assert list(clean.groups) == list(FRAME.group)
    assert clean.about == {"positive": "true", "negative": "false"}


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_spreadsheets_export(read, clean, delimiter, encoding):
    frame = FRAME.assign(label=["TRUE", "no", "0.0", " Yes", "False"]).rename(columns=str.title)
    body = frame.to_csv(sep=delimiter, lineterminator="\r\n")
    blank = delimiter * 3 + "\r\n"
    assert read(f"My texts, June{blank}{blank}{body}{blank}\r\n", encoding) == clean


def test_json_lines_and_parquet(read, clean, tmp_path):
    frame = FRAME.assign(label=FRAME.label == 1)
    assert read(frame.to_json(orient="records", lines=True)) == clean
    frame.to_parquet(path := tmp_path / "texts.parquet")
    assert read_texts(path) == clean
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        read_texts(path)


def test_a_tsv_is_quoted_as_a_csv_is(read):
    said = ('"Stop," he said', 'Say "go"')
    assert read('text\tlabel\n"""Stop,"" he said"\t1\nSay "go"\t0\n').texts == said
    with pytest.raises(InputError, match=r"line 2: a quoted cell is broken.*begins with a quote"):
        read('text\tlabel\n"Stop," he said\t1\nGo\t0\n')


def test_a_long_text_and_joined_files(read):
    long = "word " * 50_000 + "end"
    assert read(f"text,label\n{long},1\n\ufefftext,label\nb,0\n").texts == (long, "b")


def test_named_columns_and_labels(read):
    options = {"text_column": "mail body", "label_column": "KIND", "positive": "Spam"}
    texts = read("ID,Mail Body,Kind\n7,a,ham\n8,b,SPAM\n", **options)
    assert (texts.ids, texts.labels) == (("7", "8"), (False, True))
    assert texts.about == {"positive": "spam", "negative": "ham"}
    assert read("text,label\na,1\nb,0", positive="no").labels == (False, True)


def test_copies_of_a_text_share_a_group(read):
    first, second, third = read("text,label\nSame  text,1\nsame text,1\nOther,0\n").groups
    assert first == second != third


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("text,label\na,ham\nb,spam", {}, "--positive"),
        ("text,label\na,ham\nb,spam", {"positive": "eggs"}, "neither is 'eggs'"),
        ("text,label\na,1\nb,0\nc,-1", {}, r"'-1' \(line 4\)"),
        ("text,label\na,1\nb,yes", {}, "exactly two labels"),
        ('text,label\n"a\nb",1\nc,', {}, "line 4: the label .* is empty"),
        ("text,label\na, b,1\nc,0", {}, "line 2: the row has 3 cells"),
        ('text,label\n"a,1\nc,0', {}, "line 2: a quoted cell is broken"),
        ("prompt,message,label\na,b,1", {}, "could each be the text"),
        ("text,Text,label\na,b,1", {}, "could each be the text"),
        ("Title\nwords;label\na;1", {}, r"only \['words', 'label'\].*--text-column"),
        ("text,label\na,1\nb,0", {"group_column": "task"}, "no column is called 'task'"),
        ("text,label\na,1\nb,0", {"text_column": "label"}, "two roles"),
        ('{"text": ["a"], "label": 1}', {}, "is a list"),
        ("text,label\n", {}, "no rows"),
        ("", {}, "empty"),
    ],
)
def test_doubt_is_refused_by_name(read, text, options, message):
    with pytest.raises(InputError, match=f"texts.csv.*{message}"):
        read(text, **options)


def test_too_many_rows(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 1)
    with pytest.raises(InputError, match="Use a sample"):
        read("text,label\na,1\nb,0")


@pytest.mark.parametrize("name", ["Groups", "group_id", "GroupID"])
def test_another_name_for_the_groups_is_used(read, name):
    assert read(f"text,label,{name}\na,1,x\nb,0,x\n").groups == ("x", "x")


@pytest.mark.parametrize("name", ["gruop", "grp", "Task Group", "grouping"])
def test_a_column_that_looks_like_the_groups_is_refused(read, name):
    text = f"text,label,{name}\na,1,x\nb,0,x\n"
    with pytest.raises(InputError, match="looks like the groups"):
        read(text)
    assert read(text, group_column=name).groups == ("x", "x")


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_stray_quote_swallows_no_rows(read, delimiter):
    def table(*lines):
        return "\n".join(["text;label", "a;1", *lines]).replace(";", delimiter)

    with pytest.raises(InputError, match="line 3: a quote opens here"):
        read(table('"Duck;0', "b;1", 'A nail of 2";0'))
    assert len(read(table('"Dear Al; hello', 'see you";0')).texts) == 2


def test_a_workbook_reads_as_its_csv(clean, tmp_path):
    path = tmp_path / "texts.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["Notes"]}).to_excel(book, sheet_name="Read me")
        FRAME.rename(columns=str.upper).to_excel(book, startrow=2, startcol=1, index=False)
    assert read_texts(path) == clean
    with pd.ExcelWriter(path, mode="a") as book:
        FRAME.to_excel(book, sheet_name="More")
    with pytest.raises(InputError, match=r"'Sheet1', 'More'.* each hold texts"):
        read_texts(path)
    FRAME.assign(group="#N/A").to_excel(path)
    with pytest.raises(InputError, match="row 2: the group"):
        read_texts(path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="damaged"):
        read_texts(path)


def test_a_workbook_is_limited_by_what_it_expands_to(tmp_path, monkeypatch):
    pd.DataFrame({"text": "x" * 900, "label": [0, 1] * 9}).to_excel(path := tmp_path / "a.xlsx")
    monkeypatch.setattr(tables, "MAX_BYTES", 9000)
    with pytest.raises(InputError, match="Use a sample"):
        read_texts(path)
    monkeypatch.setattr(tables, "MAX_WORKBOOK_BYTES", 900)
    with pytest.raises(InputError, match="unpacks to over"):
        read_texts(path)


@pytest.mark.parametrize(
    "options", [{}, {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}]
)
def test_parquet_is_limited_by_what_it_expands_to(tmp_path, monkeypatch, options):
    frame = pd.DataFrame({"text": "x" * 2000, "label": [0, 1] * 100})
    frame.to_parquet(path := tmp_path / "a.parquet", **options)
    assert len(read_texts(path).texts) == 200
    monkeypatch.setattr(tables, "MAX_BYTES", 100_000)
    with pytest.raises(InputError, match="Use a sample"):
        read_texts(path)


def test_a_total_and_a_second_spelling_of_a_class_are_refused(read):
    with pytest.raises(InputError, match=r"last row \(line 4\)"):
        read("text,label\na,1\nb,2\nTotal,3", label_type="number")
    with pytest.raises(InputError, match=r"'food' and 'food.' \(line 4\)"):
        read("text,label\na,Food\nb,C\nc,Food.", label_type="classes")
    assert len(read("text,label\na,C\nb,C++\nc,C#", label_type="classes").about["classes"]) == 3
    assert read_texts({"t": [{"text": "a", "label": n} for n in (2, 1.125)]}, label_type="number")


def test_tables_in_memory_read_as_their_file(clean):
    assert read_texts({"table": FRAME}) == clean
    assert read_texts({"table": FRAME.set_index("group").convert_dtypes()}) == clean
    assert read_texts({"table": FRAME.to_dict("records")}) == clean
    for missing in (None, pd.NA, float("nan")):
        with pytest.raises(InputError, match=r"texts\['table'\], row 1: the text .* is empty"):
            read_texts({"table": pd.DataFrame({"text": ["a", missing], "label": [0, 1]})})
    with pytest.raises(InputError, match=r"texts\['a'\] has groups and texts\['b'\] has none"):
        read_texts({"a": FRAME, "b": FRAME.drop(columns="group")})


def test_a_datasets_classes_are_read_by_name():
    datasets = pytest.importorskip("datasets")

    def dataset(names, labels):
        table = datasets.Dataset.from_dict({"text": ["x", "y", "z"], "label": labels})
        return table.cast_column("label", datasets.ClassLabel(names=names))

    first, second = dataset(["ham", "spam"], [0, 1, 1]), dataset(["spam", "ham"], [0, 1, 1])
    texts = read_texts({"a": first, "b": second.select([2, 0]).with_format("numpy")})
    assert (texts.labels, texts.about["positive"]) == ((False, True, True, False, True), "spam")
    assert texts.datasets == tuple("aaabb")
    with pytest.raises(InputError, match="row 2: the label"):
        read_texts({"a": dataset(["ham", "spam"], [0, 1, -1])})
    with pytest.raises(InputError, match="a stream"):
        read_texts({"a": first.to_iterable_dataset()})


def test_classes_and_data_sets_may_be_spelt_in_any_case(read):
    text = "text,label,set\na,Cat,One\nb,cat ,one\nc,1.0,Two\nd,dog,two"
    texts = read(text, label_type="classes", dataset_column="set")
    assert (texts.labels, texts.about) == (
        ("cat", "cat", "1", "dog"),
        {"classes": ["1", "cat", "dog"]},
    )
    assert texts.datasets == ("One", "One", "Two", "Two")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("1.5 -2 3E2", (1.5, -2, 300)),
        ("1,5 \N{MINUS SIGN}2 1,250", (1.5, -2, 1.25)),
        ("1,250 2 3", "'1,250' .line 2"),
        ("1.5 2,5 3", "'2,5' .line 3"),
        ("999 3.400 1.250", "'3.400' .line 3. may mark thousands"),
        ("999.0 3.400 1.250", (999, 3.4, 1.25)),
        ("1 nan 3", "'nan' .line 3"),
        ("1 2 1e999", "'1e999' .line 4"),
        ("1 2 30%", "'30%' .line 4"),
        ("1 1.0 1", "every label is 1"),
    ],
)
def test_numbers_are_read_or_refused_but_never_guessed(read, cells, expected):
    text = "text;label\n" + "\n".join(f"t{n};{cell}" for n, cell in enumerate(cells.split()))
    if isinstance(expected, tuple):
        assert read(text, label_type="number").labels == expected
    else:
        with pytest.raises(InputError, match=expected):
            read(text, label_type="number")


def test_parquet_classes_are_read_by_their_names(tmp_path):
    datasets = pytest.importorskip("datasets")
    files = {}
    for name, classes in {"a": ["calm", "angry"], "b": ["angry", "calm"]}.items():
        rows = datasets.Dataset.from_dict({"text": classes, "Label": [0, 1]})
        files[name] = tmp_path / f"{name}.parquet"
        rows.cast_column("Label", datasets.ClassLabel(names=classes)).to_parquet(files[name])
    for positive in (None, "angry", "1"):
        texts = read_texts(files, positive=positive)
        assert texts.labels == tuple(text == "angry" for text in texts.texts)


def test_a_mark_for_thousands_merges_no_classes():
    def labels(*given, kind="classes"):
        rows = [{"text": f"t{number}", "label": label} for number, label in enumerate(given)]
        return read_texts({"rows": rows}, label_type=kind).labels

    assert labels("2", "2,000", "20.000", "2.0") == ("2", "2,000", "20.000", "2")
    assert labels("1.000", "0.000", kind="binary") == (True, False)
    with pytest.raises(InputError, match="look like one"):
        labels("2", "2,000", "2000")
