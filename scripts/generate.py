"""Make a picture or a video from a prompt: `surgery generate`, runnable from a checkout.

python scripts/generate.py CHECKPOINT "a red fox in the snow" --out fox.png
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    from surgery.cli import main

    raise SystemExit(main(["generate", *sys.argv[1:]]))
