"""`polyrank bench compare`: Polyrank beside other servers."""
