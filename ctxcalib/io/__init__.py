"""Reading, validating and writing files. This module imports nothing, since the command line's help needs no torch."""
