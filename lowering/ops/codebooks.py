"""The 4-bit formats in which a nibble indexes a table of sixteen values."""

from fusedk.lowering.ops.mxfp4 import E2M1

# The quantiles of a normal distribution, from the QLoRA paper (Dettmers et al., 2023).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = tuple(x / 12 for x in (0, 0.0625, 8, 12, 4, 6, 2, 3))

# The first two are bitsandbytes', and have a byte's high nibble first. The last is NVFP4's.
CODEBOOKS: dict[str | None, tuple[float, ...]] = {
    "nf4": _NF4,
    "fp4": (*_FP4, *(-x for x in _FP4)),
    "e2m1": E2M1,
}
