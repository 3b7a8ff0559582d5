"""Builds the stand-in library, and reads its counters."""

import ctypes
import os
import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

SOURCE = Path(__file__).with_name("driver.c")
LIBRARY = "libcuda.so.1"
# Triton looks for the driver there, and so do we.
FOLDER_VARIABLE = "TRITON_LIBCUDA_PATH"
ARGUMENTS = ", ".join(f"Pointer a{index}" for index in range(13))
# These need no device, so the real libraries answer them.
REAL = r"GetError|ErrorString|RuntimeGetVersion|(nn|Lt)Get\w*(Version|Property)|ExportTable|ProcAddress"
# What a function does besides succeeding, by the first pattern that its name matches.
BODIES = {
    r"^cu(da)?DriverGetVersion$": "*(int *)a0 = 13000;",
    r"^cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags$": "*(int *)a0 = 2;",
    r"^(cuCtxGetDevice|cuDeviceGet)$": "*(int *)a0 = 0;",
    r"^cufftXtMakePlanMany$": "*(size_t *)a12 = 0;",
    r"^cufftCreate$": "",
    r"Create|cudaGraphInstantiate|cuCtxGetCurrent|cuModuleLoad|cuModuleGetFunction|PrimaryCtxRetain|__cudaGetKernel": (
        "*(Pointer *)a0 = malloc(8);"
    ),
    r"^cudnnGet.*ForwardTrainingExWorkspaceSize$": "*(size_t *)a8 = 0;",
    r"^cudnnGet.*BackwardExWorkspaceSize$": "*(size_t *)a10 = 0;",
    r"^cudnnGet.*ReserveSpaceSize$": "*(size_t *)a5 = 0;",
    r"^cudnnGet.*WorkspaceSize$": "*(size_t *)a6 = 0;",
    r"Algorithm_v7$": "one_algorithm(a6, a7, 48);",
    r"AlgorithmEx$": "one_algorithm(a9, a10, 48);",
    r"^cublasLtMatmulAlgoGetHeuristic$": "one_algorithm(a9, a8, 96);",
    r"^cuLaunch": "launches++; triton_launches++;",
    r"LaunchKernel|LaunchCoop|cublas\w*(gemm|Gemm|gemv|dot)|cublasLtMatmul$|XtExec|cudnn(Convolution|BatchNorm)": (
        "launches++;"
    ),
    r"Synchronize": "waits++;",
}


def _package_folder(name: str) -> Path:
    return Path(find_spec(name).origin).parent


def missing_requirement() -> str | None:
    if not (find_spec("triton") and (_package_folder("torch") / "lib/libtorch_cuda.so").exists()):
        return "a CUDA build of torch for Linux"
    return next((tool for tool in ("gcc", "nm") if not shutil.which(tool)), None)


def _stub(name: str) -> str:
    body = next((body for pattern, body in BODIES.items() if re.search(pattern, name)), "")
    return f"int {name}({ARGUMENTS}) {{ {body} return 0; }}"


def _build(folder: Path) -> None:
    torch, triton_headers = _package_folder("torch"), _package_folder("triton") / "backends/nvidia/include"
    undefined = subprocess.check_output(["nm", "-Du", *torch.glob("lib/lib*[cp][uy][dt][ah]*.so")], text=True)
    names = set(re.findall(r" (cuda[A-Z]\w+|__cuda(?:Get|Launch)Kernel|cublas\w+|cufft\w+|cudnn\w+)", undefined))
    for name in re.findall(r"CUDAAPI (cu\w+)\(", (triton_headers / "cuda.h").read_text()):
        names |= {name, f"{name}_v2"}
    written = SOURCE.read_text()
    stubs = [_stub(name) for name in sorted(names) if f"int {name}(" not in written and not re.search(REAL, name)]
    # The runtime's own headers come first, since its structures differ from those of Triton's version.
    headers = [f"-I{path}" for path in (*torch.parent.glob("nvidia/cu1[0-9]/include"), triton_headers)]
    command = ["gcc", "-shared", "-fPIC", "-w", *headers, f"-Wl,-soname,{LIBRARY}", "-xc", "-", "-o", folder / LIBRARY]
    subprocess.run(command, input="\n".join([written, *stubs]), text=True, check=True)


def environment(folder: Path) -> dict[str, str]:
    """Builds the library in `folder`. Returns the variables under which a new process takes it for a GPU."""
    _build(folder)
    return {
        "LD_PRELOAD": str(folder / LIBRARY),
        FOLDER_VARIABLE: str(folder),
        # cuDNN's newer interface asks too much of a stand-in. The older one lacks bf16.
        "TORCH_CUDNN_V8_API_DISABLED": "1",
        # Timings are made up, so what Inductor and Triton learn from them stays out of the real caches.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


def is_active() -> bool:
    return LIBRARY in os.environ.get("LD_PRELOAD", "")


def variable(name: str) -> ctypes.c_long:
    """One of those at the top of driver.c, to be read or written as `.value`."""
    return ctypes.c_long.in_dll(ctypes.CDLL(str(Path(os.environ[FOLDER_VARIABLE], LIBRARY))), name)
