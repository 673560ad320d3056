add_sycl_library(outside_library ${outside_library})
