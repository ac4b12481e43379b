find_package(GTest CONFIG REQUIRED)
include(GoogleTest)

# attnd_add_test(NAME SOURCES a_test.cc ... LIBRARIES ...) builds one GoogleTest program.
function(attnd_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
endfunction()

# The libraries are what UndefinedBehaviorSanitizer is for, and it doubles the time to compile.
if(ATTND_SANITIZE)
  add_compile_options(-fno-sanitize=undefined)
endif()

add_subdirectory(kernels)

# Optimising these tests' own code would take longer than running it.
add_compile_options(-O0)
add_subdirectory(support)
add_subdirectory(fuzz)

# Everything that needs no socket.
attnd_add_test(engine_test
  SOURCES common/text_test.cc server/engine/admission_test.cc server/engine/contention_test.cc
          server/engine/embedded_test.cc server/engine/engine_test.cc
          server/engine/options_test.cc server/engine/parking_test.cc
          server/engine/scheduler_test.cc
          server/engine/suspension_test.cc server/state/buffer_store_test.cc
          server/state/page_pool_test.cc server/state/prefix_table_test.cc
          server/state/session_store_test.cc
  LIBRARIES attnd_test_support)

# Real servers on real sockets. DaemonTest and AttnctlTest run the programs beside this one.
attnd_add_test(service_test
  SOURCES client/cli/attnctl_test.cc client/cli/safetensors_test.cc
          client/cli/tensor_file_test.cc client/cpp/client_test.cc client/cpp/paths_test.cc
          proto/wire/codec_test.cc server/cgroup_test.cc server/daemon_test.cc
          server/overload_test.cc server/quota_test.cc server/rpc/access_test.cc
          server/rpc/backward_test.cc server/rpc/buffers_test.cc
          server/rpc/local_listener_test.cc server/rpc/malformed_test.cc
          server/rpc/model_test.cc server/rpc/security_test.cc server/rpc/snapshot_test.cc
          server/rpc/recurrent_test.cc server/rpc/sessions_test.cc server/server_test.cc
          server/state_dir_test.cc server/stop_test.cc server/storage/checkpoint_test.cc
          server/storage/compaction_test.cc server/storage/disk_fault_test.cc
          server/storage/migration_test.cc
  LIBRARIES attnd_service_support attnd::cli nlohmann_json::nlohmann_json SQLite::SQLite3)
target_compile_definitions(service_test PRIVATE ATTND_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
add_dependencies(service_test attnd attnctl)

attnd_unity(engine_test service_test)

# test_install.py builds these as a user would. They are listed here for clang-tidy.
add_library(attnd_examples OBJECT EXCLUDE_FROM_ALL ../examples/cpp/in_process.cc
                                                   ../examples/cpp/session.cc)
target_link_libraries(attnd_examples PRIVATE attnd::client attnd::kernels)
