from pathlib import Path

import pytest

from convchain import ConvchainError
from convchain.datasets.photos import photo_paths, read_list


def found(argument, **options):
    return [str(path) for path in photo_paths(Path(argument), **options)]


def test_a_folder_gives_its_photos_at_any_depth(write):
    write(dict.fromkeys(["set/b.JPG", "set/a/c.png", "set/a/c.txt", "set/._b.jpg", "set/.old/d.jpg", "more/e.jpg"], ""))
    Path("set/linked").symlink_to("../more")
    Path("set/a/loop").symlink_to("..")
    assert found("set") == ["set/a/c.png", "set/b.JPG", "set/linked/e.jpg"]
    assert found("set/b.JPG") == ["set/b.JPG"]


@pytest.mark.parametrize("start", ["", "./", "data/", "/content/darknet/data/", "C:\\darknet\\x64\\data\\"])
@pytest.mark.parametrize("data", ["job/data/obj.data", "job/data/obj.data.txt", "job/cfg/obj.data"])
def test_a_data_file_leads_to_its_photos_from_any_machine(write, start, data):
    start = start if "data" in start or "cfg" not in data else "data/"
    write(
        {
            data: f"\ufeffclasses= 1\r\n#valid = old.txt\r\nvalid  = {start}test.txt  # new\r\ntrain={start}train.txt",
            "job/data/test.txt": f'\ufeff{start}obj/b 2.jpg \r\n\r\n# {start}obj/c.jpg\r\n"{start}obj/a.jpg"',
            "job/data/train.txt": f"{start}obj/c.jpg\n",
        }
        | dict.fromkeys(["job/data/obj/a.jpg", "job/data/obj/b 2.jpg", "job/data/obj/c.jpg"], "")
    )
    assert found(data) == found("job/data/test.txt") == ["job/data/obj/b 2.jpg", "job/data/obj/a.jpg"]
    assert found(data, split="train") == ["job/data/obj/c.jpg"]


def test_a_list_may_start_in_the_current_folder_and_give_classes(write):
    write({"a/b/c/list.txt": "photos/1.jpg 7\nphotos/2.jpg\n", "photos/1.jpg": "", "photos/2.jpg": ""})
    lines = read_list(Path("a/b/c/list.txt"))
    assert [(str(line.photo), line.class_id) for line in lines] == [("photos/1.jpg", 7), ("photos/2.jpg", None)]


def test_a_missing_photo_is_not_replaced_by_a_namesake(write):
    write({"list.txt": "/gone/val/1.jpg\n/gone/val/2.jpg\n", "1.jpg": "", "val/2.jpg": ""})
    assert found("list.txt") == ["val/1.jpg", "val/2.jpg"]


@pytest.mark.parametrize(
    ("argument", "files", "message"),
    [
        ("obj.data", {"obj.data": "classes=1\n"}, "without valid="),
        ("obj.data", {"obj.data": "valid=data/test.txt\n"}, "valid = data/test.txt, which is neither"),
        ("list.txt", {"list.txt": "\n"}, "lists no photos"),
        ("list.txt", {"list.txt": "a.jpg\n0 0.5 0.5 0.1 0.1\n"}, "list.txt, line 2: '0 0.5"),
        ("list.txt", {"list.txt": "data/a.jpg\n"}, "None of the photos in list.txt was found, such as data/a.jpg"),
        ("list.txt", {"list.txt": "cats/1.jpg\ndogs/1.jpg\n", "1.jpg": ""}, "both lead to 1.jpg"),
        ("set", {"set/a/notes.md": ""}, "holds no photos"),
    ],
)
def test_what_cannot_be_found_is_named(write, argument, files, message):
    write(files)
    with pytest.raises(ConvchainError, match=message):
        found(argument)
