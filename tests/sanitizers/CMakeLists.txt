# Builds the shim, the stand-in and stress.cc into one program for each sanitizer.
cmake_minimum_required(VERSION 3.24)
project(sanitizers LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
find_package(Threads REQUIRED)
set(root "${CMAKE_CURRENT_SOURCE_DIR}/../..")
include("${root}/cuda/headers.cmake")

file(GLOB shim "${root}/cuda/*.cc")
list(FILTER shim EXCLUDE REGEX "/module.cc$")
file(GLOB stand_in "${root}/tests/stand_in/*.cc")
# The stand-in's declarations clash with NVIDIA's, so it is a unit of its own.
set_source_files_properties(${shim} stress.cc PROPERTIES UNITY_GROUP shim)
set_source_files_properties(${stand_in} PROPERTIES UNITY_GROUP stand_in)

function(add_program name sanitizers)
  add_executable(${name} ${shim} ${stand_in} stress.cc)
  set_target_properties(${name} PROPERTIES
    ENABLE_EXPORTS ON UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_compile_features(${name} PRIVATE cxx_std_20)
  target_compile_definitions(${name} PRIVATE _GLIBCXX_ASSERTIONS)
  target_compile_options(${name} PRIVATE
    -g1 -Wall -Wextra -Werror -Wno-missing-field-initializers
    -fsanitize=${sanitizers} -fno-sanitize-recover=all)
  target_include_directories(${name} PRIVATE "${root}/cuda")
  target_include_directories(${name} SYSTEM PRIVATE ${header_folders})
  target_link_options(${name} PRIVATE -fsanitize=${sanitizers})
  target_link_libraries(${name} PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
endfunction()

add_program(address address,undefined)
add_program(thread thread)
