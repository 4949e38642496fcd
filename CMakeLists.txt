cmake_minimum_required(VERSION 3.24)
project(jax_cutensor LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Nothing of NVIDIA's is linked: the shim opens its libraries at first use.
include(cuda/headers.cmake)

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  cuda/blocks.cc
  cuda/call.cc
  cuda/contraction.cc
  cuda/cublas.cc
  cuda/device.cc
  cuda/geometry.cc
  cuda/handler.cc
  cuda/host.cc
  cuda/launch.cc
  cuda/libraries.cc
  cuda/module.cc
  cuda/plan.cc
  cuda/planned.cc
  cuda/product.cc
  cuda/solver.cc
  cuda/sparse_contraction.cc
  cuda/sparse_plan.cc
  cuda/stopwatch.cc
  cuda/table.cc
  cuda/work.cc)
# Most of each file's time goes to the headers that they all share.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 10)
target_compile_features(_native PRIVATE cxx_std_20)
target_compile_options(_native PRIVATE -Wall -Wextra -Wconversion)
target_include_directories(_native SYSTEM PRIVATE ${header_folders})
target_link_libraries(_native PRIVATE ${CMAKE_DL_LIBS})

# A deserialised program reaches the handler without passing through Python, which
# otherwise finds cuTENSOR. This is where its wheel lies beside ours.
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN/../cutensor/lib")
install(TARGETS _native LIBRARY DESTINATION jax_cutensor)

# NVRTC compiles these on the user's machine.
install(DIRECTORY cuda/kernels/ DESTINATION jax_cutensor/kernel_sources)
