"""The HTTP routes, with one module or folder for each wire protocol."""
