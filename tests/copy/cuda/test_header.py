"""kvd's view of the driver agrees with the real cuda.h, as a C++ compiler reads it."""

import ctypes
import re
import subprocess

import pytest

from kvd.bench.stand_in import header_folders
from kvd.system import libcuda
from tests.copy.cuda.stand_in import compile_cc

PRELUDE = r"""
#define __CUDA_API_VERSION_INTERNAL  // declares every version of a call, under its symbol's name
#include <cuda.h>
#include <cstddef>
#include <cstdio>
#include <type_traits>
template <class T> void describe() {
    if constexpr (std::is_pointer_v<T>) printf(" pointer");
    else printf(" %s%zu", std::is_class_v<T> ? "struct" : "integer", sizeof(T));
}
template <class T> auto target(T *, int) -> decltype(sizeof(T), void()) {
    printf(":%zu", sizeof(T));
}
template <class T> void target(T, long) {}
template <class... T> void show(const char *name, CUresult (*)(T...)) {
    printf("%s", name);
    ((describe<T>(), target(T(), 0)), ...);
    puts("");
}
"""
STRUCTS = {
    "CUuuid": libcuda.Uuid,
    "CUipcMemHandle": libcuda.IpcHandle,
    "CUmemcpyAttributes": libcuda.CopyAttributes,
    "CUmemLocation": libcuda.Location,
    "CUmemAccessDesc": libcuda.Access,
    "CUmemAllocationProp": libcuda.AllocationProperties,
}


def pattern_of(kind):
    if kind in (ctypes.c_void_p, ctypes.c_char_p):
        return r"pointer(:\d+)?"
    if issubclass(kind, ctypes._Pointer):
        return f"pointer:{ctypes.sizeof(kind._type_)}"
    return f"{'struct' if issubclass(kind, ctypes.Structure) else 'integer'}{ctypes.sizeof(kind)}"


@pytest.mark.parametrize("folder", header_folders(), ids=lambda folder: folder.parent.name)
def test_signatures_structs_and_constants(folder, tmp_path):
    header = (folder / "cuda.h").read_text()
    if int(re.search(r"#define CUDA_VERSION (\d+)", header)[1]) < 13000:
        pytest.skip("this header is older than some of the calls")
    numbers = dict(libcuda.CONSTANTS)
    for name, struct in STRUCTS.items():
        numbers[f"sizeof({name})"] = ctypes.sizeof(struct)
        for field, _ in struct._fields_:
            numbers[f"offsetof({name}, {field})"] = getattr(struct, field).offset
    lines = [f'static_assert({name} == {value}, "{name}");' for name, value in numbers.items()]
    lines += [f'show("{name}", &{name});' for name in libcuda.SIGNATURES]
    (tmp_path / "check.cc").write_text(PRELUDE + "int main() {\n" + "\n".join(lines) + "\n}")
    # There is no driver to link with, and no call is made.
    unlinked = ["-no-pie", "-fno-pie", "-Wl,--unresolved-symbols=ignore-all"]
    compile_cc(f"-I{folder}", "-w", *unlinked, tmp_path / "check.cc", "-o", tmp_path / "check")

    shown = subprocess.check_output([tmp_path / "check"], text=True).splitlines()
    for line, (name, kinds) in zip(shown, libcuda.SIGNATURES.items(), strict=True):
        assert re.fullmatch(" ".join([name, *map(pattern_of, kinds)]), line)
    # A driver exports old versions under the plain names, with other meanings.
    superseded = set(re.findall(r"#define (cu\w+) +(?:__CUDA_API_PT\w+\()?\1_v\d", header))
    assert superseded & set(libcuda.SIGNATURES) == {"cuMemcpyBatchAsync"}
