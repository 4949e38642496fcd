cmake_minimum_required(VERSION 3.24)
project(jax_cutensor LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# The headers come from wheels, or else from a CUDA toolkit. Nothing of NVIDIA's is
# linked: the shim opens cuTENSOR and the driver at first use.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*filter(None, sys.path), sep=';')"
  OUTPUT_VARIABLE python_path OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)
foreach(header xla/ffi/api/ffi.h cutensor.h cuda_runtime.h crt/host_config.h)
  unset(folder)
  # CMake's own paths would find the target environment's jaxlib before the build's.
  find_path(folder "${header}" NO_CACHE REQUIRED NO_CMAKE_PATH NO_CMAKE_ENVIRONMENT_PATH
    HINTS ${python_path}
    PATHS ENV CUDA_HOME /usr/local/cuda
    PATH_SUFFIXES jaxlib/include cutensor/include nvidia/cu13/include include)
  list(APPEND header_folders "${folder}")
endforeach()

nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS
  cuda/call.cc
  cuda/contraction.cc
  cuda/device.cc
  cuda/handler.cc
  cuda/launch.cc
  cuda/libraries.cc
  cuda/module.cc
  cuda/plan.cc
  cuda/planned.cc
  cuda/sparse_contraction.cc
  cuda/sparse_plan.cc
  cuda/stopwatch.cc)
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
