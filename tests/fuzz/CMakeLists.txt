# libFuzzer's targets. Other builds only list them, for clang-tidy.

# The kernels' loops are left out: they would be slow, and their branches say little of an input.
if(ATTND_FUZZ)
  foreach(library types common wire state engine server cli)
    target_compile_options(attnd_${library} PRIVATE -fsanitize=fuzzer-no-link)
  endforeach()
endif()

add_custom_target(fuzzers)
foreach(name checkpoint codec request snapshot tensor_file)
  add_executable(${name}_fuzzer EXCLUDE_FROM_ALL ${name}_fuzzer.cc)
  target_link_libraries(${name}_fuzzer PRIVATE attnd::cli attnd::server attnd::wire
                                               PkgConfig::xxHash -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name}_fuzzer)
endforeach()
