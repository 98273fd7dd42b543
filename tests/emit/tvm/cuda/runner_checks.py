"""Checks of `Runner` that need a GPU. test_runners.py calls them in a process that finds the emulator."""

import ctypes
import gc
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tvm
from PIL import Image

import convchain
from convchain import ConvchainError, Runner, cuda_toolkit
from convchain.artifact.preprocessing import MeanImage, Preprocessing
from convchain.errors import CannotRunHere
from convchain.ir.dims import symbol
from convchain.options import Options
from convchain.runtime import results
from convchain.runtime.photo_inputs import photo_inputs, photo_pixels
from tests.emit.tvm.cuda.real_gpu import IS_REAL
from tests.support import model_of, normal, placeholder

CUDA = ctypes.CDLL("libcudart.so.13")
ONES = {"x": np.ones(4, "f4")}
DETECTOR = """
[net]\nwidth=32\nheight=24\nchannels=3
[convolutional]\nfilters=8\nsize=3\nstride=2\npad=1\nactivation=leaky
[convolutional]\nfilters=105\nsize=1\nactivation=linear
[yolo]\nmask=0,1,2\nanchors=4,5,8,6,12,14\nclasses=30\nnum=3
"""


@contextmanager
def logged():
    """The driver's events in the block, once it ends. A real driver tells none."""
    events, log = [], Path(os.environ["EMULATOR_LOG"])
    log.write_text("")
    yield events
    events += log.read_text().splitlines()


def kinds(events):
    return [event.rstrip(" 0123456789") for event in events]


def tripling(name, target="cuda", length=4):
    x = placeholder(length)
    model = model_of([x], [x * 3], {} if length == 4 else {"n": 4})
    return model.to_tvm(Path(name), target=target, verify=False)


def detector(name, **options):
    Path("net.cfg").write_text(DETECTOR)
    return convchain.load("net.cfg", random_weights=True, **options).save(name, target="cuda", verify=False).path


def photo(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def current_gpu():
    CUDA.cudaGetDevice(ctypes.byref(device := ctypes.c_int()))
    return device.value


@contextmanager
def another_user_of_cuda():
    """A thread that allocates, frees and waits all the while, as PyTorch does. Gives the errors that it meets."""
    errors, stop = set(), threading.Event()

    def work():
        while not stop.wait(0.001):
            errors.add(CUDA.cudaMalloc(ctypes.byref(block := ctypes.c_void_p()), ctypes.c_size_t(4)))
            errors.update([CUDA.cudaFree(block), CUDA.cudaStreamSynchronize(None)])
            errors.discard(0)

    (thread := threading.Thread(target=work)).start()
    try:
        yield errors
    finally:
        stop.set()
        thread.join()


def threads():
    fixed, dynamic = tripling("fixed.so"), tripling("dynamic.so", length=symbol("n"))
    os.environ["EMULATOR_RECORDING_MS"] = "50"
    shared = Runner(fixed)

    # The emulator does hold NVIDIA's rule: TVM's own way to record fails beside such a thread, and makes it fail.
    if not IS_REAL:  # whose recording is over too soon
        main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(tripling("stock.so"))), tvm.cuda())["main"]
        x = tvm.runtime.tensor(ONES["x"], tvm.cuda())
        with another_user_of_cuda() as errors, pytest.raises(RuntimeError, match="while capturing"):
            main(x)
        assert errors

    def work(number):
        inputs = {"x": np.full(4, number, "f4")}
        for runner in (shared, Runner(fixed), Runner(dynamic)):
            assert runner.run(inputs)["y0"].tolist() == [3 * number] * 4
            assert number % 3 or all(0 < seconds < 60 for _, seconds in runner.time_layers(inputs))

    with another_user_of_cuda() as errors, ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))
    assert not errors


def lifetimes():
    path = tripling("m.so")
    with logged() as events:
        first, second = Runner(path), Runner(path)
        del second
        earlier = first.run(ONES)["y0"]
        third = Runner(path)
        assert first.run({"x": 2 * ONES["x"]})["y0"][0] == 6
        del first
        assert third.run(ONES)["y0"][0] == 3
        del third
    assert earlier.tolist() == [3] * 4
    assert IS_REAL or events.count("allocate") == events.count("free") > 0


def steady_calls():
    pixels = photo(480, 40, 3)
    for options in ({}, {"head": "packed"}, {"head": "nms", "max_det": 10}, {"size": "dynamic"}):
        runner = Runner(detector("m.so", **options))
        inputs, count = {"input": normal(1, 3, 24, 32)}, len(runner.outputs)
        runner.run(inputs)
        runner.detect(pixels, conf=0.6)
        with logged() as run:
            runner.run(inputs)
        with logged() as detect:
            runner.detect(pixels, conf=0.6)
        if IS_REAL:
            continue

        launches = set() if "size" in options else {"graph"}
        assert set(kinds(run + detect)) == {"upload", "kernel", "download", "synchronise"} | launches
        assert not launches or kinds(run) == ["upload", "graph", *["download"] * count, "synchronise"]
        assert run.count("synchronise") == detect.count("synchronise") == 1
        (up,), (down,) = ([int(x.split()[1]) for x in detect if way in x] for way in ("upload", "download"))
        assert up < pixels.nbytes / 5  # only the rows that the resize reads
        assert down == (10 * 6 * 4 if "max_det" in options else 4097 * 24)


