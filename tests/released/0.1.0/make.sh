#!/usr/bin/env bash
# How the files in this folder were made: here, on x86-64 Linux, with convchain installed from commit 153f681.
# They stand for what users have stored, so never make them again. A new release gets a folder of its own.
set -euo pipefail
models=../../../models

mkdir -p sources/yolo sources/ssd artifacts/{onnx,nms,tvm,caffe,relay,ssd}
cp $models/darknet/yolo_single/model.{cfg,weights} sources/yolo
printf 'cat\ndog\n' >sources/yolo/model.names
sed 's/dim: 2 dim: 3/dim: 1 dim: 3/' $models/caffe/fork_ssd_detection/model.prototxt >sources/ssd/model.prototxt
cp $models/caffe/fork_ssd_detection/model.caffemodel sources/ssd

python -m convchain darknet sources/yolo/model.cfg -o artifacts/onnx/model.onnx
python -m convchain darknet sources/yolo/model.cfg -o artifacts/nms/model.onnx --head nms --conf 0.2 --size dynamic
python -m convchain darknet sources/yolo/model.cfg -o artifacts/tvm/model.so --target x86-64
python -m convchain darknet sources/yolo/model.cfg -o artifacts/caffe/model.prototxt
python -m convchain darknet sources/yolo/model.cfg -o artifacts/relay/model.relay
# The net's own confidence_threshold is 0.3 and its keep_top_k 15. Later releases refuse such a conf and max_det.
python -c 'import convchain
model = convchain.load("sources/ssd/model.prototxt", conf=0.1, max_det=100, mean=128, scale=1 / 64)
model.to_onnx("artifacts/ssd/model.onnx")'

for folder in sources artifacts/{onnx,caffe,ssd}; do
    python -m convchain zoo $folder --record
done
for name in onnx nms tvm ssd; do
    python -m convchain run artifacts/$name/model.[os]* $models/shapes/sample.png -o artifacts/$name/found.json
done
