# Libraries, all from the distribution or the CUDA toolkit.

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(Protobuf REQUIRED)
find_package(gRPC CONFIG REQUIRED)
find_package(Eigen3 CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(civetweb CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)

if(KERNELWIRE_CUDA)
  # Debian 12's CMake fails without this target, whose library CUDA 13 no longer has.
  add_library(CUDA::nvToolsExt INTERFACE IMPORTED)
  find_package(CUDAToolkit ${oldest_toolkit} REQUIRED)
endif()
if(KERNELWIRE_TESTS)
  find_package(GTest CONFIG REQUIRED)
endif()
