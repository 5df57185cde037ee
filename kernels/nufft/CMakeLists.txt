kernelwire_library(nufft_common
  SOURCES batches.cc kaiser_bessel.cc method.cc plan.cc points.cc problem.cc toeplitz.cc
          type3_plan.cc type3_problem.cc
  DEPENDS runtime)

kernelwire_library(nufft_check
  SOURCES check.cc compositions.cc derivative.cc
  DEPENDS graph linalg_check nufft_common)

kernelwire_library(nufft_cpu
  SOURCES cpu.cc cpu/fft.cc cpu/rescale.cc cpu/sort.cc cpu/tiles.cc
  DEPENDS fft_host nufft_common runtime_cpu)
target_compile_options(nufft_cpu PRIVATE -fopenmp-simd)

kernelwire_cuda_library(nufft_cuda
  SOURCES cuda.cc cuda/bucket_sort.cu cuda/fft.cc cuda/modes.cu cuda/rescale.cu cuda/sort.cu
          cuda/windows.cu
  DEPENDS fft_device nufft_common runtime_cuda)
