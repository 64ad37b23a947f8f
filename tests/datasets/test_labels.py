"""Tables of labels, as people and spreadsheets write them."""

import pytest
from numpy.testing import assert_array_equal

from fastconv.datasets import FileFormatError
from fastconv.datasets.dataset import from_files
from fastconv.datasets.labels import read_labels

FILES = ["001.png", "010.png", "sub/2.JPG"]


@pytest.fixture
def read(tmp_path):
    def read(text, files=FILES, **options):
        (tmp_path / "l.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_labels(tmp_path / "l.csv", [from_files(files, tmp_path / "photos")], **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "name,label\n2.JPG,é\n001.png,a\n010.png,b",
        "\ufeffFILE NAME ; Label\r\n\r\n001.png; a \r\n;\r\n010.png;b\r\n2.JPG;e\u0301\r\n;\r\n",
        "kind\tpicture\ra\t001\rb\t010\ré\t2\r",
        '"id","species",\n"1","a",\n"10","b",\n"2.0","é",\n',
        "001.png,a\n010.png,b\n2.JPG,é\n",
        "My labels\n\nname;label\n001.png;a\n010.png;b\n2.JPG;é\n",
        ",id,path,class,note\n0,2,photos/001.png,a,x\n1,1,./photos/010.png,b,y\n2,10,photos/sub/2.JPG,é,z\n",
        "path,label\nC:\\old\\001.tif,a\nC:\\old\\010.PNG,b\nC:\\old\\2.jpg,é\n",
    ],
)
def test_ways_of_saving_one_table(read, text):
    table = read(text)
    assert (table.images.tolist(), table.labels.tolist(), table.notes) == ([0, 1, 2], ["a", "b", "é"], [])


def test_missing_repeated_and_unmatched_names(read):
    table = read("name,label\n001,a\n001,a\n010,\ngone.png,b\n2,None\n")
    assert (table.images.tolist(), table.labels.tolist()) == ([0, 2], ["a", "None"])
    assert table.notes == [
        "Rows that name no image: 1 ('gone.png' on line 5)",
        "Rows that repeat another: 1 ('001' on line 3)",
    ]


def test_folders_tell_files_of_one_name_apart(read):
    files = ["a/1.png", "b/1.png", "b/2.png"]
    table = read("name,label\nb/1.png,y\na\\1.png,x\nc/2.png,z\n", files)
    assert (table.images.tolist(), table.labels.tolist()) == ([0, 1], ["x", "y"])
    with pytest.raises(FileFormatError, match=r"line 2: '1.png' fits both .*a/1.png and .*b/1.png"):
        read("name,label\n1.png,x\n", files)


def test_whole_numbers_are_one_class_however_written_and_codes_stay_text(read):
    assert read("name,label\n001,1\n010,1.0\n2,10\n").labels.tolist() == [1, 1, 10]
    assert read("name,label\n001,01\n010,1\n2,10\n").labels.tolist() == ["01", "1", "10"]


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("name;mass\n001;1,5\n010;\u22122\n2;1,234e3\n", (), [1.5, -2, 1234]),
        ("name,site,a,b\n001,x,1,2\n010,y,n/a,4\n2,z,5,6\n", (), [[1, 2], [5, 6]]),
        ("name,Lat,Lon,a\n001,1,2,3\n", (), [3]),
        ("name,a,b,c\n001,1,2,3\n", ["C, a"], [[3, 1]]),
        ('name,a,"height, m"\n001,1,2\n', ["height, m", "2"], [[2, 1]]),
    ],
)
def test_targets(read, text, columns, expected):
    assert_array_equal(read(text, label_columns=columns, numbers=True).labels, expected)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        ("name,label\n", {}, "no rows below"),
        ("name,label\n001,é\n".encode("cp1252"), {}, "not UTF-8"),
        ("name,label\nx,a\n", {}, "no column names any of the images"),
        ("name,label\n001,a\n001.png,b\n010,a\n010,b\n", {}, "lines 4 and 5 give .*010.png different"),
        ("name,a,b\n001,x,y\n", {}, "--label-column; it has 'name', 'a', 'b'"),
        ("name,a\n001,x\n", {"label_columns": ["b"]}, "no columns named 'b'"),
        ("a,b,label\n001,010,x\n010,001,y\n", {}, "'a' and 'b' each name images"),
        ("name,v\n001,1\n010,2\n2,3,5\n", {"numbers": True}, "line 4 has 3 cells"),
        ("name;v\n001;1,234\n010;7\n", {"numbers": True}, "line 2, 'v': the comma in '1,234'"),
        ("name;v\n001;1,5\n010;1.200\n", {"numbers": True}, "decimals or thousands"),
        ("name,v\n001,1\n010,inf\n2,3\n", {"numbers": True}, "line 3, 'v': 'inf' is not a finite number"),
    ],
)
def test_tables_that_cannot_be_used(read, text, options, message):
    with pytest.raises(FileFormatError, match=f"l.csv: .*{message}"):
        read(text, **options)


@pytest.mark.parametrize("later", ["ok", '"6 inch'])
def test_a_stray_quote_does_not_swallow_the_next_rows(read, later):
    with pytest.raises(FileFormatError, match="line 2 opens a quote"):
        read(f'name,label,note\n001,a,"5 inch\n010,b,{later}\n2,a,ok\n')
    assert read('name,label,note\n001,"a" ,x\n010,b,"two\nlines"\n2,a,y\n').labels.tolist() == ["a", "b", "a"]


def test_a_header_that_is_too_short_is_no_title(read):
    with pytest.raises(FileFormatError, match="line 2 has 3 cells, but the header has 2"):
        read("name,depth\n001,1,5\n010,2,25\n2,0,5\n", numbers=True)


@pytest.mark.parametrize("key", ["Unnamed: 0", "fid", "OBJECTID", "plot_id", "plotID", "system:index"])
def test_keys_are_no_targets(read, key):
    table = read(f"{key},name,acid\n7,001,1.5\n8,010,2\n9,2,3\n", numbers=True)
    assert table.label_columns == ["acid"]


def test_formatted_numbers_are_not_passed_over_for_another_column(read):
    text = "name;cover;t;day\n001;1,5 %;\u22121;01.02.2020\n010;20%;\u22122;02.02.2020\n2;;3;03.02.2020\n"
    assert read(text, numbers=True).labels.tolist() == [[1.5, -1], [20, -2]]
    for price in ("$12", "1,200.5", "1 200", "12 €"):
        with pytest.raises(FileFormatError, match="line 2, 'price'"):
            read(f"name;price;year\n001;{price};2020\n010;{price};2021\n", numbers=True)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8"])
def test_a_stated_encoding(read, encoding):
    assert read("name;label\r\n001;é\r\n".encode(encoding), encoding=encoding).labels.tolist() == ["é"]
