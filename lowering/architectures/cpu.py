"""Processors that run the kernels of `csrc/cpu/`."""

from dataclasses import replace

from fusedk.lowering.architectures.architecture import Architecture

CPU = Architecture("cpu")
CPU_WITH_AMX = replace(CPU, tensor_cores=True)
