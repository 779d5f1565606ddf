"""The ExecuTorch libraries that an application must link to run a program."""

from collections.abc import Iterable
from dataclasses import dataclass

_ANDROID_AAR = "org.pytorch:executorch-android"


@dataclass(frozen=True)
class Library:
    """One component of the runtime. A platform's field is `None` if it has no prebuilt product.

    Attributes:
        component: What the program needs.
        cmake: The CMake target, in a build of ExecuTorch from source.
        cmake_option: The CMake option that builds that target, if it is off by default.
        android: The Maven artifact that contains it.
        ios: The product of ExecuTorch's Swift package.
    """

    component: str
    cmake: str | None = None
    cmake_option: str | None = None
    android: str | None = None
    ios: str | None = None


_RUNTIME = Library("runtime", "executorch", None, _ANDROID_AAR, "executorch")
_DATA_FILE_READER = Library(
    ".ptd reader",
    "extension_flat_tensor",
    "EXECUTORCH_BUILD_EXTENSION_FLAT_TENSOR",
    _ANDROID_AAR,
    "executorch",
)
_PORTABLE_KERNELS = Library(
    "portable kernels", "portable_ops_lib", None, _ANDROID_AAR, "kernels_optimized"
)
_LIBRARY_BY_BACKEND = {
    "XnnpackBackend": Library(
        "XNNPACK backend",
        "xnnpack_backend",
        "EXECUTORCH_BUILD_XNNPACK",
        _ANDROID_AAR,
        "backend_xnnpack",
    ),
    "EthosUBackend": Library(
        "Ethos-U backend", "executorch_delegate_ethos_u", "EXECUTORCH_BUILD_ARM_BAREMETAL"
    ),
    "VgfBackend": Library("VGF backend", "vgf_backend", "EXECUTORCH_BUILD_VGF"),
    "VulkanBackend": Library("Vulkan backend", "vulkan_backend", "EXECUTORCH_BUILD_VULKAN"),
    "CoreMLBackend": Library(
        "Core ML backend", "coremldelegate", "EXECUTORCH_BUILD_COREML", None, "backend_coreml"
    ),
}
_LIBRARY_BY_NAMESPACE = {
    "aten": _PORTABLE_KERNELS,
    "dim_order_ops": _PORTABLE_KERNELS,
    "executorch_prim": _RUNTIME,
    "quantized_decomposed": Library(
        "quantized kernels",
        "quantized_ops_lib",
        "EXECUTORCH_BUILD_KERNELS_QUANTIZED",
        _ANDROID_AAR,
        "kernels_quantized",
    ),
    "llama": Library(
        "LLM kernels", "custom_ops", "EXECUTORCH_BUILD_KERNELS_LLM", _ANDROID_AAR, "kernels_llm"
    ),
    "cortex_m": Library("Cortex-M kernels", "cortex_m_ops_lib", "EXECUTORCH_BUILD_CORTEX_M"),
}


def find_libraries(
    backends: Iterable[str], operators: Iterable[str], has_data_files: bool
) -> tuple[Library, ...]:
    """Return the libraries that a program needs, each once.

    Args:
        backends: The backend ids of the program's delegates.
        operators: The operators outside the delegates, as in "aten::add.out".
        has_data_files: Whether the program reads `.ptd` files.
    """
    libraries = [_RUNTIME]
    for backend in backends:
        libraries.append(_LIBRARY_BY_BACKEND.get(backend, Library(backend)))
    for operator in operators:
        namespace = operator.partition("::")[0]
        libraries.append(_LIBRARY_BY_NAMESPACE.get(namespace, Library(f"{namespace} kernels")))
    if has_data_files:
        libraries.append(_DATA_FILE_READER)
    return tuple(dict.fromkeys(libraries))