def photos():
    """The network gives its input back, so this compares what the GPU and the CPU make of each photo."""
    big = photo(150, 70, 4)
    pictures = [photo(5, 7, 3), photo(1, 1, 3), photo(9, 31), big, big[..., :3].copy(), big[3:40, 5:50, :3]]
    pictures += [big[..., 2::-1], big[::-1, ::-2], big.transpose(1, 0, 2), Image.fromarray(big).convert("P")]
    x = placeholder(2, 3, symbol("height"), symbol("width"))
    model = model_of([x], [x * 1], {"height": 12, "width": 16})
    runner = Runner(model.to_tvm(Path("m.so"), target="cuda", verify=False))
    ways = [
        Preprocessing("stretch", "darknet", scale=(1 / 255,)),
        Preprocessing("letterbox", "darknet", "bgr", mean=(104, 117, 123), scale=(0.5, 1, 2)),
        Preprocessing("crop", crop_fraction=(0.8, 0.9), mean=(100,)),
        Preprocessing(mean_image=MeanImage.of(normal(3, 12, 16))),
    ]
    for how in ways:
        object.__setattr__(runner.metadata, "preprocessing", how)
        runner._fitting.cache_clear()
        for picture in pictures:
            for options in ({}, {"size": (9, 20), "letterbox": True}):
                pixels = photo_pixels(runner.metadata, picture)
                want = photo_inputs(runner.metadata, pixels, Options.parse(**options))[0]["x"]
                with logged() as events:
                    got = runner.run_photo(picture, **options)["y0"]
                np.testing.assert_allclose(got, want, rtol=0, atol=1e-6 * 255 * max(how.scale), strict=True)
                assert IS_REAL or (f"upload {want.nbytes}" in events) == bool(how.mean_image)


def candidates():
    pixels = photo(30, 50, 3)
    for options in ({"batch": 2}, {"head": "packed"}):
        runner = Runner(detector("m.so", **options))
        outputs, metadata = runner.run_photo(pixels), runner.metadata
        scores = np.sort(outputs["scores"][0] if "scores" in outputs else outputs["output"][0, 4:], None)[::-1]
        placement = photo_inputs(metadata, pixels, Options())[1]
        for count in (0, 50, 4096, 4097):
            rule = Options(conf=float(scores[count])).applied_to(metadata.nms, "conf")
            with logged() as events:
                found = runner.detect(pixels, conf=rule.conf)
            assert found == list(results.detections(outputs, metadata, rule, (32, 24), placement, (50, 30)))
            assert bool(found) == bool(count)
            assert IS_REAL or events.count("synchronise") == 1 + (np.count_nonzero(scores > scores[count]) > 4096)


def layers():
    for options in ({}, {"batch": "dynamic"}):
        runner, inputs = Runner(detector("m.so", **options)), {"input": normal(1, 3, 24, 32)}
        model = convchain.load("net.cfg", random_weights=True, **options)
        on_cpu = dict(Runner(model.to_tvm(Path("cpu.so"), verify=False)).trace(inputs))
        traced = dict(runner.trace(inputs))
        assert len(traced) >= 2 and list(traced) == list(on_cpu)
        for layer, tensor in traced.items():
            np.testing.assert_allclose(tensor, on_cpu[layer], atol=1e-4)
        assert list(dict(runner.trace(inputs, [layer]))) == [layer]

    Path("net.cfg").write_text(DETECTOR.replace("leaky", "relu"))
    with pytest.raises(ConvchainError, match=r"first layer that diverges: .*net.cfg.*\b6\b"):
        convchain.audit("net.cfg", against="m.so", random_weights=True)


def heads():
    Path("net.cfg").write_text(DETECTOR)
    model = convchain.load("net.cfg", random_weights=True, head="nms", conf=0.6, max_det=10)
    verification = str(model.save("m.so", target="cuda", precision="fp16").verification)
    assert "before the NMS" in verification and "Not checked" not in verification, verification


def two_gpus():
    """An sm_86, on which modules are made, and an sm_90."""
    own, source, newer = tripling("own.so"), tripling("source.so", "cuda:sm_80"), tripling("newer.so", "cuda:sm_90")
    for path in (own, source):
        runners = [Runner(path, device=1), Runner(path)]
        assert [runner.run(ONES)["y0"][0] for runner in runners * 2] == [3] * 4
    assert Runner(newer, device=1).time_layers(ONES)
    assert convchain.bench(newer, device=1, seconds=0).runs
    gc.collect()
    assert current_gpu() == 0
    with pytest.raises(CannotRunHere, match="sm_90 or later, and this one is sm_86"):
        Runner(newer)
    with pytest.raises(CannotRunHere, match="no GPU 2, since the driver shows 2"):
        Runner(own, device=2)

    # What convchain 0.1 stored: machine code for the GPU at hand, and nothing else.
    Path("old.so").write_bytes(own.read_bytes().replace(b"code=compute_86", b" " * 15))
    assert Runner("old.so").run(ONES)["y0"][0] == 3
    with pytest.raises(CannotRunHere, match=r"machine code for sm_86 alone\. Convert the model again"):
        Runner("old.so", device=1).run(ONES)


def later_gpu():
    """An sm_90, on which the module is made, and a GPU that the compiler does not know."""
    own, source = tripling("own.so"), tripling("source.so", "cuda:sm_75")
    assert b"code=sm_90a code=compute_90\n" in own.read_bytes()
    assert Runner(source, device=1).run(ONES)["y0"][0] == 3

    def compile_nothing(source):
        raise AssertionError("loading should need no compiler")

    cuda_toolkit.set_up_tvm()
    tvm.register_global_func("tvm_callback_cuda_compile", compile_nothing, override=True)
    assert [Runner(own, device=device).run(ONES)["y0"][0] for device in (0, 1)] == [3, 3]


if __name__ == "__main__":
    for check in sys.argv[1:]:
        globals()[check]()
