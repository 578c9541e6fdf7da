"""Each way of saving some requests gives the requests of its clean twin."""

import csv
import datetime
import gzip
import io
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from cachekit import CacheError
from cachekit.cli.batch import lines, tables
from cachekit.cli.batch.resume import question_of
from cachekit.cli.options import BatchFiles

CLEAN = [
    {"id": "007", "prompt": 'Say "é", then;\nstop', "temperature": 0.5, "max_new_tokens": 3, "metadata": {"Who": "A"}},
    {"id": "8", "prompt": "12", "do_sample": False, "stop_strings": ["a", "b"]},
]
HEADER = ["ID", " Prompt", "TEMPERATURE", "Max tokens", "do_sample", "stop", "Who"]
ROWS = [["007", CLEAN[0]["prompt"], "0.5", "3", "", "", "A"], ["8", "12", "", " ", "FALSE", '["a", "b"]', ""]]
OBJECTS = [dict(zip(HEADER, [cell.strip() or None for cell in row], strict=True)) for row in ROWS]


def sheet(rows, separator=",", encoding="utf-8", **options):
    csv.writer(text := io.StringIO(), delimiter=separator, **options).writerows(rows)
    return text.getvalue().encode(encoding)


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, data, **options):
        (path := tmp_path / name).write_bytes(data)
        return [line.fault or line.fields for line in lines.read_lines(BatchFiles(path, **options))]

    return read


TWINS = {
    "plain.csv": sheet([HEADER, *ROWS]),
    "marked.CSV": sheet([HEADER, *ROWS], encoding="utf-8-sig", quoting=csv.QUOTE_ALL),
    "german.csv": sheet([HEADER, *ROWS], ";").replace(b"0.5", b"0,5").replace(b";3;", b";3,0;"),
    "titled.csv": b"sep=;\r\n" + sheet([["Our prompts"], [], HEADER, [""] * 7, ROWS[0], [], ROWS[1], [""] * 9], ";"),
    "wide.csv": sheet([[*row, "", ""] for row in (HEADER, ROWS[0], HEADER, ROWS[1])]),
    "tabs.tsv": sheet([HEADER, *ROWS], "\t", lineterminator="\n"),
    "unicode.txt": sheet([HEADER, *ROWS], "\t", "utf-16"),
    "nameless": sheet([HEADER, *ROWS]),
    "array.json": json.dumps(OBJECTS, indent=2).encode("utf-8-sig"),
    "lines.txt": "\n\n".join(map(json.dumps, OBJECTS)).encode(),
    "returns.jsonl": "\r".join(map(json.dumps, OBJECTS)).encode(),
    "table.parquet": parquet(OBJECTS),
}


@pytest.mark.parametrize("name", TWINS)
def test_twins(read, name):
    assert read(name, TWINS[name]) == read(f"{name}.gz", gzip.compress(TWINS[name])) == CLEAN


@pytest.mark.parametrize(
    ("name", "data", "options"),
    [
        ("a.txt", b"\xef\xbb\xbf[INST] a, b\r\n\r\n{c}\r\n", {}),
        ("a", b"[INST] a, b\n{c}", {"kind": "lines"}),
        ("a.csv", b'prompt\n[INST] a, b\n"{c}"\n', {}),
        ("a.json", b'["[INST] a, b", "{c}"]', {}),
    ],
)
def test_prompts_alone(read, name, data, options):
    assert read(name, data, **options) == [{"prompt": "[INST] a, b"}, {"prompt": "{c}"}]


@pytest.mark.parametrize("seed", range(20))
def test_any_text_in_a_cell_stays_that_text(read, seed):
    draw = random.Random(seed)
    prompts = ["".join(draw.choices(""" ,;\t|"'\n\\é=a""", k=draw.randrange(8))) + "x" for _ in range(5)]
    rows = [row[: 1 + seed % 2] for row in [["prompt", "id"], *([own, own] for own in prompts)]]
    assert [own["prompt"] for own in read("a.csv", sheet(rows, draw.choice(",;\t")))] == prompts


@pytest.mark.filterwarnings("ignore:Some lines have nothing")
def test_a_template_takes_its_columns_away_from_the_options(read):
    data = sheet(
        [["id", "Temperature", "seed", "prompt", "Note"], ["1", "21 °C", "4", "p", ""], ["2", "", "", "", "x"]]
    )
    assert read("a.csv", data, template='{id}: {temperature} {{seed}} {"a": {"b": 1}}') == [
        {"id": "1", "seed": 4, "prompt": '1: 21 °C {seed} {"a": {"b": 1}}', "metadata": {"prompt": "p"}},
        {"id": "2", "prompt": '2:  {seed} {"a": {"b": 1}}', "metadata": {"Note": "x"}},
    ]
    found = read("a.jsonl", b'{"a": 1}\n{"b": 2}', template="{a}")
    assert found[0] == {"prompt": "1"} and "no 'a'" in found[1]


