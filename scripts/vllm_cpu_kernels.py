"""Makes the installed vLLM wheel run on an x86 CPU. Part of build-vllm.sh.

Usage: python vllm_cpu_kernels.py VLLM_SOURCE_DIRECTORY PREVIOUS_VLLM_PACKAGE OLDER_VLLM_PACKAGE
"""

import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SITE = Path(sysconfig.get_path("platlib"))
TORCH = SITE / "torch"
# The slowest to compile come first.
UNITS = (
    "cpu_attn torch_bindings mamba_cpu mla_decode sampling_kernels input_batch block_table "
    "activation layernorm pos_encoding utils cpu_isa"
)
FLAGS = (
    "-std=gnu++20 -O2 -w -fPIC -fopenmp -mavx2 -mfma -mf16c -DVLLM_CPU_EXTENSION "
    "-DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2 -DTORCH_EXTENSION_NAME=_C"
)
STUB = """
#include <stdexcept>
extern "C" void kernel_not_built() { throw std::runtime_error("this CPU kernel was not built"); }
"""
AVX2_ONLY = """
torch.cpu._is_amx_tile_supported = lambda: False
torch.cpu._is_avx512_bf16_supported = lambda: False
"""


def edit(path: Path, pattern: str, replacement: str) -> None:
    text, count = re.subn(pattern, replacement, path.read_text(), count=1)
    if not count:
        sys.exit(f"{path} has no {pattern!r}: this script does not fit this vLLM release")
    path.write_text(text)


def run_without_triton(package: Path) -> None:
    platform = package / "platforms/cpu.py"
    edit(platform, r"if .* == CpuArchEnum\.X86 and not HAS_TRITON:", "if False:")
    edit(platform, r"return not HAS_TRITON and .* != CpuArchEnum\.X86", "return not HAS_TRITON")


def run_mamba_with_prefix_caching() -> None:
    # The CPU scan returns only final states. Without mid-step checkpoints, the scheduler ends a
    # step wherever it wants to keep a state.
    mixer = SITE / "vllm/model_executor/layers/mamba/mamba_mixer2.py"
    edit(mixer, r"(any token position works\.\n +return) 1", r"\1 None")


def compile_units(csrc: Path) -> list[str]:
    generator = csrc / "cpu/generate_cpu_attn_dispatch.py"
    edit(generator, r"HEAD_DIMS_32 = .*", "HEAD_DIMS_32 = [64, 128]")
    edit(generator, r"HEAD_DIMS_16 = .*", "HEAD_DIMS_16 = []")
    subprocess.run([sys.executable, generator], check=True)
    # What this condition guards needs oneDNN.
    edit(csrc / "cpu/torch_bindings.cpp", r"(// Quantization\n)#if (.*\\\n)*.*", r"\1#if 0")
    (csrc / "cpu/stub.cpp").write_text(STUB)
    includes = [
        csrc,
        TORCH / "include",
        TORCH / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]

    def compile_unit(unit: str) -> str:
        stem = csrc / "cpu" / unit
        command = ["g++", *FLAGS.split(), *(f"-I{path}" for path in includes)]
        subprocess.run([*command, "-c", f"{stem}.cpp", "-o", f"{stem}.o"], check=True)
        return f"{stem}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_unit, [*UNITS.split(), "stub"]))


def link(objects: list[str]) -> Path:
    library = SITE / "vllm/cpu_kernels.so"
    command = ["g++", "-shared", "-fopenmp", *objects, "-o", str(library), f"-L{TORCH}/lib"]
    command += [f"-Wl,-rpath,{TORCH}/lib", "-ltorch", "-ltorch_cpu", "-lc10"]
    subprocess.run(command, check=True)
    # The bindings name kernels that were left out. Point those at the stub, so that it loads.
    report = subprocess.run(["ldd", "-r", library], capture_output=True, text=True)
    missing = re.findall(r"undefined symbol: (?!_?Py)(\S+)", report.stdout + report.stderr)
    stubs = [f"-Wl,--defsym,{name}=kernel_not_built" for name in set(missing)]
    subprocess.run(command + stubs, check=True)
    return library


def install(library: Path, package: Path) -> None:
    for path in package / "_C_AVX2.abi3.so", package / "_C_AVX512.abi3.so":
        path.symlink_to(library)
    edit(package / "platforms/cpu.py", r"\Z", AVX2_ONLY)


if __name__ == "__main__":
    source, previous, older = (Path(argument).resolve() for argument in sys.argv[1:])
    run_without_triton(SITE / "vllm")
    run_without_triton(previous)
    run_mamba_with_prefix_caching()
    kernels = link(compile_units(source / "csrc"))
    for package in SITE / "vllm", previous, older:  # their dense models need no other kernels
        install(kernels, package)
