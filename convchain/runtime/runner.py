"""Runs an artifact on arrays or photos."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence, Sized
from contextlib import closing
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from importlib.util import find_spec
from itertools import batched
from pathlib import Path
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import Any, Protocol, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from convchain.artifact import c_interface
from convchain.artifact.formats import format_of, runnable_suffixes
from convchain.artifact.metadata import Described, Metadata, check_within_graph_nms
from convchain.errors import CannotRunHere, ConvchainError, file_errors
from convchain.ir.detection import NmsRule
from convchain.ir.signature import Arrays, Trace, checked_inputs
from convchain.options import NMS_OPTIONS, Options, Size, StrPath
from convchain.runtime import results
from convchain.runtime.batches import PhotoResult, photos_in_a_batch, sample_of
from convchain.runtime.c_engine import CEngine
from convchain.runtime.photo_inputs import fitted_inputs, fitted_sample, photo_fitting, photo_pixels
from convchain.runtime.photos import Fitting, Photo, Resize
from convchain.runtime.results import Candidates, Detection, Detections, Prediction
from convchain.system import processor
from convchain.system.parallel import parallel_map

_PHOTO_SIZES = 16  # for which a Runner remembers how to fit them
_FEW_BATCHES = 4  # for each thread. Shorter jobs end sooner with all threads on one batch at a time
# A small network's photos go through each stage several in a row, which finds that stage's code in the caches.
_SMALL_NETWORK = 10**9  # multiply-adds
_PHOTOS_IN_A_ROW = 8
_BYTES_IN_A_ROW = 4 << 20  # of pixels, so that large photos still go one by one


class Engine(Protocol):
    metadata: Metadata
    resize: Resize | None

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]: ...

    def for_threads(self, count: int) -> Sequence[Engine]:
        """An engine for each of up to `count` new threads. On a CPU, each runs the network on that thread alone."""

    def time_layers(self, arrays: Sequence[np.ndarray]) -> list[tuple[str, float]]: ...

    def trace(self, arrays: Sequence[np.ndarray], layers: Collection[str]) -> Trace | None: ...


@dataclass(frozen=True)
class _Task[Found: Prediction]:
    """What to do with a photo."""

    options: Options
    read: Callable[[Any, Fitting, tuple[int, ...]], Iterable[Found]]  # from the outputs, the fit and the photo's size
    in_module: Callable[[CEngine, np.ndarray, Fitting], Iterable[Found] | None]  # all of it, if a CPU module can
    conf: float | None = None  # lower scores are of no use


@dataclass(frozen=True)
class _Waiting:
    """A photo whose batch is not yet full."""

    index: int  # in its group
    fitting: Fitting
    sample: np.ndarray


class Runner(Described):
    """An `.onnx` file in onnxruntime, or a compiled `.so`. One Runner may be called from several threads.

    A `.so` is code, and opening it runs that code. `threads` is by default one for each usable core. `device` is the
    number of the GPU, for a module that needs one, and by default 0.
    """

    def __init__(self, path: StrPath, threads: int | None = None, device: int | None = None) -> None:
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= processor.MAX_THREADS):
            raise ConvchainError(f"--threads must be from 1 to {processor.MAX_THREADS}, not {threads!r}.")
        if device is not None and not (type(device) is int and device >= 0):
            raise ConvchainError(f"--device must be the number of a GPU, counted from 0, not {device!r}.")
        self.path, self._threads = Path(path), threads
        self._engine = _open(self.path, threads, device)
        self._fitting = lru_cache(_PHOTO_SIZES)(partial(photo_fitting, self._engine.metadata))
        self.metadata = self._engine.metadata
        self._accepted: list[object] | None = None

    def with_metadata(self, metadata: Metadata) -> Self:
        """The same network, with other class names or another way to prepare photos."""
        runner = copy.copy(self)
        runner.metadata, runner._fitting = metadata, lru_cache(_PHOTO_SIZES)(partial(photo_fitting, metadata))
        return runner

    def run(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        """The outputs by name, in order."""
        return dict(zip(self.metadata.outputs, self._engine.run(self._checked(inputs)), strict=True))

    def time_layers(self, inputs: Mapping[str, ArrayLike]) -> list[tuple[str, float]]:
        """The label and seconds of each kernel, in the order in which they run."""
        return self._engine.time_layers(self._checked(inputs))

    def trace(self, inputs: Mapping[str, ArrayLike], layers: Collection[str] = ()) -> Trace | None:
        """What is computed on the way: ONNX's tensors by their names, or a module's by their layers.

        `layers` keeps only those of some layers. Modules from TVM's stock pipeline show none, and give None.
        """
        return self._engine.trace(self._checked(inputs), frozenset(layers))

    def run_photo(self, photo: Photo, *, size: Size | None = None, letterbox: bool | None = None) -> Arrays:
        """The outputs for a photo, prepared as the artifact says. `size` is for dynamic artifacts."""
        options = Options.parse(size=size, letterbox=letterbox)
        return cast(Arrays, self._run_photo(photo_pixels(self.metadata, photo), options)[0])

    def detect(
        self,
        photo: Photo,
        *,
        conf: float | None = None,
        iou: float | None = None,
        max_det: int | None = None,
        size: Size | None = None,
        letterbox: bool | None = None,
    ) -> list[Detection]:
        """The objects in a photo, best first. What is not given is as the artifact records it."""
        task = self._detecting(Options.parse(conf=conf, iou=iou, max_det=max_det, size=size, letterbox=letterbox))
        return self._find(task, photo)

    def classify(
        self, photo: Photo, top: int = 5, *, size: Size | None = None, letterbox: bool | None = None
    ) -> list[Prediction]:
        """The likeliest classes of a photo, best first."""
        task = self._classifying(Options.parse(size=size, letterbox=letterbox), top)
        return self._find(task, photo)

    def detect_many(
        self,
        photos: Iterable[Photo],
        *,
        conf: float | None = None,
        iou: float | None = None,
        max_det: int | None = None,
        size: Size | None = None,
        letterbox: bool | None = None,
        keep_pixels: bool = False,
    ) -> Generator[PhotoResult[Detection]]:
        """As `detect`, for each photo in order. The threads work a few photos ahead of the caller."""
        task = self._detecting(Options.parse(conf=conf, iou=iou, max_det=max_det, size=size, letterbox=letterbox))
        return self._find_many(task, _many(photos), keep_pixels)

    def classify_many(
        self,
        photos: Iterable[Photo],
        top: int = 5,
        *,
        size: Size | None = None,
        letterbox: bool | None = None,
        keep_pixels: bool = False,
    ) -> Generator[PhotoResult[Prediction]]:
        """As `classify`, for each photo in order. The threads work a few photos ahead of the caller."""
        task = self._classifying(Options.parse(size=size, letterbox=letterbox), top)
        return self._find_many(task, _many(photos), keep_pixels)

    def _detecting(self, options: Options) -> _Task[Detection]:
        rule = self._nms_rule(options)

        def read(outputs: Arrays | Candidates, fitting: Fitting, photo_size: tuple[int, ...]) -> Detections:
            return results.detections(outputs, self.metadata, rule, fitting.shape[:1:-1], fitting.placement, photo_size)

        def in_module(engine: CEngine, pixels: np.ndarray, fitting: Fitting) -> Detections | None:
            found = engine.detect(pixels, fitting, rule)
            return None if found is None else Detections(*found, self.names)

        return _Task(options, read, in_module, rule.conf)

    def _classifying(self, options: Options, top: int) -> _Task[Prediction]:
        if not (isinstance(top, int) and top >= 1):
            raise ConvchainError(f"top must be a positive whole number, not {top!r}.")

        def in_module(engine: CEngine, pixels: np.ndarray, fitting: Fitting) -> list[Prediction] | None:
            found = engine.classify(pixels, fitting, top)
            return None if found is None else results.labelled(found, self.names)

        return _Task(options, lambda outputs, *_: results.predictions(outputs, self.metadata, top), in_module)

    def _find[Found: Prediction](self, task: _Task[Found], photo: Photo) -> list[Found]:
        return list(self._run_task(task, photo_pixels(self.metadata, photo))())

    def _run_task[Found: Prediction](self, task: _Task[Found], pixels: np.ndarray) -> Callable[[], Iterable[Found]]:
        """Runs the network now, and gives a function that reads its outputs."""
        if isinstance(self._engine, CEngine):
            found = task.in_module(self._engine, pixels, self._fitting_for(pixels, task.options))
            if found is not None:
                return lambda: found
        return partial(task.read, *self._run_photo(pixels, task.options, task.conf), pixels.shape[1::-1])

    def _find_many[Found: Prediction](
        self, task: _Task[Found], photos: Iterable[Photo], keep_pixels: bool
    ) -> Generator[PhotoResult[Found]]:
        """Each thread takes a batch all the way from its files to its results.

        Beside threads that only decode, a network spread over all cores would wait for them at every layer.
        """
        batch, threads = photos_in_a_batch(self.metadata), self._threads or processor.usable_cores()
        is_short = isinstance(photos, Sized) and len(photos) < _FEW_BATCHES * threads * batch
        group_size = batch if batch > 1 or keep_pixels else self._photos_in_a_row(photos, threads)
        find = Runner._find_in_stages if batch == 1 else Runner._find_in_batch
        idle: SimpleQueue[Runner] = SimpleQueue()
        for engine in [self._engine] * threads if is_short else self._engine.for_threads(threads):
            idle.put(self._with_engine(engine))

        def work(group: Sequence[Photo]) -> list[PhotoResult[Found]]:
            runner = idle.get()
            try:
                return find(runner, task, group, keep_pixels)
            finally:
                idle.put(runner)

        with closing(parallel_map(work, batched(photos, group_size, strict=False), idle.qsize())) as groups:
            for group in groups:
                yield from group

    def _photos_in_a_row(self, photos: Iterable[Photo], threads: int) -> int:
        """Only a long list is grouped. A camera's frames must not wait, nor a short job end on one thread."""
        is_long = isinstance(photos, list | tuple) and len(photos) >= _FEW_BATCHES * threads * _PHOTOS_IN_A_ROW
        work = self.metadata.multiply_adds
        return _PHOTOS_IN_A_ROW if is_long and isinstance(work, int) and 0 < work < _SMALL_NETWORK else 1

    def _with_engine(self, engine: Engine) -> Self:
        runner = copy.copy(self)
        runner._engine = engine
        return runner

    def _read(self, photo: Photo, keep_pixels: bool) -> tuple[PhotoResult, np.ndarray | None]:
        """A result with nothing found so far, and the pixels unless the photo is damaged."""
        try:
            pixels = photo_pixels(self.metadata, photo)
        except ConvchainError as error:
            return PhotoResult(photo, error=ConvchainError(str(error))), None  # a traceback would hold pixels
        return PhotoResult(photo, (pixels.shape[1], pixels.shape[0]), pixels=pixels if keep_pixels else None), pixels

    def _find_in_stages[Found: Prediction](
        self, task: _Task[Found], photos: Sequence[Photo], keep_pixels: bool
    ) -> list[PhotoResult[Found]]:
        """For a network that takes one photo: several are decoded, then run, and then their outputs are read."""
        done: list[PhotoResult[Found]] = []
        waiting: dict[int, np.ndarray] = {}
        for photo in photos:
            result, pixels = self._read(photo, keep_pixels)
            if pixels is not None:
                waiting[len(done)] = pixels
            done.append(result)
            if len(done) == len(photos) or sum(x.nbytes for x in waiting.values()) > _BYTES_IN_A_ROW:
                runs = {index: self._run_task(task, x) for index, x in waiting.items()}
                for index, read in runs.items():
                    done[index] = replace(done[index], unlisted=read())
                waiting.clear()
        return done

    def _find_in_batch[Found: Prediction](
        self, task: _Task[Found], photos: Sequence[Photo], keep_pixels: bool
    ) -> list[PhotoResult[Found]]:
        """For as many photos as a batch holds, or fewer. Only their inputs wait for the others, not their pixels."""
        done: list[PhotoResult[Found]] = []
        batches: dict[tuple[int, ...], list[_Waiting]] = defaultdict(list)  # an open size may follow the photo
        for photo in photos:
            result, pixels = self._read(photo, keep_pixels)
            if pixels is not None:
                fitting = self._fitting_for(pixels, task.options)
                sample = fitted_sample(self.metadata, pixels, fitting, self._engine)
                batches[fitting.shape].append(_Waiting(len(done), fitting, sample))
            done.append(result)
        for shape, batch in batches.items():
            (name,), samples = self.inputs, [waiting.sample for waiting in batch]
            outputs = self.run({name: np.concatenate(samples + samples[-1:] * (shape[0] - len(samples)))})
            for index, waiting in enumerate(batch):
                own, result = sample_of(outputs, self.metadata, index), done[waiting.index]
                done[waiting.index] = replace(result, unlisted=task.read(own, waiting.fitting, result.size))
        return done

    def _fitting_for(self, pixels: np.ndarray, options: Options) -> Fitting:
        return self._fitting(pixels.shape[1::-1], options.size, options.letterbox)

    def _run_photo(
        self, pixels: np.ndarray, options: Options, conf: float | None = None
    ) -> tuple[Arrays | Candidates, Fitting]:
        """A GPU prepares most photos itself, and with `conf` may give only the scores above that."""
        fitting = self._fitting_for(pixels, options)
        run_on_gpu = None if fitting.antialiased_size else getattr(self._engine, "run_photo", None)
        found = run_on_gpu and run_on_gpu(pixels, fitting, conf)
        if isinstance(found, list):
            found = dict(zip(self.metadata.outputs, found, strict=True))
        return found or self.run(fitted_inputs(self.metadata, pixels, fitting, self._engine)), fitting

    def _checked(self, inputs: Mapping[str, Any]) -> list[np.ndarray]:
        """Arrays like the last ones pass at once, since checking takes as long as the smallest networks do."""
        if type(inputs) is dict and _traits(inputs) == self._accepted:
            return list(inputs.values())
        arrays, _ = checked_inputs(inputs, self.inputs, self.metadata.size_rules)
        self._accepted = _traits(arrays)
        return list(arrays.values())

    def _nms_rule(self, options: Options) -> NmsRule:
        if self.metadata.nms is None:
            remedy = {
                "raw": "Convert with --head boxes",
                None: "Run it on arrays, or write its outputs to .npz",
            }
            raise ConvchainError(
                f"The outputs of {self.path} do not give detections. "
                f"{remedy.get(self.metadata.head, 'This head needs its objectness too: convert with --head nms')}."
            )
        if limits := self.metadata.graph_nms:
            check_within_graph_nms(options, limits, self.metadata.head, str(self.path))
        return options.applied_to(self.metadata.nms, *NMS_OPTIONS)


