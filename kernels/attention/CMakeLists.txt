kernelwire_library(attention_check
  SOURCES triangle_check.cc triangle_derivative.cc triangle_update.cc
  DEPENDS graph runtime kernelwire_proto)
kernelwire_library(attention_cpu SOURCES triangle_cpu.cc DEPENDS runtime_cpu)

# Sets `variable` to the files one after another, for NVRTC, which has no files to include.
function(join_headers variable)
  set(joined "")
  foreach(header IN LISTS ARGN)
    file(READ ${header} text)
    string(REGEX REPLACE "#(include|pragma once)[^\n]*\n" "" text "${text}")
    string(APPEND joined "${text}")
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  set(${variable} "${joined}" PARENT_SCOPE)
endfunction()

# What every generated source of the family starts with.
set(building_blocks
  cuda/prelude.cuh ../runtime/arithmetic.h cuda/ptx.cuh cuda/precision.cuh cuda/tile.cuh
  cuda/online_softmax.cuh cuda/items.cuh)
list(TRANSFORM building_blocks PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)

join_headers(HEADERS_SOURCE ${building_blocks} triangle.h
  cuda/triangle_backward/arguments.h cuda/triangle_backward/common.cuh
  cuda/triangle_backward/sweep.cuh cuda/triangle_backward/bias_sum.cuh)
configure_file(cuda/triangle_backward/headers.h.in cuda/triangle_backward/headers.h @ONLY)

kernelwire_cuda_library(attention_cuda
  SOURCES triangle_cuda.cu cuda/triangle_hopper.cu cuda/triangle_portable.cu
          cuda/triangle_backward/generator.cc cuda/triangle_backward/hopper.cu
          cuda/triangle_backward/plan.cu
  DEPENDS runtime_cuda)

add_subdirectory(general)
foreach(part check cpu cuda)
  if(TARGET attention_${part})
    target_link_libraries(attention_${part} PUBLIC general_attention_${part})
  endif()
endforeach()
