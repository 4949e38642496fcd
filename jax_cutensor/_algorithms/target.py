"""Where a contraction will run, and under which options."""

import dataclasses
from collections.abc import Sequence

import jax
from jax.interpreters import mlir

from jax_cutensor import _compat, _hardware, _shim
from jax_cutensor._hardware import Hardware, Work
from jax_cutensor._options import Options

# A problem is *modest* if its floor, the least time that the GPU allows, is below this.
# Measuring it would never repay the cost.
MODEST_MS = 0.02
# A modest problem is *small* if its tensors take fewer bytes than this. Any kernel then
# takes about the time of its launch, and XLA's can fuse with its neighbours.
_SMALL_BYTES = 100_000


@dataclasses.dataclass(frozen=True)
class Target:
    """Everything that a choice may depend on, beside the problem itself.

    Attributes:
      hardware: that of the program's GPUs if `knows_hardware`, and else a nominal one.
      gpu: one of the program's GPUs in this process, if it has any.
      knows_hardware: false for an export, and for a program on several models of GPU.
      is_alone: whether no other process must lower the same program.
      is_in_loop: whether the problem's calls are mostly inside loops.
      obstacle: why only plain JAX can run there, if that is so.
      has_addend: whether a call adds the problem's product to a tensor. No choice
        depends on it: it says only what to compile ahead.
      is_cpu: whether the program is for this process's CPU, and for nothing else.
      is_eager: whether the work runs at once, so that its blocks must be data.
      may_measure: false where a measurement is not expected to repay its cost.
    """

    options: Options
    hardware: Hardware
    gpu: jax.Device | None = None
    knows_hardware: bool = False
    is_alone: bool = True
    obstacle: str | None = None
    is_in_loop: bool = False
    has_addend: bool = False
    is_cpu: bool = False
    may_measure: bool = True
    is_eager: bool = False

    @classmethod
    def unknown(cls, options: Options, obstacle: str | None = None) -> "Target":
        nominal = _hardware.NOMINAL.under_the_environment()
        return cls(options, nominal, obstacle=obstacle)

    @classmethod
    def imagined(cls, options: Options) -> "Target":
        """A nominal GPU, for a decision that is only to be explained."""
        return dataclasses.replace(cls.unknown(options), knows_hardware=True)

    @classmethod
    def on(cls, devices: Sequence[jax.Device], options: Options) -> "Target":
        """A CUDA program's target. The default GPU serves if `devices` has none."""
        default = _shim.local_gpu()
        if default is None:
            return cls.unknown(options)
        gpus = [device for device in devices if device.client is default.client]
        own = (gpu for gpu in gpus if gpu.process_index == default.process_index)
        gpu = next(own, default)
        is_one_model = all(other.device_kind == gpu.device_kind for other in gpus)
        hardware = Hardware.of(gpu) if is_one_model else _hardware.NOMINAL
        return cls(
            options,
            hardware.under_the_environment(),
            gpu,
            knows_hardware=is_one_model,
            is_alone=jax.process_count() == 1,
        )

    @classmethod
    def of_device(cls, device: jax.Device, options: Options) -> "Target":
        """The target of work that runs at once, on one device of any kind."""
        gpu = _shim.local_gpu()
        if gpu is not None and device.client is gpu.client:
            return dataclasses.replace(cls.on([device], options), is_eager=True)
        target = cls.unknown(options, "the program is not for an NVIDIA GPU")
        return dataclasses.replace(
            target, is_cpu=device.platform == "cpu", is_eager=True
        )

    @classmethod
    def of_lowering(
        cls, ctx: mlir.LoweringRuleContext, options: Options, *, is_cuda: bool
    ) -> "Target":
        if not is_cuda:
            target = cls.unknown(options, "the program is not for an NVIDIA GPU")
            return dataclasses.replace(target, is_cpu=_compat.is_only_for_cpu(ctx))
        if _compat.is_exporting(ctx):
            return cls.unknown(options)
        program = _compat.program_being_lowered()
        return cls.on(program.devices if program else (), options)

    @property
    def is_imagined(self) -> bool:
        return self.knows_hardware and self.gpu is None

    @property
    def own_gpu(self) -> jax.Device | None:
        """The GPU to plan and measure on, unless other GPUs or processes may differ."""
        return self.gpu if self.knows_hardware and self.is_alone else None

    def by_rules(self) -> "Target":
        """The same target with tuning off, so that fixed rules choose."""
        options = dataclasses.replace(self.options, autotune=False)
        return dataclasses.replace(self, options=options)

    def is_modest(self, work: Work) -> bool:
        """Whether estimates decide, because no measurement could repay its cost."""
        return self.hardware.floor_ms(work) < MODEST_MS

    def is_small(self, work: Work) -> bool:
        """Whether the work is so little that no custom call could beat XLA."""
        return work.bytes < _SMALL_BYTES and self.is_modest(work)

    def can_measure(self, work: Work) -> bool:
        is_allowed = self.may_measure and not (
            self.options.is_repeatable or self.obstacle
        )
        return self.own_gpu is not None and is_allowed and not self.is_modest(work)
