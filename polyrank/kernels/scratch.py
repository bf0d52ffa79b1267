"""The bound that the GPU back end keeps to, and that the capacity plan sets aside."""

SCRATCH_BYTES = 256 << 20  # for one call's copy of KV or of widened weights; more is done in several passes
