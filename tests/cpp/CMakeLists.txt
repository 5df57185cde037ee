# kernelwire_test(<folder> <name> <library>...): one program from the folder's *_test.cc files.
function(kernelwire_test folder name)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*_test.cc)
  if(sources)
    add_executable(${name} ${sources} tsan_suppressions.cc)
    target_link_libraries(${name} PRIVATE ${ARGN} GTest::gmock GTest::gtest_main)
    target_compile_options(${name} PRIVATE -O0)
    add_test(NAME ${name} COMMAND ${name})
    install(TARGETS ${name} COMPONENT tests EXCLUDE_FROM_ALL)
  endif()
endfunction()

kernelwire_library(test_support SOURCES test_support.cc DEPENDS engine GTest::gmock)
target_compile_options(test_support PRIVATE -O0)

kernelwire_test(kernels kernel_tests test_support)
target_sources(kernel_tests PRIVATE operation_test.cc)
kernelwire_test(engine engine_tests test_support)
kernelwire_test(rpc rpc_tests test_support rpc kernelwire::client)
if(KERNELWIRE_CUDA)
  kernelwire_test(cuda cuda_tests kernels_cuda)
endif()

kernelwire_library(job_properties
  SOURCES properties/job_properties.cc properties/random_jobs.cc
  DEPENDS engine)
target_compile_options(job_properties PRIVATE -O0)
kernelwire_test(properties property_tests job_properties)

add_executable(kernelwire-faulty-server faulty_server.cc)
target_link_libraries(kernelwire-faulty-server PRIVATE serve)
target_compile_options(kernelwire-faulty-server PRIVATE -O0)
install(TARGETS kernelwire-faulty-server COMPONENT tests EXCLUDE_FROM_ALL)

add_subdirectory(fuzz)
add_subdirectory(stand_in)

add_executable(kernelwire-client-driver client_driver.cc)
target_link_libraries(kernelwire-client-driver PRIVATE kernelwire::client)
target_compile_options(kernelwire-client-driver PRIVATE -O0)
install(TARGETS kernelwire-client-driver COMPONENT tests EXCLUDE_FROM_ALL)
