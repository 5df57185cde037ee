add_subdirectory(program)
add_subdirectory(engine)
add_subdirectory(rpc)

kernelwire_library(serve
  SOURCES flag_sources.cc kernel_files.cc logging.cc serve.cc settings.cc
  DEPENDS rpc tile_generator absl::flags absl::flags_parse absl::flags_usage absl::synchronization)
# Abseil tells a flag's type by an address that must be the same here and in its shared library.
set_target_properties(serve PROPERTIES CXX_VISIBILITY_PRESET default)
# gRPC allocates each received slice on one thread, and another frees it. glibc's arenas then fault
# the pages in anew or keep them, each for itself: see docs/performance.md. A sanitizer has its own.
if(NOT KERNELWIRE_SANITIZER)
  find_library(tcmalloc tcmalloc_minimal REQUIRED)
  target_link_libraries(serve PUBLIC ${tcmalloc})
endif()

add_executable(kernelwire-server main.cc)
target_link_libraries(kernelwire-server PRIVATE health_proto serve)
