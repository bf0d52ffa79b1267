"""`polyrank verify`: checks a model and its adapters against transformers + PEFT, on the user's own machine."""
