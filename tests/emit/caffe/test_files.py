"""The prototxt as a reader sees it."""

import convchain
from convchain.ir import Origin, Window, at, ops
from convchain.ir.build import narrow
from tests.emit.caffe.graphs import awkwardly_named
from tests.emit.samples import assert_same
from tests.support import model_of, normal, placeholder

EXPECTED = """
name: "net"
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 1 dim: 3 dim: 8 dim: 8 } } }
layer { name: "conv" type: "Convolution" bottom: "x" top: "conv"
        convolution_param { num_output: 4 kernel_size: 3 pad: 1 } }
layer { name: "conv_relu" type: "ReLU" bottom: "conv" top: "conv" relu_param { negative_slope: 0.1 } }
layer { name: "gate" type: "Slice" bottom: "conv" top: "gate" top: "gate_1" slice_param { slice_point: 2 } }
layer { name: "gate_eltwise" type: "Eltwise" bottom: "gate" bottom: "gate_1" top: "y0"
        eltwise_param { operation: PROD } }
layer { name: "gate_scale" type: "Scale" bottom: "y0" top: "y0" scale_param { bias_term: true } }
"""


def test_it_reads_as_if_a_person_wrote_it(tmp_path):
    x = placeholder(1, 3, 8, 8)
    with at(Origin("conv")):
        y = ops.LeakyRelu(0.1)(ops.Conv(normal(4, 3, 3, 3), normal(4), Window.square(3, pad=1))(x))
    with at(Origin("gate")):
        y = narrow(y, 1, 0, 2) * narrow(y, 1, 2, 2) * normal(2, 1, 1) + normal(2, 1, 1)
    lines = model_of([x], [y]).to_caffe(tmp_path / "net.prototxt").read_text().splitlines()
    assert " ".join(line for line in lines if not line.startswith("#")).split() == EXPECTED.split()


def test_names_stay_text(tmp_path):
    model, inputs = awkwardly_named()
    again = convchain.load(model.to_caffe(tmp_path / 'a "net".prototxt'))
    assert (again.inputs, again.outputs, again.names) == (model.inputs, model.outputs, model.names)
    assert {node.origin.layer for node in model.graph.outputs.values()} <= {n.origin.layer for n in again.graph.nodes}
    assert_same(list(again.run(inputs).values()), model.run(inputs))


def test_class_names_and_preprocessing_survive(shapes, tmp_path):
    again = convchain.load(shapes.to_caffe(tmp_path / "net.prototxt"))
    assert again.names == shapes.names != ()
    assert (again.metadata.preprocessing, again.metadata.head) == (shapes.metadata.preprocessing, "raw")
