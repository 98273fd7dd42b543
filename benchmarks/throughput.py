"""Times whole jobs against the rate that decoding and the network allow on these cores. The goal is 80% of it.

    python -m benchmarks.throughput yolo-fastest-1.1.so coco128/obj

The folder holds photos with YOLO label files beside them. They are repeated to make a folder of 2,000, and the camera
of a 720p video pans over them. Each job also runs at a quarter of its size, to show whether memory grows, and
the rate without starting up.

The limit is cores / (decoding + network), each timed alone on one core. It allows nothing for starting up, resizing,
NMS or writing, which the jobs' times include. On a busy machine, read the column that counts processor time.
"""

import argparse
import itertools
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.processes import cost
from convchain.system.processor import usable_cores

FRAME_SIZE, FRAME_RATE, FRAMES_FOR_EACH_PHOTO = (1280, 720), 30, 50
TIMED = 250  # photos, frames or runs of the network, for the limit


def write_folder(photos, count, folder):
    folder.mkdir()
    for number, photo in zip(range(count), itertools.cycle(photos)):
        for file in filter(Path.exists, (photo, photo.with_suffix(".txt"))):
            (folder / f"{number:06}{file.suffix}").symlink_to(file.resolve())


def write_video(photos, count, path):
    import av
    import numpy as np
    from PIL import Image

    width, height = FRAME_SIZE
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "veryfast"})
        stream.cctx.width, stream.cctx.height = FRAME_SIZE
        for number in range(count):
            scene, shift = divmod(number, FRAMES_FOR_EACH_PHOTO)
            if shift == 0:
                photo = Image.open(photos[scene % len(photos)]).convert("RGB")
                wide = np.asarray(photo.resize((width + FRAMES_FOR_EACH_PHOTO, height)))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(wide[:, shift : shift + width].copy(), "rgb24")))
        container.mux(stream.encode(None))


def seconds_for_each(steps):
    start = time.process_time()
    count = sum(1 for _ in itertools.islice(steps, TIMED))
    return (time.process_time() - start) / count


def time_photos(folder):
    import numpy as np
    from PIL import Image

    return seconds_for_each(np.asarray(Image.open(file)) for file in sorted(folder.iterdir()) if file.suffix != ".txt")


def time_frames(path):
    """To RGB, as a photo is."""
    import av

    with av.open(path) as container:
        container.streams.video[0].cctx.thread_count, converter = 1, av.video.reformatter.VideoReformatter()
        return seconds_for_each(converter.reformat(x, format="rgb24", threads=1) for x in container.decode(video=0))


def time_network(artifact, photo):
    """For one photo of a batch."""
    from convchain import Runner
    from convchain.options import Options
    from convchain.runtime.photo_inputs import photo_inputs, photo_pixels

    runner = Runner(artifact, threads=1)
    inputs, _ = photo_inputs(runner.metadata, photo_pixels(runner.metadata, photo), Options())
    inputs = {name: x.copy() for name, x in inputs.items()}
    seconds_for_each(runner.run(inputs) for _ in range(TIMED))  # until TVM's idle threads have stopped spinning
    return seconds_for_each(runner.run(inputs) for _ in range(TIMED)) / len(next(iter(inputs.values())))


def apart(function, *arguments):
    """In a process of its own. Linux counts this one's peak memory into that of each command that it starts."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("artifact", type=Path, help="a detector for the CPU")
    parser.add_argument("photos", type=Path)
    parser.add_argument("--count", type=int, default=2000, help="of photos, and of frames")
    parser.add_argument("--jobs", nargs="+", choices=["folder", "video", "eval"], default=["folder", "video", "eval"])
    parser.add_argument("--rounds", type=int, default=3, help="the fastest counts")
    args = parser.parse_args()
    photos = sorted(file for file in args.photos.iterdir() if file.suffix.lower() in (".jpg", ".jpeg", ".png"))
    counts, cores = (args.count // 4, args.count), usable_cores()
    network = min(apart(time_network, args.artifact, photos[0]) for _ in range(args.rounds))

    print(f"{args.artifact.name} takes {1e3 * network:.2f} ms on one of the {cores} cores.\n")
    print(
        "| Job | Decoding, ms | Limit, a second | Reached | Of the limit | Without starting up | By processor time "
        f"| Peak MB at {counts[0]:,} | at {counts[1]:,} |\n" + "|---" * 9 + "|"
    )
    for job in args.jobs:
        suffix, write, time_decoding = (
            (".mp4", write_video, time_frames) if job == "video" else ("", write_folder, time_photos)
        )
        with tempfile.TemporaryDirectory() as folder:
            costs = []
            for count in counts:
                apart(write, photos, count, data := Path(folder, f"{count}{suffix}"))
                words = ["eval", args.artifact, "--data", data] if job == "eval" else ["run", args.artifact, data]
                costs.append(min(cost(sys.executable, "-m", "convchain", *words, "--json") for _ in range(args.rounds)))
            decoding = min(apart(time_decoding, data) for _ in range(args.rounds))
        small, large = costs
        limit, reached = cores / (decoding + network), args.count / large.seconds
        steady = (counts[1] - counts[0]) / (large.seconds - small.seconds)
        print(
            f"| {job} | {1e3 * decoding:.2f} | {limit:.0f} | {reached:.0f} | {reached / limit:.0%} "
            f"| {steady / limit:.0%} | {args.count * (decoding + network) / large.cpu_seconds:.0%} "
            f"| {small.peak_bytes / 1e6:.0f} | {large.peak_bytes / 1e6:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
