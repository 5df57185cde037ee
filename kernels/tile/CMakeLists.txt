kernelwire_library(tile_problem
  SOURCES access.cc definition.cc problem.cc quantities.cc verify.cc
  DEPENDS glue_check)
kernelwire_library(tile_check SOURCES check.cc typing.cc DEPENDS graph tile_problem)
kernelwire_library(tile_cpu SOURCES cpu.cc DEPENDS glue_cpu tile_problem)

file(READ cuda/prelude.cuh PRELUDE_SOURCE)
file(READ cuda/group_products.cuh GROUP_PRODUCTS_SOURCE)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  cuda/prelude.cuh cuda/group_products.cuh)
configure_file(cuda/prelude_source.h.in cuda/prelude_source.h @ONLY)

# It only prints, so a server without CUDA can export a kernel too.
kernelwire_library(tile_generator
  SOURCES cuda/addressing.cc cuda/distribution.cc cuda/export.cc cuda/generator.cc
  DEPENDS tile_problem)
kernelwire_cuda_library(tile_cuda
  SOURCES cuda/plan.cc cuda/tuner.cc cuda/variant.cc
  DEPENDS runtime_cuda tile_generator)

# As in kernels/graph: compile time matters more, and GCC 12 warns of InlinedVector's unused storage.
foreach(library tile_problem tile_check tile_generator tile_cuda)
  if(TARGET ${library})
    target_compile_options(${library} PRIVATE -O1 -Wno-maybe-uninitialized)
  endif()
endforeach()
