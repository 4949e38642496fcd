# Builds the shim, the stand-in and the checks into one program for each sanitizer.
cmake_minimum_required(VERSION 3.24)
project(sanitizers LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
set(root "${CMAKE_CURRENT_SOURCE_DIR}/../..")
include("${root}/cuda/headers.cmake")

file(GLOB shim "${root}/cuda/*.cc")
list(FILTER shim EXCLUDE REGEX "/module.cc$")
file(GLOB stand_in "${root}/tests/stand_in/*.cc")
set(checks stress.cc host_product.cc)
# The stand-in's declarations clash with NVIDIA's, so it is a unit of its own.
set_source_files_properties(${shim} ${checks} spoiling.cc PROPERTIES UNITY_GROUP shim)
set_source_files_properties(${stand_in} PROPERTIES UNITY_GROUP stand_in)

# A kernel includes its neighbours first, so only a copy can have other hardware.
set(copies "${CMAKE_CURRENT_BINARY_DIR}/kernels")
file(GLOB kernels RELATIVE "${root}/cuda/kernels" "${root}/cuda/kernels/*")
list(REMOVE_ITEM kernels hardware.cuh)
foreach(kernel IN LISTS kernels)
  configure_file("${root}/cuda/kernels/${kernel}" "${copies}/${kernel}" COPYONLY)
endforeach()
configure_file(hardware.h "${copies}/hardware.cuh" COPYONLY)

function(add_program name sanitizers)
  add_executable(${name} ${shim} ${stand_in} ${checks})
  set_target_properties(${name} PROPERTIES
    ENABLE_EXPORTS ON UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_compile_features(${name} PRIVATE cxx_std_20)
  target_compile_definitions(${name} PRIVATE _GLIBCXX_ASSERTIONS
    IMAGE_PREFIX="${CMAKE_CURRENT_BINARY_DIR}/lib${name}_")
  target_compile_options(${name} PRIVATE
    -g1 -Wall -Wextra -Werror -Wno-missing-field-initializers
    -fsanitize=${sanitizers} -fno-sanitize-recover=all)
  target_include_directories(${name} PRIVATE "${root}/cuda")
  target_include_directories(${name} SYSTEM PRIVATE ${header_folders})
  target_link_options(${name} PRIVATE -fsanitize=${sanitizers} LINKER:--no-as-needed)
  set(${name}_sanitizers ${sanitizers} PARENT_SCOPE)
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
endfunction()

# The further arguments are the kernel's macros. The program is linked to the image, so
# that it stays loaded while the stand-in opens and closes it.
function(add_image program name source)
  set(image ${program}_${name})
  add_library(${image} SHARED image.cc)
  target_compile_features(${image} PRIVATE cxx_std_20)
  target_compile_definitions(${image} PRIVATE SOURCE="${source}" ${ARGN})
  target_compile_options(${image} PRIVATE -g1 -fvisibility=hidden
    -fsanitize=${${program}_sanitizers} -fno-sanitize-recover=all)
  target_include_directories(${image} PRIVATE "${copies}")
  target_link_options(${image} PRIVATE -fsanitize=${${program}_sanitizers})
  target_link_libraries(${program} PRIVATE ${image})
endfunction()

add_program(address address,undefined)
add_program(thread thread)

# The tiles are small, so that small blocks have several. tables.h repeats their sizes.
set(blocks A_TYPE=float64 B_TYPE=float64 OUT_TYPE=float64 IS_DOUBLE=1 MODES=2 HAS_SIGNS=1)
set(operators ${blocks} IS_SPLIT=0 THREADS=2 TILE_ROWS=4 TILE_COLUMNS=2)
foreach(program address thread)
  add_image(${program} attributes block_operators.cu ${operators} IS_OPERAND=0)
  add_image(${program} operators block_operators.cu ${operators} IS_OPERAND=1)
endforeach()

# Spoiling takes one thread, so ThreadSanitizer would learn nothing from it.
target_sources(address PRIVATE spoiling.cc)
target_compile_definitions(address PRIVATE SPOILS_TABLES)
add_image(address sums block_sums.cu ${blocks} IS_OPERAND=1 IS_SPLIT=1
  THREADS=8 TILE_ROWS=4 TILE_COLUMNS=2 TILE_TERMS=2)
add_image(address products block_products.cu ${blocks} IS_OPERAND=1 IS_SPLIT=0
  THREADS=32 TILE_ROWS=16 TILE_COLUMNS=8 WARPS_DOWN=1 STAGES=2 ON_TENSOR_CORES=0
  A_BY_ROWS=1 B_BY_ROWS=0)
add_image(address sectors sector_svd.cu REAL=double IS_COMPLEX=0 TEAM=1 COLUMNS_AT_ONCE=1)
