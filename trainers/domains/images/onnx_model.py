"""Runs an ONNX file as an image model."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

from trainers.errors import InputError
from trainers.export.metadata import read_onnx

log = logging.getLogger(__name__)

_HALF_RANGE = 127.5
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


class OnnxModel(nn.Module):
    """Maps images in [−1, 1] to the graph's first output, at any batch size.

    Args:
        path: The ONNX file. It has one input, of NCHW or NHWC images.
        mean: What to subtract from pixels of 0 to 255, as one number or one for each channel. The
            default is insightface's: 127.5, or 0 if the graph scales its input itself.
        std: What to divide them by then. The default is 127.5, or 1 if the graph scales its input.
        bgr: Whether the graph takes blue first. `mean` and `std` are in the graph's order.

    Attributes:
        input_shape: Channels, height and width, with None for a size that the graph leaves free.
        output_size: The length of an output vector, if the graph states it.
    """

    def __init__(self, path: str, mean: Any = None, std: Any = None, bgr: bool = False) -> None:
        super().__init__()
        self._path, model = Path(path), read_onnx(Path(path))
        images = _image_input(model.graph, self._path)
        sizes = _sizes(images)
        self._name, self._batch_size = images.name, sizes[0]
        self._dtype = onnx.helper.tensor_dtype_to_np_dtype(images.type.tensor_type.elem_type)
        self._channels_last = sizes[3] in (1, 3) and sizes[1] not in (1, 3)
        axes = (3, 1, 2) if self._channels_last else (1, 2, 3)
        self.input_shape = tuple(sizes[axis] for axis in axes)
        # Some converters free only the input's batch size. The output still shows the fixed one.
        outputs = _sizes(model.graph.output[0])
        if len(outputs) > 1:
            self._batch_size = self._batch_size or outputs[0]
        self.output_size = outputs[1] if len(outputs) == 2 else None

        # The exports of `launcher export` have at least one of these entries.
        is_ours = any(entry.key in ("launcher", "preprocessing") for entry in model.metadata_props)
        raw = self._dtype == np.uint8 or (not is_ours and _scales_pixels(model.graph, images.name))
        channels = self.input_shape[0] or 3
        self._mean = _per_channel("mean", mean, 0 if raw else _HALF_RANGE, channels)
        self._std = _per_channel("std", std, 1 if raw else _HALF_RANGE, channels)
        if not self._std.all():
            raise InputError("model.std: pixels are divided by this, so it can't be 0.")
        if not isinstance(bgr, bool):
            raise InputError(f"model.bgr: expected true or false, got {bgr}.")
        self._bgr = bgr
        edited = _without_unit_length(model) if is_ours else None
        self._source = edited or str(path)
        self._sessions: dict[torch.device, onnxruntime.InferenceSession] = {}
        shown = (", ".join(f"{x:g}" for x in xs.ravel()) for xs in (self._mean, self._std))
        log.info("Pixels get mean %s and std %s%s.", *shown, ", blue first" if bgr else "")

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        shape = tuple(images.shape[1:])
        if len(shape) != 3 or any(x not in (None, y) for x, y in zip(self.input_shape, shape)):  # noqa: B905
            wanted, got = (
                "×".join(str(x or "any") for x in xs) for xs in (self.input_shape, shape)
            )
            raise InputError(
                f"dataset: {self._path} takes images of {wanted}, and these are {got}."
            )
        pixels = self._prepare(images.float().cpu().numpy())
        session, size = self._session(images.device), self._batch_size or len(pixels)
        # A graph with a fixed batch size gets its last batch filled with copies.
        filled = pixels[np.arange(math.ceil(len(pixels) / size) * size) % len(pixels)]
        output, parts = [session.get_outputs()[0].name], np.split(filled, len(filled) // size)
        try:
            results = [session.run(output, {self._name: part})[0] for part in parts]
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise InputError(
                f"{self._path} fails on images of {filled.shape[1:]}: {error}"
            ) from error
        if results[0].size != size * max(results[0].shape[1:], default=results[0].size):
            raise InputError(
                f"{self._path} must give one vector for each image, but its first output has the "
                f"shape {results[0].shape} for {size}."
            )
        vectors = np.concatenate([result.reshape(size, -1) for result in results])
        return torch.from_numpy(vectors[: len(images)]).to(images.device, torch.float32)

    def _prepare(self, images: np.ndarray) -> np.ndarray:
        """Turn NCHW images in [−1, 1] into what the graph takes."""
        if self._bgr:
            images = images[:, ::-1]
        # In this form, the default mean and std leave every bit of the images as it is.
        images = images * (_HALF_RANGE / self._std) + (_HALF_RANGE - self._mean) / self._std
        if self._channels_last:
            images = images.transpose(0, 2, 3, 1)
        return np.ascontiguousarray(
            images.round() if self._dtype == np.uint8 else images, self._dtype
        )

    def _session(self, device: torch.device) -> onnxruntime.InferenceSession:
        if device in self._sessions:
            return self._sessions[device]
        providers: list[Any] = [_CPU]
        if device.type == "cuda" and _CUDA in onnxruntime.get_available_providers():
            providers.insert(0, (_CUDA, {"device_id": device.index}))
        elif device.type == "cuda":
            log.warning("The ONNX file runs on the CPU. For the GPU, install onnxruntime-gpu.")
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        try:
            self._sessions = {
                device: onnxruntime.InferenceSession(self._source, options, providers)
            }
        except Exception as error:
            raise InputError(f"ONNX Runtime can't load {self._path}: {error}") from error
        return self._sessions[device]


def _sizes(value: onnx.ValueInfoProto) -> list[int | None]:
    """Return the shape of a graph's input or output, with None for each free size."""
    return [x.dim_value if x.dim_value > 0 else None for x in value.type.tensor_type.shape.dim]


