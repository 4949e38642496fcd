# Sets `header_folders`. The headers come from wheels, or else from a CUDA toolkit.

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
    PATH_SUFFIXES jaxlib/include cutensor/include nvidia/cu13/include
      nvidia/cuda_runtime/include nvidia/cuda_nvcc/include include)
  list(APPEND header_folders "${folder}")
endforeach()
