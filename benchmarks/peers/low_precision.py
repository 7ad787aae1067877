"""Peers that give up accuracy for speed: ONNX Runtime in int8, and PyTorch in bfloat16."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.peers.libraries import (
    Formula,
    Library,
    TorchOps,
    Weights,
    run_onnx,
    tensors_of,
    torch_call,
)
from benchmarks.suite.inputs import Array
from benchmarks.suite.workload import UnsupportedError, Variants


def _quantized(graph: bytes) -> bytes:
    """Dynamic quantisation with a scale for each output, in the 7 bits that AVX2 needs."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")
        quantize_dynamic(onnx.load_from_string(graph), path, per_channel=True, reduce_range=True)
        return path.read_bytes()


class _HalfOps(TorchOps):
    """Only the products are in bfloat16."""

    def dense(self, inputs: Any, weight: Any, bias: Any, activation: str = "identity") -> Any:
        return super().dense(inputs.bfloat16(), weight, bias, activation).float()


def _run_bfloat16(formula: Formula, weights: Weights, x: Array, sizes: list[int]) -> Variants:
    import torch

    if not (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()):
        raise UnsupportedError("this CPU has no bfloat16 products")
    tensors = {k: t.bfloat16() if "." in k else t for k, t in tensors_of(weights).items()}
    function = partial(formula, _HalfOps(onednn=True), tensors)
    return {f"chunks of {size}": torch_call(function, x, size) for size in sizes}


LIBRARIES = {
    "ONNX Runtime, int8": Library(
        partial(run_onnx, convert=_quantized), ("onnxruntime", "onnx", "torch")
    ),
    "PyTorch, bfloat16": Library(_run_bfloat16, ("torch",)),
}
