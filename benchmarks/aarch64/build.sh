#!/bin/sh
# build.sh DIRECTORY EXECUTORCH_VERSION: installs QEMU and ExecuTorch's aarch64 runtime in
# DIRECTORY, and compiles the runner and the QEMU plugin there.
# It needs uv, micromamba, cc and Debian's g++-aarch64-linux-gnu.
set -eu
sources=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1"
uv pip install --quiet --no-deps --target "$1/wheel" --python-version 3.14 \
    --python-platform aarch64-manylinux_2_28 "executorch==$2"
cd "$1"

[ -d qemu ] || micromamba create --quiet --yes --prefix "$PWD/qemu" --channel conda-forge \
    "qemu-execve-aarch64=10.2"
libraries=$PWD/wheel/executorch/lib
headers=$PWD/wheel/executorch/include
llm_directory=$PWD/wheel/executorch/extension/llm/custom_ops
llm_library=$llm_directory/libcustom_ops_aot_lib.so

# The library with the language model kernels also registers them with libtorch when it is loaded.
# Stubs replace libtorch. Those that return a FunctionSchema, through x8, zero its 120 bytes, so
# that its destructor has nothing to free.
for symbol in $(aarch64-linux-gnu-nm --dynamic --undefined-only --just-symbols "$llm_library" |
    grep -E '^_ZN[KR]?(2at|3c10|5torch|6caffe2)'); do
    printf '.global %s\n.type %s, @function\n%s:\n' "$symbol" "$symbol" "$symbol"
    case $symbol in
    *parseSchema* | *make_function_schema*) seq -f 'str xzr, [x8, %g]' 0 8 112 ;;
    esac
    echo ret
done >stubs.s
aarch64-linux-gnu-gcc -shared stubs.s -o stubs.so
for path in lib/libtorch_cpu.so lib/libc10.so \
    extension/pybindings/_C.cpython-314-aarch64-linux-gnu.so; do
    ln -sf "$PWD/stubs.so" "wheel/executorch/$path"
done

cc -O2 -shared -fPIC "$sources/counter.c" -o counter.so
aarch64-linux-gnu-g++ -std=c++20 -O1 -w -DC10_USING_CUSTOM_GENERATED_MACROS \
    -I "$headers" -I "$headers/executorch/runtime/core/portable_type/c10" \
    "$sources/runner.cpp" -o runner \
    -L "$libraries" -Wl,-rpath,"$libraries:$llm_directory" -Wl,--no-as-needed \
    -lexecutorch -lexecutorch_threadpool -lexecutorch_backend_xnnpack \
    -lexecutorch_kernels_optimized -lexecutorch_kernels_quantized -lexecutorch_kernels_torchao \
    "$llm_library"
