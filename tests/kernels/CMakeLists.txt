find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(attnd_kernel_support attention.cc fixture.cc oracle.cc run.cc scan.cc scan_oracle.cc)
target_link_libraries(attnd_kernel_support PUBLIC attnd::kernels GTest::gmock)

attnd_add_test(kernels_test
  SOURCES backend_test.cc block_sparse_test.cc check_test.cc convert_test.cc dense_test.cc
          deterministic_test.cc dropout_test.cc formats_test.cc modifiers_test.cc
          full_size_scan_test.cc full_size_test.cc grid_test.cc hierarchical_test.cc
          open_test.cc plan_test.cc scan_test.cc selection_test.cc
  LIBRARIES attnd_kernel_support OpenMP::OpenMP_CXX)
# The tests' time goes in the oracles.
target_compile_options(kernels_test PRIVATE -O0)

attnd_unity(attnd_kernel_support kernels_test)
