"""The adapters that are in host memory and in device memory."""
