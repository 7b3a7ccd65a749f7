"""Write `unet.onnx`: a tiny U-Net as an exporter might leave it, with its input fixed at a size that does not work."""

import numpy as np
import onnx

model = onnx.parser.parse_model("""
<ir_version: 10, opset_import: ["" : 19]>
unet (float[1, 3, 75, 100] image) => (float[N, C, H, W] mask) {
    [conv] features = Conv <pads = [1, 1, 1, 1]> (image, conv_weight)
    [norm] normalized = BatchNormalization (features, scale, shift, mean, variance)
    [act] skip = Relu (normalized)
    [down] small = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (skip)
    [twice] scales = Constant <value = float[4] {1, 1, 2, 2}> ()
    [up] large = Resize <mode = "nearest"> (small, "", scales)
    [keep] kept = Identity (skip)
    [join] joined = Concat <axis = 1> (large, kept)
    [head] mask = Conv (joined, head_weight)
}
""")
random = np.random.default_rng(0)
shapes = {"conv_weight": (8, 3, 3, 3), "scale": 8, "shift": 8, "mean": 8, "variance": 8, "head_weight": (1, 16, 1, 1)}
for name, shape in shapes.items():
    values = random.uniform(0.5, 1.5, shape).astype("float32")
    model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
onnx.save(model, "unet.onnx")
