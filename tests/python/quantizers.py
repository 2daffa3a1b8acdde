"""Quantizers of x in numpy, written from docs/activations.md, and products that have one inside."""

import numpy as np

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = np.array([(c % 8 + 8 * (c >= 8)) * 2.0 ** (max(c // 8, 1) - 10) for c in range(127)])
ROUND = {
    "even": np.rint,
    "away": lambda v: np.copysign(np.floor(np.abs(v).astype(np.float64) + 0.5), v),
    "truncate": np.trunc,
}


def encode(values, table, rounding="even"):
    """The codes of a float type whose magnitudes are `table`, and their values."""
    place = np.interp(np.abs(values), table, np.arange(len(table)))
    code = ROUND[rounding](place).astype(np.uint8)
    sign = 1 << (len(table) - 1).bit_length()
    return code | (np.signbit(values) * sign).astype(np.uint8), np.copysign(table[code], values)


def to_bf16(values):
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def reduce_blocks(function, x, block):
    if block == "tensor":
        return function.reduce(x, axis=None).reshape(1, 1)
    starts = [0] if block == "row" else np.arange(0, x.shape[1], block)
    return function.reduceat(x, starts, axis=1)


def spread(scales, x, block):
    return scales if isinstance(block, str) else scales.repeat(block, axis=1)[:, : x.shape[1]]


def quantize(
    x,
    element="int8",
    block=32,
    divisor=None,
    rounding="even",
    narrow=lambda scales: scales,
    magnitude=np.abs,
    reciprocal=False,
):
    """The codes, the scales, any zero points, and the values that they stand for."""
    x = x.astype(np.float32)
    divisor = np.float32(divisor or {"int8": 127, "uint8": 255, "e4m3": 448}[element])
    low = np.minimum(reduce_blocks(np.minimum, x, block), 0)
    if element == "uint8":
        top = np.maximum(reduce_blocks(np.maximum, x, block), 0) - low
    else:
        top = reduce_blocks(np.maximum, magnitude(x), block)
    scales = narrow(np.maximum(top, np.float32(1e-4)) / divisor)
    step = spread(scales, x, block)
    steps = x * (1 / step) if reciprocal else x / step
    if element == "e4m3":
        codes, levels = encode(steps, E4M3, rounding)
        return codes, scales, None, levels * step
    if element == "int8":
        codes = np.clip(ROUND[rounding](steps), -128, 127)
        return codes.astype(np.int8), scales, None, codes * step
    zeros = np.rint(-low / scales)
    codes = np.clip(ROUND[rounding](steps) + spread(zeros, x, block), 0, 255)
    values = (codes - spread(zeros, x, block)) * step
    return codes.astype(np.uint8), scales, zeros.astype(np.uint8), values


def alone(**how):
    return lambda x, layer: tuple(part for part in quantize(x, **how)[:3] if part is not None)


def pack_fp4(codes):
    return codes[:, ::2] | codes[:, 1::2] << 4


def mx(table, up=False):
    def quantizer(x, layer):
        x = x.astype(np.float64)
        top = np.maximum(reduce_blocks(np.maximum, np.abs(x), 32), 2.0**-100)
        floor = np.floor(np.log2(top)) - np.floor(np.log2(table[-1]))
        exponents = np.ceil(np.log2(top / table[-1])) if up else floor
        codes, _ = encode(x / spread(2**exponents, x, 32), table)
        return pack_fp4(codes) if table is E2M1 else codes, (exponents + 127).astype(np.uint8)

    return quantizer


def nvfp4(x, layer):
    x, given = x.astype(np.float32), layer["x_tensor_scale"]
    whole = np.abs(x).max().reshape(1) / np.float32(2688) if given is None else given
    ratios = reduce_blocks(np.maximum, np.abs(x), 16) / np.float32(6) / whole
    scales, values = encode(np.maximum(ratios, 2.0**-6), E4M3)
    codes, _ = encode(x * spread(1 / whole / values.astype(np.float32), x, 16), E2M1)
    return {"x_codes": pack_fp4(codes), "x_scales": scales, "x_tensor_scale": whole}


def static_int8(x, layer, clamp=True):
    codes = np.rint(x.astype(np.float32) / layer["x_scales"])
    return (np.clip(codes, -127, 127) if clamp else codes.astype(np.int32)).astype(np.int8)


def plain_weight(layer):
    """As [N, K], from the plain arrays of a layer whose blocks are one row high."""
    codes, scales = layer["q"], layer["scales"].astype(np.float64)
    length = layer.get("group_size") or codes.shape[1] // scales.shape[1]
    levels = layer["levels"][codes] if "levels" in layer else codes
    return levels * spread(scales, codes, length)


def multiply(x, layer, dtype):
    y = x.astype(np.float64) @ plain_weight(layer).T
    return (y if layer["bias"] is None else y + layer["bias"]).astype(dtype)


def inside(**how):
    return lambda x, layer: multiply(quantize(x, **how)[3], layer, x.dtype)


def int8_rows(x, layer):
    return inside(block="row", divisor=127.5, rounding="away")(x, layer)
