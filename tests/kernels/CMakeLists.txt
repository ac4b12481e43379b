attnd_add_test(kernels_test
  SOURCES attention.cc fixture.cc oracle.cc run.cc
          backend_test.cc block_sparse_test.cc check_test.cc convert_test.cc dense_test.cc
          full_size_test.cc grid_test.cc hierarchical_test.cc
          scan.cc scan_oracle.cc scan_test.cc
          selection_test.cc
  LIBRARIES attnd::kernels)
