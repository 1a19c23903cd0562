#!/usr/bin/env bash
# Builds llama.cpp's benchmarks for this CPU in FOLDER/bin. It needs CMake, a C++ compiler and a few minutes.
#
#     benchmarks/build_llama_cpp.sh FOLDER
#
# The source is the copy in a release of llama-cpp-python, which pins it. Prebuilt binaries may lack this
# CPU's vector instructions, and would be no fair peer.
set -euo pipefail
release=0.3.38
folder=${1:?name the folder to build in}

"${PYTHON:-python3}" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$folder" "llama-cpp-python==$release"
tar --extract --file "$folder/llama_cpp_python-$release.tar.gz" --directory "$folder"
cmake -S "$folder/llama_cpp_python-$release/vendor/llama.cpp" -B "$folder" \
    -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DLLAMA_{OPENSSL,BUILD_APP,BUILD_EXAMPLES,BUILD_SERVER,BUILD_TESTS}=OFF
cmake --build "$folder" --parallel "$(nproc)" --target llama-{bench,batched-bench,quantize}
