"""Finds a checkpoint, converts it if need be, and lets diffusers load it."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch

from surgery import families, progress
from surgery.checkpoint.base import FIRST, SECOND, locate
from surgery.checkpoint.cache import discard, ensure_converted
from surgery.checkpoint.choice import Request
from surgery.checkpoint.descriptors import QUANT_METHOD
from surgery.checkpoint.files import hub
from surgery.checkpoint.files.components import TRANSFORMERS, convertible_components, listed_components
from surgery.checkpoint.files.documents import read_json
from surgery.checkpoint.files.experts import BOUNDARY
from surgery.checkpoint.files.folders import CONFIG
from surgery.checkpoint.files.index import INDEX, index_file, is_modular, is_pipeline, read_index
from surgery.checkpoint.files.needs import lacks_vocabulary
from surgery.checkpoint.files.tensors import read_folder
from surgery.checkpoint.findings import UnsoundCheckpoint, printable
from surgery.checkpoint.format.integrity import Verification
from surgery.engine.precision import resolve
from surgery.errors import CheckpointError, OptionError, SurgeryError
from surgery.options import HUB_OPTIONS, NAMES, Options, also_takes, keywords, refuse_unknown
from surgery.runtime import modular, quantizer
from surgery.runtime.collector import making_lasting_objects
from surgery.runtime.configure import check_options
from surgery.runtime.decoder import checked_decoder, choose_decoder
from surgery.runtime.memory import advises_offloading

Source = str | os.PathLike[str]

_SOURCE_ARGUMENTS = ("format", "ignore", "config", "nibbles", "scales")
# What `DiffusionPipeline.from_pretrained` takes beside a pipeline's own arguments. It declares none of them.
_PIPELINE_ARGUMENTS = (
    *("torch_dtype", "device_map", "max_memory", "offload_folder", "offload_state_dict", "low_cpu_mem_usage"),
    *("variant", "use_safetensors", "use_onnx", "use_flashpack", "disable_mmap", "quantization_config"),
    *("force_download", "proxies", "custom_pipeline", "custom_revision", "trust_remote_code"),
    *("load_connected_pipeline", "provider", "provider_options", "sess_options"),
)


@advises_offloading
@also_takes(*NAMES, *HUB_OPTIONS, *_SOURCE_ARGUMENTS)
def load_transformer(
    source: Source,
    subfolder: str | None = None,
    *,
    device: str | int | torch.device = "cuda",
    dtype: torch.dtype = torch.bfloat16,
    **options: Any,
) -> Any:
    """The stock diffusers transformer or ControlNet that `source` holds, running on our kernels.

    Args:
        source: A pipeline folder, a transformer folder, a single file or a Hub id. One that is not
            re-packed yet is checked and converted once, into the cache.
        subfolder: Where the transformer is. In a pipeline, "transformer" or its only one by default.
        device: "cuda", or "cpu" to run there or to enable offloading afterwards.
        dtype: `torch.bfloat16` or `torch.float16`; on the CPU, `torch.float32` too.
        **options: `activations` ("auto", "nvfp4", "fp8", "bf16"), `attention` ("bf16", "fp8", "int8"),
            `attention_min_tokens`, `attention_exempt`, `stock_attention`, `gemm` ("auto", "cublas",
            "triton", "fixed"), `fuse`, `share_quantization`, `mlp_gelu` ("full", "single", "dual", "1",
            "0"), `weights` ("packed", "expanded"), `cuda_graph` and `replay_launches`. For the Hub:
            `revision`, `token`, `cache_dir`, `local_files_only`.
            For a single file: `config`, `nibbles`, `scales`. For an unquantized source: `format` ("fp8",
            "nvfp4"), and `ignore`, patterns for the modules to spare.

    Raises:
        OptionError: A bad value, or a mode that this device or checkpoint cannot serve.
        CheckpointError: The checkpoint cannot be read, or is not sound.
    """
    fetching, reading = _take(options, HUB_OPTIONS), _take_reading(options)
    chosen = Options.at_load(**options)
    target = _check_device(device, dtype, chosen)
    found = hub.resolve(
        source, subfolder=subfolder, transformers_only=True, without=_beside_the_denoiser, **fetching
    )
    path = found.path / _denoiser(found.path) if is_pipeline(found.path) else found.path
    return _from_converted(path, found, reading, lambda folder: _load(folder, target, dtype, chosen))


@advises_offloading
def load_pipeline(
    source: Source,
    *,
    base: Source | None = None,
    device: str | int | torch.device = "cuda",
    dtype: torch.dtype = torch.bfloat16,
    decoder: str | None = None,
    **options: Any,
) -> Any:
    """The stock pipeline that `source` names, on `device`, with its transformers from `load_transformer`.

    Takes that function's options. Other arguments, such as `vae=` or `text_encoder=None`, go to
    the pipeline's `from_pretrained`. A VAE whose authors advise FP32 is loaded in that.
    `decoder` is "fused" or "stock", and says how the VAE decodes on a GPU.

    With `base`, `source` is one transformer, and that pipeline gives the other components. If it has two
    experts, `transformer_2` is the second: a file, a folder or a Hub id.

    A modular pipeline takes its components, its settings and `workflow`. A transformer that the workflow
    does not use, or that is given as None, is not fetched, converted or loaded.
    """
    dtype, decoder = options.pop("torch_dtype", dtype), checked_decoder(decoder)
    fetching, reading = _take(options, HUB_OPTIONS), _take_reading(options)
    chosen = Options.at_load(**_take(options, NAMES))
    target = _check_device(device, dtype, chosen)
    second = options.pop(SECOND) if isinstance(options.get(SECOND), str | os.PathLike) else None
    # A pipeline can do without its second expert only if it has no boundary to hand over at.
    settled = options.get(SECOND) is not None or (SECOND in options and BOUNDARY in options)
    found, rest = locate(
        source,
        base,
        second,
        config=reading.get("config"),
        without_second=settled,
        without=lambda index: modular.left_out(index, options),
        **fetching,
    )
    home = (rest.pipeline if rest else found).path
    if not is_pipeline(home):
        raise CheckpointError(
            f"{os.fspath(source)!r} is not a pipeline: it has no {INDEX}. Pass the pipeline that it belongs "
            "to as base= (--base), or open it alone with load_transformer."
        )
    index, ours = read_index(home), (*keywords(load_pipeline), *NAMES, *HUB_OPTIONS, *_SOURCE_ARGUMENTS)
    reading |= {"base": rest, "without": modular.left_out(index, options)}
    if is_modular(index):
        refuse_unknown(options, (*ours, *modular.keywords_of(index)))
        modular.require_folders(home, index, options, TRANSFORMERS if rest else ())
        if rest and FIRST in reading["without"]:
            raise OptionError(f"With base=, the source becomes `{FIRST}`, which would go unused here.")
    elif kind := _pipeline_class(index):
        refuse_unknown(options, (*ours, *keywords(kind.__init__), *_PIPELINE_ARGUMENTS))
    pipeline = _from_converted(
        found.path, found, reading, lambda folder: _assemble(folder, target, dtype, chosen, dict(options))
    )
    if target.type != "cpu" and not options.get("device_map"):
        pipeline.to(target)
    choose_decoder(pipeline, decoder)
    return pipeline


def _from_converted(
    path: Path, found: hub.Resolved, reading: dict[str, Any], load: Callable[[Path], Any]
) -> Any:
    """`load(folder)` for the re-packed form of `path`. A damaged cache entry is converted again, once."""

    def converted() -> Path:
        with _as_checkpoint_error(path):
            return ensure_converted(path, repo_id=found.repo_id, revision=found.revision, **reading)

    folder = converted()
    try:
        return load(folder)
    except UnsoundCheckpoint as error:
        if path in (folder, folder / path.name) or not discard(folder):
            raise
        warnings.warn(f"The cached conversion is damaged, and is made again.\n{error}", stacklevel=2)
    return load(converted())


@contextmanager
def _as_checkpoint_error(path: Path) -> Iterator[None]:
    """diffusers, transformers and safetensors meet a bad file with errors of any class."""
    try:
        yield
    except (SurgeryError, Warning, ImportError, MemoryError, torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # these say what is wrong already, or are about the machine
    except Exception as error:
        cause = printable(f"{type(error).__name__}: {error}", 2000)
        raise CheckpointError(f"{printable(path)} cannot be loaded. {cause}") from error


def _pipeline_class(index: dict[str, Any]) -> Any:
    # Not `DiffusionPipeline` itself, which drops the optional components that it is given, such as experts.
    kind = getattr(diffusers, str(index.get("_class_name")), None)
    return kind if isinstance(kind, type) and issubclass(kind, diffusers.DiffusionPipeline) else None


def _assemble(
    folder: Path, device: torch.device, dtype: torch.dtype, options: Options, given: dict[str, Any]
) -> Any:
    index = read_index(folder)
    if (kind := _pipeline_class(index)) is None and not is_modular(index):
        raise CheckpointError(f"{folder / INDEX}: diffusers has no pipeline {index.get('_class_name')!r}.")
    given |= dict.fromkeys(modular.left_out(index, given))
    for name, entry in index.items():
        if name in given:
            continue
        if entry == [None, None]:  # saved without this component
            given[name] = None
        elif name in convertible_components(index) and _is_repacked(folder / name):
            given[name] = _load(folder / name, device, dtype, options)
    with _as_checkpoint_error(folder):
        if is_modular(index):
            pipeline = modular.assemble(folder, index, dtype, given)
        else:
            pipeline = kind.from_pretrained(folder, dtype=families.component_dtypes(index, dtype), **given)
    for name, entry in listed_components(index).items():
        if name not in given and name in pipeline.components and lacks_vocabulary(folder / name, entry):
            raise CheckpointError(
                f"The pipeline's `{name}` has no vocabulary, so it would read every prompt as unknown words. "
                f"Download its files again, or pass {name}=."
            )
    return pipeline


def _beside_the_denoiser(index: dict[str, Any]) -> list[str]:
    names = convertible_components(index)
    return [name for name in names if name != FIRST] if FIRST in names else [SECOND]


def _denoiser(pipeline: Path) -> str:
    """The component that is meant when a pipeline is given without a subfolder."""
    index, names = index_file(pipeline), convertible_components(read_index(pipeline))
    if TRANSFORMERS[0] in names:
        return TRANSFORMERS[0]
    if len(names) == 1 and names[0] not in TRANSFORMERS:  # a second expert is only loaded by its name
        return names[0]
    if not names:
        raise CheckpointError(f"{index}: The pipeline has no transformer; a UNet cannot be converted.")
    raise CheckpointError(
        f"{index}: No component is called 'transformer'. Pass one of {names} as subfolder=."
    )


def _take(arguments: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: arguments.pop(name) for name in names if name in arguments}


def _take_reading(arguments: dict[str, Any]) -> dict[str, Any]:
    """The options of `ensure_converted`. A bad format is refused here, before anything is downloaded."""
    reading = _take(arguments, _SOURCE_ARGUMENTS)
    if reading.get("format") is not None or reading.get("ignore"):
        Request.parse(reading.get("format"), reading.get("ignore"))
    return reading


def _check_device(device: str | int | torch.device, dtype: torch.dtype, options: Options) -> torch.device:
    """Refuses a bad request before anything is downloaded or converted."""
    try:
        target = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise OptionError(f"device={device!r} is not one of 'cuda', 'cuda:N', 'cpu'.") from None
    resolve(target, dtype, options.activations)
    if target.type == "cuda" and target.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return target


def _is_repacked(folder: Path) -> bool:
    entries = read_json(folder / CONFIG).get("quantization_config")
    return isinstance(entries, dict) and entries.get("quant_method") == QUANT_METHOD


@making_lasting_objects()
def _load(folder: Path, device: torch.device, dtype: torch.dtype, options: Options) -> Any:
    # Before diffusers builds a model from the config, or follows the index.
    with _as_checkpoint_error(folder):
        settings = read_json(file := folder / CONFIG)
        verification = Verification(settings.get("quantization_config"), read_folder(folder), settings, file)
    tokens = quantizer.requested.set(options), quantizer.started.set(verification)
    try:
        plan = verification.config.plan()
        kind = getattr(diffusers, plan.model_class, None)
        if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
            raise CheckpointError(
                f"{folder}: diffusers {diffusers.__version__} has no model {plan.model_class!r}."
            )
        check_options(plan, options, device, dtype)
        with _as_checkpoint_error(folder), progress.task(f"Loading the {plan.model_class}"):
            model = kind.from_pretrained(
                folder,
                dtype=dtype,
                use_safetensors=True,
                device_map=None if device.type == "cpu" else {"": device},
            )
    finally:
        verification.cancel()
        quantizer.requested.reset(tokens[0])
        quantizer.started.reset(tokens[1])
    vars(model).pop("hf_device_map", None)  # it only sent the weights straight to the GPU
    return model