def _many(photos: Iterable[Photo]) -> Iterable[Photo]:
    """A path would be taken apart into letters, and a photo's array into rows."""
    is_one = isinstance(photos, str) or (isinstance(photos, np.ndarray) and photos.ndim < 4)
    if is_one or not isinstance(photos, Iterable):
        raise ConvchainError(f"Give a list of photos, or another iterable, not one {type(photos).__name__}.")
    return photos


def _traits(arrays: Mapping[str, Any]) -> list[object]:
    return [type(x) is np.ndarray and (name, x.shape, x.strides, x.dtype) for name, x in arrays.items()]


def read_metadata(path: Path) -> Metadata:
    """What an artifact says about itself. A `.so` is not loaded, so none of its code runs."""
    if (format := format_of(path)) and format.describe:
        _check_is_readable(path)
        return resolve_name(format.describe)(path)
    return _open(path, threads=1).metadata


def _open(path: Path, threads: int | None, device: int | None = None) -> Engine:
    if not ((format := format_of(path)) and format.engine):
        suffixes = " or ".join(runnable_suffixes())
        raise ConvchainError(f"{path} is not an artifact that can be run. Convert it to {suffixes} first.")
    _check_is_readable(path)
    return resolve_name(format.engine)(path, threads, device)


def _check_is_readable(path: Path) -> None:
    with file_errors("read", path):
        path.open("rb").close()


def _refuse_device(path: Path, device: int | None) -> None:
    if device is not None:
        raise ConvchainError(f"--device does not apply: {path} runs on the CPU.")


def open_onnx(path: Path, threads: int | None, device: int | None) -> Engine:
    _refuse_device(path, device)
    from convchain.runtime.onnx_engine import OnnxEngine

    return OnnxEngine(path, threads or 0)


def open_module(path: Path, threads: int | None, device: int | None) -> Engine:
    metadata = read_metadata(path)
    if metadata.target["kind"] == "llvm":
        _refuse_device(path, device)
    if c_interface.VERSION_KEY in metadata.target:
        return CEngine(path, metadata, threads)
    if not find_spec("tvm"):
        raise CannotRunHere(path, "it needs TVM. Install all of convchain, or for a CPU convert the model again")
    if metadata.target["kind"] == "cuda":
        from convchain.runtime.cuda_engine import CudaEngine

        return CudaEngine(path, metadata, device or 0)
    from convchain.runtime.tvm_engine import TvmEngine

    return TvmEngine(path, threads, device or 0)
