from ctxcalib.cli import main

main()
