"""Independent answers in plain NumPy, written from the byte specification and sharing no code with the engine."""

import numpy as np

FORMATS = ["fp32", "fp16", "bf16", "fp8", "int8", "int4", "int2"]
HEADERLESS = ["int8x", "int4x"]  # their dims are multiples of 64
T = np.array([[0, 15, 3, 6], [15, 0, 9, 12], [1, 16, 4, 7], [-15, 0, -5, -10]], np.float32)


def fp8_values():
    sizes = [m / 8 * 2.0**-6 if e == 0 else (1 + m / 8) * 2.0 ** (e - 7) for e in range(16) for m in range(8)]
    return np.array(sizes + [-size for size in sizes])


def small_float(code, mantissa_bits):
    exponent, mantissa = code >> mantissa_bits, code % 2**mantissa_bits
    return np.where(exponent == 0, mantissa, (2**mantissa_bits + mantissa) * 2.0 ** (exponent - 1))


def decode_headerless(packed, bits):
    digits = np.unpackbits(packed, axis=1, bitorder="little").reshape(-1, 64, bits)
    codes = digits @ 2 ** np.arange(bits)
    groups = np.arange(64) * bits // 8 % 16
    header = sum(codes[:, groups == bit].sum(axis=1, keepdims=True) % 2 << bit for bit in range(16))
    scale = small_float(header >> 7, 4) * 2.0**-27
    centre = small_float(header % 64, 3) * np.where(header & 64, -1, 1) * 2.0 ** (bits - 7)
    return (scale * (codes - 2 ** (bits - 1) + centre)).reshape(len(packed), packed.shape[1] * 8 // bits)


def decode(packed, format, dim):
    """float64 [rows, dim]"""
    if format in ("fp32", "fp16"):
        return packed.view({"fp32": "<f4", "fp16": "<f2"}[format]).astype(np.float64)
    if format == "bf16":
        return np.pad(packed.reshape(len(packed), dim, 2), ((0, 0), (0, 0), (2, 0))).view("<f4")[:, :, 0].astype(float)
    if format == "fp8":
        return fp8_values()[packed]
    if format in HEADERLESS:
        return decode_headerless(packed, int(format[3]))
    bits = int(format[3:])
    scale, bias = packed[:, :4].copy().view("<f2").astype(np.float64).T[:, :, None]
    digits = np.unpackbits(packed[:, 4:], axis=1, bitorder="little")[:, : dim * bits].reshape(len(packed), dim, bits)
    return scale * (digits @ 2.0 ** np.arange(bits)) + bias


def quantize(values, bits):
    """TorchRec's recipe, a float32 step at a time."""
    top = np.float32(2**bits - 1)
    bias = values.min(axis=1, keepdims=True).astype(np.float16)
    scale = ((values.max(axis=1, keepdims=True) - bias.astype(np.float32)) / top).astype(np.float16)
    scale[scale == 0] = 1
    codes = np.rint((values - bias.astype(np.float32)) * (np.float32(1) / scale.astype(np.float32))).clip(0, top)
    digits = (codes.astype(np.uint8)[:, :, None] >> np.arange(bits) & 1).reshape(len(values), -1).astype(np.uint8)
    return np.hstack([scale.view(np.uint8), bias.view(np.uint8), np.packbits(digits, axis=1, bitorder="little")])


def pool(values, ids, offsets, weights=None, pooling="sum"):
    """One feature's output in float64, and the error that each row of it is allowed."""
    rows = np.where((ids >= 0)[:, None], values[np.maximum(ids, 0)], 0.0)
    rows = rows if weights is None else rows * weights[:, None]
    bounds = np.arange(offsets[0], offsets[-1] + 1) if pooling == "none" else offsets
    sums, allowed = np.zeros((len(bounds) - 1, values.shape[1])), np.zeros((len(bounds) - 1, 1))
    for bag in range(len(sums)):
        members = rows[bounds[bag] : bounds[bag + 1]]
        divisor = max(len(members), 1) if pooling == "mean" else 1
        sums[bag] = members.sum(axis=0) / divisor
        allowed[bag] = max(1e-5, len(members) * 2.0**-23) * np.abs(members).max(axis=1, initial=0).sum() / divisor
    return sums, allowed


def assert_pooled(found, expected):
    sums, allowed = expected
    assert found.shape == sums.shape
    assert (np.abs(found - sums) <= allowed).all(), f"off by up to {np.abs(found - sums).max()}"


def values_of(table):
    """float64 [rows before pruning, dim]"""
    return decode(table.packed(), table.format, table.dim)


def random_bags(rng, limits, sizes, longest=6, dtype=np.int64, padding=True):
    """Feature-major ids and offsets: `sizes[f]` bags of ids below `limits[f]`."""
    lengths = [rng.integers(0, longest + 1, size) for size in sizes]
    ids = [rng.integers(-padding, limit, sizes.sum()) for limit, sizes in zip(limits, lengths, strict=True)]
    return np.concatenate(ids).astype(dtype), np.concatenate([[0], *lengths]).cumsum().astype(dtype)