def test_a_frame_gives_the_same_requests_as_parquet_and_as_csv(read):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"day": pandas.to_datetime(["2020-01-02"]), "price": [0.1], "temperature": [0.7]})
    frame, template = frame.astype({"price": "float32", "temperature": "float32"}), "{price} on {day}"
    expected = [{"prompt": "0.1 on 2020-01-02", "temperature": 0.7}]
    assert read("a.parquet", frame.to_parquet(), template=template) == expected
    assert read("a.csv", frame.to_csv(index=False).encode(), template=template) == expected


def test_parquets_own_types(read):
    turns = [{"role": "user", "content": "a", "name": None}, {"role": "user", "content": "b", "name": "c"}]
    (found,) = read("a.parquet", parquet([{"messages": turns, "day": datetime.date(2020, 1, 2), "n": 2.0}]))
    assert found == {
        "messages": [{"role": "user", "content": "a"}, turns[1]],
        "n": 2,
        "metadata": {"day": "2020-01-02"},
    }


def test_values_that_look_like_none_or_like_an_option(read):
    data = sheet([["Ann's", "stop", "logit_bias", "speed"], ["a", "\n", '{"5": 2}', "9"], ["", "", "", "1"]])
    with pytest.warns(match="nothing for {Ann's}"):
        first, _ = read("a.csv", data, template="{Ann's}!")
    assert first == {"prompt": "a!", "stop_strings": "\n", "sequence_bias": [[[5], 2]], "metadata": {"speed": "9"}}
    assert read("a.jsonl", b'{"prompt": "a", "stop": []}') == [{"prompt": "a"}]


def test_pandas_index_is_a_column(read):
    frame = pytest.importorskip("pandas").DataFrame({"id": [1, 2], "prompt": ["a", "b"]}).set_index("id")
    assert read("a.parquet", frame.to_parquet()) == [{"id": 1, "prompt": "a"}, {"id": 2, "prompt": "b"}]


def test_a_frames_other_rows_stay_the_same_when_one_is_dropped(read):
    frame = pytest.importorskip("pandas").DataFrame({"prompt": list("abcd")})
    assert read("a.parquet", frame.drop(1).to_parquet()) == [{"prompt": text} for text in "acd"]


def test_a_template_does_not_take_whole_columns(read):
    with pytest.raises(CacheError, match=r"whole columns.*orient"):
        read("a.json", b'{"text": {"0": "a", "1": "b"}}', template="Say {text}")


def test_the_noise_of_float32_changes_no_seed():
    temperatures = (0.7, 0.6999999881, 0.7001)
    clean, noisy, other = (question_of(lines.Line(1, {"prompt": "a", "temperature": own})) for own in temperatures)
    assert clean == noisy != other


def test_a_row_with_too_many_cells_fails_alone(read):
    found = read("a.csv", b"id, prompt\n1, a, b\n2, c\n")
    assert "3 cells" in found[0] and found[1] == {"id": "2", "prompt": "c"}


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", b"question;answer\na;b", "'question', 'answer'.*--template"),
        ("a.csv", b"prompt,Prompt\na,b", "twice"),
        ("a.csv", b"prompt,a,a\na,b,c", "two columns"),
        ("a.csv", b'prompt,id\na,1\n"b,2\nc,3', "Row 3 has a stray quotation mark"),
        ("a.csv", "prompt\ncafé".encode("cp1252"), "Save it as UTF-8"),
        ("a.csv", b"prompt,top-pp\na,1", "Did you mean 'top_p'"),
        ("a.csv", b"question,kind\na,b\nc,prompt\nd,e", "no header with 'prompt'"),
        ("a.csv", b"a\nprompt\nb", "no header"),
        ("a.csv", b"prompt,stop\na,['b' 'c']", "as JSON"),
        ("a.csv", b"prompt\n[{'role': 'user'}]", "messages"),
        ("a.json", b'{"prompt": {"0": "a"}}', "orient"),
        ("a.csv", b"prompt\n", "is empty"),
        ("a", b"Hello\nthere", "--format lines"),
        ("a.xlsx", b"PK\3\4", "Save the sheet as CSV"),
        ("a.csv.gz", gzip.compress(b"prompt\na")[:-9], "not a whole gzip"),
        ("a.parquet", TWINS["table.parquet"][:-9], "not a whole Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(read, name, data, words):
    with pytest.raises(CacheError, match=words):
        read(name, data)


@pytest.mark.parametrize("data", [gzip.compress(b"a" * 9000, mtime=0), parquet([{"prompt": "a" * 99}] * 99)], ids=len)
def test_the_limit_holds_for_what_is_unpacked(read, data, monkeypatch):
    for module in (lines, tables):
        monkeypatch.setattr(module, "MOST_BYTES", 5000)
    with pytest.raises(CacheError, match="unpacks to more"):
        read("a", data)
