"""The accounting of the paged KV cache and of prefix caching. It handles page numbers, and no tensors."""
