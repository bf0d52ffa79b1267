"""The bound on scratch memory that the GPU back end keeps to, and that the memory plan sets aside."""

SCRATCH_BYTES = 256 << 20  # for one call's copy of KV or of dequantised weights; more is done in several passes
