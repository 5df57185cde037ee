# A plain installation has the server and the C++ client, and uses the system's libraries.
# `--component` gives one part:
#   server  relocatable: it also has every library but the C and C++ runtimes and CUDA's.
#   client  the C++ client, for find_package(kernelwire).
#   tests   goes on top of the server, and needs only Python and its packages besides.
include(CMakePackageConfigHelpers)

# What the server component needs built.
add_custom_target(server)
add_dependencies(server kernelwire-server)

install(TARGETS kernelwire-server RUNTIME_DEPENDENCY_SET libraries COMPONENT server)
install(RUNTIME_DEPENDENCY_SET libraries
  PRE_EXCLUDE_REGEXES "^(ld-linux.*|libc|libm|libgcc_s|libstdc\\+\\+)\\.so"
  DESTINATION lib
  COMPONENT server EXCLUDE_FROM_ALL)
install(SCRIPT cmake/InstallNotices.cmake COMPONENT server EXCLUDE_FROM_ALL)
if(KERNELWIRE_CUDA)
  add_dependencies(server kernelwire_cuda)
  # Where NVIDIA's wheels put their libraries, as seen from ours. Whoever installed those wants them.
  set_property(TARGET kernelwire_cuda PROPERTY INSTALL_RPATH
    "$ORIGIN/../../nvidia/cu${CUDAToolkit_VERSION_MAJOR}/lib" ${CMAKE_INSTALL_RPATH})
  install(TARGETS kernelwire_cuda DESTINATION lib COMPONENT server)
endif()
install(FILES LICENSE DESTINATION share/doc/kernelwire COMPONENT server)
install(DIRECTORY proto/kernelwire DESTINATION share/proto COMPONENT server)

set_target_properties(kernelwire_client PROPERTIES EXPORT_NAME client)
install(TARGETS kernelwire_client bulk_codec kernelwire_grpc kernelwire_proto runtime
  EXPORT kernelwire
  ARCHIVE DESTINATION lib/kernelwire COMPONENT client
  INCLUDES DESTINATION include)
install(DIRECTORY client/cpp/include/kernelwire ${PROJECT_BINARY_DIR}/proto/kernelwire
  DESTINATION include COMPONENT client FILES_MATCHING PATTERN "*.h")
install(EXPORT kernelwire NAMESPACE kernelwire:: FILE kernelwire-targets.cmake
  DESTINATION lib/cmake/kernelwire COMPONENT client)
write_basic_package_version_file(kernelwire-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/kernelwire-config.cmake ${PROJECT_BINARY_DIR}/kernelwire-config-version.cmake
  DESTINATION lib/cmake/kernelwire COMPONENT client)

set(tests_only COMPONENT tests EXCLUDE_FROM_ALL)
install(DIRECTORY bench examples problems python DESTINATION . ${tests_only}
  REGEX "(__pycache__|CMakeLists\\.txt|\\.cc|\\.h)$" EXCLUDE)
install(DIRECTORY tests/python DESTINATION tests ${tests_only} PATTERN __pycache__ EXCLUDE)
install(FILES LICENSE pyproject.toml DESTINATION . ${tests_only})
install(PROGRAMS tools/packaged_run.sh DESTINATION . RENAME run ${tests_only})
