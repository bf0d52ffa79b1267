"""The general model: any causal language model of transformers with ordinary attention, on our KV cache and SGMV."""
