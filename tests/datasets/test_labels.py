import json
from pathlib import Path

import numpy as np
import pytest

from convchain import ConvchainError
from convchain.datasets.reading import read_box_labels, read_class_labels

TWO_BOXES = "2 0.5 0.5 0.2 0.4\n0 0.25 0.75 0.5 0.5\n"
COCO = {
    "images": [{"id": 9, "file_name": "b.jpg", "width": 40, "height": 30}, {"id": 4, "file_name": "a.jpg"}],
    "categories": [{"id": 17, "name": "cat"}, {"id": 3, "name": "car"}],
    "annotations": [
        {"id": 0, "image_id": 9, "category_id": 17, "bbox": [1, 2, 3, 4], "iscrowd": 1, "segmentation": [[1, 2]]},
        {"id": 1, "image_id": 4, "category_id": 3, "bbox": [5, 6, 7, 8.5]},
    ],
}


def assert_has_two_boxes(labels):
    assert labels.objects["class_id"].tolist() == [2, 0]
    np.testing.assert_allclose(labels.objects["box"], [[0.4, 0.3, 0.2, 0.4], [0, 0.5, 0.5, 0.5]])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff2 0.5 0.5 0.2 0.4\r\n\r\n0 0.25 0.75 0.5 0.5\r\n\r\n",
        "# class x y w h\n  2.0\t.5  5e-1 0.2 0.4 \r0 0.25 0.75 0.5 0.5  # the last",
        TWO_BOXES.replace(".", ","),
    ],
)
def test_label_files_as_people_save_them(write, text):
    write({"set/a.jpg": "", "set/a.txt": text})
    assert_has_two_boxes(read_box_labels(Path("set")))


@pytest.mark.parametrize(
    ("photo", "label"),
    [
        ("set/a.b.jpg", "set/a.b.TXT"),
        ("set/a.jpg", "set/labels/a.txt"),
        ("set/images/val/a.jpg", "set/labels/val/a.txt"),
        ("set/val/images/a.png", "set/val/labels/a.txt"),
        ("set/JPEGImages/a.jpg", "set/labels/a.txt"),
        ("set/photos/a.jpg", "set/labels/a.txt"),
    ],
)
def test_where_label_files_may_be(write, photo, label):
    write({photo: "", label: TWO_BOXES, "list.txt": photo})
    for argument in ("set", "list.txt", Path(photo).parent):
        assert_has_two_boxes(read_box_labels(Path(argument)))


def test_an_empty_label_file_is_a_label_and_another_folders_is_not(write):
    write({"set/a.jpg": "", "set/a.txt": "", "set/b.jpg": "", "labels/b.txt": TWO_BOXES, "set/classes.txt": "x\ny\n"})
    labels = read_box_labels(Path("set"))
    assert (len(labels.objects), labels.unlabelled, labels.names) == (0, [Path("set/b.jpg")], ("x", "y"))


def test_darknets_difficult_objects_are_ignored_ones(write):
    data = "valid = test.txt\ndifficult = hard.txt\nnames = voc.names\n"
    write({"voc.data": data, "voc.names": "a\nb\nc", "test.txt": "JPEGImages/1.jpg", "JPEGImages/1.jpg": ""})
    write({"hard.txt": "JPEGImages/hard_1.jpg", "labels/1.txt": TWO_BOXES, "labels/hard_1.txt": "1 .5 .5 .1 .1"})
    labels = read_box_labels(Path("voc.data"))
    assert labels.objects[["class_id", "ignored"]].tolist() == [(2, False), (0, False), (1, True)]
    assert labels.names == ("a", "b", "c")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cat 0.5 0.5 0.2 0.2", "is no box"),
        ("0 0.5 0.5 0.2", "is no box"),
        ("0 0.9 0.5 0.5 0.2 0.2", "is no box"),
        ("0, 0.5, 0.5, 0.2, 0.2", "is no box"),
        ("0.5 0.5 0.2 0.2 1", "0.5 is no class"),
        ("-1 0.5 0.5 0.2 0.2", "-1 is no class"),
        ("0 320 240 50 50", "out of range"),
        ("0 0.5 0.5 -0.2 0.2", "out of range"),
        ("0 nan 0.5 0.2 0.2", "out of range"),
    ],
)
def test_a_bad_line_is_named(write, line, cause):
    write({"set/a.jpg": "", "set/a.txt": f"{TWO_BOXES}\n{line}\n"})
    with pytest.raises(ConvchainError, match=f"a.txt, line 4: .*{cause}"):
        read_box_labels(Path("set"))


