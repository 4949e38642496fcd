"""The einsums that are compared, each made ready to run one case."""

import dataclasses
import functools
import importlib.util
import time
from typing import Any

import jax
import jax.numpy as jnp

import jax_cutensor
from benchmarks import timing
from benchmarks.case import Case

BASELINE = "jnp"
OURS: dict[str, dict[str, Any]] = {
    "auto": {"route": "auto", "autotune": True},
    "rules": {"route": "auto", "autotune": False},
    "cutensor": {"route": "cutensor", "autotune": True},
    "cutensor-default": {"route": "cutensor", "autotune": False},
    "kernel": {"route": "kernel", "autotune": True},
    "xla": {"route": "xla"},
}


@dataclasses.dataclass(frozen=True)
class Ready:
    batch: timing.Batch
    result: jax.Array
    temporary_bytes: int | None
    compile_seconds: float
    route: str


def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def prepare(name: str, case: Case, operands: list[jax.Array], precision: str) -> Ready:
    if name == "torch":
        return _prepare_torch(case, operands, precision)
    einsum: Any = jnp.einsum if name == BASELINE else jax_cutensor.contract
    function = jax.jit(functools.partial(einsum, case.subscripts, precision=precision))
    start = time.perf_counter()
    with jax_cutensor.options(**OURS.get(name, {})):
        lowered = function.lower(*operands)
        compiled = lowered.compile()
    seconds = time.perf_counter() - start
    memory: Any = compiled.memory_analysis()
    return Ready(
        batch=timing.jax_batch(compiled, *operands),
        result=compiled(*operands).block_until_ready(),
        temporary_bytes=memory.temp_size_in_bytes,
        compile_seconds=seconds,
        route=_route_in(lowered.as_text()),
    )


def _route_in(program: str) -> str:
    if "@jax_cutensor_kernel" in program:
        return "kernel"
    if "@jax_cutensor_emulated" in program:
        return "emulated"
    return "cutensor" if "@jax_cutensor_contract" in program else "xla"


def _prepare_torch(case: Case, operands: list[jax.Array], precision: str) -> Ready:
    import torch

    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = precision != "highest"
    matmul.allow_fp16_reduced_precision_reduction = False
    matmul.allow_bf16_reduced_precision_reduction = False
    tensors = [torch.from_dlpack(x) for x in jax.block_until_ready(operands)]
    dtype, on_gpu = getattr(torch, case.dtype.name), tensors[0].is_cuda

    def run(calls: int) -> Any:
        for _ in range(calls):  # torch.einsum does not promote.
            result = torch.einsum(case.subscripts, *(x.to(dtype) for x in tensors))
        if on_gpu:
            torch.cuda.synchronize()
        return result

    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    result = run(1)
    temporary = None
    if on_gpu:
        temporary = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    flat = result.reshape(-1).contiguous()
    if on_gpu:
        torch.cuda.synchronize()
    return Ready(
        run, jnp.from_dlpack(flat).reshape(result.shape), temporary, 0.0, "torch"
    )