def _image_input(graph: onnx.GraphProto, path: Path) -> onnx.ValueInfoProto:
    weights = {tensor.name for tensor in graph.initializer}  # older files list these as inputs
    inputs = [given for given in graph.input if given.name not in weights]
    if len(inputs) != 1 or len(inputs[0].type.tensor_type.shape.dim) != 4:
        raise InputError(
            f"{path} is not an image model: it takes {', '.join(x.name for x in inputs)}, and not "
            "one batch of images. For other models, name the run or its weights."
        )
    return inputs[0]


def _per_channel(key: str, given: Any, default: float, channels: int) -> np.ndarray:
    try:
        values = np.array(default if given is None else given, np.float32)
    except (TypeError, ValueError):
        values = np.array(math.nan)
    if values.size not in (1, channels) or not np.isfinite(values).all():
        raise InputError(f"model.{key}: expected a number, or a list of {channels}, got {given}.")
    return values.reshape(-1, 1, 1)


def _scales_pixels(graph: onnx.GraphProto, name: str) -> bool:
    """Return whether a graph's first arithmetic suits only pixels up to 255, as MXNet's does."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:  # in the order of their use
        if node.op_type == "Constant":
            constants[node.output[0]] = node.attribute[0].t
        elif name not in node.input or node.op_type == "Shape":
            continue
        elif node.op_type in ("Identity", "Cast", "Transpose"):
            name = node.output[0]
        else:
            # A batch norm's fourth input is the mean that it subtracts.
            operands = node.input[3:4] if node.op_type == "BatchNormalization" else node.input
            tensor = next((constants[x] for x in operands if x in constants), None)
            if tensor is None or not tensor.data_type or tensor.external_data:
                return False
            size = float(np.abs(onnx.numpy_helper.to_array(tensor)).max())
            shifts_or_divides = node.op_type in ("Sub", "Add", "Div", "BatchNormalization")
            return size < 1 / 16 if node.op_type == "Mul" else shifts_or_divides and size > 16
    return False


def _without_unit_length(model: onnx.ModelProto) -> bytes | None:
    """Return an exported graph without its last step, if that normalises the embeddings.

    Some benchmarks weigh an embedding by its length.
    """
    output = model.graph.output[0]
    last = next(node for node in model.graph.node if output.name in node.output)
    is_whole = not any(tensor.external_data for tensor in model.graph.initializer)
    if output.name != "embeddings" or last.op_type != "Div" or not is_whole:
        return None
    last.op_type = "Identity"
    del last.input[1]
    return model.SerializeToString()
