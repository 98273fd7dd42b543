"""The check of what follows the last weights."""

import convchain

BRANCH = """
layer {{ name: "{0}" type: "Convolution" bottom: "data" top: "{0}"
        convolution_param {{ num_output: {1} kernel_size: 1 }} }}
layer {{ name: "{0}_p" type: "Permute" bottom: "{0}" top: "{0}_p" permute_param {{ order: [0, 2, 3, 1] }} }}
layer {{ name: "{0}_f" type: "Flatten" bottom: "{0}_p" top: "{0}_f" }}
"""
START = 'layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [1, 3, 4, 4] } } }'
END = """
layer { name: "conf" type: "Concat" bottom: "a_f" bottom: "b_f" top: "conf" }
layer { name: "pairs" type: "Reshape" bottom: "conf" top: "pairs" reshape_param { shape { dim: [0, -1, 2] } } }
layer { name: "scores" type: "Softmax" bottom: "pairs" top: "scores" softmax_param { axis: 2 } }
layer { name: "flat" type: "Flatten" bottom: "scores" top: "flat" }
layer { name: "priors" type: "PriorBox" bottom: "data" bottom: "data" top: "priors"
        prior_box_param { min_size: [1, 2] variance: [0.1, 0.1, 0.2, 0.2] } }
layer { name: "out" type: "DetectionOutput" bottom: "loc_f" bottom: "flat" bottom: "priors" top: "out"
        detection_output_param { num_classes: 2 nms_param { nms_threshold: 0.45 top_k: 20 } code_type: CENTER_SIZE
                                 keep_top_k: 10 confidence_threshold: 0.01 } }
"""


def test_a_fused_tensor_is_not_mistaken_for_another_of_its_size(tmp_path):
    """The 32 scores of the one class are fused away, and the convolutions `a` and `b` give 32 values each."""
    branches = (BRANCH.format(name, filters) for name, filters in [("a", 2), ("b", 2), ("loc", 8)])
    (tmp_path / "ssd.prototxt").write_text(START + "".join(branches) + END)
    model = convchain.load(tmp_path / "ssd.prototxt", random_weights=True)
    assert str(model.save(tmp_path / "ssd.so", precision="int16").verification).startswith("Verified")
