# Precompiled headers. Half the time of a source that uses the protocol goes to parsing protobuf,
# Abseil and the standard library, and a newcomer waits for that in `./run demo`. None of the
# project's own headers is here, so that a change to one rebuilds no more than it must.

# share_headers(HEADERS <header>... TARGETS <target>...)
#
# The targets have the same compiler flags, and the first depends on none of the others.
function(share_headers)
  cmake_parse_arguments(PARSE_ARGV 0 arg "" "" "HEADERS;TARGETS")
  list(POP_FRONT arg_TARGETS first)
  target_precompile_headers(${first} PRIVATE
    <algorithm> <chrono> <cmath> <functional> <thread>
    <absl/container/flat_hash_map.h> <absl/status/statusor.h> <absl/strings/str_join.h>
    ${arg_HEADERS})
  foreach(target IN LISTS arg_TARGETS)
    target_precompile_headers(${target} REUSE_FROM ${first})
  endforeach()
endfunction()

share_headers(HEADERS <kernelwire/v1/job.pb.h> TARGETS graph linalg_check tile_check)
share_headers(HEADERS <kernelwire/v1/service.pb.h>
  TARGETS diagnostics_check attention_check gather_reduce_check general_attention_check
          indexed_linear_check nufft_check routing_check tensor_product_check kernels program engine)
share_headers(HEADERS <kernelwire/v1/service.grpc.pb.h> TARGETS rpc)
share_headers(HEADERS <kernelwire/v1/service.grpc.pb.h> TARGETS kernelwire_client)
if(KERNELWIRE_TESTS)
  share_headers(HEADERS <future> <gmock/gmock.h> <kernelwire/v1/service.pb.h>
    TARGETS engine_tests kernel_tests property_tests)
endif()
