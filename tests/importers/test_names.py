"""Class names in each kind of file, on the shapes detector's three classes."""

from pathlib import Path

import pytest

import convchain
from convchain import ConvchainError

ITEMS = 'item {{ name: "{}" label: {} display_name: "{}" }}\n'
SHUFFLED_MAP = "".join(ITEMS.format(*item) for item in [("7", 2, "sofa"), ("0", 0, "bird"), ("3", 1, "dining table")])
SSD_MAP = ITEMS.format("none_of_the_above", 0, "background") + "".join(ITEMS.format(n, n, f"c{n}") for n in (1, 2, 3))


def names_from(file, text):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_bytes(text.encode())
    return convchain.load("shapes.cfg", names=file).names


@pytest.mark.parametrize(
    ("file", "text", "want"),
    [
        ("labelmap.prototxt", SHUFFLED_MAP, ("bird", "dining table", "sofa")),
        ("labelmap.prototxt.txt", "\ufeff# VOC\r\n" + SSD_MAP.replace("\n", "\r\n"), ("c1", "c2", "c3")),
        ("map.pbtxt", "item {\n id: 1\n name: 'a'\n}\nitem { id: 3 name: 'c' }", ("a", "2", "c")),
        (
            "synset_words.txt",
            "n01440764 tench, Tinca\nn01443537\tgoldfish\nn01484850",
            ("tench, Tinca", "goldfish", "n01484850"),
        ),
        ("imagenet.txt", "{0: 'tench, Tinca',\n 2: 'shark',\n 1: \"cock's\"}", ("tench, Tinca", "cock's", "shark")),
        ("labels.txt", '[\r\n "a",\r\n "b",\r\n "c"\r\n]', ("a", "b", "c")),
        ("labels.txt", "[blank]\n{\n]\n", ("[blank]", "{", "]")),
        ("labels.txt", "__background__\na\nb\nc\n", ("a", "b", "c")),
        ("labels.txt", "background\na\nb\n", ("background", "a", "b")),
        ("labels.txt", "x=1\nitem\n10 euro\n", ("x=1", "item", "10 euro")),
    ],
)
def test_each_kind_of_list(workspace, file, text, want):
    assert names_from(file, text) == want


@pytest.mark.parametrize(
    ("data", "written", "actual"),
    [
        ("obj.data", "obj.names", "obj.names"),
        ("data/obj.data", "data/obj.names", "data/obj.names"),
        ("cfg/coco.data", "data/coco.names", "data/coco.names"),
        ("job/obj.data", "/content/darknet/data/obj.names", "job/obj.names"),
        ("job/obj.data.txt", "C:\\darknet\\lists\\my obj.names  # three", "job/lists/my obj.names"),
    ],
)
def test_a_data_file_leads_to_its_names(workspace, data, written, actual):
    Path(actual).parent.mkdir(parents=True, exist_ok=True)
    Path(actual).write_text("a\nb\nc\n")
    text = f"classes= 3\r\n#names = old.names\r\nvalid = data/test.txt\r\nnames = {written}\r\n"
    assert names_from(data, text) == ("a", "b", "c")


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("labels.txt", "{1: 'a',\n2: 'b',\n3: 'c'}", "no name for each class from 0"),
        ("labels.txt", '["a",\n"b",\n"c",', "no name for each class from 0"),
        ("obj.data", "classes=3\ntrain=a\nvalid=b\n", "without names="),
        ("obj.data", "names=data/gone.names\n", "data/gone.names, which is neither"),
        ("obj.data", "names=obj.data\n", "no list of names"),
        ("data.yaml", "train: a\nval: b\nnames: [a, b, c]\n", "no list of names"),
        ("labels.json", '[\n"a",\n"b",\n"c"\n]', "no list of names"),
        ("map.prototxt", SHUFFLED_MAP + ITEMS.format("x", 1, "cat"), "line 4: the label 1 is both"),
        ("map.prototxt", ITEMS.format("x", 2**30, "cat"), "above the limit"),
    ],
)
def test_what_is_no_list_of_names_is_refused(workspace, file, text, cause):
    with pytest.raises(ConvchainError, match=cause):
        names_from(file, text)


def test_data_gives_the_names_unless_names_does(workspace):
    Path("obj.names").write_text("a\nb\nc\n")
    Path("obj.data").write_text("names = data/obj.names\n")
    assert convchain.load("shapes.cfg", data="obj.data").names == ("a", "b", "c")
    assert convchain.load("shapes.cfg", data="obj.data", names=["x", "y", "z"]).names == ("x", "y", "z")
    Path("valid.txt").write_text("1.jpg\n2.jpg\n3.jpg\n")
    with pytest.raises(ConvchainError, match=r"valid.txt is no Darknet .data file"):
        convchain.load("shapes.cfg", data="valid.txt")


def test_names_may_be_a_list(workspace):
    assert convchain.load("shapes.cfg", names=["a", "b", "c"]).names == ("a", "b", "c")
    for names, cause in ((["a"], "1 names for 3 classes"), ([1, 2, 3], "a list of strings"), ([], "a list of strings")):
        with pytest.raises(ConvchainError, match=cause):
            convchain.load("shapes.cfg", names=names)
