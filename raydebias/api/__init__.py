"""The commands as functions, for Python and for the command line."""
