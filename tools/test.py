#!/usr/bin/env python
"""The same as `ctxcalib test`."""

import sys

from ctxcalib.cli import main

if __name__ == "__main__":
    main(["test", *sys.argv[1:]])
