# Every library that protoc writes. Building it makes all the headers that a linter will look for.
add_custom_target(generated_code)

# kernelwire_library(<name> SOURCES <file>... DEPENDS <target>...)
#
# A static library whose headers are included by their path from the project's root.
function(kernelwire_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;DEPENDS")
  add_library(${name} STATIC ${arg_SOURCES})
  target_include_directories(${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
  target_include_directories(${name} SYSTEM PUBLIC $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}>)
  target_link_libraries(${name} PUBLIC ${arg_DEPENDS})
  if(arg_SOURCES MATCHES "\\.pb\\.cc")
    add_dependencies(generated_code ${name})
  endif()
endfunction()

# kernelwire_cuda_library(<name> SOURCES <file>... DEPENDS <target>...)
#
# The same, in builds that have the CUDA back end. Nothing that it depends on may link protobuf.
function(kernelwire_cuda_library name)
  if(KERNELWIRE_CUDA)
    kernelwire_library(${name} ${ARGN})
  endif()
endfunction()
