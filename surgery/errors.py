"""Errors whose message is complete: the command line prints them without a traceback."""


class SurgeryError(Exception):
    """A checkpoint, a run or the machine is at fault."""


class CheckpointError(SurgeryError, ValueError):
    """A checkpoint cannot be read, or is not sound."""


class OptionError(SurgeryError, ValueError):
    """An option has a bad value, or one that this device or checkpoint cannot serve."""


class KernelError(SurgeryError, RuntimeError):
    """A kernel failed to compile, to launch, or to match its reference."""
