"""`polyrank bench gpu`: checks, tuning and figures for the GPU back end, on random weights."""
