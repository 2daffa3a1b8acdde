"""ONNX Runtime 1.32: MatMulNBits is wrong when it is given g_idx.

This holds even for a g_idx that changes no group. At 4 bits it reads packed zero points, drops
them, and subtracts 8. At 2 bits its decoder is only an assert(false), which a release build leaves
out, so x is multiplied by memory that was never written.
"""

import numpy as np
import onnx
import onnxruntime

for bits in 4, 2:
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["com.microsoft": 1]>
        g (float[1,16] x, uint8[1,1,{2 * bits}] B, float[1] s, uint8[1] z, int32[16] i)
        => (float[1,1] y) {{
            y = com.microsoft.MatMulNBits<K=16, N=1, bits={bits}, block_size=16>(x, B, s, z, i)
        }}""")
    inputs = {"x": np.ones((1, 16), "f"), "B": np.full((1, 1, 2 * bits), 255, "B")}
    inputs |= {"s": np.ones(1, "f"), "z": np.zeros(1, "B"), "i": np.zeros(16, "i")}
    print(onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs))
    # 112, not 240; then anything, not 48
