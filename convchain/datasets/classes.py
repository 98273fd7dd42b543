"""Labels for a classifier: a folder for each class, Caffe's list with class numbers, or Darknet's list."""

from collections.abc import Sequence
from pathlib import Path

from convchain.datasets.labels import ClassLabels
from convchain.datasets.photos import Listed, data_file_at, photos_under, read_list
from convchain.errors import ConvchainError, some_of
from convchain.importers.files import read_text


def read_classes(path: Path) -> ClassLabels:
    if path.is_dir():
        photos = photos_under(path)
        if loose := [photo.name for photo in photos if photo.parent == path]:
            raise ConvchainError(
                f"A classifier needs a folder for each class, but {path} itself holds photos: {some_of(loose)}. "
                "Move each into the folder of its class."
            )
        return _by_folder(path, photos, [path / photo.relative_to(path).parts[0] for photo in photos])
    lines, data = read_list(path), data_file_at(path)
    if any(line.class_id is not None for line in lines):
        return _by_number(path, lines, list(map(_stated_class, lines)))
    if data and data.entries.get("labels"):
        listed = data.file("labels", remedy="Correct that entry.")
        words = [word.strip() for word in read_text(listed, "list of labels").rstrip().split("\n")]
        return _by_number(path, lines, [_class_in_path(line, words, listed) for line in lines])
    return _by_folder(path, [line.photo for line in lines], [line.photo.absolute().parent for line in lines])


def _by_folder(source: Path, photos: Sequence[Path], folders: Sequence[Path]) -> ClassLabels:
    by_name = dict(sorted((folder.name, str(folder)) for folder in set(folders)))
    numbers = {name: index for index, name in enumerate(by_name)}
    classes, first_uses = [numbers[folder.name] for folder in folders], dict(enumerate(by_name.values()))
    return ClassLabels(source=source, photos=photos, classes=classes, first_uses=first_uses, names=tuple(by_name))


def _by_number(source: Path, lines: Sequence[Listed], classes: Sequence[int]) -> ClassLabels:
    first_uses = {class_id: line.place for class_id, line in zip(classes[::-1], lines[::-1], strict=True)}
    return ClassLabels(source=source, photos=[line.photo for line in lines], classes=classes, first_uses=first_uses)


def _stated_class(line: Listed) -> int:
    if line.class_id is None:
        raise ConvchainError(f"{line.place}: other lines have a class's number after the path. Give this one its own.")
    return line.class_id


def _class_in_path(line: Listed, words: Sequence[str], source: Path) -> int:
    """Darknet looks for each class's word in the path. Here the nearest part decides, and `wildcat` is no `cat`."""
    if line.photo.parent.name in words:
        return words.index(line.photo.parent.name)
    for part in (line.photo.stem, *reversed(line.photo.parent.parts)):
        found = [word for word in words if word and word in part]
        found = [word for word in found if not any(word in other and word != other for other in found)]
        if len(found) > 1:
            raise ConvchainError(f"{line.place}: the path names several classes: {some_of(found)}. Rename the photo.")
        if found:
            return words.index(found[0])
    raise ConvchainError(f"{line.place}: the path holds none of the words in {source}. Rename the photo.")
