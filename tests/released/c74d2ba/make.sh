#!/usr/bin/env bash
# How the module in this folder was made: on x86-64 Linux, with convchain installed from commit c74d2ba. Never make it again.
python -m convchain darknet ../0.1.0/sources/yolo/model.cfg -o model.so --target x86-64
