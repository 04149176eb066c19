#!/usr/bin/env python3
"""Re-pack or quantize a checkpoint: `surgery convert`, runnable from a checkout.

python scripts/convert.py SRC OUT [--format fp8|nvfp4] [--ignore PATTERN] [--recipe NAME_OR_FILE] [--force]
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from surgery.cli import main

    raise SystemExit(main(["convert", *sys.argv[1:]]))
