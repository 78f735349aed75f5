#!/usr/bin/env python
"""The same as `ctxcalib train`."""

import sys

from ctxcalib.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