@pytest.mark.parametrize(
    ("file", "folder"),
    [
        ("annotations/instances_val2017.json", "val2017"),
        ("valid/_annotations.coco.json", "valid"),
        ("a.json", "images"),
    ],
)
def test_coco(write, file, folder):
    write({file: "\ufeff" + json.dumps(COCO), f"{folder}/a.jpg": "", f"{folder}/b.jpg": ""})
    labels = read_box_labels(Path(file))
    assert labels.photos == [Path(folder, "a.jpg"), Path(folder, "b.jpg")]
    assert (labels.names, labels.sizes.tolist()) == (("car", "cat"), [[0, 0], [40, 30]])
    assert labels.objects[["photo", "class_id", "ignored"]].tolist() == [(0, 0, False), (1, 1, True)]
    assert labels.objects["box"].tolist() == [[5, 6, 7, 8.5], [1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"category_id": 3', '"category_id": 5', "annotation 1: its category_id 5 is not in the file"),
        ("[5, 6, 7, 8.5]", "[5]", "annotation 1: its bbox"),
        ('"bbox"', '"box"', "has no 'bbox'"),
        ('"id": 4', '"id": 9', "two of its images have the id 9"),
        ('"images"', '"photos"', "holds no COCO labels"),
        ("]}]}", "", "no valid JSON"),
        ("b.jpg", "c.jpg", "1 of the 2 photos of a.json cannot be found: c.jpg"),
    ],
)
def test_what_is_wrong_with_coco_is_named(write, old, new, cause):
    write({"a.json": json.dumps(COCO).replace(old, new), "a.jpg": "", "b.jpg": ""})
    with pytest.raises(ConvchainError, match=cause):
        read_box_labels(Path("a.json"))


def test_labels_for_a_classifier(write):
    photos = ["set/wildcat/old/1.jpg", "set/cat/wildcat_like.jpg", "set/dog/3.jpg"]
    write(dict.fromkeys([*photos, "flat/1_wildcat.png", "flat/2_cat.png"], ""))
    write({"caffe.txt": f"{photos[0]} 7\n{photos[2]}\t0\n", "plain.txt": "\n".join(photos[1:])})
    write({"words.txt": "dog\ncat\nwildcat\n", "net.data": "valid=mixed.txt\nlabels=words.txt\n"})
    write({"mixed.txt": "\n".join([*photos, "flat/1_wildcat.png", "flat/2_cat.png"])})
    read = {name: read_class_labels(Path(name)) for name in ("set", "caffe.txt", "plain.txt", "net.data")}
    assert {name: (labels.classes, labels.names) for name, labels in read.items()} == {
        "set": ([0, 1, 2], ("cat", "dog", "wildcat")),
        "caffe.txt": ([7, 0], ()),
        "plain.txt": ([0, 1], ("cat", "dog")),
        "net.data": ([2, 1, 0, 2, 1], ()),
    }


@pytest.mark.parametrize(
    ("read", "argument", "cause"),
    [
        (read_box_labels, "set", "None of the 1 photos of set has a label file"),
        (read_box_labels, "data.yaml", "is no set of labelled photos"),
        (read_box_labels, "gone", "Cannot read gone"),
        (read_class_labels, "set", "set itself holds photos: a.jpg"),
        (read_class_labels, "list.txt", "line 2: other lines have a class"),
    ],
)
def test_what_is_no_labelled_set_is_refused(write, read, argument, cause):
    write({"set/a.jpg": "", "data.yaml": "", "list.txt": "set/a.jpg 1\nset/a.jpg\n"})
    with pytest.raises(ConvchainError, match=cause):
        read(Path(argument))
