"""Reports what this host is, and which failures of recurrent models to expect on it."""

import importlib
import json
import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from rnnrewrite.errors import brief

_PORTABLE = "Train inside `with rnnrewrite.portable():`"


@dataclass(frozen=True)
class Host:
    tensorflow: str | None = None
    """Its version, or None if it cannot be imported."""
    import_error: str | None = None
    build: str = "CPU"
    """CUDA, ROCm or CPU."""
    cudnn: str | None = None
    directml: bool = False
    devices: tuple[str, ...] = ()
    has_gpu: bool = False
    keras: dict[str, str] = field(default_factory=dict)
    """The version of each Keras package."""
    settings_file: Path = Path("keras.json")
    settings: dict[str, Any] | None = field(default_factory=dict)
    """None if the file is not a JSON object."""


def diagnose() -> str:
    return describe(inspect_host())


def inspect_host() -> Host:
    settings_file = _settings_file()
    known: dict[str, Any] = {
        "keras": {name: version for name in ("keras", "tf-keras") if (version := _version_of(name))},
        "directml": any(map(_version_of, ("tensorflow-directml-plugin", "tensorflow-directml"))),
        "settings_file": settings_file,
        "settings": _read_settings(settings_file),
    }
    try:
        tf = importlib.import_module("tensorflow")
        build = tf.sysconfig.get_build_info()
        devices = tf.config.list_physical_devices()
    except Exception as error:  # A broken install fails in any way, and that is the diagnosis.
        return Host(import_error=brief(error), **known)
    details = (tf.config.experimental.get_device_details(device) for device in devices)
    return Host(
        tensorflow=tf.__version__,
        build="ROCm" if build.get("is_rocm_build") else "CUDA" if build.get("is_cuda_build") else "CPU",
        cudnn=build.get("cudnn_version"),
        devices=tuple(
            f"{device.name.partition(':')[2]} {found.get('device_name', '')}".strip()
            for device, found in zip(devices, details)
        ),
        has_gpu=any(device.device_type == "GPU" for device in devices),
        **known,
    )


def _version_of(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _settings_file() -> Path:
    return Path(os.environ.get("KERAS_HOME", "~/.keras"), "keras.json").expanduser()


def _read_settings(path: Path) -> dict[str, Any] | None:
    try:
        settings = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError):
        return None
    return settings if isinstance(settings, dict) else None


def describe(host: Host) -> str:
    build = host.build + " build" + (f", cuDNN {host.cudnn}" if host.cudnn else "")
    build += ", DirectML plugin" if host.directml else ""
    settings = ", ".join(f"{key}={value}" for key, value in (host.settings or {}).items()) or "defaults"
    facts = {
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "TensorFlow": f"{host.tensorflow} ({build})" if host.tensorflow else f"unusable: {host.import_error}",
        "Devices": ", ".join(host.devices) or "none",
        "Keras": ", ".join(f"{name} {version}" for name, version in host.keras.items()) or "none",
        "keras.json": f"{host.settings_file}: {'unreadable' if host.settings is None else settings}",
    }
    lines = [f"{label:<12}{value}" for label, value in facts.items()]
    failures = [f"- {failure}\n  {remedy}." for failure, remedy in _failures(host)]
    if not host.tensorflow:
        failures = ["- Nothing but `rnnrewrite check` works until TensorFlow can be imported."]
    return "\n".join([*lines, "", "Expect on this host:", *(failures or ["- None of the known failures."])])


def _failures(host: Host) -> Iterator[tuple[str, str]]:
    releases = {tuple(map(int, version.split(".")[:2])) for version in host.keras.values()}
    keras_2 = [release for release in releases if release < (3, 0)]
    keras_3 = [release for release in releases if release >= (3, 0)]
    convert = "Run `rnnrewrite convert` on the model"
    if not host.has_gpu:
        yield (
            "A model exported on a GPU fails: No OpKernel was registered to support Op 'CudnnRNNV3'.",
            convert,
        )
    elif host.build == "ROCm":
        error = "ROCm MIOpen only supports packed input output."
        if any(release >= (3, 2) for release in keras_3):
            yield f"Keras 3's LSTM and GRU fail on every batch: {error}", _PORTABLE
        for release in sorted(keras_2):
            batches = (
                "every batch"
                if release >= (2, 18)
                else "masked batches that have no padding"
                if release >= (2, 12)
                else "masked batches"
            )
            yield f"Keras 2's LSTM and GRU fail on {batches}: {error}", _PORTABLE
        yield (
            "A model exported on NVIDIA fails too, or has its gates misread.",
            f"{convert} with --target rocm",
        )
    elif host.directml:
        yield "LSTM and GRU fail: No OpKernel was registered to support Op 'CudnnRNN'.", _PORTABLE
    elif host.build == "CUDA":
        if keras_3:
            yield "Keras 3's LSTM and GRU fail an assertion on masks that are not right-padded.", _PORTABLE
        yield "What is exported here holds cuDNN ops, and fails on other hosts.", convert
    if (host.settings or {}).get("image_data_format") == "channels_first":
        if keras_2:
            error = "Shape must be at least rank 3 but is rank 2 (BiasAdd, NCHW)."
            yield f"Keras 2's LSTM, GRU and SimpleRNN fail: {error}", f"{_PORTABLE}, or convert to .keras"
        if not host.has_gpu:
            yield "Convolutions fail without oneDNN: only the NHWC format is supported on the CPU.", convert
    if any(release >= (3, 16) for release in keras_3):
        yield "Keras 3.16 passes no mask through a recurrent layer, so older stacks answer wrongly.", convert
