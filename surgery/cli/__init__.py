"""The `surgery` command. Exit status: 0 fine, 1 the checkpoint or the run is at fault, 2 wrong usage."""

import io
import json
import os
import signal
import sys
import threading
from collections.abc import Sequence

from surgery.checkpoint.findings import Finding, UnsoundCheckpoint, describe, printable
from surgery.cli import commands
from surgery.cli.arguments import make_parser
from surgery.errors import OptionError, SurgeryError


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    options = vars(make_parser().parse_args(argv))
    command = getattr(commands, options.pop("command"))
    # A request to terminate unwinds like Ctrl-C, so that a half-written output is removed.
    handles_signals = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143)) if handles_signals else None
    try:
        status = command(**options)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("surgery: interrupted.", file=sys.stderr)
        return 130
    except (SurgeryError, OSError) as error:
        _report(error, options.get("as_json", False))
        return 2 if isinstance(error, OptionError) else 1
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


def _report(error: Exception, as_json: bool) -> None:
    findings: Sequence[Finding] = error.findings if isinstance(error, UnsoundCheckpoint) else ()
    if as_json:
        print(
            json.dumps({"ok": False, "error": str(error), "findings": [vars(f) for f in findings]}, indent=2)
        )
    elif findings:
        print(*describe(findings), "surgery: stopped because of the faults above.", sep="\n", file=sys.stderr)
    else:
        lines = (printable(line, 4000) for line in str(error).split("\n"))
        print("surgery:", "\n".join(lines), file=sys.stderr)
